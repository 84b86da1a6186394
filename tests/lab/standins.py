"""Servers written for the lab: http backends, a proxy that fails on demand, and API stand-ins."""

import base64
import http.client
import itertools
import json
import re
import ssl
import tempfile
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from lab.servers import KEY, SECRET, TOKEN, certificate


class Request(NamedTuple):
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def path(self):
        return urlsplit(self.target).path


class Web:
    """Started by ``with``; subclasses return (status, body[, headers]) from ``answer``."""

    secure = False

    def __enter__(self):
        web = self
        self.requests = []
        self.mutex = threading.Lock()

        class Handler(BaseHTTPRequestHandler):
            # A busy AWS SDK can close its connection once it has the head of a reply, and then
            # fail to read the body. So both go in one write.
            wbufsize = 1 << 16

            def handle_any(self):
                body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
                if self.headers.get("Transfer-Encoding") == "chunked":
                    while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
                        body += chunk
                request = Request(self.command, self.path, self.headers, body)
                web.requests.append(request)
                status, content, *headers = web.answer(request)
                data = content if isinstance(content, bytes) else json.dumps(content).encode()
                self.send_response(status)
                usual = {"Content-Type": "application/json", "Content-Length": len(data)}
                for name, value in (headers[0] if headers else usual).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(data)

            def __getattr__(self, name):
                if name.startswith("do_"):
                    return self.handle_any
                raise AttributeError(name)

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 256

            def handle_error(self, *_):
                pass  # clients are killed mid-request all the time

        self._server = Server(("127.0.0.1", 0), Handler)
        self._folder = tempfile.TemporaryDirectory(prefix="lab-")
        if self.secure:
            self.certificate, key = certificate(Path(self._folder.name))
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.certificate, key)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http{'s' * self.secure}://{self.host}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self._folder.cleanup()


class HttpState(Web):
    """``strict`` unlocks only for the holder's ID and ``lenient`` for anybody.

    ``gitlab`` is strict and, as read in GitLab's source, keeps only the ID: it names its own
    user and time, and echoes the other fields from the request.
    """

    def __init__(self, manner):
        self.manner = manner
        self.secure = manner == "gitlab"
        self.locks, self.states = {}, {}
        self.fault = lambda request: None  # may return an answer in place of the right one

    def answer(self, request):
        return self.fault(request) or self.serve(request)

    def serve(self, request):
        login = base64.b64encode(f"{KEY}:{SECRET}".encode()).decode()
        if request.headers.get("Authorization") != f"Basic {login}":
            return 401, {}
        name = request.path.removesuffix("/lock")
        with self.mutex:
            if name != request.path:
                return self._lock(name, request.method, json.loads(request.body or "{}"))
            if request.method == "POST":
                self.states[name] = request.body
            return (200, self.states[name]) if name in self.states else (404, b"")

    def _lock(self, name, method, info):
        held = self.locks.get(name)
        if method in ("UNLOCK", "DELETE"):
            if held and self.manner != "lenient" and held["ID"] != info.get("ID"):
                return 409, held
            self.locks.pop(name, None)
            return 200, {}
        if self.manner == "gitlab":
            now = datetime.now(UTC).isoformat(timespec="milliseconds")
            kept = {"ID": info["ID"], "Who": "deploy-bot", "Created": now}
            return 409 if held else 200, info | self.locks.setdefault(name, kept)
        return 423 if held else 200, self.locks.setdefault(name, info)


class Proxy(Web):
    """Passes requests on, except where ``fault(request)`` returns a status or does not return."""

    def __init__(self, upstream):
        self.upstream = urlsplit(upstream).netloc
        self.fault = lambda request: None
        self.closing = threading.Event()
        self._replies = {}

    def __exit__(self, *_):
        self.closing.set()
        super().__exit__()

    def hang(self):
        self.closing.wait()
        return 503

    def answer(self, request):
        if status := self.fault(request):
            return status, b""
        # On loopback the AWS SDK now and then loses a reply and asks again. A conditional write
        # would then fail against itself, so a repeat gets the first reply.
        call = request.headers.get("Amz-Sdk-Invocation-Id")
        reply = self._replies.get(call) or self._pass_on(request)
        if call and request.method != "GET" and reply[0] < 300:
            self._replies[call] = reply
        return reply

    def _pass_on(self, request):
        connection = http.client.HTTPConnection(self.upstream)
        try:
            headers = {k: v for k, v in request.headers.items() if k != "Expect"}
            connection.request(request.method, request.target, request.body, headers)
            reply = connection.getresponse()
            kept = {
                k: v for k, v in reply.getheaders() if k not in ("Transfer-Encoding", "Connection")
            }
            return reply.status, reply.read(), kept
        finally:
            connection.close()


class Bucket(Web):
    """A stand-in for Google Cloud Storage: its emulators ignore the preconditions that lock."""

    secure = True

    def __init__(self):
        self.objects = {}
        self._generations = itertools.count(time.time_ns() // 1000)

    def answer(self, request):
        query = dict(parse_qsl(urlsplit(request.target).query))
        path = unquote(request.path)
        name = query.get("name") or re.sub(r"^.*?/b/state/o/?|^/state/", "", path)
        with self.mutex:
            generation, content = self.objects.get(name, (0, None))
            if content is None and name and request.method != "POST":
                return 404, {}
            if int(query.get("ifGenerationMatch", generation)) != generation:
                return 412, {}
            if request.method == "POST":
                boundary = request.body.partition(b"\r\n")[0]
                content = request.body.split(boundary)[2].partition(b"\r\n\r\n")[2][:-2]
                generation, _ = self.objects[name] = next(self._generations), content
            elif request.method == "DELETE":
                del self.objects[name]
            elif not name:
                names = [name for name in self.objects if name.startswith(query.get("prefix", ""))]
                return 200, {"items": [{"name": name} for name in names]}
            elif path.startswith("/state/") or query.get("alt") == "media":
                return 200, content
        return 200, {"name": name, "generation": str(generation), "crc32c": _crc32c(content)}


def _crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return base64.b64encode((crc ^ 0xFFFFFFFF).to_bytes(4)).decode()


class AzureFront(Proxy):
    """The metadata service that leads an engine to Azurite, and the TLS that it expects there."""

    secure = True

    def answer(self, request):
        if request.path == "/metadata/endpoints":
            return 200, self._environment()
        request.headers.replace_header("Host", "lab.blob.localhost")  # this names the account
        return super().answer(request)

    def _environment(self):
        # The engines ask for https://ACCOUNT.blob.SUFFIX; this makes all but loopback a user name.
        suffixes = {"storage": f"lab@{self.host}", "keyVaultDns": "invalid"}
        login = {"loginEndpoint": self.url, "audiences": [self.url], "tenant": "common"}
        login["identityProvider"] = "AAD"
        urls = dict.fromkeys(("resourceManager", "microsoftGraphResourceId"), self.url)
        return {"name": "lab", "authentication": login, "suffixes": suffixes} | urls


class Cloud(Web):
    """A stand-in for the few HCP Terraform calls of a run in local execution mode."""

    secure = True

    def __init__(self):
        self.workspaces, self.locked = set(), set()
        self.states = {}
        self.refuse_uploads = False

    def answer(self, request):
        with self.mutex:
            status, content = self._answer(request)
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        kind = "application/json" if "well-known" in request.path else "application/vnd.api+json"
        headers = {"Content-Type": kind, "Content-Length": len(data), "TFP-API-Version": "2.6"}
        return status, data, headers

    def _answer(self, request):
        path = request.path.removeprefix("/api/v2")
        if path == "/.well-known/terraform.json":
            return 200, dict.fromkeys(("tfe.v2", "tfe.v2.1", "tfe.v2.2", "state.v2"), "/api/v2/")
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {}
        if path == "/ping":
            return 204, b""
        if path.endswith("/entitlement-set"):
            return 200, _resource("entitlement-sets", "org", operations=True)
        if match := re.fullmatch(r"(?:/organizations/\w+/workspaces/|/workspaces/ws-)(\w+)", path):
            return (200, self._workspace(match[1])) if match[1] in self.workspaces else (404, {})
        if path == "/organizations/org/workspaces":
            if request.method == "GET":
                pages = {"pagination": {"current-page": 1, "total-pages": 1}}
                listed = [self._workspace(name)["data"] for name in self.workspaces]
                return 200, {"data": listed, "meta": pages}
            name = json.loads(request.body)["data"]["attributes"]["name"]
            self.workspaces.add(name)
            return 201, self._workspace(name)
        if match := re.fullmatch(r"/download/(\w+)", path):
            return 200, self.states[match[1]]
        if path.endswith(("/vars", "/all-vars")):
            return 200, {"data": []}
        if match := re.fullmatch(r"/workspaces/ws-(\w+)/(?:actions/)?([\w-]+)", path):
            return self._act(*match.groups(), request.body)
        return 404, {}

    def _act(self, name, action, body):
        if action.endswith("lock"):
            if (name in self.locked) == (action == "lock"):
                return 409, {}
            self.locked ^= {name}
            return 200, self._workspace(name)
        if action == "state-versions":
            state = json.loads(body)["data"]["attributes"].get("state")
            if self.refuse_uploads:
                return 403, {}
            if not state:  # has the engine fall back on sending the state in this call
                detail = "param is missing or the value is empty: state"
                return 422, {"errors": [{"status": "422", "title": "invalid", "detail": detail}]}
            self.states[name] = base64.b64decode(state)
        if name not in self.states or "state-version" not in action:
            return 404, {}
        url = f"{self.url}/api/v2/download/{name}"
        return 200, _resource("state-versions", "sv-1", hosted_state_download_url=url)

    def _workspace(self, name):
        return _resource(
            *("workspaces", f"ws-{name}"),
            name=name,
            operations=False,
            execution_mode="local",
            terraform_version="latest",
            locked=name in self.locked,
        )


def _resource(kind, identifier, **attributes):
    attributes = {name.replace("_", "-"): value for name, value in attributes.items()}
    return {"data": {"type": kind, "id": identifier, "attributes": attributes}}
