"""Pushing the state that a run failed to upload."""

import os
from contextlib import suppress
from pathlib import Path

from tfinit.journal import mending
from tfinit.journal.mending import Command
from tfinit.journal.statefile import Parser, Snapshot
from tfinit.records.store import Store
from tfinit.repair import telling
from tfinit.repair.engine import WHOLE, Engine, Stuck
from tfinit.repair.patient import Patient
from tfinit.repair.state import GuardedState, without_warnings
from tfinit.system import log
from tfinit.system.files import scratch_off_loop
from tfinit.system.threads import off_loop


async def push(patient: Patient, state: GuardedState, engine: Engine, store: Store) -> None:
    if not (path := await off_loop(_find, patient, engine, store)):
        line = f"the state that failed to upload is not here, at {patient.run.unsaved}"
        log.warning("repair_warning", f"{line}. Going by the journal", **patient.run.state_label)
        # The record gets this only with the first step, so until then the copy can still turn up.
        given_up = patient.run.repair and patient.repair._replace(pushed=False)
        return patient.observed.note(unsaved=None, unsearched=True, repair=given_up)
    text = await off_loop(Path(path).read_text, "utf-8", "replace")
    if not (rescued := await off_loop(_parsed, text)):
        text = without_warnings(await engine.decrypt(path) or "")
        rescued = await off_loop(_parsed, text)
    other_way = f"To have the journal used in its place, move {path} away"
    if not rescued:
        raise Stuck(f"the state that failed to upload cannot be read. {other_way}")
    what = f"push the state that failed to upload, from {path}"
    while not state.now.includes(rescued):
        await state.read(printed := bytearray())
        theirs = await off_loop(_parsed, printed.decode(errors="replace")) or state.now
        if not mending.may_push(patient.run, patient.journal, theirs, rescued):
            line = "the state has changed since the run, so the one that failed to upload is not "
            line += "pushed over it. Compare the two, and push it yourself if that is right"
            raise Stuck(f"{line}. {other_way}")
        if patient.dry_run:
            telling.of_step(patient, what)
            state.now = rescued
            break
        with await scratch_off_loop({"rescued.tfstate": text}) as folder:
            command = Command("state push", "", (os.path.join(folder, "rescued.tfstate"),), what)
            result = await state.write(patient, command, pushed=True)
        if result and not state.now.includes(rescued):
            raise Stuck(f"could not push the state: {engine.complaint(result)}")
    patient.observed.note(unsaved=None, unsearched=False)
    await patient.note(pushed=True)


def _find(patient: Patient, engine: Engine, store: Store) -> str | None:
    """A record that anybody may have written does not choose the file."""
    run, paths = patient.run, [store.files.rescued_path(patient.run)] if store.files else []
    paths += [run.unsaved] if run.unsaved and store.is_trusted else []
    # In the checkout it is the run's if no earlier run has left it, and no later one.
    with suppress(OSError):
        written = os.path.getmtime(path := os.path.join(engine.directory, "errored.tfstate"))
        paths += [path] if run.started <= written <= (run.ended or 0) else []
    return next(filter(os.path.isfile, paths), None)


def _parsed(text: str) -> Snapshot | None:
    parser = Parser(WHOLE, with_checksums=True)
    parser.feed(text.encode() + b"\n")
    return parser.finish() if text.strip() else None
