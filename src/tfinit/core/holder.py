"""What a lock says of its holder, and what a probe of a lock can find."""

import re
from typing import NamedTuple

from tfinit.core.reasons import Reason


class Holder(NamedTuple):
    id: str
    who: str = ""
    operation: str = ""
    version: str = ""
    created: float | None = None
    # The server keeps only the ID and its own time of granting the lock, as GitLab does.
    stamped_by_server: bool = False


class ProbeResult(NamedTuple):
    """The lock is free if there is neither a holder nor a problem."""

    holder: Holder | None = None
    problem: Reason | None = None
    stray: bool = False  # the probe may have taken the lock and failed to give it back


def is_id(text: str) -> bool:
    """An ID becomes an argument of an engine, so it must not look like an option."""
    return bool(re.fullmatch(r"\w[\w./-]{0,254}", text, re.ASCII))
