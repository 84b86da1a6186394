"""The one answer to whether a retry is safe."""

import signal

import pytest

from tfinit import backends
from tfinit.core.address import split
from tfinit.core.risk import risk_of
from tfinit.core.run import Run
from tfinit.journal.compare import as_told_by, untracked_of
from tfinit.journal.entries import Journal, Step
from tfinit.journal.statefile import Saved

S3 = backends.of("s3", {"use_lockfile": True})
RUN = Run(1, 1, "tofu", "apply", 1, True, backend=S3, seen_holding=2, ended=3)
KILLED = {"status": signal.SIGKILL, "unlocked": False}
FAILED = {"status": 1 << 8, "unlocked": True}
STOPPED = FAILED | {"interrupts": 1}
NOT_UNLOCKED = STOPPED | {"unlocked": False}

MADE, BEGUN = Step("a.b", "create", True, "new"), Step("a.b", "create")
REPLACING, PROVISIONING = BEGUN._replace(old_id="old"), BEGUN._replace(provisioning=True)
UPDATED = Step("a.b", "update", True)
NEW, OLD, TAINTED = ({"a.b": Saved(*one)} for one in (["new"], ["old"], ["new", True]))
NO_JOURNAL = UNREAD = None
CLIENT = {"backend": backends.of("cloud", {})}

# Each has how the run ended, its journal, its state, and then the word and whether it blocks.
CASES = {
    "made and lost": (KILLED, [MADE], {}, "uncertain", True),
    "made and saved": (KILLED, [MADE], NEW, "uncertain", False),
    "a lost replacement": (KILLED, [MADE._replace(old_id="old")], OLD, "uncertain", True),
    "cut off": (STOPPED, [BEGUN], {}, "uncertain", True),
    "cut off, with the state unread": (STOPPED, [BEGUN], UNREAD, "uncertain", True),
    "cut off beside the old object": (STOPPED, [REPLACING], OLD, "uncertain", True),
    "cut off beside an object of unknown age": (STOPPED, [BEGUN], OLD, "uncertain", True),
    "cut off and imported since": (STOPPED, [BEGUN, "refreshed"], NEW, "saved", False),
    "cut off and tainted": (STOPPED, [BEGUN], TAINTED, "saved", False),
    "cut off by a provider's death": (FAILED, [BEGUN, "disturbed"], {}, "uncertain", True),
    "failed by itself": (FAILED, [BEGUN], UNREAD, "saved", False),
    "a secret that was replaced before a failure": (
        *(FAILED, [MADE._replace(id=None, old_id="")], OLD, "saved", False),
    ),
    "untainted in its provisioner": (KILLED, [PROVISIONING, "refreshed"], NEW, "uncertain", True),
    "at two addresses": (KILLED, [UPDATED], OLD | {"a.c": Saved("old")}, "uncertain", True),
    "an update": (KILLED, [UPDATED._replace(done=False)], OLD, "uncertain", False),
    "a delete": (KILLED, [Step("a.b", "delete")], UNREAD, "uncertain", False),
    "a failed upload": (FAILED | {"unsaved": "file"}, [], {}, "errored", True),
    "killed with no journal": (KILLED, NO_JOURNAL, UNREAD, "uncertain", True),
    "killed with a gap": (KILLED, ["gap"], {}, "uncertain", True),
    "unseen, before its record knew of its work": (
        *({"backend": backends.of("local", {}), "seen_holding": None, "ended": None}, ["gap"]),
        *(UNREAD, "unknown", True),
    ),
    "killed, with the state unread": (KILLED, [MADE], UNREAD, "uncertain", True),
    "stopped with no journal": (STOPPED, NO_JOURNAL, UNREAD, "uncertain", False),
    "stopped with a gap": (STOPPED, ["gap"], {}, "uncertain", True),
    "failed by itself with a gap": (FAILED, ["gap"], {}, "unknown", False),
    "failed with no journal": (FAILED, NO_JOURNAL, UNREAD, "unknown", False),
    "only an exit status": (NOT_UNLOCKED, NO_JOURNAL, UNREAD, "uncertain", True),
    "an exit status, and nothing uploaded": (NOT_UNLOCKED, [MADE], {}, "uncertain", True),
    "interrupted twice": (STOPPED | {"interrupts": 2}, NO_JOURNAL, UNREAD, "uncertain", True),
    "a killed plan": (KILLED | {"operation": "plan"}, NO_JOURNAL, UNREAD, "saved", False),
    "a killed destroy": (KILLED | {"operation": "destroy"}, NO_JOURNAL, UNREAD, "uncertain", False),
    "a killed refresh": (KILLED | {"adds_nothing": True}, NO_JOURNAL, UNREAD, "uncertain", False),
    "a success with a gap": ({"status": 0}, ["gap"], UNREAD, "saved", False),
    "a server's run": (KILLED | CLIENT, ["server", MADE], {}, "unknown", False),
    "a client that exits 0 at an interrupt that tfinit missed": (
        *(CLIENT | {"status": 0}, ["server", "disturbed"], UNREAD, "unknown", False),
    ),
    "a server's success": (CLIENT | {"status": 0}, ["server"], UNREAD, "saved", False),
    "perhaps a server's run": (KILLED | CLIENT, NO_JOURNAL, UNREAD, "unknown", False),
    "local execution, by its journal": (KILLED | CLIENT, [MADE], {}, "uncertain", True),
    "local execution, by its providers": (
        *(KILLED | CLIENT | {"seen_on": "here"}, NO_JOURNAL, UNREAD, "uncertain", True),
    ),
    "a server's words on another backend": (KILLED, ["server", MADE], {}, "uncertain", True),
    "a killed init": (KILLED | {"operation": "init"}, NO_JOURNAL, UNREAD, "uncertain", False),
    "a failed init": (FAILED | {"operation": "init"}, NO_JOURNAL, UNREAD, "saved", False),
    "accepted": (KILLED | {"overruled": True}, [MADE], {}, "uncertain", False),
}


@pytest.mark.parametrize(("end", "entries", "state", "word", "blocks"), CASES.values(), ids=CASES)
def test_the_word_and_the_block(end, entries, state, word, blocks):
    run = RUN._replace(**end)
    if entries is not NO_JOURNAL:
        objects = state and {split(at): saved for at, saved in state.items()}
        run = as_told_by(run, journal := Journal.of([*entries, "closed"]))
        run = run._replace(untracked=untracked_of(run, journal, objects))
    assert (risk_of(run).state, risk_of(run).blocks_retry) == (word, blocks)
