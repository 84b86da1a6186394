"""The shorter runs of the suite cover what the manual says they do."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from lab import depth
from lab.backends import KINDS
from lab.kernels import KERNELS
from lab.sites import ENGINES

LIST = """
import json, pytest
from lab import depth
class Lister:
    def pytest_collection_finish(self, session):
        print(json.dumps({
            level: [
                [case.originalname, depth.pairs(case), promises(case)]
                for case in depth.choose(session.items, level)
            ]
            for level in depth.DEPTHS
        }))
def promises(case):
    return [mark.args[0] for mark in case.iter_markers("promise")]
pytest.main(["--collect-only", "-p", "no:terminal", "-o", "addopts=--import-mode importlib",
             "tests/end_to_end"], [Lister()])
"""

# Each takes a minute of CPU, or a large download.
TOO_LONG_FOR_CI = {
    "test_an_answer_that_came_during_a_save_is_not_waited_for",
    "test_an_object_that_is_named_from_a_lost_value_is_not_replaced",
    "test_five_thousand_at_risk_and_a_state_of_fifty_megabytes",
    "test_no_block_fails_the_plan_and_none_replaces_its_object",
    "test_nomad_stops_a_job",
    "test_the_github_recipe_under_act",
}


@pytest.fixture(scope="module")
def chosen():
    root = Path(__file__).parents[2]
    code = f"import sys; sys.path.insert(0, 'tests')\n{LIST}"
    return json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=root))


def pairs_in(cases):
    return {tuple(map(tuple, pair)) for _, pairs, _ in cases for pair in pairs}


def test_each_depth_covers_what_it_says(chosen):
    quick = {value for pair in pairs_in(chosen["quick"]) for _, value in pair}
    assert quick >= {*KINDS, *ENGINES, *KERNELS}
    assert {number for *_, numbers in chosen["quick"] for number in numbers} == set(depth.PROMISES)

    in_pairs, in_all = ({name for name, *_ in chosen[one]} for one in ("pairs", "all"))
    assert in_all - in_pairs == TOO_LONG_FOR_CI
    wanted = [("engine", ENGINES), ("kernel", KERNELS)]
    assert pairs_in(chosen["pairs"]) >= {
        *(
            (("backend", kind), (name, one))
            for kind in KINDS
            for name, all in wanted
            for one in all
        ),
        *((("engine", engine), ("kernel", kernel)) for engine in ENGINES for kernel in KERNELS),
    }
