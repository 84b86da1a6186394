"""A stand-in for HCP Terraform's calls of a run that executes on the server."""

import json
import re
from urllib.parse import parse_qsl, urlsplit

from lab.standins import Cloud, _resource

APPLY_LOG = """\
aws_vpc.first: Creating...
aws_vpc.first: Creation complete after 1s [id=vpc-0a1b2c3d]
aws_vpc.second: Creating...
"""
RIGHTS = dict.fromkeys(("can-queue-run", "can-queue-apply", "can-update", "can-lock"), True)


class ExecutingCloud(Cloud):
    """It serves one run at a time, which holds its workspace's lock until ``finish``."""

    status, waits_for_approval = "pending", False

    def finish(self, status="applied"):
        self.status = status
        self.locked.clear()

    def _workspace(self, name):
        found = super()._workspace(name)
        remote = {"operations": True, "execution-mode": "remote", "permissions": RIGHTS}
        found["data"]["attributes"] |= remote
        return found

    def _answer(self, request):
        path = request.path.removeprefix("/api/v2")
        if path == "/upload":
            return 200, b""
        if path.startswith("/logs/"):
            return 200, self._log(path, dict(parse_qsl(urlsplit(request.target).query)))
        if "configuration-versions" in path:
            url = f"{self.url}/upload"
            return 200, _resource("configuration-versions", "cv", status="uploaded", upload_url=url)
        if path == "/runs":
            run = json.loads(request.body)["data"]
            self._workspace_of_run = run["relationships"]["workspace"]
            self.locked.add(self._workspace_of_run["data"]["id"].removeprefix("ws-"))
            self.waits_for_approval = not run["attributes"].get("auto-apply")
            self.status = "planned" if self.waits_for_approval else "applying"
        if re.fullmatch(r"/runs(/run-1)?", path):
            return 200, self._run()
        if path == "/runs/run-1/actions/apply":
            self.status, self.waits_for_approval = "applying", False
            return 202, b""
        if path == "/plans/plan-1":
            return 200, self._phase("plans", "plan-1", "finished")
        if path == "/applies/apply-1":
            status = {"applying": "running", "applied": "finished"}.get(self.status, "errored")
            return 200, self._phase("applies", "apply-1", status)
        if path.endswith("/run-events"):
            return 200, {"data": []}
        return super()._answer(request)

    def _run(self):
        actions = {"is-confirmable": self.waits_for_approval, "is-cancelable": False}
        run = _resource("runs", "run-1", status=self.status, has_changes=True, actions=actions)
        run["data"]["attributes"]["permissions"] = {"can-apply": True}
        phases = {"plan": "plans", "apply": "applies"}
        run["data"]["relationships"] = {
            name: {"data": {"type": kind, "id": f"{name}-1"}} for name, kind in phases.items()
        } | {"workspace": self._workspace_of_run}
        return run

    def _phase(self, kind, name, status):
        return _resource(kind, name, status=status, log_read_url=f"{self.url}/logs/{name}")

    def _log(self, path, query):
        log = "Plan: 2 to add, 0 to change, 0 to destroy.\n"
        if "apply" in path:
            log = "Terraform v1.15.5\non linux_amd64\nInitializing plugins...\n" + APPLY_LOG
        is_over = "plan" in path or self.status != "applying"
        start = int(query["offset"])
        return f"\x02{log}{chr(3) * is_over}".encode()[start : start + int(query["limit"])]
