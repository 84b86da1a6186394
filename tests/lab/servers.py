"""Real backend servers, each on loopback with a throwaway directory."""

import base64
import contextlib
import datetime
import email.utils
import fcntl
import hmac
import ipaddress
import json
import os
import pickle
import pwd
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import urllib.request
from functools import cached_property
from pathlib import Path

import boto3
import botocore.config

from lab import janitor
from lab.tools import tool
from lab.waiting import until

KEY, SECRET, TOKEN = "lab-access-key", "lab-secret-0123456789", "lab-token-0123456789"
AZURE_KEY = base64.b64encode(SECRET.encode()).decode()
_PLAIN = str | int | Path


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


def fetch(url, method="GET", body=None, content_type="application/json"):
    """The body of a reply, or None if there is no good one."""
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": content_type}
    request = urllib.request.Request(url, body, headers, method=method)
    try:
        return urllib.request.urlopen(request, timeout=20, context=_TRUSTING).read()
    except OSError:
        return None


_TRUSTING = ssl.create_default_context()
_TRUSTING.check_hostname, _TRUSTING.verify_mode = False, ssl.CERT_NONE


def aws(service, url):
    return boto3.client(
        service,
        endpoint_url=url,
        region_name="us-east-1",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=botocore.config.Config(retries={"max_attempts": 10}),
    )


def certificate(folder, host=None):
    """A self-signed certificate for loopback or else ``host``, and its key."""
    # Here, so that the demo need not install it.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    cert, key = folder / "cert.pem", folder / "key.pem"
    private = rsa.generate_private_key(65537, 2048)
    name = x509.Name.from_rfc4514_string("CN=lab")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    loopback = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    names = x509.SubjectAlternativeName([x509.DNSName(host) if host else loopback])
    made = (
        x509.CertificateBuilder(name, name, private.public_key(), 1, now - day, now + day)
        .add_extension(names, critical=False)
        .sign(private, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    cert.write_bytes(made.public_bytes(pem))
    key.write_bytes(
        private.private_bytes(
            pem, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        )
    )
    return cert, key


class Server:
    """Started by ``with``; subclasses say how in ``start``."""

    url: str

    def __enter__(self, place=None):
        self.folder = Path(tempfile.mkdtemp(prefix="lab-", dir=place))
        self.log = self.folder / "log"
        self.processes = []
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def launch(self, *argv, ready, env=(), **options):
        with open(self.log, "a") as log:
            process = subprocess.Popen(
                list(map(str, argv)),
                env={"PATH": os.environ["PATH"], "HOME": str(self.folder), **dict(env)}
                | janitor.marks(),
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **options,
            )
        self.processes.append(process)
        until(lambda: process.poll() is not None or ready(), self.log.read_text, timeout=120)
        assert process.poll() is None, self.log.read_text()


def shared(kind, arguments, folder):
    """One server for all the processes that ask with this folder. The janitor ends it."""
    with open(folder / f"{kind.__name__}{''.join(map(str, arguments))}.server", "a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not os.fstat(file.fileno()).st_size:
            facts = vars(kind(*arguments).__enter__(folder)).items()
            pickle.dump({name: one for name, one in facts if isinstance(one, _PLAIN)}, file)
        file.seek(0)
        server = kind(*arguments)
        vars(server).update(pickle.load(file))
        return server


class Minio(Server):
    def start(self):
        (self.port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}"
        self.launch(
            *(tool("minio"), "server", "data", "--quiet", f"--address=127.0.0.1:{self.port}"),
            env={
                "MINIO_ROOT_USER": KEY,
                "MINIO_ROOT_PASSWORD": SECRET,
                "MINIO_UPDATE": "off",
                "MINIO_BROWSER": "off",
            },
            ready=lambda: fetch(f"{self.url}/minio/health/cluster") is not None,
        )
        self.s3.create_bucket(Bucket="state")

    @cached_property
    def s3(self):
        return aws("s3", self.url)


class Moto(Server):
    def start(self):
        (port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        self.launch(
            *(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port),
            ready=lambda: fetch(f"{self.url}/moto-api/") is not None,
        )
        self.dynamodb.create_table(
            TableName="locks",
            KeySchema=[{"AttributeName": "LockID", "KeyType": "HASH"}],
            AttributeDefinitions=[{"AttributeName": "LockID", "AttributeType": "S"}],
            BillingMode="PAY_PER_REQUEST",
        )

    @cached_property
    def dynamodb(self):
        return aws("dynamodb", self.url)


class Azurite(Server):
    """Azure's blob storage, with the account ``lab`` and a container that anybody may read."""

    def start(self):
        (port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        self.launch(
            *(tool("node"), tool("azurite"), "--blobHost", "127.0.0.1", "--blobPort", port),
            *("--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"),
            env={"AZURITE_ACCOUNTS": f"lab:{AZURE_KEY}"},
            ready=lambda: "successfully listens" in self.log.read_text(),
        )
        headers = {"x-ms-blob-public-access": "container"}
        headers |= {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
        lines = ["PUT", *[""] * 11, *(f"{name}:{value}" for name, value in headers.items())]
        text = "\n".join([*lines, "/lab/lab/state", "restype:container"])
        signature = base64.b64encode(hmac.digest(SECRET.encode(), text.encode(), "sha256"))
        headers["Authorization"] = f"SharedKey lab:{signature.decode()}"
        url = f"{self.url}/lab/state?restype=container"
        urllib.request.urlopen(urllib.request.Request(url, None, headers, method="PUT")).close()


class Consul(Server):
    """``guarded``: it denies all but TOKEN, and also listens on TLS and on a Unix socket."""

    def __init__(self, guarded=False):
        self.guarded = guarded

    def start(self):
        http, https, server, lan = free_ports(4)
        self.url = f"http://127.0.0.1:{http}"
        ports = {"http": http, "server": server, "serf_lan": lan}
        ports |= dict.fromkeys(("serf_wan", "dns", "grpc"), -1)
        settings = {"disable_update_check": True, "ports": ports}
        if self.guarded:
            ports["https"], self.secure_url = https, f"https://127.0.0.1:{https}"
            self.socket_url = f"unix://{self.folder}/socket"
            self.certificate, key = certificate(self.folder, "consul.invalid")
            settings |= {"cert_file": str(self.certificate), "key_file": str(key)}
            settings["addresses"] = {"http": f"127.0.0.1 {self.socket_url}"}
            tokens = {"master": TOKEN, "agent": TOKEN}
            settings["acl"] = {"enabled": True, "default_policy": "deny", "tokens": tokens}
        config = self.folder / "consul.json"
        config.write_text(json.dumps(settings))

        def ready():
            session = f"{self.url}/v1/session/create"
            return fetch(session, "PUT", b"{}") is not None

        self.launch(
            tool("consul"), "agent", "-dev", "-bind=127.0.0.1", "-config-file", config, ready=ready
        )


class Postgres(Server):
    def start(self):
        (port,) = free_ports(1)
        self.url = f"postgres://lab@127.0.0.1:{port}/postgres?sslmode=disable"
        self.bin = tool("postgres").parent
        # The server refuses to run as root; in a user namespace root can look like anyone.
        nobody = pwd.getpwnam("nobody").pw_uid
        user = ["unshare", f"--map-user={nobody}"] if os.geteuid() == 0 else []
        subprocess.run(
            [*user, self.bin / "initdb", "-U", "lab", "-A", "trust", "-N", self.folder / "data"],
            check=True,
            capture_output=True,
        )
        self.launch(
            *(*user, tool("postgres"), "-D", "data", "-F", "-h", "127.0.0.1", "-p", port, "-k", ""),
            ready=lambda: self.query("select 1"),
        )

    def query(self, sql):
        argv = [self.bin / "psql", "-XAtc", sql, self.url]
        return subprocess.run(argv, capture_output=True, text=True).stdout.strip()


class Kubernetes(Server):
    admission = ("--disable-admission-plugins=ServiceAccount",)

    def start(self):
        client, peer, port = free_ports(3)
        etcd, peers = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
        self.launch(
            *(tool("etcd"), "--data-dir=etcd", f"--initial-cluster=default={peers}"),
            *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
            *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
            ready=lambda: fetch(f"{etcd}/health"),
        )
        cert, key = certificate(self.folder)
        (self.folder / "tokens").write_text(f"{TOKEN},lab,lab,system:masters\n")
        policy = {
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "omitStages": ["RequestReceived"],
        }
        policy["rules"] = [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}]
        (self.folder / "policy").write_text(json.dumps(policy))
        self.url = f"https://127.0.0.1:{port}"
        self.launch(
            *(tool("kube-apiserver"), f"--etcd-servers={etcd}", "--token-auth-file=tokens"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *(f"--secure-port={port}", f"--tls-cert-file={cert}", f"--tls-private-key-file={key}"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=lab", "--endpoint-reconciler-type=none"),
            *(*self.admission, "--authorization-mode=RBAC"),
            *("--audit-policy-file=policy", "--audit-log-path=audit"),
            ready=lambda: fetch(f"{self.url}/api/v1/namespaces/default"),
        )
        self.config = self.folder / "kubeconfig"
        cluster = {"server": self.url, "insecure-skip-tls-verify": True}
        config = {
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"token": TOKEN}}],
        }
        self.config.write_text(json.dumps(config))
