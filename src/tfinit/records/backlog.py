"""Which records a start tries to settle.

A record that could not be settled stays, perhaps for good. It must not cost every start its time,
nor stand in the way of one that can be. So each start that fails on it counts a refusal. After the
first it is due again at once. Then it rests for a minute, and twice as long after each further one,
up to a day. An apply on its own state, and ``tfinit recover``, try it regardless.
"""

from collections.abc import Iterable
from typing import NamedTuple

from tfinit.core import limits

RETRIES_PER_START = 4


class Entry(NamedTuple):
    name: str
    written: float
    refusals: int = 0  # since it was last written
    refused: float = 0.0


def is_due(entry: Entry, now: float) -> bool:
    rest = limits.FIRST_REST * 2 ** min(entry.refusals - 2, 20) if entry.refusals > 1 else 0.0
    return not 0 <= now - entry.refused < min(rest, limits.LONGEST_REST)


def choose(entries: Iterable[Entry], now: float) -> tuple[list[Entry], list[Entry]]:
    """Those that the command waits for, and those to try beside it. The likeliest come first."""
    ordered = sorted(entries, key=lambda entry: (entry.refusals, -entry.written))
    new = [entry for entry in ordered if not entry.refusals]
    due = [entry for entry in ordered if entry.refusals and is_due(entry, now)]
    # A few can be waited for, and one refusal was probably a passing fault. Hundreds were not.
    soon = due if len(due) <= RETRIES_PER_START else [one for one in due if one.refusals == 1]
    if len(soon) > RETRIES_PER_START:
        soon = []
    return new + soon, due[len(soon) : RETRIES_PER_START]
