"""With no option and no variable, a retry makes no object twice. The truth is what moto holds."""

import itertools
import json

import pytest

from lab import recovering, servers, wrappers
from lab.printed import questions, repair_command
from lab.sites import APPLY, ENGINES, TFINIT
from lab.vpcs import Vpcs
from lab.waiting import until

WAYS = {
    "directly": lambda site: [site.name, *APPLY],
    "shell": lambda site: wrappers.shell(f"{site.name} {' '.join(APPLY)}; exit $?"),
    "controller": lambda site: wrappers.controller(site, "once", site.name),
}
ENDS = {
    "engine killed": lambda running: running.engine.kill(),
    "provider killed": lambda running: running.providers()[-1].kill(),
    "container killed": recovering.kill_container,
    "TERM": lambda running: running.signal(),
}

# Each takes the real AWS provider half a minute, so the shorter run has only this one.
TYPICAL = "tofu", "shell", "container killed"
CASES = [
    pytest.param(*case, marks=pytest.mark.only_from("pairs" if case == TYPICAL else "all"))
    for case in itertools.product(ENGINES, WAYS, ENDS)
]


def has_lock_id(site):
    records = site.root.glob(".local/state/tfinit/runs/*.json")
    return any(json.loads(path.read_text())["run"]["lock_id"] for path in records)


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("engine", "way", "end"), CASES)
def test_a_retry_is_refused_and_after_the_repair_it_converges(make_site, server, engine, way, end):
    site = make_site(engine).with_defaults()

    def apply():
        return site.start(TFINIT, "--", *WAYS[way](site), namespace=True)

    with Vpcs(site, server(servers.Moto), count=3) as cloud:
        running = cloud.wait_until_all_exist(apply())
        until(lambda: has_lock_id(site))
        ENDS[end](running)
        running.wait()
        cloud.let_go()

        retry = apply()
        retry.wait()
        assert (cloud.made_twice(), "Creating..." in retry.output()) == ([], False)
        lost = {key: at for key, at in cloud.objects().items() if key not in cloud.tracked()}
        assert "aws_vpc.last" in lost.values()
        assert all(at in retry.output() for at in lost.values())

        command = repair_command(retry.output())
        first = site.start(*command, env={"TFINIT_LOG_FORMAT": "json"}, namespace=True)
        assert (first.wait(200), questions(first.output())) == (1, ["aws_vpc.last"])
        second = site.start(*command, *cloud.found("aws_vpc.last"), namespace=True)
        assert second.wait(200) == 0, second.output()
        last = apply()
        assert (last.wait(), "0 added, 0 changed, 0 destroyed" in last.output()) == (0, True)
        assert (len(cloud.objects()), set(cloud.objects())) == (3, cloud.tracked())
