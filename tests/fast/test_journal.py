"""Reading an apply's output, and comparing it with a state."""

import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfinit.core import address
from tfinit.core.backend import Backend
from tfinit.core.reasons import Why
from tfinit.core.run import Run
from tfinit.core.untracked import Created, InFlight, Replaced, Untracked
from tfinit.core.verdict import LockStatus, Verdict
from tfinit.journal import entries as on_disk
from tfinit.journal.advice import Advice
from tfinit.journal.compare import Ending, compare, untracked_of
from tfinit.journal.entries import Journal, Step
from tfinit.journal.progress import Progress
from tfinit.journal.statefile import Parser, Saved, Snapshot
from tfinit.outputs import messages, termination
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


def advised(untracked, **facts):
    return Advice(Run(1, 1, "tofu", "apply", 1, version="1.11.5")._replace(**facts), untracked)


def parse(text, size=1 << 16, most=1 << 20):
    parser, data = Parser(most), text.encode()
    for at in range(0, len(data), size):
        parser.feed(data[at : at + size])
    return parser.finish()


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
    [
        ("random_bytes", "abc"),
        ("random_password", "abc"),
        ("aws_appsync_api_key", "abc"),
        ("a_b", "https://me:abc@host"),
    ],
)
def test_no_secret_id_is_kept(kind, value):
    lines = "Refreshing state...", "Destroying...", "Creating...", "Creation complete after 0s"
    journal = read(*(f"{kind}.x: {line} [id={value}]\n" for line in lines))
    assert (len(journal.steps), "abc" in str(journal)) == (2, False)


@pytest.mark.parametrize("kind", ["random_string", "random_id", "random_pet"])
def test_a_random_value_is_in_the_journal_and_nowhere_else(kind):
    lines = "Refreshing state...", "Destroying...", "Creating...", "Creation complete after 0s"
    journal = read(*(f"{kind}.x: {line} [id=abc{len(line)}]\n" for line in lines))
    run, other = Run(1, 1, "tofu", "apply", 1), {address.split(f"{kind}.x"): Saved("z")}
    shown = [journal.without_values(), *(untracked_of(run, journal, it) for it in ({}, other))]
    assert ("abc" in str(journal), "abc" in str(shown)) == (True, False)


REFRESH, DESTROY = "a_b.c: Refreshing state... [id=old]\n", "a_b.c: Destroying... [id=old]\n"
GONE = "a_b.c: Destruction complete after 0s\n"
DEPOSED = "a_b.c (deposed object 1a2b): Destroying... [id=old]\n"


@pytest.mark.parametrize(
    ("text", "saved", "found", "step"),
    [
        (BEGIN + DONE, {}, Created("a_b.c", "new"), "import a_b.c new`"),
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
    assert step in "".join(advised(untracked).lines())
    text = text.replace("a_b.", "aws_s3_bucket.")
    saved = {at._replace(type="aws_s3_bucket"): one for at, one in state(**saved).items()}
    has_block = step in ("import a_b.c new`", "rm", "state mv")
    assert bool(advised(compare(read(text), saved, KILLED)).blocks()) == has_block


@pytest.mark.parametrize("kind", ["random_id", "time_static", "local_file", "terraform_data"])
def test_no_import_is_advised_by_an_id_where_it_would_do_harm(kind):
    advice = advised(Untracked((Created(f"{kind}.x", "1"),)))
    assert (advice.blocks(), f"{kind}.x 1`" in advice.file()) == ([], False)


@pytest.mark.parametrize(
    ("kind", "printed", "has_block"),
    [
        ("aws_vpc", "vpc-0a1b2c3d", True),
        ("aws_ec2_transit_gateway_route_table", "tgw-rtb-0123456789abcdef0", True),
        ("aws_iam_policy", "arn:aws:iam::1:policy/x", True),
        ("azurerm_subnet", "/subscriptions/1/resourceGroups/g/subnets/s", True),
        ("google_compute_network", "projects/p/global/networks/n", True),
        ("aws_route", "r-rtb-0a1b2c3d1080289494", False),
        ("aws_route_table_association", "rtbassoc-0a1b2c3d", False),
        ("aws_security_group_rule", "sgrule-12345678", False),
        ("aws_api_gateway_stage", "ags-abc-prod", False),
        ("aws_wafv2_ip_set", "0a1b2c3d-0a1b-0a1b-0a1b-0a1b2c3d0a1b", False),
        ("aws_ecs_cluster", "arn:aws:ecs:r:1:cluster/x", False),
        ("google_compute_instance_iam_member", "projects/p/i/roles/viewer/allUsers", False),
        ("aws_cloudwatch_log_metric_filter", "errors-0a1b2c3d", False),
        ("aws_default_route_table", "rtb-0a1b2c3d", False),
        ("helm_release", "web", False),
        ("unheard_of", "vpc-0a1b2c3d", False),
    ],
)
def test_an_id_that_nothing_vouches_for_gets_a_command_and_no_block(kind, printed, has_block):
    advice = advised(Untracked((Created(f"{kind}.x", printed),)))
    has_command = f"import {kind}.x {printed}`" in advice.file()
    assert (bool(advice.blocks()), has_command) == (has_block, not has_block)


@pytest.mark.parametrize(
    ("program", "version", "first"),
    [
        *[("terraform", "1.15.5", "mv"), ("terraform", "1.16.0-rc1", "rm")],
        *[("tofu", "1.11.5", "mv"), ("tofu", "1.12.0", "rm"), ("tofu", "", "rm")],
    ],
)
def test_an_object_that_a_lifecycle_may_retain_is_not_simply_set_aside(program, version, first):
    untracked = Untracked(replaced=(Replaced("a_b.c", "new", "exists"),))
    (line,) = advised(untracked, executable=program, version=version).lines()
    assert (re.search(r"state (mv|rm)", line)[1], "destroy = false" in line) == (
        first,
        first == "rm",
    )


def test_a_list_made_without_the_state_does_not_say_that_the_state_lacks_anything():
    text = advised(Untracked((Created("aws_vpc.x", "vpc-0a1b2c3d"),), compared=False)).file()
    assert "was not read" in text and "If the state lacks it" in text
    assert "import {" not in text and "not in the state" not in text


@given(st.text(), st.text(min_size=1))
def test_text_stays_text_in_an_import_block(key, value):
    where = f"aws_s3_bucket.c[{address.quote(key)}]"
    assert address.split(where).key == key
    text = advised(Untracked((Created(where, value),))).file()
    code = [line for line in text.splitlines() if line and not line.startswith("#")]
    assert [re.sub(r'"(?:[^"\\]|\\.)*"', "S", line) for line in code] == [
        *("import {", "  to = aws_s3_bucket.c[S]", "  id = S", "}")
    ]
    assert not re.search(r"[$%]\{", "".join(code))


def test_thousands_fit_a_record_and_the_termination_message_and_the_file_has_all():
    untracked = Untracked(tuple(Created(f"time_static.x[{n}]", "1" * 40) for n in range(5000)))
    run = Run(1, 1, "tofu", "apply", 1, True, untracked=untracked.bounded()._replace(imports="f"))
    assert len(run.untracked.created) + run.untracked.omitted == 5000
    assert len(json.dumps(record.run_to_json(run))) < 80_000
    assert advised(untracked).file().count("time_static.x[") == 5000
    verdict = Verdict(run, LockStatus("kept", Why.KEPT_BY_CHOICE, manual="unlock"))
    message = termination.compose([verdict] * 3, "crashed", 1).decode()
    assert (len(message) <= 4096, message.count("lock kept")) == (True, 3)
    assert message.endswith("more resources; see the log\n")
    assert "and 4990 more; the whole list is in f\n" in message


@pytest.mark.parametrize("text", ['{"encrypted_data": "x"}', "{", "Error", '{"version": 3}'])
def test_a_state_that_is_not_understood_is_not_taken_for_empty(text):
    assert parse(text) is None


@given(st.integers(1, 300), st.sampled_from([None, 2]), st.text(), st.booleans())
def test_a_state_is_read_alike_however_it_is_cut_and_laid_out(size, indent, text, sort):
    def resource(mode, *instances):
        return {"mode": mode, "type": "a_b", "name": "c", "instances": instances}

    first = {"index_key": text, "attributes": {"id": "é", "resources": [text]}, "status": "tainted"}
    deposed = {"index_key": text, "deposed": "1", "attributes": {"id": "old"}}
    resources = [resource("managed", first, deposed), resource("data", {}), resource("managed")]
    document = {"version": 4, "serial": 1234, "outputs": {"x": text}, "resources": resources}
    whole = json.dumps(document, indent=indent, sort_keys=sort, ensure_ascii=False)
    found = {address.Instance("", "a_b", "c", text): Saved("é", True)}
    assert parse(f"Warning: {{\n\n{whole}\nWarning", size) == Snapshot(
        found, 1234, frozenset(found)
    )
    assert parse(whole[:-1], size) is None


def test_a_state_may_be_larger_than_the_memory_but_one_object_may_not():
    def of(count, size):
        objects = [{"index_key": n, "attributes": {"x": "." * size}} for n in range(count)]
        resource = {"mode": "managed", "type": "a_b", "name": "c", "instances": objects}
        return json.dumps({"version": 4, "serial": 1, "resources": [resource]})

    assert (len(parse(of(300, 10_000)).objects), parse(of(1, 3_000_000))) == (300, None)
    assert parse(" \n") == Snapshot()


@pytest.mark.parametrize(("count", "is_whole"), [(5, True), (6000, True), (20_000, False)])
def test_a_lease_holds_the_journal_of_thousands(count, is_whole):
    ids = (f"subnet-{random.Random(n).getrandbits(68):017x}" for n in range(count))
    steps = [Step(f"module.net.aws_subnet.x[{n}]", "create", True, it) for n, it in enumerate(ids)]
    data = on_disk.packed(Journal(tuple(steps), frozenset(["closed"])), 64 << 10)
    journal = on_disk.decode(data.decode("ascii").encode())
    assert len(data) <= 128 << 10
    assert (set(journal.steps) == set(steps), "gap" not in journal.marks) == (is_whole, is_whole)
    torn = on_disk.decode(data[:-9])
    assert torn is None or "gap" in torn.marks or "closed" not in torn.marks


@pytest.mark.parametrize("guards_writes", [False, True])
def test_commands_pass_a_kept_lock_or_follow_its_release(guards_writes):
    backend = type("Some", (Backend,), {"guards_writes": guards_writes})("some", {})
    run = Run(1, 1, "tofu", "apply", 1, backend=backend, unlocked=False)
    text = Advice(run, Untracked((Created("a_b.c", "1"),))).file()
    assert ("-lock=false" not in text, "release it first" in text) == (guards_writes,) * 2
    step = messages.next_step("dir", [run])
    assert ("first release the lock" in step) == guards_writes
    assert step.endswith(f"`tfinit recover --state-dir dir --repair {run.id}`")
