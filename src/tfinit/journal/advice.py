"""What to do about each resource at risk, and the file that lists them all."""

import shlex
from collections.abc import Iterator

from tfinit.backends import variables
from tfinit.core import address
from tfinit.core.run import Run
from tfinit.core.untracked import Created, InFlight, Replaced, Untracked
from tfinit.journal import imports

_HEAD = "# Written by tfinit for run {run}. It names each resource at risk, with the next step.\n"
_HEAD += "# `tfinit recover --repair {run}` takes those steps for you.\n"
_UNREAD = """\
# The state was not read, so it may have some of them, and there is no import block.
# `tfinit recover` tries to read it again, and then writes this file again.
"""
_BARRED = "# The run's lock stops these commands, so release it first, as the log says.\n"
_BLOCKS = """\
# Run the commands that the comments name. Then copy this file into the root module, and run
# `{plan}`. If that replaces nothing that it imports,
# accept the run with the `tfinit recover` command that the log gives, and apply.
"""
_HAS_BLOCKS = 1, 5  # the first version that has import blocks


class Advice:
    """On a run's resources. ``untracked`` may be the whole of what the run has a part of."""

    def __init__(self, run: Run, untracked: Untracked) -> None:
        self._run, self._untracked = run, untracked
        self._lost: list[Created | Replaced] = [*untracked.replaced, *untracked.created]
        self._lacks_names = any(imports.names_others(_type_of(one)) for one in self._lost)
        self._version = imports.version_of(run)

    def lines(self) -> Iterator[str]:
        """One for each resource: what happened to it, and the next step."""
        untracked = self._untracked
        # A lost value comes first, since it has to be back before its objects are planned.
        values = [one for one in self._lost if imports.names_others(_type_of(one))]
        yield from map(self._lost_line, values)
        yield from (self._in_flight(it) for it in untracked.in_flight if it.action == "create")
        yield from (
            self._lost_line(it) for it in self._lost if not imports.names_others(_type_of(it))
        )
        for twice in untracked.doubled:
            yield (
                f"in the state twice: {twice.address} and {twice.other} have one ID. If the first "
                f"was moved from the second, the next apply deletes it, unless you run "
                f"`{self._command('state rm', twice.other)}`"
            )
        for (where,) in untracked.unprovisioned:
            yield (
                f"not provisioned: {where} is in the state, but its provisioner was cut off and "
                f"will not run again. To have it replaced, run `{self._command('taint', where)}`"
            )
        for (where,) in untracked.tainted:
            yield (
                f"tainted: the create of {where} was cut off, so the next apply destroys it and "
                f"makes a new one. To keep it, check it and run `{self._command('untaint', where)}`"
            )
        yield from (self._in_flight(it) for it in untracked.in_flight if it.action != "create")

    def blocks(self) -> list[str]:
        return [
            f"\nimport {{\n  to = {address.requoted(one.address)}\n"
            f"  id = {address.quote(one.id or '')}\n}}\n"
            for one in filter(self._has_block, self._lost)
        ]

    def file(self) -> str:
        untracked, blocks = self._untracked, self.blocks()
        head = _HEAD.format(run=self._run.id) + _UNREAD * (not untracked.compared)
        head += _BARRED * self._run.bars_writes
        head += _BLOCKS.format(plan=_one_line(self._command("plan"))) * bool(blocks)
        return "".join([head, "\n", *(f"# {_one_line(line)}\n" for line in self.lines()), *blocks])

    def _has_block(self, lost: Created | Replaced) -> bool:
        if not lost.id or not self._untracked.compared or getattr(lost, "old", "") == "unknown":
            return False
        if self._lacks_names or (self._version and self._version < _HAS_BLOCKS):
            return False
        return imports.is_import_id(_type_of(lost), lost.id)

    def _in_flight(self, step: InFlight) -> str:
        if step.action == "create":
            look = "Look" if self._untracked.compared else "Unless the state has it, look"
            what = f"may exist. {look} for it at the provider; import or delete it"
        else:
            what = "may be half done. The next plan shows what is left"
        return f"in flight: the {step.action} of {step.address} was cut off, and it {what}"

    def _lost_line(self, lost: Created | Replaced) -> str:
        named = f"{lost.address} [id={lost.id}]" if lost.id else lost.address
        if isinstance(lost, Created) and not self._untracked.compared:
            return f"created: {named}. If the state lacks it, import or delete it"
        if isinstance(lost, Created):
            return f"created but not in the state: {named}. {self._import_step(lost)}"
        line = f"replacement not in the state: {named}"
        if lost.old == "unknown":
            step = "the state's object at that address, or at the one it was moved from"
            return f"{line}, or a duplicate. Compare it with {step}"
        return f"{line}. The old object {self._old_step(lost)}. {self._import_step(lost)}"

    def _old_step(self, lost: Replaced) -> str:
        drop = f"`{self._command('state rm', lost.address)}`"
        if lost.old == "destroyed":
            return f"is destroyed, so drop it from the state: {drop}"
        aside = imports.aside_of(lost.address, self._run)
        move = f"set it aside to be destroyed: `{self._command('state mv', lost.address, aside)}`"
        if not imports.may_retain(self._run):
            return f"still exists, so {move}"
        # No block describes an object that is set aside, so no lifecycle protects it there.
        keep = f"If its lifecycle has destroy = false, only drop it from the state: {drop}"
        return f"still exists. {keep}. If not, {move}"

    def _import_step(self, lost: Created | Replaced) -> str:
        kind = _type_of(lost)
        if imports.takes_its_value_back(kind) and kind != "random_integer":
            command = f"`{self._command('import', lost.address, 'ID')}`"
            return (
                f"A new value would replace each object that is named from it, so first run "
                f"{command}, with the ID that the run printed for it. If a plan still replaces "
                f"it, as with a prefix or keepers, add those to its ignore_changes"
            )
        if imports.names_others(kind):
            return "The next apply makes a new one, and replaces each object that is named from it"
        if not imports.has_object(kind):
            return "The next apply makes a new one, so check what uses its value"
        if self._has_block(lost):
            return "Import it"
        if not lost.id:
            return "Import it by hand, or delete it"
        command = self._command("import", lost.address, lost.id)
        step = f"Try `{command}`; if that is refused, its provider's manual says which ID it takes"
        return (
            step + ". If its name holds a lost random value, a plan replaces it" * self._lacks_names
        )

    def _command(self, verb: str, *words: str) -> str:
        """It passes the run's own lock, which goes on keeping everybody else out."""
        options = ["-lock=false"] * (self._run.still_locks and not self._run.bars_writes)
        if verb in ("import", "plan") and self._run.backend:
            files = variables.on_record(self._run.backend.fingerprint)
            options += [f"-{option}={path}" for option, path in files]
        return f"{self._run.engine} {shlex.join([*verb.split(), *options, *words])}"


def _type_of(lost: Created | Replaced) -> str:
    return address.split(lost.address).type


def _one_line(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text)
