"""Run records in the state directory, and whether the run behind one still lives.

``runs/SUPERVISOR-RUN.json`` is a record. ``runs/SUPERVISOR.alive`` is locked for as long as that
tfinit or its canary lives, which shows in other containers too.
"""

import dataclasses
import fcntl
import json
import math
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from tfinit.files import read_small, replacing
from tfinit.locks import backends
from tfinit.process import system, tree
from tfinit.process.portable import Place, Process
from tfinit.runs.run import Run

VERSION = 1
HEARTBEAT, SILENCE = 5.0, 30.0

Condition = Literal["live", "orphaned", "dead", "unsure"]


@dataclass
class Record:
    run: Run
    supervisor: Process
    place: Place
    members: list[Process]
    providers: list[Process]
    outlived: bool = False  # the engine was seen alive after its tfinit
    given_up: bool = False  # its tfinit could not settle it, and is done with it


def encode(record: Record) -> bytes:
    run = dataclasses.asdict(record.run)
    run["backend"] = record.run.backend and record.run.backend._asdict()
    document = {"version": VERSION, **vars(record), "run": run, "place": record.place._asdict()}
    return json.dumps(document, indent=1).encode()


def decode(data: bytes) -> Record:
    """Raises ValueError, with a reason that is fit to show."""
    try:
        document = json.loads(data)
        version = document["version"]
        if version == VERSION:
            return _decode(document)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        version = None
    if type(version) is int and version > VERSION:
        raise ValueError(f"it is in format {version}, which needs a newer tfinit")
    raise ValueError("it is torn, or not a run record")


def _decode(document: Any) -> Record:
    def checked(value: Any, kind: Any) -> Any:
        if type(value) is int and isinstance(0.0, kind):
            value = float(value)
        if not isinstance(value, kind) or (isinstance(value, str) and "\0" in value):
            raise TypeError
        if isinstance(value, int | float) and not (math.isfinite(value) and 0 <= value < 2**53):
            raise TypeError
        return value

    def process(pair: Any) -> Process:
        pid, born = (checked(number, int) for number in pair)
        if not 0 < pid < 2**31:
            raise TypeError
        return Process(pid, born)

    given = document["run"]
    plain = (field for field in dataclasses.fields(Run) if field.name not in ("who", "backend"))
    given.setdefault("probe_id", None)
    run = Run(**{field.name: checked(given[field.name], field.type) for field in plain})
    process((run.pid, run.born))
    times = (run.started, run.seen_holding, run.interrupted, run.forced, run.ended)
    if max(filter(None, (*times, run.status)), default=0) >= 2**33 or (run.status or 0) >> 16:
        raise TypeError
    run.who = [checked(who, str) for who in given["who"]]
    if backend := given["backend"]:
        run.backend = backends.address_of(checked(backend["type"], str), backend["settings"])
        marks = {name: checked(it, str) for name, it in backend.get("marks", {}).items()}
        run.backend = run.backend._replace(marks=marks)
    return Record(
        run,
        process(document["supervisor"]),
        Place(*(checked(document["place"][name], str) for name in Place._fields)),
        [process(pair) for pair in document["members"]],
        [process(pair) for pair in document["providers"]],
        checked(document["outlived"], bool),
        checked(document["given_up"], bool),
    )


def load(path: str) -> Record:
    return decode(read_small(path))


def save(path: str, record: Record, durable: bool = True) -> None:
    with replacing(path, 0o644, durable) as file:
        file.write(encode(record))


def listing(state_dir: str, suffix: str = ".json") -> list[str]:
    folder = os.path.join(state_dir, "runs")
    try:
        names = sorted(os.listdir(folder))
    except FileNotFoundError:
        return []
    return [os.path.join(folder, name) for name in names if name.endswith(suffix)]


def note_end(path: str, status: int | None) -> Record:
    """For an engine that outlived its tfinit, by whoever saw it end."""
    record = load(path)
    run = record.run
    if run.ended is None:
        record.outlived = True
        run.ended, run.status = time.time(), status
        run.left_providers = any(map(tree.alive, record.providers))
        save(path, record)
    return record


def in_sight(record: Record) -> bool:
    """Whether its pids mean the same here."""
    there, here = record.place, system.place()
    return (there.boot, there.namespace) == (here.boot, here.namespace)


def condition(path: str, record: Record) -> Condition:
    run, there, here = record.run, record.place, system.place()
    same_kernel, visible = there.boot == here.boot, in_sight(record)
    rebooted = not same_kernel and bool(here.machine) and there.machine == here.machine
    if record.given_up and run.ended is not None:
        return "dead"
    if visible and tree.alive(record.supervisor):
        return "live"
    if visible and tree.alive(Process(run.pid, run.born)):
        return "orphaned"
    sign = _sign_of_life(path)
    if _locked(sign):
        return "orphaned" if visible or record.outlived else "live"
    # A file lock need not reach another kernel, but a modification time does.
    if not same_kernel and not rebooted and _touched_lately(sign):
        return "live"
    # A dead tfinit is not a dead run, unless it was PID 1 and the kernel killed the rest.
    shown = visible or rebooted or record.supervisor.pid == 1 or run.ended is not None
    return "dead" if shown else "unsure"


def tidy(state_dir: str) -> None:
    """Remove what dead supervisors with no record left behind."""
    needed = {_sign_of_life(path) for path in listing(state_dir)}
    for path in listing(state_dir, ".tmp") + listing(state_dir, ".alive"):
        sign = _sign_of_life(path)
        starting = not os.path.exists(sign) and _touched_lately(path)
        if sign not in needed and not starting and not _locked(sign):
            with suppress(OSError):
                os.unlink(path)


def _sign_of_life(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, re.split("[-.]", name.lstrip("."))[0] + ".alive")


def _locked(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def _touched_lately(path: str) -> bool:
    try:
        return time.time() - os.stat(path).st_mtime < SILENCE
    except OSError:
        return False


class Keeper:
    """The records of this supervisor's own runs."""

    def __init__(self, state_dir: str) -> None:
        self.fd: int | None = None
        self._prefix = os.path.join(state_dir, "runs", os.urandom(6).hex())
        self._sign = self._prefix + ".alive"
        me = system.look(os.getpid())
        self._me = me.process if me else Process(os.getpid(), 0)
        self._place = system.place()
        self._written: dict[str, Record] = {}
        self._beat = 0.0

    def path(self, run: Run) -> str:
        return f"{self._prefix}-{run.id}.json"

    def write(self, run: Run, members: set[Process], providers: set[Process]) -> None:
        """Bring a run's record up to date, if it is not."""
        record = Record(
            dataclasses.replace(run), self._me, self._place, sorted(members), sorted(providers)
        )
        if record != self._written.get(run.id):
            self._show_life()
            # Wait for the disk only once a release could rest on it: a lost node tears the rest.
            save(self.path(run), record, durable=run.seen_holding is not None)
            self._written[run.id] = record

    def forget(self, run: Run, keep: bool) -> None:
        """``keep`` its record on disk, if it could not be settled."""
        record = self._written.pop(run.id, None)
        if not keep:
            with suppress(FileNotFoundError, NotADirectoryError):
                os.unlink(self.path(run))
        elif record:
            save(self.path(run), dataclasses.replace(record, given_up=True))

    def beat(self) -> None:
        if self.fd is not None and time.monotonic() > self._beat + HEARTBEAT:
            self._beat = time.monotonic()
            os.utime(self.fd)

    def close(self) -> None:
        if self.fd is not None:  # without it, whatever records remain are judged as a dead one's
            with suppress(OSError):
                os.unlink(self._sign)

    def _show_life(self) -> None:
        if self.fd is not None and os.path.exists(self._sign):
            return
        # Locked before it has its name, so that nobody can find it unlocked.
        with replacing(self._sign, 0o644, durable=False) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            fd = os.dup(file.fileno())
        if self.fd is not None:
            os.close(self.fd)
        self.fd = fd
