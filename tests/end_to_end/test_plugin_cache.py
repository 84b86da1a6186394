"""`--plugin-cache`: one download, no "text file busy", and no waiting for an apply."""

import signal
import threading
from pathlib import Path

import pytest

from lab import wrappers
from lab.registry import Registry
from lab.sites import APPLY, MID_APPLY, TFINIT
from lab.tools import tool
from lab.waiting import until


@pytest.fixture
def registry():
    with Registry() as registry:
        yield registry


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def new_site(make_site, registry):
    return lambda engine="terraform": registry.serve(make_site(engine, "local"))


def init(site, cache, *arguments, **how):
    return site.start(TFINIT, "--plugin-cache", cache, site.engine, *arguments, "init", **how)


def test_without_the_option_a_shared_cache_gives_text_file_busy(new_site, cache):
    cache.mkdir()
    first, second = new_site(), new_site()
    env = {"TF_PLUGIN_CACHE_DIR": str(cache)}
    assert first.start(first.engine, "init", env=env).wait() == 0
    first.start(first.engine, *APPLY).wait_for(MID_APPLY)
    failing = second.start(second.engine, "init", "-no-color", env=env)
    assert failing.wait() == 1
    assert "text file busy" in " ".join(failing.output().split())


@pytest.mark.parametrize("engine", ["terraform", "tofu", "terraform-1.5"])
def test_inits_beside_an_apply_succeed_on_one_download(new_site, registry, cache, engine):
    first, *others = [new_site(engine) for _ in range(4)]
    assert init(first, cache).wait() == 0
    applying = first.start(TFINIT, "--plugin-cache", cache, first.engine, *APPLY).wait_for(
        MID_APPLY
    )
    assert [running.wait() for running in [init(site, cache) for site in others]] == [0, 0, 0]
    assert init(others[0], cache).wait() == 0
    for site in others:
        site.run("plan")
    assert registry.downloads == 1
    assert str(cache) not in applying.providers()[0].exe()


def test_chdir_and_a_data_directory(new_site, cache):
    site = new_site()
    site.env["TF_DATA_DIR"] = "data"
    assert init(site, cache, "-chdir=work", cwd=site.root).wait() == 0
    (provider,) = site.folder.glob("data/providers/*/*/*/*/*")
    assert not provider.is_symlink()


def test_a_killed_init_poisons_nothing(new_site, registry, cache):
    killed, site = new_site(), new_site()
    running = init(killed, cache, namespace=True)
    registry.before_download = lambda: running.signal(signal.SIGKILL)
    running.wait()
    registry.before_download = lambda: None
    # What it leaves if the kill comes in mid-unpack.
    package = cache / "registry.terraform.io/hashicorp/time" / registry.version / registry.platform
    package.mkdir(parents=True, exist_ok=True)
    (package / f"terraform-provider-time_v{registry.version}").write_bytes(b"\x7fELF")
    (package / f"terraform-provider-time_v{registry.version}").chmod(0o755)
    assert init(site, cache).wait() == 0
    site.run("plan")


def test_a_stop_while_waiting_for_the_cache_is_prompt(new_site, registry, cache):
    go_on = threading.Event()
    registry.before_download = go_on.wait
    slow = init(new_site(), cache)
    until(lambda: registry.downloads)
    waiting = init(new_site(), cache)
    until(
        lambda: any(
            "lock" in Path(f"/proc/{child.pid}/wchan").read_text()
            for child in waiting.main.children()
        )
    )
    assert waiting.signal().wait() == 143
    go_on.set()
    assert slow.wait() == 0


def test_an_unusable_cache_does_not_stop_the_init(new_site):
    running = init(new_site(), "/proc/cache")
    assert running.wait() == 0
    assert "without the plugin cache" in running.output()


def test_the_example_shim(new_site, registry, cache):
    shim = Path(__file__).parents[2] / "examples/terraform"
    for site in (new_site(), new_site()):
        env = {"REAL_ENGINE": site.engine, "TFINIT_PLUGIN_CACHE": str(cache)}
        assert site.start(shim, "-chdir=.", "init", env=env).wait() == 0
        assert site.supervise(shim, "plan", env=env).wait() == 0
        assert site.verdict()["executable"] == site.engine
    assert registry.downloads == 1


def test_a_warning_about_the_cache_is_in_the_style_of_the_log(make_site):
    site = make_site()
    site.write()
    words = "--plugin-cache=/proc/none", site.engine, "init"
    quiet, as_json = (site.start(TFINIT, style, *words) for style in ("-q", "--log-format=json"))
    quiet.wait(), as_json.wait()
    assert "plugin cache" not in quiet.output()
    assert '"code": "plugin_cache_failed"' in as_json.output()


def own_copies(folder):
    packages = list(folder.glob("**/.terraform/providers/*/*/*/*/*"))
    return len(packages) - sum(package.is_symlink() for package in packages)


def test_terragrunts_units_share_one_download(new_site, registry, cache, engine):
    site = new_site(engine)
    site.resources = {"time_static": {"done": {}}}
    site.write(), site.put_on_path()
    for name in "abc":
        (unit := site.root / "units" / name).mkdir(parents=True)
        (unit / "terragrunt.hcl").write_text(f'terraform {{\n source = "{site.folder}"\n}}\n')
    terragrunt = tool("terragrunt"), "run", "--all", "--non-interactive", "--", "plan"
    running = site.start(TFINIT, "--plugin-cache", cache, *terragrunt, cwd=site.root / "units")
    assert (running.wait(), "tfinit:" in running.output()) == (0, False)
    assert (registry.downloads, own_copies(site.root / "units")) == (1, 3)
    assert list(cache.glob("*/*/*/*/*/terraform-provider-*"))


def as_a_wrapper_on_path(site, text):
    site.put_on_path(wrappers.script(site, text))
    return "sh", "-c", "terraform init"


def by_a_link_of_ones_own(site):
    site.put_on_path(link := site.shield())
    return "sh", "-c", f"{link} init"


SHIM = Path(__file__).parents[2] / "examples/terraform"
WAYS_DOWN = {
    "another tfinit": lambda site: ("sh", "-c", "tfinit terraform init"),
    "a wrapper that looks on PATH": lambda site: as_a_wrapper_on_path(site, 'terraform "$@"'),
    "the example shim": lambda site: as_a_wrapper_on_path(
        site, f'REAL_ENGINE=$ENGINE TFINIT_PLUGIN_CACHE=../../cache {SHIM} "$@"'
    ),
    "a link of one's own": by_a_link_of_ones_own,
}


@pytest.mark.parametrize("way", WAYS_DOWN)
def test_the_cache_applies_below_a_script(new_site, cache, way):
    site = new_site()
    site.put_on_path()
    command = WAYS_DOWN[way](site)
    running = site.start(TFINIT, "--plugin-cache=../../cache", *command)
    assert (running.wait(), "tfinit:" in running.output()) == (0, False)
    assert own_copies(site.folder) == len(list(cache.glob("*/*/*/*/*"))) == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_the_pid_that_its_caller_knows_reaches_a_cached_init(
    new_site, registry, cache, number
):
    site, go_on = new_site(), threading.Event()
    registry.before_download = go_on.wait
    running = site.start(site.shield(), "init", env={"TFINIT_PLUGIN_CACHE": str(cache)})
    until(lambda: registry.downloads)
    try:
        running.signal(number).wait_for("interrupted the engine", timeout=30)
    finally:
        go_on.set()  # an engine does not abandon a download from a mirror
    until(lambda: not running.survivors(), running.output)
    assert init(site, cache).wait() == 0


@pytest.mark.parametrize(
    ("options", "script"),
    [([], '"$ENGINE" init'), (["--no-shield"], "tfinit true; terraform init")],
)
def test_a_cache_that_no_init_has_used_says_so(new_site, cache, options, script):
    site = new_site()
    site.put_on_path()
    words = TFINIT, "--plugin-cache", cache, *options, "sh", "-c"
    running = site.start(*words, script)
    assert (running.wait(), running.output().count("no init has used")) == (0, 1)
    assert init(site, cache).wait() == 0
    later_step = site.start(*words, "terraform version")
    assert (later_step.wait(), "tfinit:" in later_step.output()) == (0, False)


def test_an_init_that_passes_the_cache_by_is_named_while_its_server_runs(new_site, registry, cache):
    site = new_site()
    site.put_on_path()
    script = 'terraform init; rm -r .terraform; echo second; "$ENGINE" init; echo served; sleep 600'
    running = site.start(TFINIT, "-v", "--plugin-cache", cache, "sh", "-c", script)
    registry.before_download = lambda: until(
        lambda: "found an engine" in running.output().rpartition("second")[2]
    )
    assert running.wait_for("served").output().count("has no effect on an init") == 1
