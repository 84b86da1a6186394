"""Reading an apply's output, and comparing it with a state."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfinit.core import address
from tfinit.core.reasons import Why
from tfinit.core.run import Run
from tfinit.core.untracked import Created, InFlight, Replaced, Untracked
from tfinit.core.verdict import LockStatus, Verdict
from tfinit.journal import advice
from tfinit.journal import entries as on_disk
from tfinit.journal.compare import Ending, compare
from tfinit.journal.entries import Journal, Step
from tfinit.journal.progress import Progress
from tfinit.journal.statefile import Saved, parse
from tfinit.outputs import termination
from tfinit.records import format as record

BEGIN, DONE = "a_b.c: Creating...\n", "a_b.c: Creation complete after 1m2s [id=new]\n"
MADE = Step("a_b.c", "create", True, "new")
KILLED = Ending(cut_short=True, saved=False)
PIECES = [BEGIN, DONE, "a_b.c: Destroying... [id=old]\n", "a_b.c: Destruction complete after 0s\n"]
PIECES += [
    "Apply complete! \n",
    "Error: ",
    "\n",
    "\r",
    '["',
    '"]',
    "\x1b[0m",
    "[id=",
    "module.",
    "é",
]
PIECES += ['{"@message":": Creat","type":"apply_start","hook":', '{"resource":{"addr":', "1", "}"]
outputs = st.lists(st.sampled_from(PIECES).map(str.encode) | st.binary(max_size=5)).map(b"".join)


def read(*chunks):
    progress = Progress()
    data = (chunk.encode() if isinstance(chunk, str) else chunk for chunk in chunks)
    return Journal.of(entry for chunk in data for entry in progress.feed(chunk))


def state(**ids):
    return {address.split(f"a_b.{name}"): Saved(value) for name, value in ids.items()}


@given(outputs, st.integers(1, 40))
def test_any_output_is_read_alike_however_it_is_cut_and_can_be_stored(data, size):
    journal = read(data)
    assert read(*(data[at : at + size] for at in range(0, len(data), size))) == journal
    stored = on_disk.HEAD + on_disk.encode([*journal.steps, *journal.marks])
    assert on_disk.decode(stored) == journal
    run = Run(1, 1, "tofu", "apply", 1, untracked=compare(journal, state(c="old"), KILLED))
    assert record.run_from_json(json.loads(json.dumps(record.run_to_json(run)))) == run


@pytest.mark.parametrize(
    "text",
    [
        BEGIN + DONE,
        (BEGIN + DONE).replace("\n", "\r\n"),
        "\x1b[0m\x1b[1m" + BEGIN[:-1] + "\x1b[0m\x1b[0m\n\x1b[0m\x1b[1m" + DONE[:-1] + "\x1b[0m\n",
        BEGIN + "a_b.c (local-exec): x.y: Creating...\n      x.y: Creating...\n" + DONE,
        BEGIN + "x" * 200_000 + "\ndata.x.y: Reading...\n" + DONE,
    ],
    ids=["plain", "crlf", "colour", "quoted", "long"],
)
def test_a_create(text):
    assert read(*re.findall("(?s).{1,4096}", text)) == Journal((MADE,))


@pytest.mark.parametrize("end", ["Apply complete! Resources: 0 added", "Error: it failed. Output:"])
def test_lines_in_outputs_and_errors_are_not_believed(end):
    journal = read(BEGIN, end + "\n", DONE, "x.y: Creating...\n")
    assert (journal.steps, "gap" in journal.marks) == ((Step("a_b.c", "create"),), True)


@pytest.mark.parametrize(
    "text",
    [
        "x.y: Creating...\n" + BEGIN + "x.y: Creation complete after 0s [id=one\n" + DONE,
        DONE,
        "12:00 prefix " + BEGIN + DONE,
    ],
)
def test_an_id_that_may_be_forged_is_dropped_and_its_resource_named(text):
    journal = read(text)
    assert [step.id for step in journal.steps if step.address == "a_b.c"] == [None]
    assert "gap" in journal.marks


@pytest.mark.parametrize(
    ("kind", "value"),
    [("random_string", "abc"), ("aws_appsync_api_key", "abc"), ("a_b", "https://me:abc@host")],
)
def test_no_secret_id_is_kept(kind, value):
    lines = "Refreshing state...", "Destroying...", "Creating...", "Creation complete after 0s"
    journal = read(*(f"{kind}.x: {line} [id={value}]\n" for line in lines))
    assert (len(journal.steps), "abc" in str(journal)) == (2, False)


REFRESH, DESTROY = "a_b.c: Refreshing state... [id=old]\n", "a_b.c: Destroying... [id=old]\n"
GONE = "a_b.c: Destruction complete after 0s\n"
DEPOSED = "a_b.c (deposed object 1a2b): Destroying... [id=old]\n"


@pytest.mark.parametrize(
    ("text", "saved", "found", "step"),
    [
        (BEGIN + DONE, {}, Created("a_b.c", "new"), "Import it"),
        (BEGIN + DONE, {"c": "new"}, None, ""),
        (BEGIN, {}, InFlight("a_b.c", "create"), "Look for it"),
        (DESTROY + GONE + BEGIN + DONE, {"c": "old"}, Replaced("a_b.c", "new", "destroyed"), "rm"),
        (BEGIN + DONE + DEPOSED + GONE, {"c": "old"}, Replaced("a_b.c", "new", "destroyed"), "rm"),
        (REFRESH + BEGIN + DONE, {"c": "old"}, Replaced("a_b.c", "new", "exists"), "state mv"),
        # A later run has put its own object there, which must not be dropped.
        (DESTROY + GONE + BEGIN + DONE, {"c": "z"}, Replaced("a_b.c", "new", "unknown"), "Compare"),
    ],
)
def test_what_the_state_lacks_and_the_next_step(text, saved, found, step):
    untracked = compare(read(text), state(**saved), KILLED)
    assert [*untracked.created, *untracked.in_flight, *untracked.replaced] == [found] * bool(found)
    assert untracked.harms_retry == (found is not None)
    assert step in "".join(advice.lines(untracked, "tofu"))
    has_block = step in ("Import it", "rm", "state mv")
    assert bool(advice.imports_file(untracked, "1", "tofu")) == has_block


@pytest.mark.parametrize(
    "kind", ["random_id", "time_static", "local_file", "terraform_data", "aws_route"]
)
def test_no_import_block_is_written_where_it_would_do_harm(kind):
    assert advice.imports_file(Untracked((Created(f"{kind}.x", "1"),)), "1", "tofu") is None


@given(st.text(), st.text(min_size=1))
def test_text_stays_text_in_an_import_block(key, value):
    where = f"a_b.c[{address.quote(key)}]"
    assert address.split(where).key == key
    text = advice.imports_file(Untracked((Created(where, value),)), "1", "tofu")
    code = [line for line in text.splitlines() if line and not line.startswith("#")]
    assert [re.sub(r'"(?:[^"\\]|\\.)*"', "S", line) for line in code] == [
        *("import {", "  to = a_b.c[S]", "  id = S", "}")
    ]
    assert not re.search(r"[$%]\{", "".join(code))


def test_thousands_fit_a_record_and_the_termination_message_and_the_file_has_all():
    untracked = Untracked(tuple(Created(f"time_static.x[{n}]", "1" * 40) for n in range(5000)))
    run = Run(1, 1, "tofu", "apply", 1, True, untracked=untracked.bounded())
    assert len(run.untracked.created) + run.untracked.omitted == 5000
    assert len(json.dumps(record.run_to_json(run))) < 80_000
    assert advice.imports_file(untracked, "1", "tofu").count("time_static.x[") == 5000
    verdict = Verdict(run, LockStatus("kept", Why.KEPT_BY_CHOICE, manual="unlock"))
    message = termination.compose([verdict] * 3, "crashed", 1).decode()
    assert (len(message) <= 4096, message.count("lock kept")) == (True, 3)
    assert message.endswith("more resources; see the log\n")


@pytest.mark.parametrize("text", ['{"encrypted_data": "x"}', "{", "Error", '{"version": 3}'])
def test_a_state_that_is_not_understood_is_not_taken_for_empty(text):
    assert parse(text) is None
