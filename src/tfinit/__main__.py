"""The entry point: block signals, and only then import the rest."""

# The C module behind `signal`, which would first spend milliseconds on enums.
import _signal  # type: ignore[import-not-found]


def main() -> None:
    # The kernel drops a signal to PID 1 that is neither handled nor blocked.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())

    from tfinit.cli import commands as cli

    cli.main(frozenset(mask))


if __name__ == "__main__":
    main()
