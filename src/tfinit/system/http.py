"""The one HTTP client. Import it late and off the loop, since that takes as long as a launch."""

import encodings.idna  # noqa: F401  # a host name needs it, and a fork must import nothing
import os
import socket
import ssl
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

import socks  # type: ignore[import-untyped]
import urllib3
from urllib3 import exceptions

from tfinit.core import limits
from tfinit.core.reasons import Why
from tfinit.system import certificates, proxies
from tfinit.system.files import scratch

MOST_REDIRECTS = 10
# A filter in front of a backend may let nothing else through.
_AS_GO = {"User-Agent": "Go-http-client/1.1", "Accept-Encoding": "gzip"}
_NEVER_GIVEN = ("Host", "Content-Length", "Transfer-Encoding", "Trailer")  # Go ignores these
_CREDENTIALS = ("Authorization", "Www-Authenticate", "Cookie", "Cookie2", "Proxy-Authorization")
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
        refusal = {401: Why.REFUSED, 403: Why.REFUSED, 429: Why.SERVER_ERROR}.get(self.status)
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
            reply = self._pools.urlopen(method, url, body=body, headers=headers, **how)
            return Reply(reply.status, reply.read(most), reply.headers)
        except (exceptions.HTTPError, OSError, ValueError) as error:
            why, arrived = next(row[1:] for row in _FAILURES if isinstance(error, row[0]))
            # A proxy that hangs up may have passed the request on.
            arrived |= isinstance(getattr(error, "original_error", None), ConnectionError)
            return Reply(0, failure=why, was_lost=arrived)

    def _open_pools(self, is_secure: bool) -> urllib3.PoolManager:
        route, proxy = self._route, urlsplit(self._proxy)
        context = _context(route) if is_secure or proxy.scheme == "https" else None
        how: dict[str, Any] = {"ssl_context": context if is_secure else None}
        how |= {"server_hostname": route.server_name or None, "timeout": self._timeout}
        how |= {"cert_reqs": "NONE" if route.skip_verification else "REQUIRED", "maxsize": 4}
        if proxy.scheme in ("http", "https"):
            headers = {"User-Agent": _AS_GO["User-Agent"]} if is_secure else {}  # of the CONNECT
            if login := _login_in(self._proxy):
                headers["Proxy-Authorization"] = login["Authorization"]
            url = _without_login(self._proxy)
            return _Forwarding(url, proxy_headers=headers, proxy_ssl_context=context, **how)
        pools = urllib3.PoolManager(**how)
        if route.socket:
            _dial_with(pools, lambda host, port: _unix(route.socket))
        elif self._proxy:
            _dial_with(pools, partial(_through_socks, self._proxy, self._timeout))
        return pools


class _Forwarding(urllib3.ProxyManager):
    def _set_proxy_headers(self, url: str, headers: Any = None) -> Any:
        """urllib3 would add an ``Accept``."""
        return headers


def basic(user_and_password: str) -> dict[str, str]:
    user, _, password = user_and_password.partition(":")
    login = urllib3.make_headers(basic_auth=f"{user}:{password}", basic_auth_encoding="utf-8")
    return {"Authorization": login["authorization"]}


def request(
    method: str, url: str, headers: Mapping[str, str], route: Route, body: bytes | None = None
) -> Reply:
    """As an engine sends it, with the proxies of this process's environment."""
    given = {name.title(): value.strip() for name, value in headers.items()}
    headers = _AS_GO | {name: given[name] for name in given if name not in _NEVER_GIVEN}
    # After the others an engine asks again with GET, and would take a login page for a lock.
    followed = (301, 302, 303, 307, 308) if method == "GET" else (307, 308)
    first, referer = urlsplit(url), dict[str, str]()
    for _ in range(MOST_REDIRECTS):
        try:
            proxy = "" if route.socket else proxies.proxy_for(url, os.environ)
        except ValueError:
            return Reply(0, failure=Why.NO_ROUTE)
        plain, sent = _without_login(url), {**_login_in(url), **referer, **headers}
        reply = Client(route, proxy=proxy).send(method, plain, sent, body, 1 << 13)
        if reply.status not in followed or "Location" not in reply.headers:
            break
        old, new = urlsplit(url), urlsplit(url := urljoin(url, reply.headers["Location"]))
        if new.scheme not in (old.scheme, "https"):  # nothing that came by TLS is sent in the clear
            break
        if not f".{new.hostname}".endswith(f".{first.hostname}") or "%" in (new.hostname or ""):
            headers = {name: headers[name] for name in headers if name not in _CREDENTIALS}
        referer = {"Referer": plain}
    return reply


def _login_in(url: str) -> dict[str, str]:
    login, has_one, _ = urlsplit(url).netloc.rpartition("@")
    return basic(unquote(login)) if has_one else {}


def _without_login(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def _unix(path: str) -> socket.socket:
    (line := socket.socket(socket.AF_UNIX)).connect(path)
    return line


def _through_socks(url: str, timeout: float, *server: str | int) -> Any:
    """As with an engine, the proxy resolves the server's name."""
    proxy = urlsplit(url)
    login = (text and unquote(text) for text in (proxy.username, proxy.password))
    how = socks.SOCKS5, proxy.hostname, proxy.port, True, *login
    return socks.create_connection(server, timeout, None, *how)


def _dial_with(pools: urllib3.PoolManager, dial: Callable[[str, int], socket.socket]) -> None:
    def connect(connection: urllib3.connection.HTTPConnection) -> socket.socket:
        try:
            return dial(connection.host.strip("[]"), connection.port)
        except OSError as error:
            raise exceptions.NewConnectionError(connection, "no connection") from error

    def dialling(pool: Any) -> type:
        connection = type("Connection", (pool.ConnectionCls,), {"_new_conn": connect})
        return type("Pool", (pool,), {"ConnectionCls": connection})

    usual = pools.pool_classes_by_scheme
    pools.pool_classes_by_scheme = {scheme: dialling(pool) for scheme, pool in usual.items()}


@cache  # reading the system's authorities takes a tenth of a second
def _context(route: Route) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for authority in certificates.each_in(route.authority or certificates.of_system(os.environ)):
        with suppress(ssl.SSLError):  # an engine passes over one that it cannot read
            context.load_verify_locations(cadata=authority)
    if not route.authority and sys.platform != "linux":
        context.load_default_certs()
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # an authority need not be a root
    context.check_hostname = not route.skip_verification
    if route.certificate:
        with scratch({"client.pem": f"{route.certificate}\n{route.key}"}) as folder:
            context.load_cert_chain(os.path.join(folder, "client.pem"))
    return context
