"""The grace period here, and whether a release from this directory's backend would fit into it."""

from tfinit import backends
from tfinit.backends.access import Located
from tfinit.backends.client import Client
from tfinit.check import own_pod, rules
from tfinit.check.answers import Answer
from tfinit.check.rules import Problem
from tfinit.check.runner import Runner, is_container
from tfinit.core import limits
from tfinit.core.budget import release_time, share_out
from tfinit.core.settings import Settings
from tfinit.outputs import wording
from tfinit.system import tasks

_BY_HAND = "a lock that a run leaves has to be released by hand"
_CALLS = 3  # a release reads, unlocks and reads again


def grace(runner: Runner, settings: Settings) -> Answer:
    container = own_pod.read()
    if container and (problem := rules.misfit(container, settings.grace)):
        return Answer("grace", problem)
    if settings.grace:
        unseen = ". The platform's own is not to be seen from here, and must be no shorter"
        known = ", which fits into the pod's" if container else unseen
        return Answer("grace", f"{settings.grace:g}s{known}")
    if is_container() and not runner.is_ci:
        then = "a stuck engine is never forced, so the platform kills it with its lock held"
        fix = "set TFINIT_GRACE to the platform's grace period, such as 30s"
        return Answer("grace", Problem("no-budget", "none is set", then, fix))
    return Answer("grace", "none is set, so a stop takes as long as the engine does")


async def lock(own: Located | None, settings: Settings) -> Answer:
    if not (own and own.access and (backend := own.run.backend)):
        return Answer("lock", "not tried, since this directory is not initialised for a backend")
    address = own.run.state_address
    if not backend.is_known:
        problem, fix = f"the {backend.type} backend is not known", "release its locks in a --hook"
        return Answer("lock", Problem("unknown-backend", problem, _BY_HAND, fix))
    if client := backends.client_for(own.run, own.access):
        with tasks.within(limits.REQUEST):
            return Answer("lock", await _timed_probe(client, settings))
    if not backends.named(backend.type).has_lasting_lock:
        return Answer("lock", f"that of {address} ends with its engine")
    problem, then = f"{address} has no locking", "a retry can overlap a run that is still saving"
    return Answer("lock", Problem("no-lock", problem, then, "switch it on in the backend's block"))


async def _timed_probe(client: Client, settings: Settings) -> str | Problem:
    address, holder = client.run.state_address, None
    # Even a moment of holding the lock could fail somebody's run, so the state is read instead.
    if client.takes_lock:
        is_read = await client.read_state(lambda job: job) is not None
        failure = "" if is_read else "`state pull` failed"
    else:
        holder, why, _ = await client.read()
        failure = wording.words(why)
    took = client.slowest
    if failure:
        fix = "see that the engine is on PATH, has credentials, and can reach its backend"
        return Problem("lock-unreadable", f"{address} cannot be read: {failure}", _BY_HAND, fix)
    times = share_out(settings, runs=1, measured=release_time(took, 0))
    if settings.grace and _CALLS * took > (room := times.finish - times.kill):
        problem = f"a call to {address} takes {took:.1f}s, and a release has {room:.1f}s for three"
        then = "a forced stop leaves its lock to the next run"
        return Problem("slow-backend", problem, then, "raise the grace period, or --reserve")
    if client.takes_lock:
        return f"{address} was read in {took:.1f}s. Its lock was not, since that would take it"
    held = f"held by {holder.who or holder.id}" if holder else "free"
    return f"{address} is {held}, and a probe takes {took:.1f}s"
