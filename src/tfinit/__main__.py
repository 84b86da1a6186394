"""The entry point: block signals, and only then import the rest."""

# The C module behind `signal`, which would first spend milliseconds on enums.
import _signal  # type: ignore[import-not-found]
import gc


def main() -> None:
    # The kernel drops a signal to PID 1 that is neither handled nor blocked.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())

    gc.disable()  # imports make no garbage, and looking for it is a twentieth of a launch
    from tfinit.cli import main as cli

    gc.freeze()
    gc.enable()
    cli.main(frozenset(mask))


if __name__ == "__main__":
    main()
