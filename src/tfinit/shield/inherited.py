"""How settings get from a tfinit to the tfinits below it, such as the shield's.

The command's environment has to stay as it was, and the tfinit above may be too busy to answer. So
each tfinit leaves a small file that is named after its process. One that starts reads the file of
its nearest ancestor that has one, before it starts anything. The file holds no secret, but:

    TFINIT_NAME      the value of an option, spelled as its variable would be
    was TFINIT_NAME  a checksum of that variable, by which we see whether a script has changed it
    saw NAME         a variable that is no option's, of which it has warned if there was cause
    strictest        the strictest --unlock of that tfinit and those above it
    watches          it has no shield, and keeps no journal
    deaf             it drops SIGTERM
    user, mounts     where it runs, since its paths may mean nothing elsewhere
    HOME and others  the variables that say where the default state directory is
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from tfinit.core import options
from tfinit.core.hints import Any
from tfinit.core.process import Process
from tfinit.core.settings import POLICIES, Policy, bare
from tfinit.system import attempt, host, log, tree

PASSED_DOWN = """grace reserve finish engine unlock no_early_probe assume_dead_after records
    state_dir plugin_cache log_format verbose quiet"""
_PATHS = ("state_dir", "plugin_cache")
HOME = ("HOME", "XDG_STATE_HOME", "TMPDIR")
_CAUTIOUSLY = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # anybody may write to those folders


class Above:
    """What the nearest tfinit above us has left. It is all empty if there is none."""

    def __init__(self, environ: Mapping[str, str], pid: int | None = None) -> None:
        """With ``pid``, it is as if that process were our parent."""
        self._environ, self._left = environ, dict[str, str]()
        with log.contained("read the settings of the tfinit above"):
            self._left = _read(pid or os.getppid())
        has_our_mounts = self._left.get("mounts") == host.mounts_of(os.getpid())
        self.is_known, self.only_watches = "user" in self._left, "watches" in self._left
        self.drops_sigterm = "deaf" in self._left
        self.strictest: Policy = options.POLICY.parse(self._left.get("strictest", "own"))
        # A script may give each run a new HOME, and they must still find each other's records.
        is_at_home = has_our_mounts and self._left.get("user") == str(os.getuid())
        source = self._left if is_at_home else environ
        self.home = {name: source[name] for name in HOME if name in source}
        names = [name for name in PASSED_DOWN.split() if has_our_mounts or name not in _PATHS]
        variables = [options.variable_of(name) for name in names]
        kept = [one for one in variables if not bare(environ.get(one, "")) or self.had(one)]
        kept.append("TFINIT_NO_EARLY_PROBE")  # a script cannot switch that off
        self.options = options.from_variables({one: self._left.get(one, "") for one in kept})

    def had(self, variable: str) -> bool:
        """Whether that variable, which is set here, had the same value there."""
        return self._left.get(f"was {variable}") == _checksum(self._environ[variable])

    def saw(self, suspect: str) -> bool:
        return f"saw {suspect}" in self._left

    def extended(
        self, given: Mapping[str, Any], suspects: list[str], strictest: Policy
    ) -> dict[str, str]:
        """What we leave in our turn."""
        values = {name: given[name] for name in PASSED_DOWN.split() if name in given}
        ours = {options.variable_of(name): _spelled(value) for name, value in values.items()}
        variables = filter(self._environ.get, (option.variable or "" for option in options.ALL))
        ours |= {f"was {one}": _checksum(self._environ[one]) for one in variables}
        ours |= {f"saw {name}": "" for name in suspects}
        where = {"user": str(os.getuid()), "mounts": host.mounts_of(os.getpid())}
        return ours | where | self.home | {"strictest": strictest}


@contextmanager
def left_for_those_below(entries: Mapping[str, str]) -> Iterator[None]:
    with ExitStack() as cleanup:
        with log.contained("pass the settings down"):
            _write(entries, cleanup)
        yield


def _write(entries: Mapping[str, str], cleanup: ExitStack) -> None:
    data = os.fsencode("\0".join(f"{name}={value}" for name, value in entries.items()))
    for path in _paths(me.process) if (me := host.look(os.getpid())) else ():
        with suppress(OSError), open(path, "xb", buffering=0) as file:
            cleanup.callback(attempt, os.unlink, path)
            os.fchmod(file.fileno(), 0o644)  # the command may change to another user
            if file.write(data) == len(data):
                return


def _read(parent: int) -> dict[str, str]:
    ours, unread, pid = host.mounts_of(os.getpid()), None, os.getpid()
    for info in tree.ancestors(parent):
        pid = info.process.pid
        root = "" if host.mounts_of(pid) in ("", ours) else f"/proc/{pid}/root"
        for path in _paths(info.process, is_likely=info.name == "tfinit"):
            with suppress(OSError), open(os.open(root + path, _CAUTIOUSLY), "rb") as file:
                launch, text = host.launch(pid), os.fsdecode(file.read(1 << 16))
                left = dict(one.partition("=")[::2] for one in text.split("\0"))
                is_its_own = launch and os.fstat(file.fileno()).st_uid in (0, launch.uid)
                if is_its_own and left.get("strictest") in POLICIES:  # that is the last entry
                    return left
        unread = unread or (pid if info.name == "tfinit" else None)
    if unread:
        line = f"the options of the tfinit above (pid {unread}) are lost, so no lock is released"
        log.warning("setting_ignored", f"{line}; give both a writable /dev/shm or /tmp")
        return {"strictest": "never"}
    return _where_pid_1_keeps_records() if pid != 1 else {}


def _where_pid_1_keeps_records() -> dict[str, str]:
    """For a tfinit that `exec` has started in a container, whose retry will look there."""
    init = host.look(1)
    left = _read(1) if init and init.name == "tfinit" else {}
    if left.get("mounts") != host.mounts_of(os.getpid()):
        return {}
    wanted = ("TFINIT_STATE_DIR", "TFINIT_RECORDS", "mounts")
    return {name: value for name, value in left.items() if name.endswith(wanted)}


def _paths(process: Process, is_likely: bool = True) -> list[str]:
    """TMPDIR may be on a volume that hangs, so it comes last, and only for a likely tfinit."""
    name = f".tfinit-{_checksum(host.address('') or '')}-{process.pid}-{process.born}"
    places = ["/dev/shm", "/tmp", *(["/var/tmp", os.environ.get("TMPDIR", "")] * is_likely)]
    return [os.path.join(place, name) for place in places if os.path.isabs(place)]


def _spelled(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(value)
    return f"{value:f}" if isinstance(value, float) else str(value)


def _checksum(text: str) -> str:
    return str(int.from_bytes(os.fsencode(text)) % 4294967291)  # the largest prime of 32 bits
