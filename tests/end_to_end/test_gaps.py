"""A stop of which tfinit knows only a part, as with a gap in its journal."""

import signal
import subprocess
import threading

import pytest

from lab import objects, wrappers
from lab.printed import questions, repair_command
from lab.running import freeze
from lab.sites import APPLY, TFINIT
from lab.waiting import until

WRAPPERS = {
    "concise": 'exec "$ENGINE" "$@" -concise',
    "copied": '"$ENGINE" "$@" | (trap "" TERM; cat)',
}


@pytest.fixture
def cloud(make_site):
    with objects.Objects(make_site("tofu").with_defaults()) as cloud:
        cloud.declare(1, 300)
        cloud.site.init()
        yield cloud


def test_the_retry_is_refused_and_the_repair_asks_about_what_is_left(cloud):
    site = cloud.site
    running = site.supervise("tofu", *APPLY, "-concise")
    until(lambda: len(cloud.made) == 2, running.output)
    running.signal().wait()
    assert cloud.retry(TFINIT, namespace=True) == [objects.REFUSED]
    command = repair_command(site.started[-1].output())
    first = site.start(*command, env={"TFINIT_LOG_FORMAT": "json"}, namespace=True)
    assert (first.wait(), questions(first.output())) == (1, [objects.SLOW])
    answer = f"--found={objects.SLOW}={max(cloud.made)}"
    assert site.start(*command, answer, namespace=True).wait() == 0
    assert cloud.retry(TFINIT, namespace=True) == [objects.CONVERGED]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_stop_before_the_apply_has_begun_blocks_nothing(cloud, wrapper):
    site = cloud.site
    site.put_on_path(wrappers.script(site, WRAPPERS[wrapper]))
    running = site.supervise("tofu", "apply", "-no-color", stdin=subprocess.PIPE)
    running.wait_for("Enter a value").wait_for("holding its lock").signal().wait()
    assert cloud.retry(TFINIT, namespace=True) == [objects.CONVERGED]


@pytest.mark.parametrize("is_journal_lost", [False, True])
def test_a_create_that_its_dead_keeper_never_saw_is_not_made_again(cloud, is_journal_lost):
    site, script = cloud.site, "until [ -e go ]; do sleep 0.1; done; echo yes"
    running = site.supervise(*wrappers.shell(f"({script}) | tofu apply -no-color"))
    running.wait_for("Enter a value").wait_for("read the lock's ID")
    (journal,) = until(lambda: list(site.root.glob(".local/state/tfinit/runs/*.journal")))
    freeze(keeper := running.engine.parent())
    if is_journal_lost:
        journal.unlink()
    (site.folder / "go").touch()
    until(lambda: len(cloud.made) == 2)
    keeper.kill()
    running.wait()
    assert cloud.retry(TFINIT, namespace=True) == [objects.REFUSED]


def test_a_taint_that_only_the_retry_finds_is_named_before_it_is_destroyed(proxied, proxy):
    site, is_read = proxied.with_defaults(), threading.Event()

    class SlowToRead(objects.Objects):
        def answer(self, request):
            if request.method == "GET" and request.path.endswith("/1002") and not is_read.is_set():
                is_read.set()
                proxy.hang()
            return super().answer(request)

    with SlowToRead(site) as cloud:
        cloud.declare(1, 0)
        running = site.init().supervise("terraform", *APPLY)
        until(is_read.is_set, running.output)
        proxy.fault = lambda it: it.method == "GET" and it.path.endswith(site.backend.name) and 403
        running.signal().wait()
        assert site.verdict()["blocks_retry"] and not site.verdict()["untracked"]["compared"]
        proxy.fault = lambda request: None
        assert cloud.retry(TFINIT, namespace=True) == [objects.CONVERGED]
    before = site.started[-1].output().partition("Destroying...")[0]
    assert cloud.destroyed == [objects.SLOW] and f"untaint {objects.SLOW}" in before


class Duplicated(Exception):
    pass


@pytest.mark.xfail(
    strict=True, raises=Duplicated, reason="no journal, or no record, tells of the call"
)
@pytest.mark.parametrize("lack", ["a journal", "its records"])
def test_a_retry_after_a_graceful_stop_makes_nothing_twice_even_without(cloud, lack):
    site = cloud.site
    script = wrappers.SCRIPT if lack == "a journal" else f"tofu {' '.join(APPLY)}"
    running = site.supervise(*wrappers.shell(f"{script}; :"))
    until(lambda: len(cloud.made) == 2, running.output)
    running.signal().wait()
    home = {"XDG_STATE_HOME": str(site.root / "new")} if lack == "its records" else {}
    outcomes = cloud.retry(TFINIT, env=home, namespace=True)
    if outcomes == [objects.DUPLICATED]:
        raise Duplicated
    assert outcomes == [objects.REFUSED]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("victim", ["provider", "engine"])
def test_a_create_in_a_gap_is_not_made_again_if_only_the_output_tells_of_its_end(
    cloud, wrapper, victim
):
    site = cloud.site
    site.put_on_path(wrappers.script(site, WRAPPERS[wrapper]))
    running = site.supervise("tofu", *APPLY)
    until(lambda: len(cloud.made) == 2, running.output)
    if victim == "provider":
        running.providers()[-1].kill()
    else:
        running.engine.send_signal(signal.SIGINT)
    running.wait()
    assert (site.verdict()["untracked"]["complete"], site.verdict()["state"]) == (
        False,
        "uncertain",
    )
    assert cloud.retry(TFINIT, namespace=True) == [objects.REFUSED]


HIDING_ERRORS = {
    "only the errors": 'exec "$ENGINE" "$@" 2>>errors.log',
    "and copying": '"$ENGINE" "$@" 2>>errors.log | cat',
    "all the output": 'exec "$ENGINE" "$@" >all.log 2>&1',
    "with an error of its own": '"$ENGINE" "$@" 2>>errors.log || { echo Error: failed; exit 1; }',
}


@pytest.mark.parametrize("wrapper", HIDING_ERRORS)
def test_a_create_is_not_made_again_if_a_wrapper_hides_that_its_provider_died(cloud, wrapper):
    site = cloud.site
    site.put_on_path(wrappers.script(site, HIDING_ERRORS[wrapper]))
    running = site.supervise("tofu", *APPLY)
    until(lambda: len(cloud.made) == 2, running.output)
    running.providers()[-1].kill()
    running.wait()
    assert cloud.retry(TFINIT, namespace=True) == [objects.REFUSED]


@pytest.mark.xfail(
    strict=True, raises=Duplicated, reason="the wrapper's error is taken for the engine's"
)
def test_nor_if_it_hides_that_in_a_pipe_and_prints_an_error_of_its_own(cloud):
    site = cloud.site
    wrapper = '"$ENGINE" "$@" 2> >(cat >errors.log) || { echo Error: failed; exit 1; }'
    site.put_on_path(wrappers.script(site, wrapper))
    running = site.supervise("tofu", *APPLY)
    until(lambda: len(cloud.made) == 2, running.output)
    running.providers()[-1].kill()
    running.wait()
    outcomes = cloud.retry(TFINIT, namespace=True)
    if outcomes == [objects.DUPLICATED]:
        raise Duplicated
    assert outcomes == [objects.REFUSED]


@pytest.mark.parametrize("wrapper", HIDING_ERRORS)
def test_an_apply_that_succeeds_out_of_sight_blocks_nothing(cloud, wrapper):
    site = cloud.site
    cloud.declare(1, 0)
    site.put_on_path(wrappers.script(site, HIDING_ERRORS[wrapper]))
    assert site.supervise("tofu", *APPLY).wait() == 0
    assert cloud.retry(TFINIT, namespace=True) == [objects.CONVERGED]


def test_an_apply_that_is_declined_in_a_gap_blocks_nothing(cloud):
    site = cloud.site
    site.supervise(*wrappers.shell("echo no | tofu apply -concise")).wait()
    assert cloud.retry(TFINIT, namespace=True) == [objects.CONVERGED]


def test_a_provisioners_error_in_a_gap_is_not_taken_for_a_dead_provider(cloud):
    site, command = cloud.site, "echo Error: Request cancelled by the server; test -e again"
    cloud.declare(1, 0)
    site.resources[objects.KIND]["slow"]["provisioner"] = {"local-exec": {"command": command}}
    site.write()
    assert site.supervise("tofu", *APPLY, "-concise").wait() == 1
    assert not site.verdict()["blocks_retry"]


@pytest.mark.parametrize("form", ["-no-color", "-json", "-input=false"])
@pytest.mark.parametrize("copier", ["", '2>&1 | cat; exit "${PIPESTATUS[0]}"'])
def test_an_apply_that_only_fails_in_a_gap_blocks_nothing(cloud, copier, form):
    site = cloud.site
    site.put_on_path(wrappers.script(site, f'"$ENGINE" "$@" {copier}'))
    site.resources[objects.KIND]["slow"]["lifecycle"] = {
        "precondition": {"condition": f'${{{objects.DONE}.id == ""}}', "error_message": "no"}
    }
    site.write()
    assert site.supervise("tofu", "apply", "-auto-approve", "-concise", form).wait() == 1
    assert list(cloud.made.values()) == ["done"]
    cloud.declare(1, 0)
    assert cloud.retry(TFINIT, namespace=True) == [objects.CONVERGED]
