"""A stand-in for a cloud, with a real provider, and what a retry then does to its objects.

The objects are GitLab's system hooks. That provider is light, and abandons its calls at an
interrupt, as AWS's does. The cloud chooses each ID, so only the state keeps an object from being
made twice. It makes an object as soon as it is asked, and takes its time to answer.
"""

import itertools
import json
import threading

from lab.servers import TOKEN
from lab.sites import APPLY
from lab.standins import Web

KIND = "gitlab_system_hook"
DONE, SLOW = f"{KIND}.done", f"{KIND}.slow"
UNDER_WAY = f"{SLOW}: Creating..."
CONVERGED, REFUSED, STALE_LOCK, DUPLICATED = "converges", "refused", "stale lock", "duplicates"


class Objects(Web):
    def __init__(self, site):
        self.site, self.made, self.destroyed = site, {}, []
        self._is_prompt, self._keys = threading.Event(), itertools.count(1001)

    def __exit__(self, *_):
        self.hurry()
        super().__exit__()

    def declare(self, calls, seconds):
        """One object that is done at once, and then so many, each after the last."""
        site, self._seconds = self.site, seconds
        self._is_prompt.clear()
        site.mirror("gitlab-provider")
        source = {"source": "registry.terraform.io/hashicorp/gitlab"}
        site.terraform["required_providers"] = {"gitlab": source}
        login = {"token": TOKEN, "early_auth_check": False}
        site.blocks["provider"] = {"gitlab": {"base_url": f"{self.url}/api/v4/"} | login}
        names, declared = ["done", "slow", *(f"next{n}" for n in range(1, calls))], {}
        for before, name in zip([None, *names], names, strict=False):
            after = [f"{KIND}.{before}"] if before else []
            declared[name] = {"url": f"http://lab.test/{name}", "depends_on": after}
        site.resources = {KIND: declared}
        site.write()

    def answer(self, request):
        key = request.path.rpartition("/")[2]
        if request.method == "POST":
            name, key = json.loads(request.body)["url"].rpartition("/")[2], str(next(self._keys))
            self.made[key] = name
            self._is_prompt.wait(0 if name == "done" else self._seconds)
        if not (name := self.made.get(key)):
            return 404, {}
        if request.method == "DELETE":
            self.destroyed.append(f"{KIND}.{self.made.pop(key)}")
        made = "2026-01-01T00:00:00Z"
        return 200, {"id": int(key), "url": f"http://lab.test/{name}", "created_at": made}

    def hurry(self):
        """Every call is answered at once from now on."""
        self._is_prompt.set()

    def has_duplicate(self):
        return len(set(self.made.values())) < len(self.made)

    def saved(self):
        """The addresses that the state has."""
        listed = json.loads(self.site.backend.state() or "{}").get("resources", [])
        return {f"{one['type']}.{one['name']}" for one in listed if one["instances"]}

    def retry(self, *init, **how):
        """What became of the next apply; and after a stale lock, of one after a force-unlock."""
        self.hurry()
        self.destroyed.clear()
        outcomes = [self._apply(init, how)]
        if outcomes == [STALE_LOCK]:
            self.site.run("force-unlock", "-force", self.site.backend.lock())
            outcomes.append(self._apply(init, how))
        return outcomes

    def _apply(self, init, how):
        running = self.site.start(*init, "--", self.site.name, *APPLY, **how)
        code = running.wait()
        if self.has_duplicate():
            return DUPLICATED
        if code == 0 and set(self.made.values()) == self.site.resources[KIND].keys():
            return CONVERGED
        if code == 125 and "apply refused" in running.output():
            return REFUSED
        if "Error acquiring the state lock" in running.output():
            return STALE_LOCK
        return f"fails with {code}: {running.output()[-1500:]}"
