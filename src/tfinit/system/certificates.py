"""The authorities that an engine trusts. It reads every file in a directory, whatever its name."""

import os
import re
from collections.abc import Iterable, Mapping

from tfinit.system.files import read_small
from tfinit.system.posix import attempt

_BUNDLES = """/etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt
    /etc/ssl/ca-bundle.pem /etc/pki/tls/cacert.pem /etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem
    /etc/ssl/cert.pem"""
_FOLDERS = "/etc/ssl/certs:/etc/pki/tls/certs"
_CERTIFICATE = r"-----BEGIN CERTIFICATE-----[\w\s+/=]+-----END CERTIFICATE-----"


def of_system(environ: Mapping[str, str]) -> str:
    bundles = [file] if (file := environ.get("SSL_CERT_FILE")) else _BUNDLES.split()
    folders = (environ.get("SSL_CERT_DIR") or _FOLDERS).split(":")
    first = [path for path in bundles if os.path.isfile(path)][:1]
    return "\n".join([_text_of(first), *map(in_folder, folders)])


def in_folder(folder: str) -> str:
    return _text_of(os.path.join(at, name) for at, _, names in os.walk(folder) for name in names)


def each_in(text: str) -> set[str]:
    """Without the comments around them, which OpenSSL may refuse."""
    return set(re.findall(_CERTIFICATE, text, re.ASCII))


def _text_of(paths: Iterable[str]) -> str:
    files = filter(os.path.isfile, set(map(os.path.realpath, paths)))
    return b"\n".join(attempt(read_small, path) or b"" for path in files).decode("ascii", "ignore")
