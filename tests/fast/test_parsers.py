"""The parsers that this project wrote: what they should read, and that nothing breaks them."""

import contextlib
import io
import json
import shlex
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfinit import backends
from tfinit.backends import lock_info, pending
from tfinit.check.container import calls
from tfinit.cli import status
from tfinit.core import invocation, liveness
from tfinit.core.reasons import Why
from tfinit.core.settings import Settings, parse_duration
from tfinit.core.stop import Stop
from tfinit.engines import names, planfile
from tfinit.locks.errand import Errand
from tfinit.outputs import messages, report
from tfinit.records import format as record
from tfinit.records.directory import Directory
from tfinit.system import log

SAMPLES = [path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("records/*"))]
RECORD = SAMPLES[-1]
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


def mixtures(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=4)).map("".join)


@pytest.mark.parametrize(
    ("text", "seconds"),
    {
        "90": 90,
        "90s": 90,
        "1.5m": 90,
        "1h30m": 5400,
        "500ms": 0.5,
        " 2 Min\n": 120,
        ".5": 0.5,
    }.items(),
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "s", "-1", "1h30", "1e3", "nan", "1,5m", "5 5", "9" * 400])
def test_not_durations(text):
    with pytest.raises(ValueError, match="like"):
        parse_duration(text)


@given(mixtures("1", "9", ".", "h", "m", "s", " ", "ms"))
def test_a_duration_is_finite_or_refused(text):
    with contextlib.suppress(ValueError):
        assert 0 <= parse_duration(text) < 1e9


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        *((name, True) for name in ("/bin/terraform", "tofu", "terraform1.5.7", "tofu_v1.9.0-rc1")),
        *((name, False) for name in ("terraform-provider-aws_v5", "terraform-docs", "tofu-ls", "")),
    ],
)
def test_engine_names(name, engine):
    assert names.is_engine(name, ()) == engine


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-chdir=a apply -auto-approve", {"chdir": "a", "locking": True, "plan_file": None}),
        ("apply -var a=b -lock-timeout 1m saved", {"plan_file": "saved"}),
        ("plan --lock=False", {"locking": False}),
        ("plan -lock=false -lock", {"locking": True}),
        ("plan -var -lock=false", {"locking": True}),
        ("plan -future value -lock=f", {"locking": False}),
        ("apply -help", {"locking": False}),
        ("state rm a.b", {"operation": "state rm", "locking": True}),
        ("state list", {"locking": False}),
        ("state move a.b a.c", {"operation": "state mv", "locking": True}),
        ("state remove -lock=false a.b", {"operation": "state rm", "locking": False}),
        ("env delete -force blue", {"operation": "workspace delete", "workspace": "blue"}),
        ("workspace select -or-create blue", {"operation": "workspace new", "workspace": "blue"}),
        ("workspace select blue", {"operation": "workspace select", "workspace": None}),
        ("--chdir=a apply", {"chdir": "a", "locking": True}),
        ("-chdir a apply", {"chdir": "a", "locking": True, "plan_file": None}),
        ("'' apply", {"locking": True, "plan_file": None}),
        ("-help apply", {"locking": False}),
        ("-chdir=a -version plan", {"locking": False}),
        ("plan -var a=b --var-file=c", {"variables": (("var", "a=b"), ("var-file", "c"))}),
        ("S3cr3t=1", {"operation": "other"}),
    ],
)
def test_engine_arguments(line, expected):
    assert expected.items() <= invocation.parse(shlex.split(line), {})._asdict().items()


@pytest.mark.parametrize(
    ("line", "env", "expected"),
    [
        ("-chdir=a", {"TF_CLI_ARGS": "apply -auto-approve"}, {"chdir": "a", "locking": True}),
        ("state", {"TF_CLI_ARGS": "rm a.b"}, {"operation": "state rm"}),
        ("state move a b", {"TF_CLI_ARGS_state_move": "-lock=false"}, {"locking": False}),
        (
            "plan -var=c=3",
            {"TF_CLI_ARGS": "-var 'b=2 2'", "TF_CLI_ARGS_plan": "-var=a=1"},
            {"variables": (("var", "a=1"), ("var", "b=2 2"), ("var", "c=3"))},
        ),
    ],
)
def test_engine_arguments_from_the_environment(line, env, expected):
    assert expected.items() <= invocation.parse(line.split(), env)._asdict().items()


words = st.lists(st.sampled_from(["apply", "state", "-lock", "-chdir=", "-var", "--"]) | st.text())


@given(words, st.text(), st.text())
def test_any_arguments_parse_and_a_last_lock_false_always_counts(arguments, general, specific):
    env = {"TF_CLI_ARGS": general, "TF_CLI_ARGS_apply": specific}
    assert invocation.parse(arguments, env).operation.isprintable()
    assert not invocation.parse([*arguments, "x", "-lock=false"], env).locking


INFO = """Error: refused
│ Lock Info:
│   ID:        8ba2cf58-a5e1
│   Operation: OperationTypeApply
│   Who:       DOMAIN\\some one@host
│   Version:   1.15.5
│   Created:   1971-01-01 01:00:01.123456789 +0100 CET
│   Info:
  ID: forged
"""


def test_lock_info():
    expected = "8ba2cf58-a5e1", "DOMAIN\\some one@host", "OperationTypeApply", "1.15.5"
    assert lock_info.from_output(INFO) == (*expected, 365 * 86400 + 1.123456, False)


@given(mixtures(*INFO.splitlines(keepends=True), "  ID: ", "  Created: 9999-99-99 00:00:00Z"))
def test_any_output_gives_no_holder_or_one_with_a_harmless_id(text):
    found = lock_info.from_output(text)
    assert found is None or (found.id[0] != "-" and found.id.isascii() and " " not in found.id)


@given(st.dictionaries(st.sampled_from(["ID", "Who", "Created"]), values) | values)
def test_any_json_gives_no_holder_or_one_of_text(document):
    found = lock_info.from_json(json.dumps(document))
    assert found is None or all(isinstance(field, str) for field in found[:4])


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_record_survives_being_written_and_read(sample):
    opened = record.decode(sample)
    assert record.decode(record.encode(opened)) == opened


def test_the_format_has_every_field_of_a_record_and_is_written_as_in_the_sample():
    opened, stored = record.decode(RECORD), json.loads(RECORD)
    # These fields joined the format after the sample was written.
    stored["run"] = dict.fromkeys(("seen_on", "serial", "repair")) | stored["run"]
    stored["run"] = {"variables": [], "parallelism": 10} | stored["run"]
    stored["run"]["untracked"] = {"unread": None, "has_blocks": True} | stored["run"]["untracked"]
    assert json.loads(record.encode(opened)) == stored
    stored_elsewhere = "pod", "replaces_taint"  # in a Lease, and in the journal
    assert {*stored["run"], *stored, *stored_elsewhere} == {
        "version",
        "from_format_1",
        *opened._fields,
        *opened.run._fields,
    }


@given(st.integers(0, len(RECORD) - 2))
def test_a_torn_record_is_refused(length):
    with pytest.raises(ValueError, match="torn"):
        record.decode(RECORD[:length])


@given(st.data(), values)
def test_a_record_with_any_value_anywhere_is_refused_or_usable(data, value):
    document = place = json.loads(data.draw(st.sampled_from(SAMPLES)))
    while True:
        key = data.draw(st.sampled_from(list(place) if isinstance(place, dict) else [0]))
        if not (place[key] and isinstance(place[key], dict | list) and data.draw(st.booleans())):
            break
        place = place[key]
    place[key] = value
    try:
        opened = record.decode(json.dumps(document).encode())
    except ValueError:
        return
    verdict = pending(opened.run, Why.FAULT)
    assert json.dumps(report.as_json(verdict)) and messages.lock_line(verdict)
    signs = liveness.Signs(opened.place, 1.0, 0.0, "gone", "gone", None)
    errand = Errand(Directory("."), {}, Stop(Settings()), {})
    assert status._plan(errand, opened, signs, liveness.judge(opened, signs))


def test_a_record_cannot_bring_in_other_settings_than_an_address():
    document = json.loads(RECORD)
    document["run"]["backend"]["settings"] |= {"LD_PRELOAD": "x", "secret_key": "x"}
    assert record.decode(json.dumps(document).encode()) == record.decode(RECORD)


def test_an_address_has_no_secret():
    settings = {"endpoints": {"s3": "https://a:SECRET@host/p?k=SECRET"}, "token": "SECRET"}
    settings["assume_role_with_web_identity"] = {"role_arn": "r", "web_identity_token": "SECRET"}
    address = backends.of("s3", settings | {"AWS_SECRET_ACCESS_KEY": "SECRET"})
    assert "SECRET" not in repr(address)
    assert address.settings["endpoints"]["s3"].startswith("https://host/p")


@given(st.binary(max_size=40), st.booleans())
def test_any_plan_is_read_or_refused(tmp_path_factory, content, as_settings):
    if as_settings:
        value = bytes([10, len(content)]) + content
        backend = b"\n\x02s3\x1a\x01w" + bytes([18, len(value)]) + value
        content = bytes([106, len(backend)]) + backend
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as plan:
        plan.writestr("tfplan", content)
    path = tmp_path_factory.getbasetemp() / "plan"
    path.write_bytes(archive.getvalue())
    with contextlib.suppress(ValueError):
        assert isinstance(planfile.read(str(path)).config, dict)


@given(mixtures("exec ", "sh -c ", "'", '"', "|", ";", "\n", "#", "a=b ", "tfinit ", "\\"))
def test_any_script_in_a_manifest_gives_calls_with_a_program(script):
    assert all(call.argv for call in calls(["sh", "-c", script]))


@given(st.text())
def test_text_from_outside_cannot_forge_a_log_line(text):
    assert log.printable(text).isprintable()
