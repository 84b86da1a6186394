"""Where a state is, and what the rules need to know about its lock.

This class stands for a backend that tfinit does not know. Each file in ``backends`` subclasses it.
"""

from typing import Any, NamedTuple

VARIABLE_FILES = "var_files"  # this part of a fingerprint leads to a key, and not to a place


class _Stored(NamedTuple):
    type: str
    # None of these is a secret. A name in upper case is an environment variable's.
    settings: dict[str, Any]
    # Facts and salted digests that tell this place from another one with the same settings.
    fingerprint: dict[str, str] = {}


class Backend(_Stored):
    is_known = False
    identity = ""  # the names of the settings that tell one lock from another
    names_holder = True  # or else every holder's lock has the same ID
    shows_holder = True  # or else the only way to see the holder is to try to take the lock
    relocks = False  # a holder that loses the lock takes it again under a new ID
    lapses = False  # a dead run's lock goes by itself after a while
    executes_runs = False  # its server may do a run's work, of which the engine is then a client
    guards_writes = False  # it refuses a write with -lock=false while the lock is held
    has_default_workspace = True  # so TF_WORKSPACE may be set to "default"

    @property
    def keeps_locks(self) -> bool:
        """Whether a lock is known to outlive its engine here."""
        return False

    @property
    def needs_pods_token(self) -> bool:
        """Whether the state can be written only while the run's pod exists."""
        return False

    def address(self, workspace: str, directory: str) -> str:
        """What the state is called in logs and reports, such as ``s3://bucket/key``."""
        return self._url(directory, workspace)

    def may_be(self, other: "Backend") -> bool:
        """Whether the two could have one lock: nothing that both state tells them apart."""
        shared = self.settings.keys() & other.settings.keys() & set(self.identity.split())
        agree = all(self.settings[name] == other.settings[name] for name in shared)
        return self.type == other.type and agree

    def is_same(self, other: "Backend") -> bool:
        ours, theirs = (one.fingerprint | {VARIABLE_FILES: ""} for one in (self, other))
        return (self.type, self.settings, ours) == (other.type, other.settings, theirs)

    def get(self, *names: str) -> str:
        """The first of these settings that is set."""
        return str(next(filter(None, map(self.settings.get, names)), ""))

    def _url(self, *parts: str, scheme: str = "") -> str:
        path = "/".join(filter(None, (one.strip("/") for one in parts)))
        return f"{scheme or self.type}://{path}"
