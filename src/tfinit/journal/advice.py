"""What to do about each resource at risk, and its import block."""

import re
import shlex
from collections.abc import Iterator

from tfinit.core import address
from tfinit.core.untracked import Created, InFlight, Replaced, Untracked

# An import of these would put wrong values into the state, or there is no object to import.
_NO_OBJECT = r"(random|time|local|null|tls|archive)_.*|terraform_data"
# These are imported by something other than their ID, and one bad block fails the whole plan.
_OTHER_ID = r"""(?x)aws_(
    route|route_table_association|security_group_rule|network_acl_rule|volume_attachment
    |iam_(role|user|group)_policy_attachment|iam_policy_attachment|iam_(user_)?group_membership
    |s3_(bucket_)?object|lambda_permission|cloudwatch_event_target|cloudwatch_log_stream
    |ecs_(cluster|service|task_definition)|api_gateway_(resource|method|integration)
    |lb_target_group_attachment|dynamodb_table_item)"""
_HEAD = """\
# Written by tfinit for run {run}. These objects exist, but the state lacks them.
# Copy this file into the root module, run the commands that its comments name, and `{engine} plan`.
# If the plan rejects a block, that type is imported by another ID: see its provider's manual.
"""


def can_import(entry: Created | Replaced, untracked: Untracked) -> bool:
    if not entry.id or not untracked.compared or getattr(entry, "old", "") == "unknown":
        return False
    kind = address.split(entry.address).type
    return not (re.fullmatch(_NO_OBJECT, kind) or re.fullmatch(_OTHER_ID, kind))


def lines(untracked: Untracked, engine: str) -> Iterator[str]:
    """One for each resource: what happened to it, and the next step. ``engine`` is for a shell."""
    for step in untracked.in_flight:
        yield _in_flight(step, untracked)
    for lost in untracked.replaced:
        yield _replaced(lost, untracked, engine)
    for made in untracked.created:
        yield _created(made, untracked)
    for twice in untracked.doubled:
        yield (
            f"in the state twice: {twice.address} and {twice.other} have one ID. If the first was "
            f"moved from the second, the next apply deletes it, unless you run "
            f"`{_command(engine, 'state', 'rm', twice.other)}`"
        )
    for (where,) in untracked.unprovisioned:
        yield (
            f"not provisioned: {where} is in the state, but its provisioner was cut off and will "
            f"not run again. To have it replaced, run `{_command(engine, 'taint', where)}`"
        )
    for (where,) in untracked.tainted:
        yield (
            f"tainted: the create of {where} was cut off, so the next apply destroys it and makes "
            f"a new one. To keep it, check it and run `{_command(engine, 'untaint', where)}`"
        )


def imports_file(untracked: Untracked, run_id: str, engine: str) -> str | None:
    """None if it would add nothing to the log."""
    entries: list[Created | Replaced] = [*untracked.replaced, *untracked.created]
    blocks = [
        f"\nimport {{\n  to = {address.requoted(one.address)}\n"
        f"  id = {address.quote(one.id or '')}\n}}\n"
        for one in entries
        if can_import(one, untracked)
    ]
    if not blocks and not untracked.bounded().omitted:
        return None
    notes = [f"# {_one_line(line)}\n" for line in lines(untracked, engine)]
    return "".join([_HEAD.format(run=run_id, engine=_one_line(engine)), "\n", *notes, *blocks])


def _in_flight(step: InFlight, untracked: Untracked) -> str:
    if step.action == "create":
        look = "Look" if untracked.compared else "Unless the state has it, look"
        what = f"may exist. {look} for it at the provider; import or delete it"
    else:
        what = "may be half done. The next plan shows what is left"
    return f"in flight: the {step.action} of {step.address} was cut off, and it {what}"


def _created(made: Created, untracked: Untracked) -> str:
    if not untracked.compared:
        return f"created: {_named(made)}. If the state lacks it, import or delete it"
    return f"created but not in the state: {_named(made)}. {_import_step(made, untracked)}"


def _replaced(lost: Replaced, untracked: Untracked, engine: str) -> str:
    line = f"replacement not in the state: {_named(lost)}"
    if lost.old == "unknown":
        step = "Compare it with the state's object at that address, or at the one it was moved from"
        return f"{line}, or a duplicate. {step}"
    if lost.old == "destroyed":
        old, words = "is destroyed, so drop it from the state", ["rm", lost.address]
    else:
        _, kind, name, _ = address.split(lost.address)
        aside = f"{kind}.{name}_old_{re.sub('[^A-Za-z0-9]', '', lost.id or '')[-8:]}"
        old, words = "still exists, so set it aside to be destroyed", ["mv", lost.address, aside]
    command = _command(engine, "state", *words)
    return f"{line}. The old object {old}: `{command}`. {_import_step(lost, untracked)}"


def _command(engine: str, *words: str) -> str:
    return f"{engine} {shlex.join(words)}"


def _import_step(entry: Created | Replaced, untracked: Untracked) -> str:
    if can_import(entry, untracked):
        return "Import it"
    if re.fullmatch(_NO_OBJECT, address.split(entry.address).type):
        return "The next apply makes a new one, so check what uses its value"
    return "Import it by hand, or delete it"


def _named(entry: Created | Replaced) -> str:
    return f"{entry.address} [id={entry.id}]" if entry.id else entry.address


def _one_line(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text)
