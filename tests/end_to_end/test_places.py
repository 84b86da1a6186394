"""A lock is called free, or released, only in the place where the run took it."""

import base64
import json
import shutil

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lab import places, servers, standins
from lab.recovering import as_format_1, evict
from lab.sites import TFINIT
from tfinit.backends import identity
from tfinit.backends import kubernetes as kubeconfig
from tfinit.backends import s3 as aws
from tfinit.backends.access import Access
from tfinit.core.invocation import Invocation
from tfinit.core.process import Launch
from tfinit.core.run import Run
from tfinit.engines.directory import locate


def recover(site, before=(), **how):
    """The verdict on the lock, which the exit code and the record must agree with."""
    options = ["--state-dir", site.state_dir, "--report", site.report_file, "--grace=5s"]
    code = site.start(*before, TFINIT, *options, "recover", namespace=True, **how).wait()
    lock = site.verdict()["lock"]
    assert (code, len(site.records())) == ((1, 1) if lock == "unknown" else (0, 0))
    return lock


def kill(running):
    running.freeze_providers()
    running.engine.kill()
    running.wait()


# http


@pytest.mark.promise(1)
@pytest.mark.parametrize(
    ("engine", "kind", "marked"),
    [
        ("terraform", places.ByQuery, True),
        ("terraform", places.ByQuery, False),
        ("tofu", places.ByHeader, True),
    ],
    ids=["query", "query in format 1", "header"],
)
def test_another_state_behind_the_same_path_is_never_asked(make_site, server, engine, kind, marked):
    web = server(places.SharedPath)
    dev, prod = (make_site(engine, kind(web)).init() for _ in range(2))
    evict(dev)
    record = dev.records()[0].read_text()
    assert servers.TOKEN not in record and dev.backend.name not in record
    if not marked:
        as_format_1(dev)
    away = dev.folder.rename(dev.root / "away")
    web.requests.clear()
    assert recover(dev, cwd=prod.folder) == "unknown"

    dev.folder.mkdir()  # the same path, as in the next pod
    dev.config = prod.config
    assert recover(dev.init()) == "unknown"
    assert [it for it in web.requests if it.method != "GET"] == []

    if kind is places.ByQuery and marked:
        shutil.rmtree(dev.folder)
        away.rename(dev.folder)
        assert (recover(dev, cwd=prod.folder), dev.backend.lock()) == ("released", None)


def test_a_query_from_the_environment_must_be_the_runs_to_the_letter(make_site, server):
    site = make_site(backend=places.ByQuery(server(places.SharedPath)))
    address = {f"TF_HTTP_{name.upper()}": url for name, url in site.config.items()}
    site.env, site.config = site.env | address, {}
    evict(site.init())
    rotated = {name: url + "2" for name, url in address.items()}
    assert recover(site, env=rotated) == "unknown"
    assert (recover(site), site.backend.lock()) == ("released", None)


# AWS


@pytest.fixture
def accounts(server):
    return server(places.Accounts)


@pytest.fixture
def in_prod(make_site, server, accounts):
    site = make_site(backend=places.InProd(accounts, server(standins.Proxy, accounts.url).url))
    (site.root / ".aws").mkdir()
    site.keys = site.root / ".aws/credentials"
    site.keys.write_text(accounts.prod.profile("prod") + accounts.dev.profile("dev"))
    return site.init()


def test_another_accounts_table_does_not_show_the_lock_to_be_free(in_prod, accounts):
    site = evict(in_prod)
    record = site.records()[0].read_text()
    assert not any(word in record for word in site.keys.read_text().split() if len(word) == 40)
    assert recover(site, env={"AWS_PROFILE": "dev"}) == "unknown"
    assert accounts.prod.number in site.verdict()["why"]
    assert recover(site, env=accounts.dev.keys()) == "unknown"
    site.run("force-unlock", "-force", site.backend.lock())
    assert recover(site, env=accounts.prod.keys() | {"AWS_PROFILE": None}) == "free"


def test_a_lock_file_does_not_vouch_for_another_accounts_table(in_prod):
    in_prod.config["use_lockfile"] = True
    site = evict(in_prod.init("-reconfigure"))
    assert recover(site, env={"AWS_PROFILE": "dev"}) == "unknown"
    assert (recover(site), site.backend.lock()) == ("released", None)


def test_another_containers_role_may_be_in_another_account(in_prod, accounts):
    with places.CredentialAgent(accounts) as agent:
        in_prod.env |= {
            "AWS_PROFILE": None,
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{agent.url}/prod",
        }
        evict(in_prod)
        dev = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{agent.url}/dev"}
        assert (recover(in_prod, env=dev), recover(in_prod)) == ("unknown", "released")


def test_a_profile_that_turns_to_another_account_during_the_run(in_prod, accounts):
    running = in_prod.supervise().identified()
    in_prod.keys.write_text(accounts.dev.profile("prod"))
    kill(running)
    assert (in_prod.verdict()["lock"], bool(in_prod.backend.lock())) == ("unknown", True)


@pytest.mark.promise(1)
def test_variables_named_like_settings_are_not_settings(site):
    evict(site)
    shutil.rmtree(site.folder / ".terraform")
    assert recover(site, env={"profile": "prod", "bucket": "state"}) == "released"


ROLE = "arn:aws:iam::{0}:role/deploy".format
PROFILES = f"""
[default]
sso_account_id = 1 # a comment
[profile role]
s3 =
  role_arn = {ROLE(9)}
role_arn={ROLE(2)}
[profile helper]
credential_process = fetch --password SECRET
"""


@pytest.mark.parametrize(
    ("config", "env", "expected"),
    [
        ({}, {}, "account 1"),
        ({}, {"AWS_PROFILE": "role"}, "account 2"),
        ({"profile": "role"}, {"AWS_PROFILE": "helper"}, "account 2"),
        ({}, {"AWS_PROFILE": "helper"}, "profile helper with helper #"),
        ({}, {"AWS_CONFIG_FILE": "/absent"}, "the role of machine or container #"),
        ({}, {"AWS_WEB_IDENTITY_TOKEN_FILE": "t", "AWS_ROLE_ARN": ROLE(3)}, "account 3"),
        ({"assume_role": [{"role_arn": ROLE(9)}, {"role_arn": ROLE(4)}]}, {}, "account 4"),
        ({"access_key": "minio"}, {"AWS_PROFILE": "role"}, "access key #"),
        ({"profile": "role"}, {"AWS_ACCESS_KEY_ID": "minio"}, "access key # or account 2"),
    ],
)
def test_the_account_follows_the_credentials_that_the_engine_picks(tmp_path, config, env, expected):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(PROFILES)
    way = Access("terraform", {"HOME": str(tmp_path)} | env, "s3", config)
    assert aws.account(way, lambda secret: "#") == expected


# Kubernetes


@pytest.fixture
def other():
    with places.OtherCluster() as other:
        yield other


@pytest.fixture
def clustered(make_site, engine, other):
    site = make_site(engine, "kubernetes")
    site.kubeconfig = site.root / "kubeconfig"
    site.urls = {"ours": site.backend.server.url, "other": other.url}
    site.kubeconfig.write_text(places.kubeconfig("ours", **site.urls))
    site.config["config_path"] = "../kubeconfig"
    return site.init()


def test_a_change_of_context_during_the_run_does_not_move_the_probe(clustered, other):
    site = clustered
    running = site.supervise().holding()
    site.kubeconfig.write_text(places.kubeconfig("other", **site.urls))
    kill(running)
    assert other.requests == []
    assert (site.verdict()["lock"], site.backend.lock()) == ("released", None)


@pytest.mark.parametrize("engine", ["terraform"])
def test_a_context_that_turns_to_another_cluster_after_the_early_read(clustered, other):
    running = clustered.supervise().identified()
    clustered.kubeconfig.write_text(places.kubeconfig("ours", ours=other.url))
    kill(running)
    assert (other.requests, clustered.verdict()["lock"]) == ([], "unknown")


REWRITE_BEFORE_A_PROBE = """from tfinit.system import jobs
run = jobs.run
def rewrite_and_run(job):
    if "force-unlock" in job.work and os.path.exists("../rewritten"):
        os.replace("../rewritten", "../kubeconfig")
    return run(job)
jobs.run = rewrite_and_run"""


@pytest.mark.parametrize("engine", ["terraform"])
def test_a_context_that_turns_to_another_cluster_during_the_early_read(clustered, other):
    (clustered.root / "rewritten").write_text(places.kubeconfig("ours", ours=other.url))
    kill(clustered.supervise(patch=REWRITE_BEFORE_A_PROBE).wait_for("probed the lock early"))
    assert (other.requests, clustered.verdict()["lock"]) == ([], "unknown")


@pytest.mark.parametrize("engine", ["terraform"])
def test_a_recovery_takes_another_kubeconfig_only_for_the_same_cluster(clustered, other):
    site = evict(clustered)
    site.kubeconfig.write_text(places.kubeconfig("ours", ours=other.url))
    assert recover(site) == "unknown"
    ours = site.kubeconfig.rename(site.root / "ours")
    assert recover(site, env={"KUBE_CONFIG_PATH": str(ours)}) == "unknown"
    assert other.requests == []
    ours.write_text(places.kubeconfig("renamed", renamed=site.urls["ours"]))
    assert recover(site, env={"KUBE_CONFIG_PATH": str(ours)}) == "released"


def test_a_pod_in_another_cluster_does_not_probe(make_site, other):
    site = make_site(backend="kubernetes")
    cluster = site.backend.server
    del site.config["config_path"], site.config["insecure"]
    site.config["in_cluster_config"] = True

    def pod(url, authority):
        folder = "/var/run/secrets/kubernetes.io/serviceaccount"
        script = f'mount -t tmpfs none /var/run && mkdir -p {folder} && cp "$0" {folder}/ca.crt'
        script += f' && printf {servers.TOKEN} >{folder}/token && exec "$@"'
        env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
        env["KUBERNETES_SERVICE_PORT"] = url.rpartition(":")[2]
        return {"before": ["sh", "-c", script, authority], "env": env}

    ours = pod(cluster.url, cluster.folder / "cert.pem")
    site.write()
    init = site.start(*ours["before"], site.engine, "init", env=ours["env"], namespace=True)
    assert init.wait() == 0
    evict(site, **ours)
    assert (recover(site, **pod(other.url, other.certificate)), other.requests) == ("unknown", [])
    assert recover(site, **ours) == "released"


def cluster_in(path, text):
    path.write_text(text)
    return kubeconfig.cluster(Access("tofu", {}, "kubernetes", {"config_path": str(path)}))


names = st.text("ab1:/@_-. #'\"&*{", min_size=1, max_size=12)


@given(names, names, st.sampled_from([False, None, True]), st.sampled_from([2, 4]))
def test_a_kubeconfig_is_read_in_any_style(tmp_path_factory, ours, other, flow, indent):
    config = yaml.safe_load(places.kubeconfig(ours, **{other: "https://b", ours: "https://a"}))
    text = yaml.safe_dump(config, default_flow_style=flow, indent=indent)
    found = cluster_in(tmp_path_factory.getbasetemp() / "kubeconfig", text)
    assert found == (ours, ["https://a", "", "", ""])


def test_a_kubeconfig_as_the_cloud_tools_write_it(tmp_path):
    name = "arn:aws:eks:eu-west-1:1:cluster/prod"
    text = f"""---
clusters:
  - cluster:
      certificate-authority-data: {base64.b64encode(b"PEM").decode()}
      extensions:
      - extension:
          last-update: Mon, 01 Jan 2024 10:00:00 UTC
        name: cluster_info
      server: https://a  # production
    name: {name}
contexts:
- context:
    cluster: {name}
  name: 'prod'
current-context: "prod"
users:
- name: prod
  user:
    exec:
      installHint: Install the plugin by following
        its manual
"""
    assert cluster_in(tmp_path / "config", text) == ("prod", ["https://a", "PEM", "", ""])


def test_a_kubeconfig_with_quoted_keys_folded_values_and_anchors(tmp_path):
    text = """\ufeff"current-context": &name >-
  prod
'clusters':
- "name": base
  cluster: &base {"server": "https://b", tls-server-name: inner}
- name: *name
  cluster:
    <<: *base
    server: >-
      https://a
    certificate-authority-data: >
      UEVN
      UEVN
contexts: [{name: *name, context: {? cluster : *name}}]
"""
    found = cluster_in(tmp_path / "config", text.replace("\n", "\r\n"))
    assert found == ("prod", ["https://a", "PEMPEM", "inner", ""])


# Others


def test_another_machines_local_consul_agent_does_not_show_the_lock_to_be_free(make_site):
    site = make_site(backend="consul").init()

    options = ["--state-dir", site.state_dir, "--unlock=never"]
    kill(site.supervise(options=options).holding())
    servers.fetch(f"{site.backend.server.url}/v1/session/destroy/{site.backend.lock()}", "PUT")
    (site.root / "boot").write_text("another")
    script = 'mount --bind "$0" /proc/sys/kernel/random/boot_id && hostname other && exec "$@"'
    elsewhere = ["unshare", "--uts", "sh", "-c", script, site.root / "boot"]
    assert recover(site, before=elsewhere) == "unknown"
    assert recover(site) == "free"


@pytest.mark.parametrize(
    ("engine", "saved_plan"), [("terraform", False), ("terraform", True), ("tofu", False)]
)
def test_a_cloud_workspace_that_is_chosen_by_tags(make_site, server, engine, saved_plan):
    site = make_site(engine, places.ByTags(server(places.TaggedCloud)))
    site.env["TF_WORKSPACE"] = site.backend.name
    site.init()
    if saved_plan:
        site.run("plan", "-out=plan")
    running = site.supervise(*[site.engine, "apply", "-no-color", "plan"] * saved_plan).holding()
    assert site.backend.lock()
    (site.folder / ".terraform/terraform.tfstate").unlink()  # no falling back on the directory
    kill(running)
    assert (site.verdict()["lock"], site.backend.lock()) == ("released", None)


def recovered(folder, kind, config, theirs, ours, marked=True):
    """The way that a recovery with ``ours`` finds, once the run's directory is gone."""
    (folder / ".terraform").mkdir(exist_ok=True)
    saved = {"backend": {"type": kind, "config": config}}
    (folder / ".terraform/terraform.tfstate").write_text(json.dumps(saved))
    run = Run(2, 1, "terraform", "apply", 0.0, directory=str(folder))
    launch = Launch([], {"HOME": str(folder)} | theirs, 0)
    run, _ = locate(run, launch, Invocation("apply"))
    run = run if marked else run._replace(backend=run.backend._replace(fingerprint={}))
    shutil.rmtree(folder / ".terraform")
    return identity.for_record(run, "terraform", {"HOME": str(folder)} | ours, str(folder))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("gcs", "universe_domain"),
        ("azurerm", "endpoint"),
        ("azurerm", "ARM_ENDPOINT"),
        ("kubernetes", "proxy_url"),
        ("kubernetes", "config_context_auth_info"),
        ("cloud", "TF_CLOUD_PROJECT"),
        ("consul", "CONSUL_TLS_SERVER_NAME"),
    ],
)
def test_the_whole_address_is_the_runs(tmp_path, kind, name):
    config, env = ({}, {name: "theirs"}) if name.isupper() else ({name: "theirs"}, {})
    assert recovered(tmp_path, kind, config, env, {name: "ours"}).get(name) == "theirs"


@pytest.mark.parametrize(
    ("url", "probed"), [("https://a/lock", False), ("https://a/api/v4/projects/1/lock", True)]
)
def test_another_http_user_may_have_another_state_except_on_gitlab(tmp_path, url, probed):
    users = {"TF_HTTP_USERNAME": "a"}, {"TF_HTTP_USERNAME": "b"}
    assert bool(recovered(tmp_path, "http", {"lock_address": url}, *users)) == probed


def test_a_profile_with_another_server_is_another_place(tmp_path):
    (tmp_path / ".aws").mkdir()
    text = "[profile a]\nservices = own\n[services own]\ns3 =\n  endpoint_url = https://a\n"
    (tmp_path / ".aws/config").write_text(text)
    theirs, config = {"AWS_PROFILE": "a"}, {"use_lockfile": True}
    assert recovered(tmp_path, "s3", config, theirs, {}) is None
    assert recovered(tmp_path, "s3", config, theirs, theirs).doubt is None


def test_format_1_never_shows_that_a_place_is_the_same(tmp_path):
    assert recovered(tmp_path, "consul", {}, {}, {}, marked=False).doubt


@pytest.mark.parametrize(
    ("kind", "env"),
    [("kubernetes", {"KUBE_CONFIG_PATH": "/gone"}), ("http", {"TF_HTTP_LOCK_ADDRESS": "x://a?b"})],
)
def test_format_1_trusts_no_stand_in_for_what_it_left_out(tmp_path, kind, env):
    assert recovered(tmp_path, kind, {}, env, env, marked=False) is None
