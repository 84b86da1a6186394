"""A verdict in words."""

import shlex
from collections.abc import Sequence
from itertools import islice
from typing import cast

from tfinit.core.codes import Code
from tfinit.core.liveness import Liveness
from tfinit.core.reasons import Why, kind_of
from tfinit.core.risk import Cause, risk_of
from tfinit.core.run import NoJournal, Run
from tfinit.core.settings import LEASES
from tfinit.core.untracked import SHORT_LIST
from tfinit.core.verdict import GONE_EARLIER, Verdict
from tfinit.journal.advice import Advice
from tfinit.outputs.wording import words
from tfinit.system import log

_NO_LOSS = "there is no sign of a loss, but"
_UNTRACKED = "resources may be untracked"
_UNSEARCHED = "tfinit has not been able to look for errored.tfstate in the run's directory. "
_UNSEARCHED += "If there is one, the upload failed"
_LOOK_THERE = "Look at the workspace's runs on the server"
_MAY_HAVE_MOVED = "If it was moving, making or deleting a state, that may be half done. Check each "
_MAY_HAVE_MOVED += "state that it used, in the old backend and the new, before you run it again"
_NO_JOURNAL: dict[NoJournal | None, str] = {None: "", "off": ", because the shield is off"}
_NO_JOURNAL["bypassed"] = ", because the engine was not called through the shield's link on PATH"


def recover_command(store: str, option: str, *run_ids: str) -> str:
    command = ["tfinit", "recover", "--records" if store == LEASES else "--state-dir", store]
    return shlex.join([*command, option, ",".join(run_ids)])


def repair_command(verdict: Verdict) -> str | None:
    store = verdict.state_dir if verdict.risk.blocks_retry else None
    return store and recover_command(store, "--repair", verdict.run.id)


def next_step(store: str, runs: Sequence[Run]) -> str:
    """For runs that block a retry."""
    ids = [run.id for run in runs]
    accept, repair = (recover_command(store, option, *ids) for option in ("--accept", "--repair"))
    by_hand = f"If you mend the state by hand, then run `{accept}`"
    if any(run.bars_writes for run in runs):
        by_hand = f"To mend the state by hand, first release the lock with `{accept}`"
    if any(run.unsaved for run in runs):
        by_hand += ", which deletes the rescued copy"
    return f"{by_hand}. To have it mended, run this in an initialised checkout: `{repair}`"


def lock_line(verdict: Verdict) -> str:
    word, reason, _, holder, manual, life = verdict.lock
    why = words(reason, life)
    line = f"lock {word}" if word == "free" else f"lock {word}: {why}"
    if kind_of(reason) is Why.WOULD_RELEASE:
        return f"lock {why.removeprefix('it ')}"
    has_server = verdict.run.backend is not None and verdict.run.backend.executes_runs
    if verdict.lock.remains and has_server and not manual:
        return f"{line}. It may be the server's, for a run that is going on. {_LOOK_THERE}"
    if not manual:
        return line
    # Under `--unlock never`, accepting the run would not release its lock either.
    if verdict.state_dir and reason is not Why.KEPT_BY_CHOICE:
        accept = f"`{recover_command(verdict.state_dir, '--accept', verdict.run.id)}`"
        if verdict.run.still_locks and verdict.risk.blocks_retry:
            return line  # the line on the retry says what to do
        if reason is Why.NOT_YET and not holder:
            return f"{line}. Once you know that it is dead, run {accept}"
    advice = "to release it" if word == "kept" else "if it is stale, release it with"
    if verdict.risk.blocks_retry:
        return f"{line}. Let nothing apply until the state is mended; {advice}: {manual}"
    return f"{line}. {advice.capitalize()}: {manual}"


def state_line(verdict: Verdict) -> str:
    cause = why(verdict.run, is_final=verdict.settled is not None)
    line = ": ".join(filter(None, (f"state {verdict.state}", cause)))
    return f"{line}. Restore it with: {verdict.restore}" if verdict.restore else line


def retry_line(verdict: Verdict) -> str | None:
    if not (verdict.risk.blocks_retry and verdict.state_dir):
        return None
    step = next_step(verdict.state_dir, [verdict.run])
    return f"a retry is not safe, and is refused unless --unlock is own. {step}"


def why(run: Run, is_final: bool = True) -> str:
    """What is wrong with a state."""
    ending = "the run's end was not seen" if run.ended is None else "the run was cut short"
    match risk_of(run).cause:
        case Cause.NONE:
            return ""
        case Cause.UPLOAD_FAILED:
            return "the upload failed"
        case Cause.HALF_REPAIRED:
            return "its repair has begun, and has not been finished"
        case Cause.LEFT_TO_SERVER if run.executes:
            return f"the run executes on the server, and may be going on there. {_LOOK_THERE}"
        case Cause.LEFT_TO_SERVER:
            unsure = "tfinit cannot tell whether it executes on the server"
            return f"{ending} here, but {unsure}. If so, it may be going on there. {_LOOK_THERE}"
        case Cause.FAILED_ON_SERVER:
            return f"the run executes on the server, and its client has failed. {_LOOK_THERE}"
        case Cause.MAY_HAVE_MOVED:
            return f"{ending}. {_MAY_HAVE_MOVED}"
        case Cause.NOTHING_LOST:
            return f"{ending}, but its journal shows no resource at risk"
        case Cause.NEXT_PLAN_SHOWS if run.operation == "test":
            return f"{ending}, so {_UNTRACKED}"
        case Cause.NEXT_PLAN_SHOWS:
            return f"{ending}. The next plan shows what is left to do"
        case Cause.TAINTED:
            return f"{ending}, and the next apply replaces what it left tainted"
        case Cause.NO_SIGN | Cause.UNSEARCHED:
            return _why_unknown(run)
        case Cause.FAILED_UNSEEN:
            return f"the apply failed. If a provider died in a create, {_UNTRACKED}. {_gaps(run)}"
        case _ if run.untracked is None and not is_final:
            return f"{ending}, so {_UNTRACKED}. If it kept a journal, its recovery will name them"
        case Cause.RESOURCES if run.untracked:
            count = run.untracked.total
            at_risk = f"{ending}, with {count} resource{'s' * (count != 1)} at risk"
            unsearched = _UNSEARCHED if run.unsearched and run.ended and not run.died else ""
            return ". ".join(filter(None, [at_risk, _gaps(run), unsearched]))
    return f"{ending}, so {_UNTRACKED}. {_gaps(run)}"


def _why_unknown(run: Run) -> str:
    if run.unsearched:
        return _UNSEARCHED
    if run.read_only:
        return f"{_NO_LOSS} a failed upload leaves none in a read-only directory"
    if run.status is None:
        return f"{_NO_LOSS} this system hides the engine's exit code"
    return f"{_NO_LOSS} no proof of a save either"


def _gaps(run: Run) -> str:
    """Why the resources at risk cannot all be named."""
    if not (known := run.untracked):
        because = _NO_JOURNAL[run.why_no_journal]
        return f"There is no journal{because}, so compare the run's output with the state"
    unread = f"The state was not read{f' for lack of {known.unread}' * bool(known.unread)}"
    again = "`tfinit recover` tries again"
    parts = [] if known.compared else [f"{unread}, so it may have some of them; {again}"]
    parts += [] if known.complete else ["The journal has gaps, so there may be more"]
    return ". ".join(parts)


def resource_lines(run: Run) -> list[str]:
    """The first few resources at risk, and then where the rest and the import blocks are."""
    if not (untracked := run.untracked):
        return []
    lines, path = list(islice(Advice(run, untracked).lines(), SHORT_LIST)), untracked.imports
    more = untracked.total - len(lines)
    if any(f"`{run.engine} " in line for line in lines):
        line = f"run those commands in {run.directory}, or in another checkout of this very state"
        check = ". They pass the lock, so first check that it is this run's: `tfinit status --lock`"
        lines.append(line + check * (run.still_locks and not run.bars_writes))
    if more:
        whole = f"the whole list is in {path}" if path else "`tfinit recover` writes the whole list"
        lines.append(f"and {more} more; {whole}")
    if path and untracked.has_blocks and untracked.compared:
        lines.append(f"import blocks are in {path}; its first lines say how to use them")
    return lines


def say(verdict: Verdict) -> None:
    """The verdict comes last, where a person looks first."""
    _say_resources(verdict)
    lock = verdict.lock
    alarming = lock.remains and not verdict.calm and kind_of(lock.why) is not Why.WOULD_RELEASE
    if lock != GONE_EARLIER:
        code = cast(Code, f"lock_{lock.word}")
        log.emit("error" if alarming else "info", code, lock_line(verdict), **verdict.label)
    _say_state_line(verdict)
    if line := retry_line(verdict):
        log.error("retry_blocked", line, **verdict.run.state_label)


def say_state(verdict: Verdict) -> None:
    _say_resources(verdict)
    _say_state_line(verdict)


def _say_resources(verdict: Verdict) -> None:
    for line in resource_lines(verdict.run):
        log.emit(_level(verdict), "resource_at_risk", line, **verdict.run.state_label)


def _say_state_line(verdict: Verdict) -> None:
    code = cast(Code, f"state_{verdict.state}")
    log.emit(_level(verdict), code, state_line(verdict), **verdict.run.state_label)


def _level(verdict: Verdict) -> str:
    cause, lock_is_ok = verdict.risk.cause, verdict.calm or not verdict.lock.remains
    harmless = Cause.NO_SIGN, Cause.FAILED_UNSEEN, Cause.FAILED_ON_SERVER
    is_calm = cause is Cause.NONE or (lock_is_ok and cause in harmless)
    return "info" if is_calm else "error"


def why_refused(blocks: Sequence[Verdict]) -> str:
    runs = ", ".join(one.run.id for one in blocks)
    return f"run{'s' * (len(blocks) > 1)} {runs} left this state unsafe to apply, as told above"


def refusal(store: str, blocks: Sequence[Verdict]) -> str:
    return f"apply refused: {why_refused(blocks)}. {next_step(store, [one.run for one in blocks])}"


def waiting_for(life: Liveness, is_stopping: bool) -> str:
    if life.why is Why.TOKEN_MAY_WORK:
        return "waiting for a deleted pod's token to lapse"
    if is_stopping:
        return "waiting for a run that is stopping"
    if life.condition == "orphaned":
        return "waiting for an engine that outlived its tfinit"
    return "waiting for a run's last sign of life"
