"""The one HTTP client. Import it late and off the loop, since that takes as long as a launch."""

import encodings.idna  # noqa: F401  # a host name needs it, and a fork must import nothing
import os
import socket
import ssl
import urllib.request
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

import urllib3
from urllib3 import exceptions

from tfinit.core import limits
from tfinit.core.reasons import Why
from tfinit.system.files import scratch

MOST_REDIRECTS = 10
# The engines look in these places, of which the single file's OpenSSL knows only the first.
AUTHORITIES = """/etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt
    /etc/ssl/ca-bundle.pem /etc/pki/tls/cacert.pem /etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem
    /etc/ssl/cert.pem"""
# The first that fits says why there was no reply, and whether the request may have arrived.
_FAILURES = (
    (exceptions.NewConnectionError | exceptions.ProxyError, Why.UNREACHABLE, False),
    (exceptions.ConnectTimeoutError, Why.TIMED_OUT, False),
    (exceptions.TimeoutError, Why.TIMED_OUT, True),
    (exceptions.SSLError | OSError, Why.CERTIFICATE, False),
    (ValueError, Why.NOT_UNDERSTOOD, False),
    (exceptions.HTTPError, Why.UNREACHABLE, True),
)
urllib3.disable_warnings()  # whoever skips the verification of certificates has asked for that


class Route(NamedTuple):
    """How a server is reached and trusted. The certificates and the key are PEM text."""

    skip_verification: bool = False
    authority: str = ""
    certificate: str = ""
    key: str = ""
    server_name: str = ""  # to expect in its certificate, if that is not the URL's
    socket: str = ""  # the path of a Unix socket to send everything through


class Reply(NamedTuple):
    status: int  # 0 if there was no reply
    body: bytes = b""
    headers: Mapping[str, str] = {}
    failure: Why | None = None
    was_lost: bool = False  # there was no reply, but the request may have arrived

    @property
    def problem(self) -> Why:
        """For a reply that is not the expected one."""
        by_status = {3: Why.REDIRECT, 5: Why.SERVER_ERROR}.get(self.status // 100)
        refusal = Why.REFUSED if self.status in (401, 403) else None
        return self.failure or by_status or refusal or Why.NOT_UNDERSTOOD


class Client:
    """It keeps its connections open, and several threads may use it."""

    def __init__(self, route: Route, timeout: float = limits.REQUEST, proxy: str = "") -> None:
        self._route, self._timeout, self._proxy = route, timeout, proxy
        self._pools: urllib3.PoolManager | None = None

    def send(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None, most: int
    ) -> Reply:
        """One request, with no retry and no redirect. ``most`` bytes of the reply are read."""
        try:
            self._pools = self._pools or self._open_pools(url.lower().startswith("https:"))
            how: dict[str, Any] = {"retries": False, "redirect": False, "preload_content": False}
            headers = {"User-Agent": "tfinit", **headers}
            reply = self._pools.urlopen(method, url, body=body, headers=headers, **how)
            return Reply(reply.status, reply.read(most), reply.headers)
        except (exceptions.HTTPError, OSError, ValueError) as error:
            why, arrived = next(row[1:] for row in _FAILURES if isinstance(error, row[0]))
            # A proxy that hangs up may have passed the request on.
            arrived |= isinstance(getattr(error, "original_error", None), ConnectionError)
            return Reply(0, failure=why, was_lost=arrived)

    def _open_pools(self, is_secure: bool) -> urllib3.PoolManager:
        route = self._route
        how: dict[str, Any] = {"ssl_context": _context(route) if is_secure else None}
        how |= {"server_hostname": route.server_name or None, "timeout": self._timeout}
        how |= {"cert_reqs": "NONE" if route.skip_verification else "REQUIRED", "maxsize": 4}
        if self._proxy:
            url = self._proxy if "://" in self._proxy else f"http://{self._proxy}"
            login = unquote(urllib3.util.parse_url(url).auth or "") or None
            headers = urllib3.make_headers(proxy_basic_auth=login)
            return urllib3.ProxyManager(url, proxy_headers=headers, **how)
        pools = urllib3.PoolManager(**how)
        if route.socket:
            pools.pool_classes_by_scheme = {"http": _pool_over(route.socket)}
        return pools


def basic(user_and_password: str) -> dict[str, str]:
    login = urllib3.make_headers(basic_auth=user_and_password, basic_auth_encoding="utf-8")
    return {"Authorization": login["authorization"]}


def request(
    method: str, url: str, headers: Mapping[str, str], route: Route, body: bytes | None = None
) -> Reply:
    """As an engine sends it, with the proxies of this process's environment."""
    # After the others an engine asks again with GET, and would take a login page for a lock.
    followed = (301, 302, 303, 307, 308) if method == "GET" else (307, 308)
    for _ in range(MOST_REDIRECTS):
        old = urlsplit(url)
        login, _, host = old.netloc.rpartition("@")
        headers = {**(basic(unquote(login)) if login else {}), **headers}
        url = old._replace(netloc=host).geturl()
        is_direct = old.hostname in ("localhost", "127.0.0.1", "::1")
        is_direct = is_direct or urllib.request.proxy_bypass(host)
        proxies = {} if is_direct else urllib.request.getproxies()
        client = Client(route, proxy=proxies.get(old.scheme, ""))
        reply = client.send(method, url, headers, body, 1 << 13)
        if reply.status not in followed or "Location" not in reply.headers:
            break
        new = urlsplit(url := urljoin(url, reply.headers["Location"]))
        if new.hostname != old.hostname or new.scheme not in (old.scheme, "https"):
            headers = {name: headers[name] for name in headers if name.startswith("Content-")}
            route = Route(route.skip_verification, route.authority)
    return reply


def _pool_over(path: str) -> type[urllib3.HTTPConnectionPool]:
    class Connection(urllib3.connection.HTTPConnection):
        def _new_conn(self) -> socket.socket:
            (line := socket.socket(socket.AF_UNIX)).connect(path)
            return line

    return type("Pool", (urllib3.HTTPConnectionPool,), {"ConnectionCls": Connection})


def _context(route: Route) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=route.authority or None)
    if not route.authority and not os.environ.get("SSL_CERT_FILE") and not context.get_ca_certs():
        for path in [path for path in AUTHORITIES.split() if os.path.isfile(path)][:1]:
            context.load_verify_locations(path)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the engines accept such certificates
    context.check_hostname = not route.skip_verification
    if route.certificate:
        with scratch({"client.pem": f"{route.certificate}\n{route.key}"}) as folder:
            context.load_cert_chain(os.path.join(folder, "client.pem"))
    return context
