"""How much of the suite runs: the pytest option ``--depth``.

quick  All of tests/fast, and one case of each test that is marked with a promise.
pairs  Every test, with each backend and each value of its own parameters; and over the whole
       suite, each pair of engine, kernel and backend.
all    Every case of every test.

A test that is marked ``only_from(DEPTH)`` is left out of the shallower ones. Where there is a
choice of cases, those with the least tried pairs are taken.
"""

import itertools
from collections import Counter
from functools import partial

import pytest

from lab.kernels import KERNELS
from lab.sites import ENGINES

DEPTHS = ["quick", "pairs", "all"]
PROMISES = range(1, 9)  # as docs/architecture.md numbers them
SURROUNDINGS = {"engine": "engine", "kernel": "kernel", "kind": "backend", "backend": "backend"}


def pytest_addoption(parser):
    parser.addoption("--depth", choices=DEPTHS, default="all", help="see tests/lab/depth.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    chosen = choose(items, config.getoption("depth"))
    config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
    # The long ones start first, so that no worker is left alone with one at the end.
    items[:] = sorted(chosen, key=lambda item: -DEPTHS.index(shallowest(item)))


def shallowest(item):
    mark = item.get_closest_marker("only_from")
    return mark.args[0] if mark else DEPTHS[0]


def choose(items, depth):
    tests = {}
    for item in items:
        if DEPTHS.index(shallowest(item)) <= DEPTHS.index(depth):
            tests.setdefault((item.path, item.originalname), []).append(item)
    chosen, tried = set(), Counter()
    for (path, _), cases in tests.items():
        if depth == "all" or path.parent.name == "fast":
            chosen.update(cases)
        elif depth == "pairs":
            known = set(+tried)
            chosen.update(_covering(cases, partial(_values_and_pairs, known), tried))
        elif cases[0].get_closest_marker("every_backend"):
            chosen.update(_covering(cases, _backend, tried))
        elif cases[0].get_closest_marker("promise"):
            chosen.update(_covering(cases, lambda _: set(), tried))
    return [item for item in items if item in chosen]


def _covering(cases, features, tried):
    """At least one case, and then as few more as it takes to have all of their features."""
    missing, chosen = set().union(*map(features, cases)), []
    while missing or not chosen:
        best = min(
            cases,
            key=lambda case: (-len(features(case) & missing), sum(tried[p] for p in pairs(case))),
        )
        missing -= features(best)
        tried.update(pairs(best))
        chosen.append(best)
    return chosen


def _parameters(case):
    return case.callspec.params if hasattr(case, "callspec") else {}


def _values_and_pairs(known, case):
    given = _parameters(case).items()
    values = {(name, repr(value)) for name, value in given if name not in ("engine", "kernel")}
    return values | (set(pairs(case)) - known)


def _backend(case):
    return {surroundings(case)["backend"]}


def surroundings(case):
    usual = {"engine": ENGINES[0], "kernel": KERNELS[0], "backend": "s3"}
    given = _parameters(case).items()
    return usual | {SURROUNDINGS[name]: str(one) for name, one in given if name in SURROUNDINGS}


def pairs(case):
    return list(itertools.combinations(sorted(surroundings(case).items()), 2))
