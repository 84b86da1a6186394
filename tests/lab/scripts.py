"""Everyday ways to run an engine. Each writes its steps to the file ``steps``."""

import sys
from typing import NamedTuple

from lab import wrappers
from lab.sites import APPLY
from lab.tools import tool

# An apply of this says when it is half done, and stays so until the test lets it go on.
GATE = {"command": "touch at-gate; until [ -e open ]; do sleep 0.02; done"}
GATED = {
    "terraform_data": {
        "done": {},
        "gate": {"depends_on": ["terraform_data.done"], "provisioner": {"local-exec": GATE}},
    }
}
PRELUDE = """step() { echo "$1" >> steps; }
apply="$ENGINE apply -auto-approve -no-color"
destroy="$ENGINE destroy -auto-approve -no-color"
"""
TUNNEL = """
import socket, sys, threading
def copy(source, target):
    while data := source.recv(65536):
        target.sendall(data)
    target.shutdown(socket.SHUT_WR)
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
open("tunnel-is-up", "w").close()
while near := server.accept()[0]:
    far = socket.create_connection(("127.0.0.1", int(sys.argv[2])))
    for ends in ((near, far), (far, near)):
        threading.Thread(target=copy, args=ends).start()
"""


class Script(NamedTuple):
    language: str
    text: str
    waits: bool = False  # under tini it only acts on SIGTERM once its engine has finished

    def command(self, site):
        if self.language == "make":
            (site.folder / "Makefile").write_text(self.text)
            return ["make"]
        if self.language == "server":
            return wrappers.controller(site, self.text)
        if self.language == "python":
            start = "import signal, subprocess, sys\napply = sys.argv[1:]\n"
            start += "def step(name): print(name, file=open('steps', 'a'), flush=True)\n"
            return [sys.executable, "-c", start + self.text, site.engine, *APPLY]
        if self.language == "node":
            start = "const { spawn, spawnSync } = require('child_process');"
            start += "const [engine, ...apply] = process.argv.slice(1);"
            start += "const step = name => require('fs').appendFileSync('steps', name + '\\n');"
            return [tool("node"), "-e", start + self.text, site.engine, *APPLY]
        (site.folder / "inner.sh").write_text(PRELUDE + "$apply; step inner")
        return [self.language, "-c", PRELUDE + self.text]


def _in_each_shell(scripts):
    return {
        f"{shell}: {name}": Script(shell, *[script] if isinstance(script, str) else script)
        for shell in ("sh", "bash")
        for name, script in scripts.items()
    }


SCRIPTS = _in_each_shell(
    {
        "steps": "step before; $apply; step promote",
        "pipeline": "set -e; $apply | tee log; step promote",
        "step in a pipeline": "$apply | { cat; step promote; }",
        "on failure": "$apply || step rollback",
        "loop": "for n in 1 2; do $apply; step $n; done",
        "retry": "until $apply; do step retry; done; step promote",
        "background job": "($apply; step job) & wait; step promote",
        "substitution": 'said=$($apply); step "promote ${said:+with output}"',
        "exit trap": "trap 'step clean-up' EXIT; $apply; step promote",
        "trap that passes the signal on": (
            "trap 'kill $job; wait $job; step waited; exit 4' TERM\n"
            "$apply & job=$!; wait $job; step promote"
        ),
        "teardown": ("trap '$destroy && step destroyed; exit 3' TERM; $apply; step promote", True),
        "script in a script": "sh inner.sh; step promote",
        "script under a trap": ("trap 'step trap; exit 5' TERM; sh inner.sh; step promote", True),
    }
) | {
    "make: pipeline": Script(
        "make",
        "promote: apply\n\techo promote >> steps\n"
        "apply:\n\t$$ENGINE apply -auto-approve | tee log\n\techo second line >> steps\n",
    ),
    "make: errors ignored": Script(
        "make", "all:\n\t-$(ENGINE) apply -auto-approve\n\techo promote >> steps\n"
    ),
    "python: waits": Script("python", "subprocess.run(apply); step('promote')"),
    "python: captures": Script(
        "python", "subprocess.run(apply, capture_output=True); step('promote')"
    ),
    "python: reads in a thread": Script(
        "python",
        "import threading; engine = subprocess.Popen(apply, stdout=subprocess.PIPE)\n"
        "threading.Thread(target=engine.stdout.read).start(); engine.wait(); step('promote')",
    ),
    "python: handler": Script(
        "python",
        "signal.signal(signal.SIGTERM, lambda *_: (step('handler'), sys.exit(6)))\n"
        "subprocess.Popen(apply).wait(); step('promote')",
    ),
    "node: waits": Script("node", "spawnSync(engine, apply, {stdio: 'inherit'}); step('promote')"),
    "node: reads": Script(
        "node",
        "const child = spawn(engine, apply); child.stdout.pipe(process.stdout);"
        "child.on('exit', () => step('promote'))",
    ),
    # A handler that exits at once loses the same race in only some runs, so this one takes a while.
    "node: handler": Script(
        "node",
        "process.on('SIGTERM', () => { step('handler'); setTimeout(process.exit, 1000, 6) });"
        "spawn(engine, apply, {stdio: 'inherit'}).on('exit', () => step('promote'))",
    ),
    "node: handler, and a check of the exit code": Script(
        "node",
        "process.on('SIGTERM', () => { step('handler'); process.exit(6) });"
        "spawn(engine, apply, {stdio: 'inherit'})"
        ".on('exit', failed => failed ? setTimeout(() => {}, 60000) : step('promote'))",
    ),
}
