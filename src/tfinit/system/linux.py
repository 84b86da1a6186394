"""The host on Linux: /proc, signalfd, pidfd and prctl.

psutil reads /proc too, but all of this is on the path of a launch or of a signal, where importing
it would cost as much as the launch does.
"""

import _ctypes  # `ctypes` itself would add a twentieth to a launch
import errno
import fcntl
import os
import resource
import select
import signal
import struct
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from math import inf

from tfinit.core import limits
from tfinit.core.events import Signal
from tfinit.core.hints import Any
from tfinit.core.process import HOST_PIDS, Launch, Place, Process, ProcessInfo
from tfinit.system.interface import Host, Use
from tfinit.system.posix import FROM_TERMINAL, attempt, if_spare, is_ready

_C: Any = _ctypes

PR_SET_PDEATHSIG, PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 1, 15, 36
SI_KERNEL = 0x80
FROM_OUR_WRITES = (signal.SIGPIPE, signal.SIGXFSZ)  # those are not for the command
SIGINFO = struct.Struct("IiiI112x")  # signal, errno, code, sender
PF_FORKNOEXEC = 0x40
SYS_PIDFD_OPEN = 434
PIDFD_GET_INFO, PIDFD_INFO_EXIT = 0xC040FF0B, 8
RLIMIT_LOCKS = 10
TCP_OPEN, TCP_LISTEN, UNIX_LISTEN = b"01", b"0A", b"00010000"
CROWD = 256
LOCAL_FILESYSTEMS = ["ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"]
# By the controllers of a line in /proc/self/cgroup: the root, limit, use, and prefix in `stat`.
MEMORY_FILES = {
    "": ("/sys/fs/cgroup", "max", "current", b""),
    "memory": ("/sys/fs/cgroup/memory", "limit_in_bytes", "usage_in_bytes", b"total_"),
}
_CALLS = {"x86_64": (b"0", b"1"), "aarch64": (b"63", b"64")}
READ_CALL, WRITE_CALL = _CALLS.get(os.uname().machine, (None, None))

# Fields of /proc/PID/stat, counted from the one after the name.
STATE, PARENT, FLAGS, CPU, THREADS, START = 0, 1, 6, 11, 17, 19
ARGS_BEGIN, ARGS_END, ENV_END, EXIT_CODE = 45, 46, 48, 49


def libc(name: str, *arguments: int | bytes) -> int:
    return int(_C.call_function(_C.dlsym(_C.dlopen(None), name), arguments))


def _read(path: str) -> bytes:
    """Empty if the file is gone or not ours to read."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read()
    return b""


def _link(path: str) -> str:
    return attempt(os.readlink, path) or ""


def _list(path: str) -> list[str]:
    return attempt(os.listdir, path) or []


def _stat(pid: int) -> tuple[bytes, list[bytes]]:
    head, _, fields = _read(f"/proc/{pid}/stat").rpartition(b") ")
    return head.partition(b"(")[2], fields.split()


def _status(pid: int) -> dict[bytes, bytes]:
    lines = _read(f"/proc/{pid}/status").splitlines()
    return {name: value.strip() for name, _, value in (line.partition(b":") for line in lines)}


def _environ(data: bytes) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in os.fsdecode(data).split("\0"))
    return {name: value for name, equals, value in pairs if name and equals}


def _children(pid: int) -> list[int]:
    tasks = f"/proc/{pid}/task"
    pids = [int(pid) for task in _list(tasks) for pid in _read(f"{tasks}/{task}/children").split()]
    # Such a crowd is mostly zombies, and reading one's /proc entry doubles the cost of reaping it.
    return pids if len(pids) < CROWD else [pid for pid in pids if not _has_ended(pid)]


def _thread_states(pid: int) -> Iterator[bytes]:
    for task in _list(f"/proc/{pid}/task"):
        yield _read(f"/proc/{pid}/task/{task}/stat").rpartition(b") ")[2][:1]


def _calls(pid: int) -> list[list[bytes]]:
    """The call that each thread is in, and its first argument."""
    tasks = f"/proc/{pid}/task"
    return [_read(f"{tasks}/{task}/syscall").split()[:2] for task in _list(tasks)]


def is_gvisor() -> bool:
    """Linux tells a process where its own environment ends, and gVisor does not."""
    return _stat(os.getpid())[1][ENV_END : ENV_END + 1] == [b"0"]


def _pidfd(pid: int) -> int | None:
    # A Python that was built against old headers has no os.pidfd_open.
    return fd if (fd := libc("syscall", SYS_PIDFD_OPEN, pid, 0)) >= 0 else None


def _has_ended(pid: int) -> bool:
    if (fd := _pidfd(pid)) is None:
        return False
    ended = is_ready(fd, select.POLLIN)
    os.close(fd)
    return ended


class Linux(Host):
    knows_keyboard = True
    _signals_at_once = 16

    def __init__(self) -> None:
        # A /proc from another PID namespace would have us signal the wrong processes.
        self.sees_processes = _link("/proc/self") == str(os.getpid())
        self._lists_children = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
        self._load: int | None = None

    def own_environ(self) -> dict[str, str]:
        # Python may add LC_CTYPE to its own copy of the environment. The kernel's copy cannot
        # take its place, because the C library cuts up GLIBC_TUNABLES there.
        environ, first = dict(os.environ), _environ(_read("/proc/self/environ"))
        if "LC_CTYPE" in first:
            environ["LC_CTYPE"] = first["LC_CTYPE"]
        elif first or list(environ) == ["LC_CTYPE"]:
            environ.pop("LC_CTYPE", None)
        return environ

    def adopt_orphans(self) -> None:
        libc("prctl", PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def signal_on_parent_death(self, number: int) -> bool:
        return libc("prctl", PR_SET_PDEATHSIG, int(number), 0, 0, 0) == 0

    def retitle(self, title: str) -> None:
        text = os.fsencode(title)
        libc("prctl", PR_SET_NAME, text.partition(b" ")[0], 0, 0, 0)
        fields = _stat(os.getpid())[1]
        begin, end = int(fields[ARGS_BEGIN]), int(fields[ARGS_END])
        if begin and end > begin:
            address = type("Pointer", (_C._SimpleCData,), {"_type_": "P"})(begin)
            padded = text[: end - begin - 1].ljust(end - begin, b"\0")
            _C.call_function(_C._memmove_addr, (address, padded, end - begin))

    def open_signals(self) -> int:
        # Python's sigtimedwait invents a signal if it is stopped and continued past its timeout.
        if (fd := libc("signalfd", -1, b"\xff" * 128, os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
            raise OSError("signalfd failed")
        return fd

    def read_signals(self, fd: int) -> list[Signal]:
        data = attempt(os.read, fd, SIGINFO.size * self._signals_at_once) or b""
        return [
            Signal(number, code == SI_KERNEL and number in FROM_TERMINAL, sender != 0)
            for number, _, code, sender in SIGINFO.iter_unpack(data)
            if number not in FROM_OUR_WRITES or sender != os.getpid()
        ]

    def place(self) -> Place:
        # Clones of an image share a machine ID, and pods share host names; few share both.
        machine = _read("/etc/machine-id").decode().strip()
        boot = _read("/proc/sys/kernel/random/boot_id").decode().strip()
        name = machine and f"{os.uname().nodename}/{machine[:12]}"
        return Place(name, boot, _link("/proc/self/ns/pid"))

    def booted(self) -> float:
        # If we lose the CPU between the two clocks, the result is too early by that much.
        return max(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) for _ in range(2))

    def spare_memory(self) -> float:
        available = _read("/proc/meminfo").partition(b"MemAvailable:")[2].split()[:1]
        spare = int(available[0]) * 1024 if available else inf
        for line in os.fsdecode(_read("/proc/self/cgroup")).splitlines():
            _, controllers, path = line.split(":", 2)
            while controllers in MEMORY_FILES:  # a limit on any group above ours counts too
                root, limit_in, used_in, prefix = MEMORY_FILES[controllers]
                names = limit_in, used_in, "stat"
                limit, used, stat = (_read(f"{root}{path}/memory.{one}").split() for one in names)
                if limit and used and limit[0].isdigit():
                    # The kernel drops the page cache before it kills, however lately it was used.
                    sizes = dict(zip(stat[::2], stat[1::2], strict=False))
                    cache = (sizes.get(prefix + it, 0) for it in (b"inactive_file", b"active_file"))
                    spare = min(spare, int(limit[0]) - int(used[0]) + sum(map(int, cache)))
                if path == (path := os.path.dirname(path)):
                    break
        return spare

    def usage(self, pid: int) -> tuple[float, int]:
        ticks, pages = _stat(pid)[1][CPU : CPU + 2], _read(f"/proc/{pid}/statm").split()
        private = int(pages[1]) - int(pages[2]) if pages else 0
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), private * resource.getpagesize()

    def shares_locks(self, fd: int) -> bool:
        from tfinit.system import mounts

        number = _read(f"/proc/self/fdinfo/{fd}").decode().partition("mnt_id:")[2].split()[:1]
        return any(one.kind in LOCAL_FILESYSTEMS for one in mounts.listed() if [one.id] == number)

    def _zombie(self, pid: int) -> Process | None:
        fields = _stat(pid)[1]
        dead = fields and fields[STATE] in b"ZX" and self.sees_processes
        return Process(pid, int(fields[START])) if dead else None

    def _has_threads(self, pid: int) -> bool:
        return _stat(pid)[1][THREADS : THREADS + 1] not in ([], [b"0"], [b"1"])

    def open_executable(self, pid: int) -> int | None:
        return if_spare(attempt(os.open, f"/proc/{pid}/exe", os.O_PATH))

    def pids(self) -> list[int]:
        return [int(name) for name in _list("/proc") if name.isdigit()]

    def forks(self) -> object:
        with suppress(OSError, ValueError, IndexError):
            if self._load is None:
                self._load = os.open("/proc/loadavg", os.O_RDONLY)
            return int(os.pread(self._load, 128, 0).split()[-1]) or None  # the newest pid
        return None

    def child_finder(self) -> Callable[[int], Collection[int]]:
        if not self.sees_processes:
            return lambda pid: ()
        return _children if self._lists_children else super().child_finder()

    def parent_of(self, pid: int) -> int | None:
        return int(fields[PARENT]) if (fields := _stat(pid)[1]) else None

    def look(self, pid: int) -> ProcessInfo | None:
        name, fields = _stat(pid)
        if not fields or fields[STATE] in b"ZX" or not self.sees_processes:
            return None
        executable = "" if self._has_only_forked(pid, fields) else self.program(pid)
        process = Process(pid, int(fields[START]))
        return ProcessInfo(process, int(fields[PARENT]), os.fsdecode(name), executable)

    def program(self, pid: int) -> str:
        executable = _link(f"/proc/{pid}/exe").removesuffix(" (deleted)")
        # Another user's process shows only its command line.
        return executable or os.fsdecode(_read(f"/proc/{pid}/cmdline").split(b"\0")[0])

    def launch(self, pid: int) -> Launch | None:
        argv = os.fsdecode(_read(f"/proc/{pid}/cmdline")).split("\0")[:-1]
        fields, uids = _stat(pid)[1], _status(pid).get(b"Uid")
        if not argv or not fields or not uids:
            return None
        if not _link(f"/proc/{pid}/cwd"):
            return Launch(argv, None, int(uids.split()[0]))
        if self._is_executing(fields):
            return None
        return Launch(argv, _environ(_read(f"/proc/{pid}/environ")), int(uids.split()[0]))

    def _is_executing(self, fields: list[bytes]) -> bool:
        return fields[ENV_END] == b"0"  # exec has not yet set where the environment ends

    def _has_only_forked(self, pid: int, fields: list[bytes]) -> bool:
        return bool(int(fields[FLAGS]) & PF_FORKNOEXEC)

    def directory(self, pid: int) -> str | None:
        return _link(f"/proc/{pid}/cwd").removesuffix(" (deleted)") or None

    def started_at(self, process: Process) -> float:
        return self.booted() + process.born / os.sysconf("SC_CLK_TCK")

    def started_by(self, process: Process) -> float:
        return min(time.time(), self.started_at(process._replace(born=process.born + 1)))

    def reacts_to(self, pid: int, number: int) -> str | None:
        status = _status(pid)
        for field, reaction in ((b"SigCgt", "catch"), (b"SigIgn", "ignore")):
            if int(status.get(field, b"0"), 16) >> (number - 1) & 1:
                return reaction
        return "default" if b"SigCgt" in status else None

    def has_pending(self, pid: int, number: int) -> bool:
        return bool(int(_status(pid).get(b"ShdPnd", b"0"), 16) >> (number - 1) & 1)

    def is_provisioner(self, engine: int, child: int) -> bool:
        # local-exec gives its child one pipe for both outputs, and keeps the writing end open
        # itself. For a credential helper the engine keeps only the reading end.
        pipe = _link(f"/proc/{child}/fd/1")
        if not pipe.startswith("pipe:") or pipe != _link(f"/proc/{child}/fd/2"):
            return False
        fds = f"/proc/{engine}/fd"
        ends = [fd for fd in _list(fds) if _link(f"{fds}/{fd}") == pipe]
        return len(ends) == 2 and all(int(fd) > 2 for fd in ends)

    def is_prompting(self, pid: int) -> bool:
        return [READ_CALL, b"0x0"] in _calls(pid)

    def is_writing(self, pid: int) -> bool | None:
        if not any(calls := _calls(pid)):
            return None
        return [WRITE_CALL, b"0x1"] in calls or [WRITE_CALL, b"0x2"] in calls

    def is_stopped(self, pid: int) -> bool:
        return all(state in b"TtZX" for state in _thread_states(pid))

    def is_idle(self, pid: int) -> bool:
        return all(state not in (b"R", b"D") for state in _thread_states(pid))

    def descriptors(self, pid: int) -> dict[int, str]:
        return {int(fd): _link(f"/proc/{pid}/fd/{fd}") for fd in _list(f"/proc/{pid}/fd")}

    def open_flags(self, pid: int, fd: int) -> int | None:
        words = _read(f"/proc/{pid}/fdinfo/{fd}").partition(b"flags:")[2].split()
        return int(words[0], 8) if words else None

    def listeners(self, pid: int) -> dict[str, Use]:
        def rows(table: str) -> list[list[bytes]]:
            return [line.split() for line in _read(f"/proc/{pid}/net/{table}").splitlines()[1:]]

        tcp, uses = rows("tcp") + rows("tcp6"), dict[bytes, Use]()
        for near, far, state in (row[1:4] for row in tcp if row[1][:-4] == row[2][:-4]):
            # Either end of a connection stays listed for a minute after it was closed.
            for port in (near[-4:], far[-4:]) if state != TCP_LISTEN else ():
                uses[port] = "now" if state == TCP_OPEN else uses.get(port, "lately")
        found = {row[9]: uses.get(row[1][-4:], "never") for row in tcp if row[3] == TCP_LISTEN}
        found |= {row[6]: "now" for row in rows("unix") if row[3:4] == [UNIX_LISTEN]}
        return {f"socket:[{inode.decode()}]": use for inode, use in found.items()}

    def open_process(self, process: Process) -> int | None:
        if (fd := if_spare(_pidfd(process.pid))) is None:
            return None
        fields = _stat(process.pid)[1]
        if fields and int(fields[START]) != process.born:
            os.close(fd)
            return None
        return fd

    def exit_status(self, process: Process, fd: int | None) -> int | None:
        fields = _stat(process.pid)[1]
        if fields and int(fields[START]) == process.born and fields[STATE] == b"Z":
            # The field reads 0 for a process that we may not inspect.
            uids = _status(process.pid).get(b"Uid", b"").split()
            if int(fields[EXIT_CODE]) or uids[:1] == [b"%d" % os.getuid()]:
                return int(fields[EXIT_CODE])
        if fd is None:
            return None
        # Linux 6.15 and later keep the status once the parent has collected it.
        for seconds in (0, limits.POLL):
            is_ready(fd, select.POLLHUP, seconds)
            info = bytearray(struct.pack("Q56x", PIDFD_INFO_EXIT))
            with suppress(OSError):
                fcntl.ioctl(fd, PIDFD_GET_INFO, info)
                known, status = struct.unpack("Q52xi", info)
                if known & PIDFD_INFO_EXIT:
                    return int(status)
        return None

    def in_container(self) -> bool:
        return _link("/proc/self/ns/pid") not in ("", HOST_PIDS)

    def mounts_of(self, pid: int) -> str:
        return _link(f"/proc/{pid}/ns/mnt")

    def descriptor_path(self, pid: int, fd: int) -> str | None:
        return f"/proc/{pid}/fd/{fd}" if self.sees_processes else None

    # The count is kept on the engine itself, in a resource limit that Linux has not enforced
    # since 2.4. Unlike a file it needs nothing writable and cannot outlive the engine; unlike a
    # mutex it outlives the tfinit that set it. The birth time tells a child's inherited copy.

    def interrupts(self, process: Process) -> int:
        try:
            count = resource.prlimit(process.pid, RLIMIT_LOCKS)[0] - _tally(process, 0)
        except OSError:
            return super().interrupts(process)
        return count if count in (1, 2) else 0

    def count_interrupt(self, process: Process, nth: int) -> bool:
        if self.interrupts(process) >= nth:
            return False
        with suppress(OSError, ValueError):
            limits = (_tally(process, nth), resource.RLIM_INFINITY)
            return resource.prlimit(process.pid, RLIMIT_LOCKS, limits)[0] != limits[0]
        return super().count_interrupt(process, nth)

    def claim(self, name: str) -> Callable[[], None] | None:
        import socket

        holder = socket.socket(socket.AF_UNIX)
        try:
            holder.bind(self.address(name) or "")
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                holder.close()
                return None
        return holder.close

    def address(self, name: str) -> str | None:
        # Abstract names belong to a network namespace, which several containers can share.
        return f"\0tfinit/{_link('/proc/self/ns/pid')}/{name}"


def _tally(process: Process, count: int) -> int:
    return (1 << 60) + process.born * 4 + count
