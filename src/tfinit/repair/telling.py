"""A repair in words."""

from collections.abc import Sequence
from datetime import UTC, datetime

from tfinit.core.address import split
from tfinit.core.verdict import ProblemFound, Verdict
from tfinit.journal import imports, mending
from tfinit.journal.mending import Question
from tfinit.journal.plan import Change, Plan
from tfinit.outputs import messages
from tfinit.repair.patient import Patient
from tfinit.repair.request import Request
from tfinit.system import log, tasks


def of_step(patient: Patient, what: str, address: str = "") -> None:
    about = {"address": address} if address else {}
    line = f"{'would' if patient.dry_run else 'going to'} {what}"
    log.info("repair_step", line, run_id=patient.run.id, **about)


def of_what_is_left(patient: Patient, left: Sequence[Question], store: str) -> None:
    run = patient.run
    for question in left:
        log.error("repair_question", _asked(question), run_id=run.id, address=question.address)
    if not left:
        if patient.dry_run:
            of_step(patient, "plan, and then let a retry go ahead")
        return
    accept, repair = (
        messages.recover_command(store, it, run.id) for it in ("--accept", "--repair")
    )
    line = f"{len(left)} resource{'s are' if len(left) > 1 else ' is'} left, and a retry is "
    line += "not refused, since the run's lock was removed" if run.overruled else "still refused"
    line += f". To take the risk, run `{accept}`. For an object that exists, add --found ADDRESS=ID"
    line += ". For one that does not, or that you have deleted, add --absent ADDRESS"
    if sum(one.may_be_absent for one in left) > 1:
        line += ", or --absent all for all that only may exist"
    log.error("repair_left", f"{line}. Add them to `{repair}`", **run.state_label)
    tasks.post(ProblemFound(f"the repair of run {run.id} is not finished"))


def of_success(verdict: Verdict, is_clear: bool) -> None:
    line = f"run {verdict.run.id} is repaired"
    line += ", and its lock is released" if verdict.lock.word == "released" else ""
    line += ". The next apply can go ahead" if is_clear else ", but another still blocks a retry"
    log.info("repaired", line, **verdict.run.state_label)


def of_nothing(request: Request) -> None:
    if request.found or request.absent:
        line = "--found and --absent have no effect once a repair has ended. To take an import back"
        log.warning("repair_warning", f"{line}, use the engine's `state rm`")
    log.info("repaired", "nothing to repair")


def prompt(question: Question) -> str:
    choices = "Type its ID, `absent` if there is no such object, or nothing to leave it for later"
    return f"\ntfinit: {log.printable(_asked(question))}.\n  {choices}: "


def _asked(question: Question) -> str:
    line = f"{question.address} {question.what}"
    if not question.began:
        return line
    began = datetime.fromtimestamp(question.began, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    kind = split(question.address).type
    return f"{line}. Look for a new {kind} at the provider, or in its audit log from {began}"


def of_plan(patient: Patient, plan: Plan, deposed: Sequence[str], lost: Sequence[str]) -> None:
    """Each object that the next apply destroys, and what it does to those that were imported."""
    made = {*mending.made_by(patient.journal), *patient.repair.found}
    old = {imports.aside_of(at, patient.run): at for at in made}
    names = [at for at in lost if imports.names_others(split(at).type)]
    for change in plan.values():
        at = change.address
        if change.destroys and at in old:
            _warn(patient, at, "destroy", f"destroys {at}, the old object of {old[at]}")
        elif change.destroys:
            action = "replace" if change.creates else "destroy"
            _warn(patient, at, action, f"{action}s {at}{_why(change, at in made, names)}")
        elif change.attributes and at in patient.repair.found:
            line = f"updates {', '.join(change.attributes)} of {at}"
            line += ". If its ID was wrong, `state rm` it first"
            _warn(patient, at, "update", line)
        elif change.creates and change.has_vanished and at in made:
            _warn(patient, at, "create", f"makes {at} again, since its provider does not find it")
    for at in deposed:
        _warn(patient, at, "destroy", f"destroys the old object of {old.get(at, at)}")


def _why(change: Change, was_made: bool, lost_names: Sequence[str]) -> str:
    if change.is_tainted:
        return ", which is tainted"
    line = ", which the run has made" * was_made
    if not change.attributes:
        return line + ("" if change.creates else ", since the configuration does not have it")
    line += f", since its {', '.join(change.attributes)} would change"
    if was_made and lost_names:
        return f"{line}. That may come from the lost {', '.join(lost_names)}"
    return line + ". To keep it, add that to its ignore_changes" * was_made


def of_lost_values(patient: Patient, lost: Sequence[str]) -> None:
    for at in lost:
        kind = split(at).type
        if kind in ("terraform_data", "null_resource", "time_sleep"):
            _warn(patient, at, "create", f"makes {at} again, and runs any provisioner of it")
        else:
            line = f"rotates {at}, whose value cannot come back, and changes what uses it"
            _warn(patient, at, "rotate", line)


def _warn(patient: Patient, at: str, action: str, what: str) -> None:
    fields = {"run_id": patient.run.id, "address": at, "action": action}
    log.warning("repair_warning", f"the next apply {what}", **fields)
