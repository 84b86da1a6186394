"""Showing that an apply of an encrypted plan uses its directory's backend.

The plan hides its backend, and no command prints it. Nor does a lock that fits the run prove
anything, since a twin may hold the directory's while the run holds another. But an engine keeps its
lock's ID in memory, to unlock with, and can know that random text only from this very lock. Whose
the lock is, is then decided as for any other run.
"""

from contextlib import suppress

from tfinit.core import limits, ownership
from tfinit.core.holder import Holder
from tfinit.engines.engine import Engine
from tfinit.system import process_memory, tasks, tree
from tfinit.system.threads import off_loop


async def confirm(engine: Engine, holder: Holder) -> None:
    """``holder`` has the lock of the directory's state."""
    if not ownership.could_confirm_backend(engine.run, holder):
        return
    with suppress(TimeoutError), tasks.within(limits.REQUEST):
        knows_it = await off_loop(process_memory.has, engine.run.pid, holder.id.encode())
        if knows_it and tree.alive(engine.process):  # or its pid may have been another's by then
            engine.note(backend_guessed=False)
