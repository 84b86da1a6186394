"""The test that test_killed_suite.py kills. Its file's name keeps it out of the suite."""

import os
import signal
from pathlib import Path

from lab import wrappers


def test_that_never_ends(make_site):
    make_site().init().supervise().holding()
    make_site(backend="pg").init().supervise(*wrappers.shell(), namespace=False).holding()
    Path(os.environ["LAB_READY"]).touch()
    signal.pause()
    raise AssertionError("nothing but the end of the suite should wake it")
