"""One HTTP request, for the backends that tfinit speaks to itself. Call it only in a job."""

import base64
import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

from tfinit.system.files import scratch

if TYPE_CHECKING:
    import ssl

NOT_SENT, NO_ANSWER = 0, 1  # in place of a status
MOST_REDIRECTS = 10
PATIENCE = 10.0
# Where the engines look. The single file's OpenSSL knows only Debian's place.
AUTHORITIES = (
    *("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"),
    *("/etc/ssl/ca-bundle.pem", "/etc/pki/tls/cacert.pem"),
    *("/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "/etc/ssl/cert.pem"),
)


class Trust(NamedTuple):
    """Certificates and key as PEM text."""

    skip_verification: bool = False
    authority: str = ""
    certificate: str = ""
    key: str = ""
    server_name: str = ""  # to expect in its certificate, if not the URL's


def basic(user_and_password: str) -> dict[str, str]:
    return {"Authorization": "Basic " + base64.b64encode(os.fsencode(user_and_password)).decode()}


def request(
    method: str,
    url: str,
    headers: Mapping[str, str],
    trust: Trust,
    body: bytes | None = None,
    socket: str = "",
) -> tuple[int, str]:
    """Status and body, or else the reason. ``socket`` is a Unix socket to send it through."""
    import http.client
    import urllib.error

    # After the others an engine asks again with GET, and would take a login page for a lock.
    followed = (301, 302, 303, 307, 308) if method == "GET" else (307, 308)
    try:
        for _ in range(MOST_REDIRECTS):
            old = urlsplit(url)
            login, _, host = old.netloc.rpartition("@")
            headers = {**(basic(unquote(login)) if login else {}), **headers}
            url = old._replace(netloc=host).geturl()
            with _open(method, url, headers, trust, body, socket) as reply:
                status, text = reply.status, reply.read(1 << 13).decode(errors="replace")
                if status not in followed or not reply.headers["Location"]:
                    break
                url = urljoin(url, reply.headers["Location"])
            new = urlsplit(url)
            if new.hostname != old.hostname or new.scheme not in (old.scheme, "https"):
                headers = {name: headers[name] for name in headers if name.startswith("Content-")}
                trust, socket = Trust(trust.skip_verification, trust.authority), ""
        return status, text
    except (urllib.error.URLError, ValueError) as error:
        return NOT_SENT, str(error)
    except (OSError, http.client.HTTPException) as error:
        return NO_ANSWER, str(error)


def _open(
    method: str, url: str, headers: Mapping[str, str], trust: Trust, body: bytes | None, path: str
) -> Any:
    import http.client
    import socket
    import urllib.error
    import urllib.request

    class OverSocket(http.client.HTTPConnection):
        def connect(self) -> None:
            self.sock = socket.socket(socket.AF_UNIX)
            self.sock.connect(path)

    class Handler(urllib.request.HTTPHandler):
        def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
            return self.do_open(OverSocket if path else http.client.HTTPConnection, request)

    # Handlers by hand, since urllib's own redirects take the credentials anywhere.
    opener, parts = urllib.request.OpenerDirector(), urlsplit(url)
    opener.add_handler(urllib.request.UnknownHandler())
    opener.add_handler(Handler())
    if parts.scheme == "https":
        try:
            opener.add_handler(urllib.request.HTTPSHandler(context=_context(trust)))
        except OSError as error:
            raise urllib.error.URLError(error) from error
    if parts.hostname not in ("localhost", "127.0.0.1", "::1"):  # as in the engines
        opener.add_handler(urllib.request.ProxyHandler())
    message = urllib.request.Request(url, body, dict(headers), method=method)
    return opener.open(message, timeout=PATIENCE)


def _context(trust: Trust) -> "ssl.SSLContext":
    import ssl

    context = ssl.create_default_context(cadata=trust.authority or None)
    if not trust.authority and not os.environ.get("SSL_CERT_FILE") and not context.get_ca_certs():
        for path in [path for path in AUTHORITIES if os.path.isfile(path)][:1]:
            context.load_verify_locations(path)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the engines accept such certificates
    if trust.skip_verification:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if trust.certificate:
        with scratch({"client.pem": f"{trust.certificate}\n{trust.key}"}) as folder:
            context.load_cert_chain(os.path.join(folder, "client.pem"))
    if trust.server_name:  # http.client has no way to give it
        wrap = partial(context.wrap_socket, server_hostname=trust.server_name)
        vars(context)["wrap_socket"] = lambda sock, **_: wrap(sock)
    return context
