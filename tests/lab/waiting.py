"""Waiting for something to become true."""

import time


def until(condition, what="a condition", timeout=60):
    """The first true value of ``condition()``. ``what`` may be a function, called on failure."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what() if callable(what) else what}")
        time.sleep(0.005)
    return value
