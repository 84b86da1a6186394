"""The locks that a killed ``init`` or ``workspace`` command may have left.

Such a run is never seen holding one, so none can be shown to be its own, and none is released.
"""

from tfinit import backends
from tfinit.backends.client import ANY_HOLDER
from tfinit.core import invocation, ownership
from tfinit.core.holder import ProbeResult
from tfinit.core.reasons import Why, because
from tfinit.core.verdict import LockStatus
from tfinit.locks.case import Case


async def left_by(case: Case) -> LockStatus:
    run, client = case.run, await case.client()
    may_migrate = invocation.may_migrate(run.operation)
    reading = ProbeResult(problem=Why.NO_PEEK)
    if client and not client.peek_takes_lock:
        reading = await (client.peek() if client.takes_lock else client.read())
    holder = reading.holder
    if holder and not ownership.may_be_from_brief_command(run, holder):
        # A migration holds this lock for as long as it holds the other.
        return LockStatus("foreign", Why.NOT_FROM_THIS_COMMAND, holder=holder)
    if not may_migrate and run.backend and run.backend.is_known:
        if not run.backend.keeps_locks:
            return LockStatus("free", because(Why.NO_LASTING_LOCK, run.backend.type))
        # Some backends are not asked for the lock of a state that does not exist yet.
        if client and not client.creates_default and reading == ProbeResult():
            return LockStatus("free", Why.NO_LOCK)
    why = because(Why.HELD_BRIEFLY, run.state_address) if holder else Why.MAY_LOCK_BRIEFLY
    manual = backends.manual_command(run, client, holder or ANY_HOLDER)
    why = because(Why.MAY_HAVE_MIGRATED, why) if may_migrate else why
    return LockStatus("unknown", why, holder=holder, manual=manual)
