"""Records in Kubernetes: a Lease for each run, in the pod's namespace. Its name is the record's.

spec.renewTime              the heartbeat
label tfinit/state          a digest of the state's address, by which a start finds what concerns it
label tfinit/kind           run; or warning, once it is settled with its state in doubt
annotation tfinit/record    the record
annotation tfinit/journal   the newest part of its journal
annotation tfinit/claim     who is settling it, and until when
annotation tfinit/refused   how many starts have failed to, and when

A run costs one list, one create, a patch for each step of the evidence, and one delete. In between,
changes gather for two seconds and count as a heartbeat. A large journal is written less often.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from math import inf
from typing import Any
from urllib.parse import urlencode

from tfinit.core import limits, risk, settings
from tfinit.core.liveness import LEASE, LifeFile
from tfinit.core.run import Record, Run
from tfinit.records.backlog import Entry
from tfinit.records.cluster import seconds
from tfinit.records.format import decode, encode
from tfinit.records.lease_api import Conflict, LeaseApi
from tfinit.records.store import Files, Store

STATE, KIND = "tfinit/state", "tfinit/kind"
RECORD, JOURNAL = "tfinit/record", "tfinit/journal"
CLAIM, REFUSED = "tfinit/claim", "tfinit/refused"
PAGE = 200


class Leases(Store):
    """``files`` is for rescued state and import blocks, which no Lease may hold."""

    path, title, is_trusted = settings.LEASES, "the records", False
    pause, poll = limits.KUBERNETES_REQUEST, limits.HEARTBEAT
    patience = limits.REQUEST + limits.DISK_HANG  # a busy server is asked again

    def __init__(
        self, files: Files | None, owner: str = "", state: str | None = None, use: str = "run"
    ) -> None:
        self.files, self.owner = files, owner or os.urandom(6).hex()
        self._state = state  # the only one whose records are listed
        self._is_snapshot = use == "status"  # a Lease is not read again after the listing
        self._api = LeaseApi(beside_run=use == "run")
        self._seen: dict[str, Any] = {}  # each Lease as it was last read
        self._renewed: dict[str, float] = {}  # those that we have made, and when we last wrote
        self._touched: dict[tuple[str, str], float] = {}
        self._claims: dict[str, str] = {}  # our own, as we have written them
        self._listed = False

    def name_for(self, run: Run) -> str:
        return f"tfinit-{self.owner}-{run.key}"

    def show_life(self) -> str:
        return LEASE

    def claim_beat(self, name: str) -> bool:
        return time.monotonic() > self._renewed.get(name, 1e18) + limits.LEASE_HEARTBEAT

    def beat(self, name: str) -> None:
        self._change(name, {})

    def save_journal(self, name: str, journal: bytes) -> None:
        self._change(name, {JOURNAL: journal.decode()})

    def close(self) -> None:
        pass

    def names(self) -> list[str]:
        return self._list("run")

    def backlog(self) -> list[Entry]:
        entries = []
        for name in self.names():
            entries.append(Entry(name, time.time() - self._silence(self._seen[name])))
            with suppress(ValueError):
                count, at = map(int, self._note(name, REFUSED).split())
                entries[-1] = entries[-1]._replace(refusals=max(count, 0), refused=at % 2**33)
        return entries

    def note_refusal(self, name: str) -> None:
        with suppress(OSError, ValueError):
            count = int(self._note(name, REFUSED).partition(" ")[0] or 0)
            self._change(name, {REFUSED: f"{count + 1} {int(time.time())}"})

    def load(self, name: str) -> Record:
        if not self._is_snapshot:
            self._seen[name] = self._api.request("GET", name)
        if self._seen[name]["metadata"].get("labels", {}).get(KIND) != "run":
            raise FileNotFoundError(name)  # somebody has settled it
        return decode(self._note(name, RECORD).encode())

    def save(self, name: str, record: Record) -> None:
        notes = {RECORD: _compact(record)}
        labels = {STATE: label_of(record.run.state_address), KIND: "run"}
        if not self._is_ours(name):
            return self._change(name, notes | {REFUSED: None})
        with suppress(FileNotFoundError):  # somebody who took us for dead has removed it
            if name in self._renewed:
                return self._change(name, notes, labels)
        metadata = {"name": name, "labels": labels, "annotations": notes}
        spec = {"holderIdentity": os.uname().nodename, "renewTime": _stamp()}
        try:
            lease = {"metadata": metadata, "spec": spec}
            self._api.request("POST", "", "fieldManager=tfinit", lease)
            self._renewed[name] = time.monotonic()
        except Conflict:  # it was made by a tfinit that we took over from, or by a lost request
            self._change(name, notes, labels)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._api.request("DELETE", name)
        self._renewed.pop(name, None)
        self._seen.pop(name, None)

    def claim(self, name: str) -> Callable[[], None] | None:
        try:
            self._seen[name] = lease = self._api.request("GET", name)
        except FileNotFoundError:
            self._seen.pop(name, None)  # or it would still be listed as a warning
            raise
        with suppress(ValueError):
            left = float(self._note(name, CLAIM).rpartition(" ")[2]) - self._api.now()
            if 0 < left < 2 * limits.LEASE_CLAIM:
                return None
        if not self._write_claim(name, lease):
            return None

        def give_up() -> None:
            until = float(self._claims.pop(name).rpartition(" ")[2])
            with suppress(OSError):
                if self._api.now() < until - limits.RELEASE:  # later, it may be another's claim
                    self._change(name, {CLAIM: None})

        return give_up

    def renew_claim(self, name: str) -> bool:
        while True:  # a write of our own to the record can come in between
            self._seen[name] = lease = self._api.request("GET", name)
            if self._note(name, CLAIM) != self._claims.get(name):
                return False
            if self._write_claim(name, lease):
                return True

    def _write_claim(self, name: str, lease: Any) -> bool:
        claim = f"{os.uname().nodename} {self._api.now() + limits.LEASE_CLAIM:.0f}"
        metadata = {"annotations": {CLAIM: claim}}
        metadata["resourceVersion"] = lease["metadata"]["resourceVersion"]
        try:
            self._api.request("PATCH", name, "fieldManager=tfinit-settler", {"metadata": metadata})
        except Conflict:
            return False
        self._claims[name] = claim
        return True

    def life_file(self, name: str) -> LifeFile | None:
        lease = self._seen[name]
        beat, silence = (name, str(lease["spec"].get("renewTime"))), self._silence(lease)
        touched = self._touched.setdefault(beat, time.time() - silence)
        return LifeFile(LEASE, None, False, touched, still_for=silence)

    def _replace_with(self, name: str, warning: Record | None) -> None:
        if warning:
            self._change(name, {RECORD: _compact(warning)}, {KIND: "warning"})
            self._renewed.pop(name, None)
        else:
            self.remove(name)

    def warnings(self) -> dict[str, Record]:
        found = {}
        for name in self._list("warning"):
            with suppress(ValueError):
                record = decode(self._note(name, RECORD).encode())
                if risk.is_in_force(record, time.time()):
                    found[name] = record
        return found

    def journal(self, name: str) -> bytes:
        if name not in self._seen:
            self._seen[name] = self._api.request("GET", name)
        return self._note(name, JOURNAL).encode()

    def tidy(self) -> None:
        """Old warnings, of those that were listed."""
        if self.files:
            self.files.tidy()
        for name in self._list("warning") if self._listed else ():
            with suppress(OSError, ValueError):
                if not risk.is_in_force(decode(self._note(name, RECORD).encode()), self._api.now()):
                    self.remove(name)

    def _list(self, kind: str) -> list[str]:
        """One listing serves every question."""
        if not self._listed:
            self._seen |= {lease["metadata"]["name"]: lease for lease in self._pages()}
            self._listed = True
        kinds = {name: one["metadata"].get("labels", {}) for name, one in list(self._seen.items())}
        return sorted(name for name, labels in kinds.items() if labels.get(KIND) == kind)

    def _pages(self) -> Iterator[Any]:
        selector = f"{STATE}={label_of(self._state)}" if self._state else STATE
        query = {"labelSelector": selector} | ({} if self._state else {"limit": str(PAGE)})
        while True:
            page = self._api.request("GET", "", urlencode(query))
            yield from page["items"]
            if not (more := page["metadata"].get("continue")):
                return
            query["continue"] = more

    def _is_ours(self, name: str) -> bool:
        return name.startswith(f"tfinit-{self.owner}-")

    def _note(self, name: str, key: str) -> str:
        return str(self._seen[name]["metadata"].get("annotations", {}).get(key, ""))

    def _change(self, name: str, notes: Any, labels: Any = None) -> None:
        """Every write of the run's own tfinit is a heartbeat too."""
        patch: Any = {"metadata": {"annotations": notes, "labels": labels or {}}}
        manager = "tfinit" if self._is_ours(name) else "tfinit-settler"
        if self._is_ours(name):
            patch["spec"], self._renewed[name] = {"renewTime": _stamp()}, time.monotonic()
        try:
            changed = self._api.request("PATCH", name, f"fieldManager={manager}", patch)
            if name in self._seen:
                self._seen[name] = changed
        except FileNotFoundError:
            if name in self._renewed:
                self._renewed[name] = -inf  # an early heartbeat then makes the Lease again
            raise

    def _silence(self, lease: Any) -> float:
        """Since its last heartbeat by the server's own clock, which counts whole seconds."""
        writes = lease["metadata"].get("managedFields") or []
        stamps = [one.get("time") for one in writes if one.get("manager") == "tfinit"]
        stamps = list(filter(None, stamps)) or [lease["spec"].get("renewTime")]
        last = max(seconds(stamp or lease["metadata"]["creationTimestamp"]) for stamp in stamps)
        return max(0.0, self._api.now() - last - 1)


def label_of(state_address: str | None) -> str:
    return hashlib.sha256(ascii(state_address).encode()).hexdigest()[:32]


def _compact(record: Record) -> str:
    return json.dumps(json.loads(encode(record)), separators=(",", ":"))


def _stamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
