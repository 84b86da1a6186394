"""A working directory with a real engine's configuration in it."""

import json
import os
import subprocess
import sys
from pathlib import Path

from lab import janitor
from lab.kernels import imitating
from lab.running import Running
from lab.tools import tool

# LAB_TFINIT names another build to test, such as an earlier release.
TFINIT = os.environ.get("LAB_TFINIT") or str(Path(sys.executable).with_name("tfinit"))
ENGINES = ["terraform", "tofu"]
APPLY = ["apply", "-auto-approve", "-no-color"]
MID_APPLY = "time_sleep.slow: Creating..."
# For tests that need a forced stop to end well, even on a machine that is busy with others.
FORCING = ("--grace=10s", "--reserve=5s")
# For ``patched``: the search for a state that was not uploaded never returns.
HUNG_DIRECTORY = """from tfinit.engines import directory
directory.failed_upload = lambda *_: time.sleep(600)"""
ENCRYPTION = {
    "key_provider": {
        "pbkdf2": {"key": {"passphrase": "a long enough passphrase", "iterations": 200000}}
    },
    "method": {"aes_gcm": {"method": {"keys": "${key_provider.pbkdf2.key}"}}},
    "state": {"method": "method.aes_gcm.method", "enforced": True},
}


def base_env(home):
    """Nothing of the caller's, so that nothing can reach past loopback."""
    return {
        "PATH": f"{Path(TFINIT).parent}:/usr/bin:/bin:/usr/sbin:/sbin",
        "HOME": str(home),
        "CHECKPOINT_DISABLE": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
        **janitor.marks(),
    }


def patched(patch):
    """The installed package, even with LAB_TFINIT, after Python that makes a call slow or fail."""
    code = f"import os, time\n{patch}\nfrom tfinit.__main__ import main\nmain()"
    return [sys.executable, "-c", code]


def resources(seconds):
    """One that is done at once, and one after it that takes its time."""
    slow = {"create_duration": f"{seconds}s", "depends_on": ["time_static.done"]}
    return {"time_static": {"done": {}}, "time_sleep": {"slow": slow}}


class Site:
    def __init__(self, folder, engine, backend, seconds=300):
        self.root = Path(folder)
        self.folder = self.root / "work"
        self.folder.mkdir(parents=True)
        self.report_file, self.state_dir = self.root / "report.json", self.root / "state"
        self.name, self.engine, self.backend = engine, str(tool(engine)), backend
        self.started = []
        self.kernel = "current"
        self.mirror("providers")
        self.env = base_env(self.root) | {"TF_CLI_CONFIG_FILE": str(self.root / "rc")}
        self.env |= {"ENGINE": self.engine, "TMPDIR": "/tmp"} | backend.env()
        # Most tests are about releases, which the default withholds from a half-done apply.
        self.env["TFINIT_UNLOCK"] = "own"
        self.config = backend.config(engine)
        self.terraform = {}
        self.resources = resources(seconds)
        self.blocks = {}  # any others

    def with_defaults(self):
        """No setting of tfinit's, and the engine on PATH, as a new user has it."""
        del self.env["TFINIT_UNLOCK"]
        self.env.pop("TF_DISABLE_PLUGIN_TLS", None)
        self.put_on_path()
        return self

    def mirror(self, *tools):
        mirrors = "".join(f' filesystem_mirror {{ path = "{tool(one)}" }}\n' for one in tools)
        (self.root / "rc").write_text(f"provider_installation {{\n{mirrors}}}")

    def write(self):
        provider = {"time": {"source": "registry.terraform.io/hashicorp/time"}}
        uses_provider = any(kind.startswith("time_") for kind in self.resources)
        block = {"required_providers": provider} if uses_provider else {}
        block |= self.backend.block(self.config) | self.terraform
        main = {"terraform": block, "resource": self.resources} | self.blocks
        (self.folder / "main.tf.json").write_text(json.dumps(main))

    def init(self, *arguments):
        self.write()
        self.run("init", "-input=false", *arguments)
        return self

    def run(self, *arguments):
        done = subprocess.run(
            [self.engine, *arguments],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, *argv, env=(), cwd=None, **how):
        log = self.root / f"output-{len(self.started)}"
        how = {"preexec_fn": imitating(self.kernel)} | how
        running = Running(argv, cwd or self.folder, self.env | dict(env), log, **how)
        self.started.append(running)
        return running

    def supervise(self, *command, options=("--grace", "10s"), before=(), patch="", **how):
        """tfinit, by default as PID 1, around ``command`` or else a plain apply."""
        command, tfinit = command or (self.engine, *APPLY), patched(patch) if patch else [TFINIT]
        argv = [*before, *tfinit, "-v", "--report", self.report_file, *options, "--", *command]
        return self.start(*argv, **{"namespace": True} | how)

    def twin(self, *arguments):
        """An apply with the same user and host name, where no tfinit of ours can see it."""
        return self.start(self.engine, *APPLY, *arguments, namespace=True)

    def report(self):
        return json.loads(self.report_file.read_text())

    def verdict(self):
        """Of the only run that could lock."""
        (run,) = [run for run in self.report()["runs"] if run["why"] != "the run takes no lock"]
        return run

    def saved(self):
        """The types of the resources that the backend's state has."""
        state = json.loads(self.backend.state() or "{}")
        return {resource["type"] for resource in state.get("resources", [])}

    def stopped_well(self, run=None):
        """Whether the report says that the engine saved, and lost at most the create in flight."""
        run = run or self.verdict()
        if (known := run["untracked"]) is None:
            return (run["state"], run["blocks_retry"]) == ("uncertain", False)
        cut_off = [one["address"].partition(".")[0] for one in known["in_flight"]]
        return (run["state"], known["created"], cut_off) == ("uncertain", [], ["time_sleep"])

    def records(self):
        return sorted(self.state_dir.glob("runs/*.json"))

    def link_engine(self, name):
        """The engine under another executable name."""
        path = self.root / "bin" / name
        path.parent.mkdir(exist_ok=True)
        if subprocess.run(
            ["ln", os.path.realpath(self.engine), path], capture_output=True
        ).returncode:
            subprocess.run(["cp", self.engine, path], check=True)
        return str(path)

    def shield(self, name=None, real=None):
        """A link to tfinit under the engine's name, with the engine beside it."""
        link = self.root / "shield" / (name or self.name)
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(TFINIT)
        Path(f"{link}.real").symlink_to(real or self.engine)
        return str(link)

    def put_on_path(self, program=None):
        self.env["PATH"] = f"{Path(program or self.engine).parent}:{self.env['PATH']}"

    def close(self):
        for running in self.started:
            running.close()
