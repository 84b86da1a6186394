"""What a backend's file can define. It has one subclass of ``Kind``."""

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from tfinit.backends.access import Access
from tfinit.backends.client import Client
from tfinit.core.backend import Backend
from tfinit.core.reasons import Reason, Why

HIDDEN = "?..."  # stands for a URL's query, which can hold a token
_QUERY = re.compile(r'\?(?:[^"\\]|\\.)*')  # within JSON
_SALT = os.urandom(16).hex()  # all of our runs share it, so that their fingerprints compare

Digest = Callable[[Any], str]
Fingerprint = Mapping[str, str]
KINDS: dict[str, type["Kind"]] = {}  # those that have been imported, by the names of their files


class Kind(Backend):
    """Each list of names is one string. A name in upper case is an environment variable's."""

    client = Client
    route = ""  # the settings that lead to the state; only these and ``identity`` are recorded
    needs = ""  # there is no lock unless one of these is set
    server_settings = "endpoint"  # these replace the usual server
    one_file = ""  # these are different ways to name the same file
    safe_inside: Mapping[str, set[str]] = {}  # the parts of a block that are not secret
    told_apart_by = ""  # the part of the fingerprint that tells two states at one address apart
    why_no_way = Why.OTHER_ADDRESS
    has_lasting_lock = True
    obeys_state_option = False  # -state=FILE takes the place of its `path`

    def __init_subclass__(cls) -> None:
        cls.is_known, KINDS[cls.__module__.rpartition(".")[2]] = True, cls

    @property
    def keeps_locks(self) -> bool:
        is_on = not self.needs or bool(self.get(*self.needs.split()))
        return self.is_known and self.has_lasting_lock and is_on

    def recorded_names(self) -> list[str]:
        return f"{self.identity} {self.route}".split()

    def address_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        names = [name for name in self.recorded_names() if settings.get(name) not in (None, "")]
        return {name: self._without_secrets(settings[name], name) for name in names}

    def fingerprint_of(self, access: Access, salt: str | None = None) -> dict[str, str]:
        """It reads small local files, and makes no request."""
        used = salt or _SALT

        def digest(value: Any) -> str:
            import hashlib  # it loads OpenSSL, which most runs do not need

            text = json.dumps([used, value], sort_keys=True, default=str)
            return hashlib.sha256(text.encode()).hexdigest()[:16]

        queries = {
            name: _QUERY.findall(json.dumps(access.settings[name], sort_keys=True))
            for name, value in self.address_settings(access.settings).items()
            if HIDDEN in str(value)
        }
        hidden = {name: one for name, one in (queries | self.hidden_parts(access)).items() if one}
        found = {"salt": used} | self.facts(access, digest)
        if direct := self._direct_servers(access):
            found["direct"] = direct
        return found | ({"address": digest(hidden)} if hidden else {})

    def hidden_parts(self, access: Access) -> dict[str, Any]:
        """What can select a state and may also be a secret. Only its digest is recorded."""
        return {}

    def facts(self, access: Access, digest: Digest) -> dict[str, str]:
        """This backend's own part of the fingerprint."""
        return {}

    def is_elsewhere(self, theirs: Fingerprint, ours: Fingerprint) -> bool:
        return any(theirs.get(name) != ours.get(name) for name in ("address", self.told_apart_by))

    def doubt(self, theirs: Fingerprint, ours: Fingerprint) -> Reason | None:
        """Why ours may be another place, in which a probe would at least be harmless."""
        return None

    def aimed(self, access: Access, workspace: str, fingerprint: Fingerprint) -> Access:
        """At the one context, workspace or way that the run used, where there are several."""
        direct = fingerprint.get("direct")
        if not direct or direct == self._direct_servers(access):
            return access
        from tfinit.system import proxies

        return access._replace(environ=proxies.exempting(direct, access.environ))

    def pinned(self, access: Access) -> Access:
        """To the server that its files name now, since they can change before an engine starts."""
        return access

    def _direct_servers(self, access: Access) -> str:
        """A recovery may lack the run's NO_PROXY, and must still keep from the proxy."""
        if not (urls := self.client.urls(access)):
            return ""
        from tfinit.system import proxies

        return proxies.direct_servers(urls, access.environ)

    def is_whole(self, recorded: Backend) -> bool:
        """Whether the recorded settings are enough to find the state again."""
        return True

    def covers(self, ours: Backend, theirs: Backend) -> bool:
        """Whether our settings lead to every lock that theirs take, on the same state."""
        return ours.keeps_locks or not theirs.keeps_locks

    def servers(self, recorded: Backend) -> set[str]:
        return {recorded.get(name).rstrip("/") for name in self.server_settings.split()} - {""}

    def _without_secrets(self, value: Any, name: str) -> Any:
        if isinstance(value, dict):
            safe = self.safe_inside.get(name, value)
            kept = value.keys() & safe
            return {key: self._without_secrets(value[key], key) for key in value if key in kept}
        if isinstance(value, list):
            return [self._without_secrets(item, name) for item in value]
        if isinstance(value, str) and "://" in value:
            return re.sub(r"(?s)\?.*", HIDDEN, re.sub(r"://[^/?]*@", "://", value))
        return value


def unless_default(workspace: str, text: str) -> str:
    return "" if workspace == "default" else text
