"""Waiting for something to become true."""

import time


def until(condition, what="a condition", timeout=60):
    """The first true value of ``condition()``. ``what`` may be a function, called on failure."""
    began = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > timeout:
            raise TimeoutError(f"gave up waiting for {what() if callable(what) else what}")
        # A long wait looks less often, which leaves the CPU to the other tests.
        time.sleep(min(0.005 + waited / 100, 0.05))
    return value
