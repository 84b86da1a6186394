"""Which objects a state has. The rest of it, secrets included, is dropped at once.

A state can be larger than the memory that is left, so it is taken in piece by piece, and only one
object of it is decoded at a time.
"""

import codecs
import json
import re
import zlib
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, TypeVar

from tfinit.core.address import Instance

T = TypeVar("T")
Reading = Generator[None, None, T]  # it yields whenever it needs more text
_NOT_SPACE, _START = re.compile(r"\S"), re.compile(r"\n\{")


class Saved(NamedTuple):
    """An object in a state."""

    id: str | None
    tainted: bool = False
    checksum: int = 0  # of its attributes, if the parser was asked for that


Objects = Mapping[Instance, Saved]


class Snapshot(NamedTuple):
    objects: Objects = {}
    serial: int = -1
    deposed: frozenset[Instance] = frozenset()  # these have an old object that is to be destroyed

    def includes(self, other: "Snapshot") -> bool:
        """Whether that state has been pushed into this one."""
        saved = {(at, one.id) for at, one in self.objects.items()}
        theirs = {(at, one.id) for at, one in other.objects.items()}
        return self.serial >= other.serial and saved >= theirs


class Parser:
    """Warnings may surround the state. It gives up on an object of more than ``most`` bytes."""

    def __init__(self, most: int, with_checksums: bool = False) -> None:
        self.is_too_large, self._with_checksums = False, with_checksums
        self._most, self._decoder = most, codecs.getincrementaldecoder("utf-8")("replace")
        self._text, self._at = "\n", 0
        self._new: list[str] = []
        self._size = self._wanted = 0  # of what is new: there is, and the reading waits for
        self._is_blank = True
        self._found: Snapshot | None = None
        self._deposed: set[Instance] = set()
        self._reading: Reading[None] | None = self._state()

    def feed(self, data: bytes) -> None:
        if self._reading:
            self._new.append(self._decoder.decode(data))
            self._size += len(data)
            self._is_blank &= not data.strip()
            if self._size >= self._wanted:
                self._go_on()

    def finish(self) -> Snapshot | None:
        """None unless it was a state in the clear, or empty."""
        self._go_on()
        return Snapshot() if self._is_blank else self._found

    def _go_on(self) -> None:
        if not self._reading:
            return
        self._text = "".join([self._text[self._at :], *self._new])
        self._at, self._size, self._new = 0, 0, []
        try:
            next(self._reading)
            # Each try at an object that is not whole starts again, so the next has twice the text.
            self._wanted = len(self._text) - self._at
            self.is_too_large = 2 * self._wanted > self._most
        except (StopIteration, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            self._reading = None
        if self.is_too_large or not self._reading:
            self._reading, self._text = None, ""

    def _state(self) -> Reading[None]:
        while not (start := _START.search(self._text, self._at)):
            self._at = len(self._text) - 1
            yield
        self._at, found = start.start(), dict[Instance, Saved]()
        state = yield from self._fields("resources", lambda: self._resource(found))
        if state["version"] == 4 and state["resources"] is not None:
            self._found = Snapshot(found, int(state["serial"]), frozenset(self._deposed))

    def _resource(self, found: dict[Instance, Saved]) -> Reading[None]:
        resource = yield from self._fields("instances", self._instance)
        for key, saved in resource["instances"] if resource["mode"] == "managed" else ():
            at = Instance(resource.get("module", ""), resource["type"], resource["name"], key)
            if saved:
                found[at] = saved
            else:
                self._deposed.add(at)

    def _instance(self) -> Reading[tuple[int | str | None, Saved | None]]:
        one = yield from self._value()
        attributes = one.get("attributes") or one.get("attributes_flat") or {}
        given, is_tainted = attributes.get("id"), one.get("status") == "tainted"
        text = json.dumps(attributes, sort_keys=True) if self._with_checksums else ""
        saved = Saved(given and str(given), is_tainted, zlib.crc32(text.encode()))
        return one.get("index_key"), None if one.get("deposed") else saved

    def _fields(self, listed: str, item: Callable[[], Reading[Any]]) -> Reading[dict[str, Any]]:
        """An object's plain fields, and what ``item`` makes of each entry in one of its lists."""

        def field() -> Reading[tuple[str, Any]]:
            name = yield from self._value()
            yield from self._take(":")
            if name == listed:
                return name, (yield from self._series("[", item, "]"))
            value = yield from self._value()
            return name, value if isinstance(value, str | int) else None

        return dict((yield from self._series("{", field, "}")))

    def _series(self, first: str, item: Callable[[], Reading[T]], last: str) -> Reading[list[T]]:
        yield from self._take(first)
        items: list[T] = []
        while (yield from self._peek()) != last:
            if items:
                yield from self._take(",")
            items.append((yield from item()))
        self._at += 1
        return items

    def _value(self) -> Reading[Any]:
        yield from self._peek()
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
                if end < len(self._text):  # or else a number may go on in the next piece
                    self._at = end
                    return value
            except json.JSONDecodeError:
                pass
            yield

    def _take(self, char: str) -> Reading[None]:
        if (yield from self._peek()) != char:
            raise ValueError
        self._at += 1

    def _peek(self) -> Reading[str]:
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            yield
        self._at = found.start()
        return found[0]
