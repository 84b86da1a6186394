"""A cloud of plain objects for the real restapi provider, and what a retry then does to it.

The cloud chooses each ID, so nothing but the state keeps an object from being made twice. It makes
an object as soon as it is asked, and takes its time to answer.
"""

import collections
import json
import threading
import uuid

from lab.sites import APPLY
from lab.standins import Web

DONE, SLOW = "restapi_object.done", "restapi_object.slow"
UNDER_WAY = f"{SLOW}: Creating..."
CONVERGED, REFUSED, STALE_LOCK, DUPLICATED = "converges", "refused", "stale lock", "duplicates"


class Objects(Web):
    def __init__(self, site):
        self.site, self.made, self.destroyed = site, {}, []
        self._is_prompt = threading.Event()

    def __exit__(self, *_):
        self._is_prompt.set()
        super().__exit__()

    def declare(self, calls, seconds):
        """One object that is done at once, and then so many, each after the last."""
        site, self._seconds = self.site, seconds
        site.mirror("rest-provider")
        source = {"source": "registry.terraform.io/hashicorp/restapi"}
        site.terraform["required_providers"] = {"restapi": source}
        site.blocks["provider"] = {"restapi": {"uri": self.url, "write_returns_object": True}}
        names, declared = ["done", "slow", *(f"next{n}" for n in range(1, calls))], {}
        for before, name in zip([None, *names], names, strict=False):
            declared[name] = {"path": "/objects", "data": json.dumps({"at": name})}
            declared[name] |= {"depends_on": [f"restapi_object.{before}"] if before else []}
        site.resources = {"restapi_object": declared}
        site.write()

    def answer(self, request):
        key = request.path.removeprefix("/objects").strip("/")
        if request.method == "POST":
            name, key = json.loads(request.body)["at"], uuid.uuid4().hex[:12]
            self.made[key] = name
            self._is_prompt.wait(0 if name == "done" else self._seconds)
            return 201, {"id": key, "at": name}
        if not (name := self.made.get(key)):
            return 404, {}
        if request.method == "DELETE":
            self.destroyed.append(f"restapi_object.{self.made.pop(key)}")
        return 200, {"id": key, "at": name}

    def saved(self):
        """The addresses that the state has."""
        listed = json.loads(self.site.backend.state() or "{}").get("resources", [])
        return {f"{one['type']}.{one['name']}" for one in listed if one["instances"]}

    def retry(self, *init, **how):
        """What became of the next apply; and after a stale lock, of one after a force-unlock."""
        self._is_prompt.set()
        self.destroyed.clear()
        outcomes = [self._apply(init, how)]
        if outcomes == [STALE_LOCK]:
            self.site.run("force-unlock", "-force", self.site.backend.lock())
            outcomes.append(self._apply(init, how))
        return outcomes

    def _apply(self, init, how):
        running = self.site.start(*init, "--", self.site.name, *APPLY, **how)
        code, counts = running.wait(), collections.Counter(self.made.values())
        if max(counts.values(), default=0) > 1:
            return DUPLICATED
        if code == 0 and counts.keys() == self.site.resources["restapi_object"].keys():
            return CONVERGED
        if code == 125 and "apply refused" in running.output():
            return REFUSED
        if "Error acquiring the state lock" in running.output():
            return STALE_LOCK
        return f"fails with {code}: {running.output()[-1500:]}"
