"""The entry point: block signals, and only then import the rest."""

# The C module behind `signal`, which would first spend milliseconds on enums.
import _signal  # type: ignore[import-not-found]
import gc
import sys


def main() -> None:
    # The kernel drops a signal to PID 1 that is neither handled nor blocked.
    _start(frozenset(_signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())))


def _start(blocked: frozenset[int]) -> None:
    """The single file's launcher comes in here, having blocked them itself."""
    gc.disable()  # imports make no garbage, and looking for it is a twentieth of a launch
    from tfinit.shield.lookup import our_link_behind

    # The single file is no script, so its first word need not be a path.
    called, link = sys.executable if hasattr(sys, "frozen") else sys.argv[0], None
    try:
        called = (link := our_link_behind(called)) or called
        if called.endswith(("/terraform", "/tofu")):
            from tfinit.cli import shortcut

            shortcut.execute(called, sys.argv[1:], blocked)
    except Exception:  # a link may have just been removed, and the command has to start
        pass
    from tfinit.cli import main as cli

    cli.main(called, bool(link), blocked)


if __name__ == "__main__":
    main()
