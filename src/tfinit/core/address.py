"""Resource addresses as engines print them, such as ``module.net["a"].aws_vpc.main[0]``."""

import re
from collections.abc import Sequence
from typing import NamedTuple

# Letters, digits, `_`, `-`, and nearly all beyond ASCII: `\w` leaves out combining marks.
_NAME = r"[^\s\x00-,./:-@\[-^`{-\xa0\udc80-\udcff]+"
_QUOTED = r'"(?:[^"\\]|\\.)*"'
KEY = rf"[0-9]{{1,18}}|{_QUOTED}"
_KEY = rf"\[(?:{KEY})\]"
PATTERN = rf"(?:module\.{_NAME}(?:{_KEY})?\.)*{_NAME}\.{_NAME}(?:{_KEY})?"
_PARTS = rf"((?:module\.{_NAME}(?:{_KEY})?\.)*)({_NAME})\.({_NAME})({_KEY})?"
_ESCAPE = r"\\u[0-9a-f]{4}|\\U000[0-9a-f]{5}|\\U0010[0-9a-f]{4}|\\.|\$\$\{|%%\{"


class Instance(NamedTuple):
    """An address in the parts that a state file has."""

    module: str
    type: str
    name: str
    key: int | str | None


def is_address(text: str) -> bool:
    return bool(re.fullmatch(PATTERN, text))


def split(address: str) -> Instance:
    if not (match := re.fullmatch(_PARTS, address)):
        raise ValueError("not a resource's address")
    key = (match[4] or "[]")[1:-1]
    index = _unquote(key) if key.startswith('"') else int(key) if key else None
    return Instance(match[1].removesuffix("."), match[2], match[3], index)


def join(instance: Instance) -> str:
    module, kind, name, key = instance
    index = "" if key is None else f"[{quote(key) if isinstance(key, str) else key}]"
    return f"{module}{'.' * bool(module)}{kind}.{name}{index}"


def without_keys(address: str) -> str:
    """That of the block which describes it."""
    return re.sub(_KEY, "", address)


def quote(text: str) -> str:
    """As an HCL string that stands for exactly this text, with no template in it."""
    special = "$%" if "{" in text else ""

    def escape(char: str) -> str:
        if char.isprintable() and char not in special:
            return "\\" + char if char in '"\\' else char
        return f"\\u{ord(char):04x}" if ord(char) < 1 << 16 else f"\\U{ord(char):08x}"

    return f'"{"".join(map(escape, text))}"'


def requoted(address: str) -> str:
    return re.sub(_QUOTED, lambda key: quote(_unquote(key[0])), address)


def _unquote(quoted: str) -> str:
    def unescape(match: re.Match[str]) -> str:
        if len(escape := match[0]) > 3:
            return chr(int(escape[2:], 16))
        return {"n": "\n", "r": "\r", "t": "\t"}.get(escape[1:], escape[1:])

    return re.sub(_ESCAPE, unescape, quoted[1:-1])


def listed(addresses: Sequence[str], most: int = 5) -> str:
    more = f" and {len(addresses) - most} more" * (len(addresses) > most)
    return ", ".join(addresses[:most]) + more
