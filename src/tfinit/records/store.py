"""What tfinit needs of a place that keeps records. Each call may hang, so none runs on the loop."""

import os
import time
from collections.abc import Callable
from typing import Literal, Protocol

from tfinit.core import limits
from tfinit.core.liveness import LifeFile
from tfinit.core.risk import risk_of
from tfinit.core.run import Record, Run
from tfinit.records.backlog import Entry
from tfinit.system.posix import attempt

Use = Literal["run", "recover", "status"]


class Files(Protocol):
    def rescued_path(self, run: Run) -> str: ...
    def rescue(self, run: Run, source: str) -> str: ...
    def keep_imports(self, run: Run, text: str) -> str: ...
    def back_up(self, run: Run, serial: int, state: bytes) -> str: ...
    def note_repaired(self, run: Run) -> None: ...
    def was_repaired(self, run_id: str) -> bool: ...
    def tidy(self) -> None: ...


class Store(Protocol):
    """Failures are OSError, and ValueError for a record that cannot be understood."""

    path: str  # of the directory, or ``LEASES``
    title: str = "the state directory"
    owner: str  # the name under which this tfinit writes
    fd: int | None = None  # of our life file
    files: Files | None  # where rescued state and import blocks go
    is_trusted: bool  # whoever can write a record may use our credentials anyway
    pause: float  # between two writes of one record, unless somebody waits for the second
    poll: float  # between two looks at one
    patience: float = limits.DISK_HANG  # how long a start waits for it to answer

    # Our own records

    def name_for(self, run: Run) -> str: ...

    def show_life(self) -> str:
        """Returns the life file's identity."""

    def claim_beat(self, name: str) -> bool:
        """Whether the caller is to make the next heartbeat now. This one runs on the loop."""

    def beat(self, name: str) -> None: ...
    def close(self) -> None: ...

    # Anybody's records

    def complaint(self) -> tuple[str, bool]:
        """Why it may be the wrong place, if it may, and whether it exists."""
        return "", True

    def mark_as_used(self) -> None:
        return None

    def names(self) -> list[str]: ...

    def backlog(self) -> list[Entry]:
        """It reads no record, so it is cheap even for thousands."""

    def note_refusal(self, name: str) -> None:
        """Call it when a start has failed to settle that record."""

    def load(self, name: str) -> Record: ...
    def save(self, name: str, record: Record) -> None: ...
    def remove(self, name: str) -> None: ...

    def claim(self, name: str) -> Callable[[], None] | None:
        """The sole right to settle a record, and how to give it up. None if somebody has it."""

    def renew_claim(self, name: str) -> bool:
        """Call it now and then in a long piece of work. False if the claim is ours no more."""
        return True

    def life_file(self, name: str) -> LifeFile | None:
        """That of the tfinit which wrote the record."""

    def _replace_with(self, name: str, warning: Record | None) -> None:
        """Remove a record, and keep this warning in its place."""

    def warnings(self) -> dict[str, Record]: ...

    def journal(self, name: str) -> bytes:
        """That of the record's run. It is empty if there is none."""

    def tidy(self) -> None: ...

    def reload(self, name: str) -> Record | None:
        """A record or a warning as it is now, once we have claimed it."""
        try:
            return self.warnings().get(name) or self.load(name)
        except FileNotFoundError:
            return None

    def retire(self, name: str, record: Record) -> None:
        """Remove a settled record. If its state is in doubt, a warning takes its place."""
        warns = risk_of(record.run).in_doubt and not record.accepted
        self._replace_with(name, record._replace(released=time.time()) if warns else None)
        self.drop_rescued(record)

    def drop_rescued(self, record: Record) -> None:
        """It holds secrets, so it goes once it has been pushed, or a person has given it up."""
        is_unpushed = record.run.unsaved or (record.run.repair and not record.run.repair.pushed)
        if self.files and (record.accepted or not is_unpushed):
            attempt(os.unlink, self.files.rescued_path(record.run))
