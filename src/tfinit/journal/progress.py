"""Reading an apply's output, human or ``-json``, for the operations that began and finished.

Only whole lines count, from their first column: a provisioner's lines have a prefix, and a plan's
are indented. Whatever looks like an operation and cannot be trusted is a gap in the journal.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from tfinit.core import address, limits
from tfinit.core.untracked import Action
from tfinit.journal.entries import HIDDEN, Mark, Step
from tfinit.journal.imports import SECRET_ID

LONGEST_LINE, LONGEST_TEXT, MOST_STEPS = 1 << 16, 2048, 100_000

_ACTIONS: dict[str, Action] = {"Creat": "create", "Modif": "update", "Destr": "delete"}
# Most output has none of these, and is not even split into lines. -json has them in `@message`.
_CUES = re.compile(
    rb": (?:Creat|Modif|Destr|Refreshing state|Provisioning with|Still (?:creat|modif|destr))"
)
_ENDINGS = (b" complete! ", b"Error: ")
_STREAMS = b". Output will stream here."
# An apply prints this when it hears of its interrupt, but not while it is still planning.
_STOPPING = b"Stopping operation..."
_SERVERS_RUN = re.compile(rf"Running apply in .{{1,80}}{re.escape(_STREAMS.decode())}")
_REPLACES_TAINT = (b" is tainted, so ", b'"reason":"tainted"')
_TROUBLE = (b"Interrupt received", b"Plugin did not respond", b"Request cancelled", b"Two interr")
# The engine's own words start a line, a message or an error. A provisioner's have a prefix.
_OWN_WORDS = re.compile(
    rb'(?m)(?:^|"@message":"(?:\\n)?)(?:\x1b\[[0-9;]*m)*'
    rb"(?:(?P<cancelled>Two interrupts received)|Interrupt received)"
    rb"|Error: (?:\x1b\[[0-9;]*m)*(?:Plugin did not respond|Request cancelled)(?! \w)"
)
# How an engine says why it fails. A wrapper may have put something before the box of an error.
_EXCUSES = (b"Error: ", b" cancelled.")
_OWN_EXCUSE = re.compile(
    rb'(?m)(?:^|"@message":"|\xe2\x94\x82\x1b\[0m )(?:\x1b\[[0-9;]*m)*'
    rb"(?:Error: |(?:Apply|Destroy) cancelled\.)"
)

_COLOUR = re.compile(r"^(?:\x1b\[[0-9;]*m)+|(?:\x1b\[0m){1,4}$")
_SUBJECT = re.compile(rf"({address.PATTERN})(?: \(deposed object \w+\))?: ")
_PROVISIONER = re.compile(rf"{address.PATTERN} \([\w-]+\):")
_VERB = re.compile(
    r"(?s)(?:(?P<start>Creating|Modifying|Destroying)\.\.\."
    r"|(?P<complete>Creation|Modifications|Destruction) complete after \w+"
    r"|(?P<still>Still) (?:creating|modifying|destroying)\.\.\..*"
    r"|(?P<refresh>Refreshing) state\.\.\."
    r"|(?P<provision>Provisioning) with '[\w-]+'\.\.\.)(?: \[([\w.]+)=(.*))?"
)
_JSON_KINDS = {"apply_start": "start", "apply_complete": "complete"}
_JSON_KINDS |= {"refresh_start": "refresh", "provision_start": "provision"}
_JSON_KINDS |= {"apply_progress": "still", "apply_errored": "failed"}
_SECRET_URL = re.compile(r"://[^/]*@|://.*\?")


class Progress:
    """One output stream. Of stderr, only trouble is of interest."""

    def __init__(
        self,
        operations: bool = True,
        earlier: Iterable[Step] = (),
        clock: Callable[[], float] = float,
    ) -> None:
        self._operations, self._clock = operations, clock
        self._partial = b""
        self._in_long_line = False
        self._over = False  # what follows is errors and outputs, which can hold any text
        self._is_stopping = self._was_interrupted = False
        self.has_said_why = False  # it has printed an error, or that its plan was declined
        self._ids_count = True
        self._steps = {(step.address, step.action): step for step in earlier}
        self._old_ids: dict[str, str] = {}
        self._marks: set[Mark] = set()
        self._calls: dict[tuple[str, Action], float] = {}  # when each was last said to be at work

    def in_flight(self) -> list[str] | None:
        """The addresses whose operations await a provider; None unless it is seen to be applying.

        Only ``-json`` says when an operation fails. Otherwise it is just no longer mentioned.
        """
        if self._over or not (self._steps or self._is_stopping):
            return None
        since = self._clock() - limits.STILL_AT_WORK
        return [at for (at, _), mentioned in self._calls.copy().items() if mentioned > since]

    def was_stopped_early(self) -> bool:
        """Whether it heard of an interrupt while it was still planning, or at its prompt."""
        return self._was_interrupted and not (self._is_stopping or self._steps)

    def feed(self, data: bytes) -> list[Step | Mark]:
        """What is new. Each mark comes only once."""
        if self._in_long_line:
            _, newline, data = data.partition(b"\n")
            self._in_long_line = not newline
        text, _, self._partial = (self._partial + data).rpartition(b"\n")
        if len(self._partial) > LONGEST_LINE:
            text += b"\n" + self._partial[:LONGEST_LINE] + b"..."
            self._partial, self._in_long_line = b"", True
        news: list[Step | Mark] = []
        for entry in self._read(text):
            if isinstance(entry, Step):
                self._steps[entry.address, entry.action] = entry
                news.append(entry)
            elif entry not in self._marks:
                self._marks.add(entry)
                news.append(entry)
        return news

    def _read(self, text: bytes) -> Iterator[Step | Mark]:
        self._is_stopping |= _STOPPING in text
        if not self.has_said_why and any(words in text for words in _EXCUSES):
            self.has_said_why = bool(_OWN_EXCUSE.search(text))
        if any(words in text for words in _TROUBLE):
            for words in _OWN_WORDS.finditer(text):
                self._was_interrupted |= words[0].endswith(b"Interrupt received")
                yield "cancelled" if words["cancelled"] else "disturbed"
        if self._operations and any(words in text for words in _REPLACES_TAINT):
            yield "old_taint"
        if self._operations and _is_of_interest(text):
            for raw in filter(_is_of_interest, text.split(b"\n")):
                line = _COLOUR.sub("", raw.decode(errors="surrogateescape").removesuffix("\r"))
                yield from (self._json if line.startswith('{"@') else self._human)(line)

    def _human(self, line: str) -> Iterator[Step | Mark]:
        subject = _SUBJECT.match(line)
        if _SERVERS_RUN.match(line) and not (self._steps or self._old_ids or self._over):
            yield "server"
        elif subject and (verb := _VERB.fullmatch(line, subject.end())) and not self._over:
            kind, word = next(pair for pair in verb.groupdict().items() if pair[1])
            key, value = verb.groups()[-2:]
            if key and not value.endswith("]"):  # a newline in an ID, which can forge lines
                self._ids_count = False
                yield "gap"
            found = value[:-1] if key == "id" and self._ids_count else None
            yield from self._note(kind, subject[1], _ACTIONS.get(word[:5], "create"), found)
        elif line.startswith(("Apply complete! ", "Destroy complete! ", "Error: ")):
            if not self._over and not line.startswith("Error"):
                yield "finished"
            # Before any operation, it may be a line of a warning.
            self._over |= bool(self._steps) or not line.startswith("Error")
        elif not _is_quoted(line) and _CUES.search(line.encode(errors="surrogateescape")):
            yield "gap"

    def _json(self, line: str) -> Iterator[Step | Mark]:
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            message = json.loads(line)
            if message["type"] == "change_summary" and message["changes"]["operation"] != "plan":
                yield "finished"
            if kind := _JSON_KINDS.get(message["type"]):
                hook = message["hook"]
                where, action = hook["resource"]["addr"], hook.get("action", "create")
                found = hook.get("id_value") if hook.get("id_key") == "id" else None
                if action in _ACTIONS.values():
                    yield from self._note(kind, where, action, found)
            return
        yield "gap"

    def _note(self, kind: str, at: str, action: Action, found: str | None) -> Iterator[Step | Mark]:
        if at.startswith("data.") or (kind == "refresh" and not address.is_address(at)):
            return
        self._follow_call(kind, at, action)
        if kind in ("still", "failed"):
            return
        found = found if found and _may_keep(address.split(at).type, found) else None
        step = self._steps.get((at, action))
        if kind == "refresh":
            if len(self._old_ids) < MOST_STEPS and len(at) <= LONGEST_TEXT:
                self._old_ids[at] = found or HIDDEN
        elif len(at) > LONGEST_TEXT or len(self._steps) >= MOST_STEPS or not address.is_address(at):
            yield "gap"
        elif kind == "provision":
            if step and not step.done:
                yield step._replace(provisioning=True)
        elif kind == "start" and (not step or action == "delete"):  # deposed objects share one
            began = int(self._clock()) if action == "create" else None
            yield Step(at, action, old_id=found or self._old_ids.get(at), began=began or None)
        elif kind == "complete" and step and not step.done:
            yield step._replace(done=True, id=found if action == "create" else None, began=None)
        elif action != "delete":
            yield "gap"
            if not step:  # its first line was lost, or this one is forged
                yield Step(at, action)

    def _follow_call(self, kind: str, at: str, action: Action) -> None:
        if kind == "still":  # this line is read without its action
            for call in self._calls.keys() & {(at, one) for one in _ACTIONS.values()}:
                self._calls[call] = self._clock()
        elif kind == "provision":  # it follows a create's call, and comes before a delete's
            self._calls.pop((at, "create"), None)
        elif kind in ("complete", "failed"):
            self._calls.pop((at, action), None)
        elif kind == "start" and len(self._calls) < MOST_STEPS and _needs_provider(at):
            self._calls[at, action] = self._clock()


def _needs_provider(at: str) -> bool:
    is_sound = len(at) <= LONGEST_TEXT and address.is_address(at)
    return is_sound and address.split(at).type != "terraform_data"


def _is_of_interest(text: bytes) -> bool:
    return bool(_CUES.search(text)) or any(words in text for words in (*_ENDINGS, _STREAMS))


def _is_quoted(line: str) -> bool:
    """In a plan, in a box, or from a provisioner."""
    return line.startswith((" ", "│")) or bool(_PROVISIONER.match(line))


def _may_keep(kind: str, found: str) -> bool:
    is_secret = re.search(SECRET_ID, kind) or _SECRET_URL.search(found[:LONGEST_TEXT])
    return len(found) <= LONGEST_TEXT and found.isprintable() and not is_secret
