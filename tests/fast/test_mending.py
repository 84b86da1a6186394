"""Which steps a repair chooses, and what it makes of what is typed."""

import json

import pytest

from tfinit.core.address import split
from tfinit.core.process import Place
from tfinit.core.run import Record, Repair, Run
from tfinit.core.settings import BadInput
from tfinit.journal import graph, imports, mending, plan
from tfinit.journal.entries import Journal, Step
from tfinit.journal.mending import Scene
from tfinit.journal.plan import Change
from tfinit.journal.statefile import Saved, Snapshot
from tfinit.records import format as record
from tfinit.repair import request
from tfinit.repair.state import without_warnings

RUN = Run(1, 1, "tofu", "apply", 1, version="1.11.5")
AT, OTHER = "a_b.c", "a_b.d"
MADE, CUT_OFF = Step(AT, "create", True, "new"), Step(AT, "create", began=1)
GONE = Step(AT, "delete", True, old_id="old")
IMPORT, DROP = f"import {AT} new", f"state rm {AT}"
ASIDE = f"state mv {AT} {imports.aside_of(AT, RUN)}"


def state_of(objects, serial=5, **more):
    return Snapshot({split(at): Saved(key) for at, key in objects.items()}, serial, **more)


def change(at, creates=False, destroys=False, **more):
    plain = Change(at, creates, destroys, False, False, (), {}, False)
    return {split(at): plain._replace(**more)}


def outcome(steps, objects={}, run=RUN, marks=("closed",), **scene):  # noqa: B006
    scene = Scene(scene.pop("state", None) or state_of(objects), **scene)
    survey = mending.survey(run, Journal(tuple(steps), frozenset(marks)), scene)
    commands = [" ".join([one.verb, *one.words]) for one in survey.commands]
    return commands + [f"ask {one.address}" for one in survey.questions]


@pytest.mark.parametrize(
    ("steps", "saved", "serial", "expected"),
    [
        ([MADE], None, None, [IMPORT]),
        ([MADE], "new", None, []),
        ([CUT_OFF], None, None, [f"ask {AT}"]),
        ([MADE._replace(id=None)], None, None, [f"ask {AT}"]),
        ([GONE, MADE], "old", None, [DROP, IMPORT]),
        ([MADE._replace(old_id="old")], "old", None, [ASIDE, IMPORT]),
        ([MADE, GONE._replace(done=False)], "old", None, [ASIDE, IMPORT]),
        # A saved plan prints no old ID, so only the serial shows that nobody has applied since.
        ([MADE], "old", 5, [ASIDE, IMPORT]),
        ([MADE], "theirs", 4, [f"ask {AT}"]),
        ([GONE, MADE], "theirs", None, [f"ask {AT}"]),
        # What was destroyed is an object that an earlier run had deposed.
        ([GONE._replace(old_id="older"), MADE], "old", 5, [ASIDE, IMPORT]),
    ],
)
def test_only_an_object_that_is_shown_to_be_the_old_one_gives_way(steps, saved, serial, expected):
    assert outcome(steps, {AT: saved} if saved else {}, RUN._replace(serial=serial)) == expected


def test_a_deposed_object_is_moved_and_never_dropped():
    for objects in ({}, {AT: "old"}):
        state = state_of(objects, deposed=frozenset([split(AT)]))
        assert outcome([GONE, MADE], state=state) == [ASIDE, IMPORT]


@pytest.mark.parametrize(("version", "expected"), [("1.11.5", ASIDE), ("1.12.0", f"ask {AT}")])
def test_an_old_object_that_may_be_retained_is_left_to_a_person(version, expected):
    run, steps = RUN._replace(version=version), [MADE._replace(old_id="old")]
    assert outcome(steps, {AT: "old"}, run, may_be_retained=True)[0] == expected


def test_a_name_that_has_passed_to_another_address_is_not_destroyed_at_the_old_one():
    steps = [GONE._replace(address=OTHER, old_id="new"), MADE]
    doomed = change(OTHER, destroys=True)
    assert outcome(steps, {OTHER: "new", AT: "new"}, plan=doomed) == [f"state rm {OTHER}"]
    assert outcome([MADE], {OTHER: "new", AT: "new"}, plan=doomed) == []


def test_an_id_that_is_known_to_be_anothers_is_refused():
    elsewhere = Step(OTHER, "create", True, "x")
    assert outcome([CUT_OFF], {OTHER: "x"}, found={AT: "x"}) == [f"ask {AT}"]
    assert outcome([CUT_OFF, elsewhere], found={AT: "x"})[-1] == f"ask {AT}"
    assert outcome([GONE, CUT_OFF], {AT: "old"}, found={AT: "old"}) == [DROP, f"import {AT} old"]


def test_an_answer_that_is_repeated_changes_nothing_and_a_new_one_replaces_it():
    run = RUN._replace(repair=Repair(found={AT: mending.mark_of(AT, "x/1")}))
    assert outcome([CUT_OFF], {AT: "1"}, run, found={AT: "x/1"}) == []
    assert outcome([CUT_OFF], {AT: "1"}, run, found={AT: "x/2"}) == [DROP]


def test_with_no_new_object_the_old_one_is_put_back():
    aside, run = imports.aside_of(AT, RUN), RUN._replace(repair=Repair(absent=(AT,)))
    assert outcome([CUT_OFF], {aside: "old"}, run) == [f"state mv {aside} {AT}"]


def test_moves_that_were_begun_are_finished_though_no_plan_shows_them_any_more():
    moves = {f"a_b.x[{n}]": f"a_b.y[{n}]" for n in range(2)}
    run, steps = RUN._replace(repair=Repair(moves=moves)), [MADE._replace(address="a_b.y[2]")]
    assert outcome(steps, {"a_b.y[0]": "0", "a_b.x[1]": "1"}, run) == ["state mv a_b.x[1] a_b.y[1]"]


def test_an_access_key_is_rotated_since_its_secret_is_lost():
    at = "aws_iam_access_key.ci"
    run, steps = RUN._replace(repair=Repair(imported=(at,))), [Step(at, "create", True, "AKIA")]
    assert outcome(steps, {at: "AKIA"}, run) == [f"taint {at}"]


def test_a_value_that_no_lease_holds_is_asked_for_only_if_an_object_would_be_replaced():
    steps = [Step("random_id.name", "create", True), MADE]
    for destroys, expected in ((False, []), (True, ["ask random_id.name"])):
        planned = {"plan": change(AT, destroys, destroys), "is_planned": True}
        assert outcome(steps, {AT: "new"}, **planned) == expected


def test_with_a_gap_all_that_is_yet_to_be_made_is_in_question():
    planned = change(OTHER, creates=True) | change("time_sleep.x", creates=True)
    assert outcome([], plan=planned, marks=["gap"]) == [f"ask {OTHER}"]
    assert outcome([], plan=planned) == []


def test_a_create_that_was_about_to_begin_is_in_question_if_the_journal_died_with_its_engine():
    edges = [(OTHER, "local.x"), ("local.x", AT), ("a_b.e", OTHER)]
    text = "\n".join(f'"[root] {one} (expand)" -> "[root] {it} (expand)"' for one, it in edges)
    planned = change(OTHER, creates=True) | change("a_b.e[0]", creates=True)
    scene = {"plan": planned, "graph": graph.parse(text), "marks": []}
    assert outcome([MADE], {AT: "new"}, **scene) == [f"ask {OTHER}"]
    assert outcome([CUT_OFF], **scene) == [f"ask {AT}"]
    assert outcome([MADE], {AT: "new"}, **scene | {"marks": ["closed"]}) == []
    busy = [MADE, Step("a_b.f", "update")]
    assert outcome(busy, {AT: "new"}, RUN._replace(parallelism=1), **scene) == []


@pytest.mark.parametrize(
    ("kind", "arguments", "expected"),
    [
        ("random_id", {"prefix": None}, "ID"),
        ("random_id", {"prefix": "a-{id}"}, "a-{id},ID"),
        ("random_id", {}, None),
        ("random_integer", {"min": 0, "max": 9, "seed": None}, "ID,0,9"),
        (
            "aws_route_table_association",
            {"subnet_id": None, "gateway_id": "g", "route_table_id": "r"},
            "g/r",
        ),
        ("aws_route_table_association", {"gateway_id": None, "route_table_id": "r"}, None),
    ],
)
def test_an_id_is_put_together_only_from_arguments_that_are_known(kind, arguments, expected):
    assert imports.import_id(kind, "ID", arguments) == expected


@pytest.mark.parametrize(
    ("objects", "serial", "on_record", "expected"),
    [
        ({AT: "old", OTHER: "x"}, 5, 5, True),
        ({AT: "old", OTHER: "x"}, 6, 5, False),
        ({AT: "old", OTHER: "x"}, 9, None, False),
        ({AT: "old", OTHER: "x"}, 5, None, True),
        ({AT: "theirs", OTHER: "x"}, 6, None, False),
        ({AT: "old", OTHER: "x", "a_b.e": "theirs"}, 6, None, False),
        ({AT: "old", OTHER: "x", "a_b.e": "theirs"}, 8, None, False),
        ({AT: "old"}, 6, None, False),
        ({}, 6, None, False),
    ],
)
def test_a_failed_upload_is_pushed_only_over_the_state_that_its_run_left(
    objects, serial, on_record, expected
):
    rescued, run = state_of({AT: "new", OTHER: "x"}, 9), RUN._replace(serial=on_record)
    journal = Journal((GONE, MADE))
    assert mending.may_push(run, journal, state_of(objects, serial), rescued) == expected


@pytest.mark.parametrize("change", [{"checksum": 7}, {"tainted": True}])
def test_nor_over_a_change_that_keeps_the_id(change):
    state, rescued = state_of({OTHER: "none"}), state_of({OTHER: "none", AT: "new"}, 9)
    changed = Snapshot({split(OTHER): Saved("none", **change)}, 6)
    for journal in (Journal((MADE,)), None):
        assert [mending.may_push(RUN, journal, it, rescued) for it in (state, changed)] == [
            True,
            False,
        ]


def test_only_a_move_that_an_import_would_block_is_carried_out():
    moved = change("terraform_data.x", moved_from="null_resource.x")
    assert outcome([MADE], {"null_resource.x": "1"}, plan=moved, is_planned=True) == [IMPORT]


def test_how_far_a_repair_has_come_is_kept_in_the_record():
    repair = Repair(True, True, ('a_b.c["é"]',), {AT: "1f"}, (OTHER,), {AT: OTHER})
    kept = Record(RUN._replace(repair=repair, serial=-1), (1, 1), Place("m", "b", "n"))
    assert record.decode(record.encode(kept)).run == kept.run


@pytest.mark.parametrize(
    ("typed", "address", "key"),
    [
        ("a_b.c=x=y", AT, "x=y"),
        (" a_b.c = 'x' ", AT, "x"),
        ('a_b.c["k=1"]=-x', 'a_b.c["k=1"]', "-x"),
        ("module.m[eu].a_b.c[0]=x", 'module.m["eu"].a_b.c[0]', "x"),
    ],
)
def test_an_answer_is_understood_as_people_type_it(typed, address, key):
    known = [AT, 'a_b.c["k=1"]', 'module.m["eu"].a_b.c[0]']
    assert request.read(["all"], [typed], [], []).answers(known) == ({address: key}, [])


def test_two_ids_for_one_address_are_refused():
    with pytest.raises(BadInput, match="two IDs"):
        request.read(["all"], ["a_b.c=1", "a_b.c=2"], [], [])


@pytest.mark.parametrize("indent", [None, 2])
def test_warnings_may_surround_a_state_or_a_plan(indent):
    text = json.dumps({"configuration": {"root_module": {}}}, indent=indent)
    output = f"Warning: x {{\n{text}\nWarning: y\n  z {{\n}}\n"
    assert (without_warnings(output), plan.parse(output)) == (text + "\n", ({}, []))
