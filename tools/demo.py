"""``make demo``: the same three accidents, under tini and under tfinit."""

import contextlib
import re
import shlex
import signal
import tempfile
import textwrap

from lab import backends, janitor, servers, wrappers
from lab.printed import repair_command
from lab.sites import APPLY, MID_APPLY, TFINIT, Site
from lab.tools import tool
from lab.vpcs import Vpcs
from lab.waiting import until


def delete_pod(site, *init):
    command = wrappers.shell(f"tofu {' '.join(APPLY)}; echo done")
    running = site.start(*init, "--", *command, namespace=True).wait_for(MID_APPLY)
    running.signal().wait()
    return running.output()


def cancel_by_kill(site, *init):
    command = wrappers.caller("kill", "tofu")
    running = site.start(*init, "--", *command, namespace=True).wait_for(MID_APPLY)
    running.signal(signal.SIGUSR1).wait_for("caller: idle")
    until(lambda: not running.engines())
    running.signal().wait()
    return running.output()


@contextlib.contextmanager
def new_site(title, minio):
    with (
        tempfile.TemporaryDirectory(prefix="demo-") as folder,
        contextlib.closing(Site(folder, "tofu", backends.S3(minio))) as site,
    ):
        print(f"\n{title}")
        yield site.with_defaults()


def print_log(site, output, only=""):
    for line in output.replace(str(site.root), "~").splitlines():
        if line.startswith("tfinit:") and re.search(only, line):
            line = "  " + re.sub(r" \((run|state_address)=.*", "", line)
            print(textwrap.fill(line, 96, subsequent_indent="      "))


def kill_and_retry(title, minio, moto, init):
    with new_site(title, minio) as site, Vpcs(site, moto, count=4) as cloud:
        site.env["GOGC"] = "400"  # the AWS provider then starts sooner

        def apply():
            return site.start(init, "--", "tofu", *APPLY, namespace=True)

        running = cloud.wait_until_all_exist(apply())
        running.engine.kill()
        running.wait()
        cloud.let_go()
        code = (retry := apply()).wait()
        print_log(site, retry.output(), only="state uncertain|apply refused")
        if "Error acquiring the state lock" in retry.output():
            print("  The retry fails on a stale lock, so somebody runs force-unlock and retries.")
            site.run("force-unlock", "-force", site.backend.lock())
            code = apply().wait()
        print(f"  -> retry: exit code {code}")
        if code:
            repair(site, cloud, repair_command(retry.output()))
        print(
            f"  -> cloud: {len(cloud.objects())} VPCs, {len(cloud.made_twice())} of them duplicates"
        )


def repair(site, cloud, command):
    def run(*answer):
        typed = shlex.join([*command, *answer])
        print(f"  $ {typed}".replace(str(site.root), "~"))
        running = site.start(*command, *answer, namespace=True)
        code = running.wait(300)
        print_log(site, running.output(), only="going to|may exist\\. Look|is repaired")
        print(f"  -> repair: exit code {code}")

    run()
    print("  The cloud has such a VPC.")
    run(*cloud.found("aws_vpc.last"))
    summary = re.search(r"No changes\..*|Plan: .*", site.run("plan", "-no-color"))[0]
    print(f"  -> plan:  {summary}")


def show(title, minio, play, *init):
    with new_site(title, minio) as site:
        print_log(site, play(site.init(), *init))
        saved = "time_static" in site.saved()
        print(f"  -> lock:  {'STILL HELD' if site.backend.lock() else 'free'}")
        print(f"  -> state: the finished resource is {'saved' if saved else 'LOST'}")


def main():
    for name in ("tofu", "providers", "aws-provider", "minio", "tini"):
        tool(name)
    with servers.Minio() as minio, servers.Moto() as moto:
        print("`tofu apply` is killed while it makes the last of 4 VPCs, and is then retried.")
        print(
            "The cloud is moto, the state is on MinIO, and no option is set. The log is abridged."
        )
        kill_and_retry("With tini:", minio, moto, tool("tini"))
        kill_and_retry("With tfinit:", minio, moto, TFINIT)
        print("\nNow a shell runs an apply. One resource is done, and a second is under way, when")
        print("PID 1 gets SIGTERM.")
        show("With tini:", minio, delete_pod, tool("tini"))
        show("With tfinit:", minio, delete_pod, TFINIT, "--grace=10s")
        print("\nNow a controller cancels the same apply with SIGKILL.")
        show("With tini:", minio, cancel_by_kill, tool("tini"))
        show("With tfinit:", minio, cancel_by_kill, TFINIT, "--grace=30s")


if __name__ == "__main__":
    with janitor.on_duty():
        main()
