"""One file for each backend, named as the engines name it. ``base.Kind`` says what it defines."""

import importlib
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tfinit.backends.access import Access
from tfinit.backends.base import KINDS, Kind
from tfinit.backends.client import ANY_HOLDER, Client
from tfinit.core import ownership
from tfinit.core.holder import Holder
from tfinit.core.reasons import Reason, Why
from tfinit.core.run import Run
from tfinit.core.verdict import LockStatus, Verdict, by_hand


@lru_cache
def named(kind: str) -> Kind:
    """With no settings."""
    with suppress(ModuleNotFoundError):
        importlib.import_module(f"{__name__}.{kind if kind.isalnum() else 'base'}")
    return KINDS.get(kind, Kind)(kind, {})


def of(kind: str, settings: Mapping[str, Any], fingerprint: Mapping[str, str] = {}) -> Kind:
    """Only the settings that say where the state is are kept, and those without their secrets."""
    return type(named(kind))(kind, named(kind).address_settings(settings), dict(fingerprint))


def client_for(run: Run, access: Access | None) -> Client | None:
    """None if there is no lock that we could read."""
    is_readable = access and run.backend and run.backend.keeps_locks
    return named(access.type).client(run, access) if access and is_readable else None


def manual_command(run: Run, way: Access | Client | None, holder: Holder | None = None) -> str:
    """For that holder's lock, or else the run's own. An engine's lock error shows a missing ID."""
    holder = holder or (ownership.lock_as_left(run) if ownership.knows_id(run) else ANY_HOLDER)
    if run.backend and not way:  # the recorded settings are enough for the command's words
        way = Access(run.executable, {}, run.backend.type, run.backend.settings)
    client = way if isinstance(way, Client) else client_for(run, way)
    return client.manual(holder) if client else by_hand(run, "force-unlock", holder.id)


def unknown(run: Run, why: Reason, way: Access | Client | None = None) -> LockStatus:
    """For a lock that has not been read."""
    return LockStatus("unknown", why, manual=manual_command(run, way))


def pending(run: Run, why: Reason, access: Access | None = None) -> Verdict:
    takes_none = LockStatus("unchecked", Why.TAKES_NO_LOCK)
    return Verdict(run, unknown(run, why, access) if run.locking else takes_none)
