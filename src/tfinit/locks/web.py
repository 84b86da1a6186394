"""One HTTP request, for the backends that tfinit speaks to itself. Call it only in a job."""

import base64
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from tfinit.files import scratch

if TYPE_CHECKING:
    import ssl


class Trust(NamedTuple):
    """Certificates and key as PEM text."""

    skip_verification: bool = False
    authority: str = ""
    certificate: str = ""
    key: str = ""


def basic(user_and_password: str) -> dict[str, str]:
    return {"Authorization": "Basic " + base64.b64encode(os.fsencode(user_and_password)).decode()}


def request(
    method: str, url: str, headers: Mapping[str, str], trust: Trust, body: bytes | None = None
) -> tuple[int, str]:
    """Status and body; or 0 and the reason, if there was no answer."""
    import http.client
    import urllib.parse
    import urllib.request

    try:
        parts = urllib.parse.urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        headers = {**(basic(urllib.parse.unquote(login)) if login else {}), **headers}
        # Handlers by hand, so that no redirect takes the credentials elsewhere.
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.UnknownHandler())
        opener.add_handler(urllib.request.HTTPHandler())
        if parts.scheme == "https":
            opener.add_handler(urllib.request.HTTPSHandler(context=_context(trust)))
        if parts.hostname not in ("localhost", "127.0.0.1", "::1"):  # as in the engines
            opener.add_handler(urllib.request.ProxyHandler())
        target = parts._replace(netloc=host).geturl()
        with opener.open(urllib.request.Request(target, body, headers, method=method)) as reply:
            return reply.status, reply.read(1 << 13).decode(errors="replace")
    except (OSError, ValueError, http.client.HTTPException) as error:
        return 0, str(error)


def _context(trust: Trust) -> "ssl.SSLContext":
    import ssl

    context = ssl.create_default_context(cadata=trust.authority or None)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the engines accept such certificates
    if trust.skip_verification:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if trust.certificate:
        with scratch() as folder:
            path = os.path.join(folder, "client.pem")
            with open(path, "w") as file:
                file.write(f"{trust.certificate}\n{trust.key}")
            context.load_cert_chain(path)
    return context
