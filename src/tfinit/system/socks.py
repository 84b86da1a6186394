"""Connecting through a SOCKS5 proxy (RFC 1928), as the engines do: the proxy resolves the name."""

import socket
from contextlib import ExitStack, suppress
from urllib.parse import unquote_to_bytes, urlsplit

_NO_LOGIN, _PASSWORD = b"\0", b"\2"
_IPV4, _NAME, _IPV6 = b"\1", b"\3", b"\4"


def connect(proxy: str, host: str, port: int, timeout: float) -> socket.socket:
    parts = urlsplit(proxy)
    with ExitStack() as on_failure:
        line = socket.create_connection((parts.hostname, parts.port or 1080), timeout)
        on_failure.callback(line.close)
        ways = _NO_LOGIN if parts.username is None else _NO_LOGIN + _PASSWORD
        line.sendall(b"\5" + _counted(ways))
        if (way := _receive(line, 2)[1:]) not in ways:
            raise ConnectionRefusedError
        if way == _PASSWORD:
            login = (unquote_to_bytes(text or "") for text in (parts.username, parts.password))
            _ask(line, b"\1" + b"".join(map(_counted, login)))
        _ask(line, b"\5\1\0" + _destination(host) + port.to_bytes(2))
        # The rest of the reply is the proxy's own address and port.
        size = {_IPV4: 4, _IPV6: 16}.get(_receive(line, 2)[1:]) or _receive(line, 1)[0]
        _receive(line, size + 2)
        on_failure.pop_all()
    return line


def _destination(host: str) -> bytes:
    for kind, family in ((_IPV4, socket.AF_INET), (_IPV6, socket.AF_INET6)):
        with suppress(OSError):
            return kind + socket.inet_pton(family, host)
    return _NAME + _counted(host.encode("idna"))


def _counted(data: bytes) -> bytes:
    return bytes([len(data)]) + data


def _ask(line: socket.socket, request: bytes) -> None:
    line.sendall(request)
    if _receive(line, 2)[1]:
        raise ConnectionRefusedError


def _receive(line: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := line.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return data
