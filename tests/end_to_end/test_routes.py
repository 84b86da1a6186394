"""Where tfinit speaks HTTP itself, its requests take the engine's way and look like the engine's.

Each test has the real engine go first, so that what is expected is the engine's own choice.
"""

import shutil
import socket
import socketserver
import threading
from contextlib import suppress

import pytest

from lab import backends, standins
from lab.loop import drive
from lab.probing import client_of, kill, released
from lab.recovering import evict, recover
from lab.servers import TOKEN
from tfinit.core.holder import ProbeResult

# Both lead to this machine, but Go exempts only 127.0.0.0/8 and a lower-case `localhost`.
BY_NUMBER, BY_NAME = "0.0.0.0", "LOCALHOST"


@pytest.fixture
def web():
    with standins.HttpState("strict") as web:
        yield web


@pytest.fixture
def forwarder(web):
    with standins.Proxy(web.url) as forwarder:
        yield forwarder


def site_at(make_site, engine, web, host, **env):
    site = make_site(engine, backends.Http(web))
    site.config = {name: url.replace("127.0.0.1", host) for name, url in site.config.items()}
    site.env |= env
    site.resources = {"terraform_data": {"one": {}}}
    return site


def locks(server):
    return [request for request in server.requests if request.method == "LOCK"]


def engine_then_probe(site):
    site.init().run("plan")
    assert drive(client_of(site).read)[0] == ProbeResult()


@pytest.mark.parametrize(
    ("host", "env", "is_proxied"),
    [
        (BY_NUMBER, {"HTTP_PROXY": "{}", "NO_PROXY": "10.0.0.0/8, 0.0.0.0/8"}, False),
        (BY_NUMBER, {"http_proxy": "{}", "NO_PROXY": "a,*", "no_proxy": "b"}, False),
        (BY_NUMBER, {"HTTP_PROXY": "{}", "NO_PROXY": "0.0.0.0:1"}, True),
        (BY_NUMBER, {"ALL_PROXY": "{}", "HTTPS_PROXY": "{}", "Http_Proxy": "{}"}, False),
        (BY_NAME, {"HTTP_PROXY": "{}", "http_proxy": "", "NO_PROXY": ".localhost"}, True),
    ],
    ids=["network", "star", "other port", "other variables", "subdomains only"],
)
def test_a_probe_uses_a_proxy_only_if_the_engine_does(
    make_site, engine, web, forwarder, host, env, is_proxied
):
    env = {name: value.format(forwarder.host) for name, value in env.items()}
    engine_then_probe(site_at(make_site, engine, web, host, **env))
    assert (len(locks(web)), len(locks(forwarder))) == (2, 2 * is_proxied)


@pytest.mark.promise(8)
def test_a_recovery_avoids_a_proxy_that_the_run_avoided(make_site, web, forwarder):
    site = make_site("terraform", backends.Http(web))
    site.config = {name: url.replace("127.0.0.1", BY_NUMBER) for name, url in site.config.items()}
    site.env |= {"HTTP_PROXY": forwarder.url, "NO_PROXY": "0.0.0.0/8"}
    evict(site.init())
    assert recover(site, env={"NO_PROXY": None})[0] == 0
    assert (released(site), forwarder.requests) == (True, [])


@pytest.mark.parametrize(
    "env", [{"HTTP_PROXY": "socks4://{}"}, {"HTTP_PROXY": "{}", "REQUEST_METHOD": "GET"}], ids=str
)
def test_nothing_is_sent_where_the_engines_way_cannot_be_taken(make_site, web, forwarder, env):
    site = site_at(make_site, "terraform", web, BY_NUMBER).init()
    site.env |= {name: value.format(forwarder.host) for name, value in env.items()}
    web.requests.clear()
    reading, _ = drive(client_of(site).read)
    assert (reading.problem.name, reading.stray) == ("NO_ROUTE", False)
    assert web.requests + forwarder.requests == []


class Socks(socketserver.StreamRequestHandler):
    """It wants a login, and leads to its server's ``port`` on loopback whatever the name."""

    def counted(self, skip):
        return self.rfile.read(self.rfile.read(skip + 1)[-1])

    def handle(self):
        ways = self.counted(1)
        self.wfile.write(b"\5\2")
        login = self.counted(1), self.counted(0)
        self.wfile.write(b"\1\0")
        self.server.asked.append((ways, login, self.counted(4), self.rfile.read(2)))
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        with socket.create_connection(("127.0.0.1", self.server.port)) as far:
            threading.Thread(target=self.copy, args=(self.request, far), daemon=True).start()
            self.copy(far, self.request)

    def copy(self, source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)


def test_a_socks_proxy(make_site, engine, web):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Socks) as socks:
        socks.asked, socks.port, socks.daemon_threads = [], int(web.host.split(":")[1]), True
        threading.Thread(target=socks.serve_forever, args=[0.02], daemon=True).start()
        proxy = f"socks5://me:p%40ss@127.0.0.1:{socks.server_address[1]}"
        engine_then_probe(site_at(make_site, engine, web, BY_NAME, HTTP_PROXY=proxy))
        socks.shutdown()
    ways, login, _, port = socks.asked[0]
    assert len(socks.asked) == len(web.requests)
    assert socks.asked[-1] == (ways, login, b"localhost", port)


def headers_of(request):
    """The body differs, and so do the two headers that describe it."""
    headers = {name.lower(): value for name, value in request.headers.items()}
    return headers | {"content-length": "", "content-md5": "", "host": headers["host"].lower()}


@pytest.mark.parametrize("way", ["plain", "own headers", "login in the URL", "proxy", "redirect"])
def test_a_probe_has_the_engines_headers(make_site, web, forwarder, way):
    site = site_at(make_site, "terraform" if way == "plain" else "tofu", web, BY_NUMBER)
    seen = forwarder if way == "proxy" else web
    if way == "own headers":
        site.config["headers"] = {"user-agent": "ci", "X-Name": " a b ", "Host": "ignored"}
    elif way == "login in the URL":
        login = f"//{site.env.pop('TF_HTTP_USERNAME')}:{site.env.pop('TF_HTTP_PASSWORD')}@"
        site.config = {name: url.replace("//", login) for name, url in site.config.items()}
    elif way == "proxy":
        site.env["HTTP_PROXY"] = f"me@{forwarder.host}"
    elif way == "redirect":
        site.config["lock_address"] += "?old"
        moved = 308, b"", {"Location": "lock", "Content-Length": 0}
        web.fault = lambda request: request.target.endswith("?old") and moved
    engine_then_probe(site)
    sent = list(map(headers_of, locks(seen)))
    assert sent[: len(sent) // 2] == sent[len(sent) // 2 :] != []


def test_another_host_gets_the_headers_that_the_engine_gives_it(make_site, web):
    site = site_at(make_site, "tofu", web, BY_NUMBER)
    site.config["headers"] = {"X-State": "one", "Cookie": TOKEN}
    with standins.HttpState("strict") as other:
        other.fault = lambda request: (200, {})
        moved = 307, b"", {"Location": other.url, "Content-Length": 0}
        web.fault = lambda request: request.method != "GET" and moved
        engine_then_probe(site)
    engines, probes = map(headers_of, locks(other))
    assert engines == probes
    assert (probes["x-state"], probes.keys() & {"authorization", "cookie"}) == ("one", set())


def test_an_early_read_that_is_throttled_is_made_again(make_site, web):
    site, refusals = make_site("terraform", backends.Http(web)).init(), [(429, {})]
    web.fault = lambda request: b"tfinit-probe" in request.body and refusals and refusals.pop()
    output = site.supervise().identified().output()
    assert (site.backend.lock() in output, refusals) == (True, [])


def test_an_authority_that_lies_in_a_directory_under_any_name(make_site):
    site = make_site("terraform", "http-gitlab")
    (folder := site.root / "authorities").mkdir()
    (folder / "ours.txt").write_text("Zoë's\n" + site.config.pop("client_ca_certificate_pem"))
    site.env["SSL_CERT_DIR"] = f"/absent:{folder}"
    engine_then_probe(site)


def test_consul_keeps_to_tls_and_prefers_its_token_file(guarded):
    consul = guarded.backend.server
    guarded.config["address"] = consul.secure_url.replace("https:", "http:")
    (guarded.root / "token").write_text(f"{TOKEN}\n")
    shutil.copy(consul.certificate, guarded.root / "ca")
    guarded.env |= {"CONSUL_HTTP_SSL": "true", "CONSUL_CACERT": "../ca"}
    guarded.env |= {"CONSUL_TLS_SERVER_NAME": "consul.invalid"}
    guarded.env |= {"CONSUL_HTTP_TOKEN": "outdated", "CONSUL_HTTP_TOKEN_FILE": "../token"}
    kill(guarded.init().supervise())
    assert released(guarded)


def test_consuls_token_avoids_a_proxy_that_the_engine_avoids(guarded, forwarder):
    guarded.config["address"] = guarded.config["address"].replace("127.0.0.1", BY_NUMBER)
    guarded.env |= {"HTTP_PROXY": forwarder.url, "NO_PROXY": "0.0.0.0/8"}
    kill(guarded.init().supervise())
    assert (released(guarded), forwarder.requests) == (True, [])
