"""A journal: the steps that a run began and finished, and marks on how far it can be believed.

On disk each entry is a line of JSON, in a file that is only appended to.
"""

import binascii
import json
import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate
from typing import Literal, NamedTuple, get_args

from tfinit.core.address import is_address, split
from tfinit.core.liveness import Signs, source
from tfinit.core.run import Record
from tfinit.core.untracked import Action
from tfinit.journal.imports import names_others
from tfinit.records.store import Store

HEAD = b'{"journal": 1}\n'
PACKED, MOST_UNPACKED = b'{"journal": 1, "packed": "zlib"}\n', 16 << 20  # base64 follows that head
HIDDEN = ""  # in place of an old ID that is not kept

# gap        a line may have been missed
# closed     the output was read to its end
# finished   the engine said that it was done
# disturbed  it spoke of an interrupt, or of a provider that died; or it failed and we saw no error
# cancelled  it spoke of a second interrupt, after which it may save nothing
# elsewhere  it was given a file for its state
# refreshed  it printed the objects that were there before, so any other is new
# old_taint  it replaces a tainted object, so a taint in the state may be older than the run
# server     it said that a server executes the run, so what follows is that server's log
# unbegun    it was interrupted before it began to apply, so a gap hides nothing
Mark = Literal[
    "gap", "closed", "finished", "disturbed", "cancelled", "elsewhere", "refreshed", "old_taint",
    "server", "unbegun",
]  # fmt: skip


class Step(NamedTuple):
    address: str
    action: Action
    done: bool = False
    id: str | None = None  # of what a create made
    old_id: str | None = None  # of the object that was at that address before
    provisioning: bool = False  # so the provider has answered
    began: int | None = None  # when a create that is under way did, in seconds by the wall clock


class Journal(NamedTuple):
    steps: tuple[Step, ...] = ()
    marks: frozenset[Mark] = frozenset()

    @classmethod
    def of(cls, entries: Iterable[Step | Mark]) -> "Journal":
        """A later entry on a step replaces the earlier."""
        steps: dict[tuple[str, str], Step] = {}
        marks: set[Mark] = set()
        for entry in entries:
            if isinstance(entry, Step):
                steps[entry.address, entry.action] = entry
            else:
                marks.add(entry)
        return cls(tuple(steps.values()), frozenset(marks))

    @property
    def is_whole(self) -> bool:
        return "gap" not in self.marks or "unbegun" in self.marks

    def with_gap(self) -> "Journal":
        return self._replace(marks=self.marks | {"gap"})

    def without_values(self) -> "Journal":
        """For any place but its own file, which only its user can read."""
        return self._replace(steps=tuple(map(_without_value, self.steps)))


def _without_value(step: Step) -> Step:
    if not names_others(split(step.address).type):
        return step
    return step._replace(id=None, old_id=step.old_id and HIDDEN)


def encode(entries: Iterable[Step | Mark]) -> bytes:
    short = (one[:-1] if isinstance(one, Step) and not one.began else one for one in entries)
    return "".join(json.dumps(entry) + "\n" for entry in short).encode()


def create(path: str, entries: bytes) -> int:
    """Returns a descriptor to append to. A journal that is cut short shows as torn."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
    if os.write(fd, HEAD + entries) < len(HEAD + entries):
        os.ftruncate(fd, 0)
    return fd


def note_gap(path: str) -> None:
    """If even the gap cannot be written, the journal is removed, so that nobody believes it."""
    with suppress(FileNotFoundError):
        try:
            with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW), "wb") as file:
                file.write(encode(["gap"]))
        except OSError:
            os.unlink(path)


def bounded(journal: Journal, most: int) -> bytes:
    """Within ``most`` bytes. What is under way is kept first, and then what was created last."""
    order = sorted(journal.steps, key=lambda step: (not step.done, step.action == "create"))[::-1]
    lines = [encode([step]) for step in order]
    kept = lines[: sum(size < most for size in accumulate(map(len, lines)))]
    marks = journal.marks if len(kept) == len(lines) else journal.with_gap().marks
    return b"".join([HEAD, *reversed(kept), encode(sorted(marks))])


def packed(journal: Journal, most: int) -> bytes:
    """As ``bounded``, but a long one is kept whole if twice the room is enough, once compressed."""
    whole = HEAD + encode([*journal.steps, *sorted(journal.marks)])
    if most < len(whole) < MOST_UNPACKED:
        data = PACKED + binascii.b2a_base64(zlib.compress(whole))
        if len(data) <= 2 * most:
            return data
    return bounded(journal, most)


def load(store: Store, name: str) -> Journal | None:
    return decode(store.journal(name))


def of_dead_run(store: Store, name: str, record: Record, signs: Signs) -> Journal | None:
    """A journal that was not closed is whole only if the engine died with its reader."""
    journal = load(store, name)
    if not journal or "closed" in journal.marks:
        return journal
    together = record.held_by_init and not record.outlived and source(record, signs) == "record"
    return journal if together else journal.with_gap()


def of_settled_run(store: Store, name: str, record: Record) -> Journal | None:
    """Its run has been compared once, which has shown whether an open journal is whole."""
    journal, known = load(store, name), record.run.untracked
    # A Lease's journal may lag behind what the run's own tfinit knew.
    had_no_gap = store.is_trusted and known and known.complete
    return journal if not journal or "closed" in journal.marks or had_no_gap else journal.with_gap()


def decode(data: bytes) -> Journal | None:
    if data.startswith(PACKED):
        with suppress(ValueError, zlib.error):
            stream = zlib.decompressobj()
            whole = stream.decompress(binascii.a2b_base64(data[len(PACKED) :]), MOST_UNPACKED)
            data = whole if stream.eof else b""
    if not data.startswith(HEAD):
        return None
    return Journal.of(map(_entry, data[len(HEAD) :].splitlines()))


def _entry(line: bytes) -> Step | Mark:
    with suppress(ValueError, TypeError, RecursionError):
        given: Mark = json.loads(line)
        if given in get_args(Mark):
            return given
        step = Step(*json.loads(line))
        has_ids = all(one is None or type(one) is str for one in (step.id, step.old_id))
        has_time = step.began is None or (type(step.began) is int and 0 <= step.began < 2**33)
        if is_address(step.address) and step.action in get_args(Action) and has_ids and has_time:
            return step
    return "gap"
