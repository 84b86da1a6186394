"""Which proxy an engine uses for a URL, by the rules of Go's ``httpproxy`` package.

Python's own rules differ in nearly every point, and each difference would send a backend's
credentials along a way that the engine avoids.
"""

import ipaddress
import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address
_PROXY = r"(?i)(https?|socks5h?)://([^\s/?#]*@)?([\w.-]+|\[[\da-f:.]+\])(:\d*)?([/?#]\S*)?"


class NoRoute(ValueError):
    """The engine would refuse the proxy, or would use it in a way that we cannot."""


def proxy_for(url: str, environ: Mapping[str, str]) -> str:
    """The proxy's URL, or nothing if the engine goes direct."""
    scheme = urlsplit(url).scheme
    if not (proxy := _variable(f"{scheme}_proxy", environ)):
        return ""
    if scheme == "http" and environ.get("REQUEST_METHOD"):
        raise NoRoute  # under CGI, a visitor's `Proxy` header becomes HTTP_PROXY
    if _is_exempt(*_split(server_of(url)), _variable("no_proxy", environ)):
        return ""
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not re.fullmatch(_PROXY, proxy):
        raise NoRoute
    return proxy


def direct_servers(urls: list[str], environ: Mapping[str, str]) -> str:
    """Those that are reached with no proxy, as a value for NO_PROXY."""
    servers = set()
    for url in filter(None, urls):
        with suppress(ValueError):
            if not proxy_for(url, environ):
                servers.add(server_of(url))
    return ",".join(sorted(servers))


def exempting(servers: str, environ: Mapping[str, str]) -> dict[str, str]:
    return {**environ, "NO_PROXY": f"{servers},{_variable('no_proxy', environ)}"}


def server_of(url: str) -> str:
    """``HOST:PORT``, in the case that it was written in, since Go minds that."""
    parts = urlsplit(url)
    server = parts.netloc.rpartition("@")[2].removesuffix(":")
    return server if parts.port else f"{server}:{443 if parts.scheme == 'https' else 80}"


def _variable(name: str, environ: Mapping[str, str]) -> str:
    return environ.get(name.upper()) or environ.get(name, "")


def _is_exempt(host: str, port: str, no_proxy: str) -> bool:
    address = _address(host.partition("%")[0])
    if host == "localhost" or (address and address.is_loopback):
        return True
    for entry in (entry.strip().lower() for entry in no_proxy.split(",")):
        name, only_port = _split(entry)
        fits = _is_in(address, name) if address else _is_below(_ascii(host.lower()), _ascii(name))
        if entry == "*" or (fits and only_port in ("", port)):
            return True
    return False


def _is_in(address: _Address, entry: str) -> bool:
    with suppress(ValueError):
        if re.fullmatch(r"[\da-f:.]+/\d+", entry):
            return address in ipaddress.ip_network(entry, strict=False)
    return "%" not in entry and address == _address(entry)


def _is_below(host: str, domain: str) -> bool:
    """A domain that begins with ``.`` or ``*.`` stands for its subdomains only."""
    if domain.startswith((".", "*.")):
        return host.endswith(domain.removeprefix("*"))
    return bool(domain) and f".{host}".endswith(f".{domain}")


def _split(server: str) -> tuple[str, str]:
    """The host, and the port if there is one. A network cannot have a port."""
    match = re.fullmatch(r"\[([^/]*)\]:([^:]*)|([^:/]*):([^:]*)", server)
    return (match[1] or match[3] or "", match[2] or match[4] or "") if match else (server, "")


def _address(text: str) -> _Address | None:
    with suppress(ValueError):
        address = ipaddress.ip_address(text)
        return getattr(address, "ipv4_mapped", None) or address
    return None


def _ascii(name: str) -> str:
    with suppress(UnicodeError):
        labels = (one if one.isascii() else one.encode("idna").decode() for one in name.split("."))
        return ".".join(labels)
    return name
