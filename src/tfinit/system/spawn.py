"""The one way to start a process.

``subprocess`` loses exit codes beside an init's ``waitpid(-1)``. It would also pass on our blocked
signals, and close the descriptors that the command should inherit.
"""

# The C module behind `signal`, which spends milliseconds of a launch on turning sets into enums.
import _signal as signal  # type: ignore[import-not-found]
import errno
import os
from collections.abc import Callable, Collection, Mapping, Sequence

from tfinit.core.hints import NoReturn
from tfinit.system.posix import CATCHABLE, attempt, restore_limit

USUAL_DESCRIPTORS = 1024  # the limit that most processes have


def fork(child: Callable[[], int | None]) -> int:
    """Run ``child`` in a new process, with every signal blocked.

    It must import nothing, since a thread of ours may be holding that module's lock.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
    try:
        if pid := os.fork():
            return pid
        code = 1
        try:
            signal.set_wakeup_fd(-1)
            code = child() or 0
        finally:
            os._exit(code)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def spawn(become: Callable[[], NoReturn]) -> int:
    """``become`` ends in ``execute``. Returns once the program runs, or raises OSError."""
    reader, writer = os.pipe()

    def child() -> None:
        try:
            become()
        except (OSError, ValueError) as error:
            os.write(writer, b"%d" % (getattr(error, "errno", None) or errno.ENOENT))

    with open(reader, "rb", buffering=0) as news:
        with open(writer, "wb"):  # closes our copy
            pid = fork(child)
        if failure := news.read(16):
            os.waitpid(pid, 0)
            raise OSError(int(failure), os.strerror(int(failure)))
    return pid


def execute(
    argv: Sequence[str],
    env: Mapping[str, str],
    blocked: Collection[int] = (),
    ignored: Collection[int] = (),
    file: str | None = None,  # if not argv[0]
) -> NoReturn:
    """Call it in a fork. It searches PATH and falls back on sh as execvp does."""
    # exec resets handlers, but too late for a signal that is let in just before it.
    for number in CATCHABLE:
        wanted = signal.SIG_IGN if number in ignored else signal.SIG_DFL
        if signal.getsignal(number) != wanted:
            signal.signal(number, wanted)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    restore_limit()
    file = file or argv[0]
    folders = [""] if "/" in file else env.get("PATH", os.defpath).split(":")
    failure = errno.ENOENT
    for folder in folders:
        path = os.path.join(folder, file)
        try:
            os.execve(path, list(argv), env)
        except OSError as error:
            if error.errno == errno.ENOEXEC:
                os.execve("/bin/sh", ["/bin/sh", path, *argv[1:]], env)
            if error.errno and error.errno not in (errno.ENOENT, errno.ENOTDIR):
                failure = error.errno
    raise OSError(failure, os.strerror(failure))


def ignored_signals() -> set[int]:
    """The signals that we were started ignoring. Python always ignores two, which hides theirs."""
    ignored = {n for n in CATCHABLE if signal.getsignal(n) == signal.SIG_IGN}
    return ignored - {signal.SIGPIPE, signal.SIGXFSZ}


def start_failure_code(error: OSError) -> int:
    return 127 if error.errno == errno.ENOENT else 126


def exit_code(status: int) -> int:
    """A wait status as a shell reports it."""
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def open_null() -> int:
    """/dev/null; or, in a root that has none, a pipe that is at its end and takes no writes."""
    try:
        return os.open(os.devnull, os.O_RDWR)
    except OSError:
        reader, writer = os.pipe()
        os.close(writer)
        return reader


def fill_standard_descriptors() -> None:
    """Keep our own files out of a closed 0, 1 or 2. The command still finds it closed."""
    while (fd := open_null()) <= 2:
        pass
    os.close(fd)


def close_all_but(keep: Collection[int]) -> None:
    """In a fork: let go of everything, or a pipe's reader would wait for us too."""
    null = open_null()
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    listed = attempt(os.listdir, "/dev/fd") or attempt(os.listdir, "/proc/self/fd")
    for fd in map(int, listed) if listed else range(USUAL_DESCRIPTORS):
        if fd > 2 and fd not in keep:
            os.closerange(fd, fd + 1)
