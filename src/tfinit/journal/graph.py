"""Which blocks of a configuration wait for which, from an engine's ``graph -type=plan``."""

import re
from collections.abc import Collection, Mapping

Graph = Mapping[str, Collection[str]]  # for each node, those that depend on it directly
_NODE = r'"\[root\] ((?:[^"\\]|\\.)*?)(?: \(expand\))?"'


def parse(output: str) -> Graph:
    graph: dict[str, set[str]] = {}
    for dependent, needed in re.findall(f"{_NODE} -> {_NODE}", output):
        graph.setdefault(needed, set()).add(dependent)
    return graph


def waiting_for(graph: Graph, blocks: Collection[str]) -> set[str]:
    """All that depends on any of these, also by way of locals, outputs and providers."""
    found, to_visit = set[str](), list(blocks)
    while to_visit:
        new = set(graph.get(to_visit.pop(), ())) - found
        found |= new
        to_visit += new
    return found
