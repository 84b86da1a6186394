"""The shield's commonest call: a command that takes no lock, with the real engine next in line.

It runs at every `terraform output`, so it imports next to nothing. Anything else, and every
failure, is left to ``shield.py``.
"""

import _signal  # type: ignore[import-not-found]
import os

from tfinit.shield import lookup

PLAIN = ("version", "-version", "--version", "init", "validate", "output", "show", "fmt", "get")


def execute(link: str, arguments: list[str], blocked: frozenset[int]) -> None:
    words = [word for word in arguments if not word.startswith("-chdir=")]
    if not words or words[0] not in PLAIN or lookup.TRIED in os.environ:
        return
    try:
        environ = _environ()
        if words[0] == "init" and lookup.may_have_cache(link, environ):
            return
        found = lookup.find(link, arguments, environ)
        if not found or lookup.TRIED in found[1]:
            return
        for number in (_signal.SIGPIPE, _signal.SIGXFSZ, _signal.SIGINT):  # Python has set these
            if number != _signal.SIGINT or callable(_signal.getsignal(number)):
                _signal.signal(number, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, blocked)
        os.execve(found[0], [lookup.first_word(link, found[0]), *arguments], found[1])
    except OSError:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())


def _environ() -> dict[str, str]:
    """Without the LC_CTYPE that Python may have set."""
    with open("/proc/self/environ", "rb", buffering=0) as file:
        first = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
    environ = {name: value for name, value in os.environ.items() if name != "LC_CTYPE"}
    return environ | ({"LC_CTYPE": os.fsdecode(first[0][9:])} if first else {})
