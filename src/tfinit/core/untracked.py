"""The resources that a run has put at risk. ``journal/compare.py`` finds them."""

from typing import Any, Literal, NamedTuple

Action = Literal["create", "update", "delete"]
Unread = Literal["time", "memory"]  # what ran out while a state was being read

SHORT_LIST = 10  # the log names this many, and a file names them all
MOST_TEXT = 64 << 10  # so that a verdict fits into a record, and into one message


class Created(NamedTuple):
    address: str
    id: str | None


class InFlight(NamedTuple):
    address: str
    action: Action


class Replaced(NamedTuple):
    """The state has another object at its address."""

    address: str
    id: str | None
    # "unknown": nothing shows that the state's object is the one that was replaced.
    old: Literal["destroyed", "exists", "unknown"]


class Named(NamedTuple):
    """The state has it. Its ID is left out, since one that is read from there may be a secret."""

    address: str


class Doubled(NamedTuple):
    """The state has one object at two addresses, and deletes it when one of them goes."""

    address: str
    other: str


# The lists of ``Untracked``. What blocks a retry and has no import block comes first.
KINDS = ("in_flight", "doubled", "unprovisioned", "replaced", "created", "tainted")


class Untracked(NamedTuple):
    created: tuple[Created, ...] = ()
    in_flight: tuple[InFlight, ...] = ()
    replaced: tuple[Replaced, ...] = ()
    tainted: tuple[Named, ...] = ()  # their creates were cut off, but the state has them
    unprovisioned: tuple[Named, ...] = ()  # saved as whole, though a provisioner was cut off
    doubled: tuple[Doubled, ...] = ()
    imports: str | None = None  # the file that names them all
    has_blocks: bool = False  # that file has import blocks
    compared: bool = True  # or the state was not read, and may have some of them
    unread: Unread | None = None
    complete: bool = True  # the journal has no gap
    were_absent: bool = False  # the state was seen with nothing where a create was cut off
    omitted: int = 0  # these are only in that file

    @property
    def total(self) -> int:
        return sum(len(getattr(self, kind)) for kind in KINDS) + self.omitted

    @property
    def harms_retry(self) -> bool:
        """Whether the next apply would duplicate, delete or skip something."""
        cut_off = any(step.action == "create" for step in self.in_flight)
        return bool(cut_off or self.created or self.replaced or self.unprovisioned or self.doubled)

    def bounded(self, most: int = MOST_TEXT) -> "Untracked":
        """Within ``most`` bytes. What harms a retry is the last to be left out."""
        creates = [step for step in self.in_flight if step.action == "create"]
        entries = [("in_flight", step) for step in creates]
        entries += [(kind, one) for kind in KINDS[1:] for one in getattr(self, kind)]
        entries += [("in_flight", step) for step in self.in_flight if step.action != "create"]
        kept, size = dict[str, Any](dict.fromkeys(KINDS, ())), 0
        for kind, entry in entries:
            if (size := size + len(ascii(entry)) + 16) < most or not any(kept.values()):
                kept[kind] += (entry,)
        return self._replace(**kept, omitted=self.total - sum(map(len, kept.values())))
