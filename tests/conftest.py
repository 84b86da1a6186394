import contextlib
import itertools
import os
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, settings

from lab import backends, janitor, servers, standins
from lab.kernels import KERNELS
from lab.running import Running
from lab.sites import ENGINES, TFINIT, Site, base_env

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # the workers inherit the mark
        stack = contextlib.ExitStack()
        stack.enter_context(janitor.on_duty())
        config.add_cleanup(stack.close)


@pytest.fixture(scope="session")
def server(tmp_path_factory, worker_id):
    """Starts each kind of server the first time it is asked for."""
    base = tmp_path_factory.getbasetemp()
    common = base if worker_id == "master" else base.parent
    with contextlib.ExitStack() as stack:
        started = {}

        def get(kind, *arguments):
            if (kind, arguments) not in started:
                # On pg an engine takes a lock that is common to all states in the database.
                if kind.__module__ == servers.__name__ and kind is not servers.Postgres:
                    started[kind, arguments] = servers.shared(kind, arguments, common)
                else:
                    started[kind, arguments] = stack.enter_context(kind(*arguments))
            return started[kind, arguments]

        yield get


@pytest.fixture(scope="session")
def system_tool():
    """A program that only the system's packages have. In CI a missing one is a failure."""

    def find(name):
        if not (path := shutil.which(name)):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
        return path

    return find


@pytest.fixture
def minio(server):
    return server(servers.Minio)


@pytest.fixture
def proxy(minio):
    with standins.Proxy(minio.url) as proxy:
        yield proxy


@pytest.fixture
def make_backend(server):
    def s3(**how):
        return backends.S3(server(servers.Minio), **how)

    def with_dynamodb(**how):
        moto = server(servers.Moto)
        return s3(moto=moto, moto_via=server(standins.Proxy, moto.url).url, **how)

    def azure():
        return backends.Azure(server(standins.AzureFront, server(servers.Azurite).url))

    kinds = {
        "s3": s3,
        "dynamodb": lambda: with_dynamodb(lockfile=False),
        "s3+dynamodb": with_dynamodb,
        "kubernetes": lambda: backends.Kubernetes(server(servers.Kubernetes)),
        "consul": lambda: backends.Consul(server(servers.Consul)),
        "pg": lambda: backends.Postgres(server(servers.Postgres)),
        "local": backends.Backend,
        "http-strict": lambda: backends.Http(server(standins.HttpState, "strict")),
        "http-lenient": lambda: backends.Http(server(standins.HttpState, "lenient")),
        "http-gitlab": lambda: backends.Http(server(standins.HttpState, "gitlab")),
        "gcs": lambda: backends.Gcs(server(standins.Bucket)),
        "azurerm": azure,
        "remote": lambda: backends.Remote(server(standins.Cloud)),
        "cloud": lambda: backends.Cloud(server(standins.Cloud)),
    }
    return lambda kind, **how: kinds[kind](**how)


@pytest.fixture
def kernel():
    return "current"


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("each_kernel") and "kernel" in metafunc.fixturenames:
        metafunc.parametrize("kernel", KERNELS)


@pytest.fixture
def make_site(tmp_path, make_backend, kernel):
    """A directory that is not yet initialised."""
    sites = []

    def make(engine="terraform", backend="s3", **how):
        backend = make_backend(backend) if isinstance(backend, str) else backend
        sites.append(Site(tmp_path / f"site{len(sites)}", engine, backend, **how))
        sites[-1].kernel = kernel
        # The keys that an engine makes for each provider are a third of the CPU time of an apply.
        sites[-1].env["TF_DISABLE_PLUGIN_TLS"] = "1"
        return sites[-1]

    yield make
    for site in sites:
        site.close()
        for running in site.started:
            print(f"--- {running.popen.args}\n{running.output()[-6000:]}")


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture
def each_site(make_site, engine):
    """An initialised directory on MinIO, for each engine."""
    return make_site(engine).init()


@pytest.fixture
def site(make_site):
    return make_site().init()


@pytest.fixture
def proxied(make_site, make_backend, proxy):
    """A site whose backend can be made to fail through ``proxy``."""
    site = make_site(backend=make_backend("s3", via=proxy.url))
    site.config["max_retries"] = 1
    return site.init()


@pytest.fixture
def guarded(make_site, server):
    """On a Consul that asks for a token. It is not yet initialised."""
    site = make_site("terraform", backends.Consul(server(servers.Consul, True)))
    site.env["CONSUL_HTTP_TOKEN"] = servers.TOKEN
    return site


@pytest.fixture
def start(tmp_path):
    """Starts a program that needs no engine."""
    started, numbers = [], itertools.count()

    def start(*argv, env=(), **how):
        log = tmp_path / f"output-{next(numbers)}"
        started.append(Running(argv, tmp_path, base_env(tmp_path) | dict(env), log, **how))
        return started[-1]

    yield start
    for running in started:
        running.close()


@pytest.fixture
def tfinit(tmp_path):
    """Runs tfinit to its end."""

    def run(*arguments, env=(), **how):
        how = {"capture_output": True, "text": True, "cwd": tmp_path, "input": ""} | how
        env = base_env(tmp_path) | dict(env)
        return subprocess.run([TFINIT, *arguments], env=env, start_new_session=True, **how)

    return run
