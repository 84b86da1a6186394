"""``make bench [ARGS="PART..."]``: medians of interleaved runs beside tini and dumb-init."""

import collections
import contextlib
import fcntl
import itertools
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from lab import backends, janitor, recovering, servers, wrappers
from lab.crowd import crowd
from lab.registry import Registry
from lab.running import UNSHARE, attempt
from lab.sites import APPLY, MID_APPLY, TFINIT, Site, base_env
from lab.standins import Proxy
from lab.tools import tool
from lab.waiting import until
from tools import stop_kinds

INITS = {"tini": tool("tini"), "dumb-init": shutil.which("dumb-init"), "tfinit": TFINIT}
INITS = {name: path for name, path in INITS.items() if path}
FORMS = {"venv": TFINIT, "file": Path(__file__).parents[1] / "dist/tfinit"}  # after `make binary`
FORMS = {name: path for name, path in FORMS.items() if os.path.exists(path)}
PARTS = {}


def part(function):
    PARTS[function.__name__] = function


def medians(rounds, unit, scale, **contenders):
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            samples[name].append(measure())
    for name, values in samples.items():
        print(f"  {name}: {statistics.median(values) * scale:,.2f} {unit} (of {rounds})")


def each_init(measure):
    return {name: lambda init=init: measure(init) for name, init in INITS.items()}


def timed(*argv, **how):
    how = {"env": base_env("/tmp"), "capture_output": True} | how
    began = time.perf_counter()
    subprocess.run(argv, **how)
    return time.perf_counter() - began


@contextlib.contextmanager
def sites(backend, count=1, **how):
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        made = [Site(f"{folder}/{n}", "terraform", backend(), **how) for n in range(count)]
        try:
            yield made
        finally:
            for site in made:
                site.close()


@part
def table(minio):
    """Every kind of stop, and its retry"""
    columns = list(itertools.product(stop_kinds.PACES, INITS))
    counts = {column: collections.Counter() for column in columns}
    print(f"| Stop | {' | '.join(map(': '.join, columns))} |\n|---|{'---|' * len(columns)}")
    with ThreadPoolExecutor(len(INITS)) as pool:
        for name in stop_kinds.KINDS:
            play, cells = partial(stop_kinds.outcome, name, minio=minio), []
            results = [pool.submit(play, pace, INITS[init]) for pace, init in columns]
            for column, result in zip(columns, results, strict=True):
                faults, retries = result.result()
                counts[column].update([*faults, ", then ".join(retries)])
                cells.append(retries[0] + f" ({', '.join(faults)})" * bool(faults))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    for column, counted in counts.items():
        print(f"{': '.join(column)}: {dict(sorted(counted.items()))}")


@part
def launch(minio):
    """INIT -- true, whole process"""
    others = {name: path for name, path in INITS.items() if name != "tfinit"}
    medians(
        *(201, "ms", 1e3),
        bare_python=lambda: timed(sys.executable, "-c", "pass"),
        **{name: partial(timed, init, "--", "true") for name, init in others.items()},
        **{
            name: partial(timed, form, "--grace", "30s", "--", "true")
            for name, form in FORMS.items()
        },
    )


@contextlib.contextmanager
def shields(engine):
    """For each form of tfinit, a link to it in front of this engine."""
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        links = {name: Path(folder, name, "terraform") for name in FORMS}
        for name, link in links.items():
            link.parent.mkdir()
            link.symlink_to(FORMS[name])
            Path(f"{link}.real").symlink_to(engine)
        yield links


@part
def shield(minio):
    """`terraform version` through the shield"""
    with shields(tool("terraform")) as links:
        medians(
            *(201, "ms", 1e3),
            bare_python=lambda: timed(sys.executable, "-c", "pass"),
            directly=partial(timed, tool("terraform"), "version"),
            **{name: partial(timed, link, "version") for name, link in links.items()},
        )


@part
def relay(minio):
    """The keeper's CPU time for 50 MB of output, in lines of 100 bytes"""
    flood = "yes {} | head -n 500000 {}; echo ': over'; sleep 600"

    def cpu_at_end(running):
        tail, size = b"", 0
        while not tail.endswith(b": over\n"):
            size += len(data := running.popen.stdout.read1(1 << 20))
            tail = (tail + data)[-20:]
        assert size > 50e6
        (keeper,) = running.main.children()
        return sum(keeper.cpu_times()[:2])

    def measure(link):
        with sites(backends.Backend) as (site,):
            provisioner = {"local-exec": {"command": flood.format("x" * 70, "")}}
            site.resources = {"terraform_data": {"x": {"provisioner": provisioner}}}
            return cpu_at_end(site.init().start(link, *APPLY, stdout=subprocess.PIPE))

    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        line_by_line = flood.format("x" * 99, "| grep --line-buffered x")
        (script := Path(folder, "flood")).write_text(f"#!/bin/sh\n{line_by_line}")
        script.chmod(0o755)
        for engine in (script, tool("terraform")):
            print(f" from {Path(engine).name}", flush=True)
            with shields(engine) as links:
                forms = {name: partial(measure, link) for name, link in links.items()}
                medians(3, "CPU s", 1, **forms)


@part
def memory(minio):
    """Resident with a plain command; proportional for a shielded apply's front and keeper"""

    def plain(form):
        with sites(backends.Backend) as (site,):
            running = site.start(form, *wrappers.WITNESS).wait_for("ready")
            time.sleep(0.3)
            return running.main.memory_info().rss

    def shielded(link):
        with sites(lambda: backends.S3(minio)) as (site,):
            running = site.init().start(link, *APPLY).wait_for(MID_APPLY)
            time.sleep(2)
            return sum(
                one.memory_full_info().pss for one in (running.main, running.engine.parent())
            )

    medians(5, "MiB", 2**-20, **{name: partial(plain, form) for name, form in FORMS.items()})
    with shields(tool("terraform")) as links:
        medians(
            5,
            "MiB",
            2**-20,
            **{f"shield, {name}": partial(shielded, link) for name, link in links.items()},
        )


@part
def forward(minio):
    """From a signal to the init until its child has answered"""

    def measure(init, number):
        argv = [init, "--", *wrappers.WITNESS]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(
            argv, env=base_env("/tmp"), start_new_session=True, **pipes
        ) as process:
            process.stdout.readline()
            times = []
            for _ in range(200):
                time.sleep(0.002)
                began = time.perf_counter()
                process.send_signal(number)
                process.stdout.readline()
                times.append(time.perf_counter() - began)
            for child in psutil.Process(process.pid).children():
                child.kill()
        return statistics.median(times)

    for number in (signal.SIGUSR1, signal.SIGTERM):
        print(f" {number.name}")
        medians(7, "µs", 1e6, **each_init(lambda init, number=number: measure(init, number)))


ORPHANS = """
import os, time
read, write = os.pipe()
if not (parent := os.fork()):
    for _ in range(10_000):
        last = os.posix_spawn("/bin/true", ["true"], {})
    os.write(write, b"%d" % last), time.sleep(0.5), os.write(write, b"."), os._exit(0)
last = int(os.read(read, 16))
os.read(read, 1)
began = time.perf_counter()
while os.path.exists(f"/proc/{last}"):
    time.sleep(0.0005)
print(10_000 / (time.perf_counter() - began))
"""


@part
def reap(minio):
    """10,000 zombies that are orphaned at once"""

    def measure(init):
        argv = [*UNSHARE, init, "--", sys.executable, "-I", "-S", "-c", ORPHANS]
        return float(
            subprocess.run(argv, env=base_env("/tmp"), stdout=subprocess.PIPE, check=True).stdout
        )

    medians(7, "a second", 1, **each_init(measure))


def until_unlocked(minio, act, *wrapper, **how):
    """Seconds from ``act`` until the request that deletes the lock."""
    deleted = []
    with Proxy(minio.url) as proxy, sites(lambda: backends.S3(minio, via=proxy.url)) as (site,):
        running = site.init().start(*wrapper, site.engine, *APPLY, **how).wait_for(MID_APPLY)
        proxy.fault = lambda request: (
            request.method == "DELETE" and deleted.append(time.perf_counter())
        )
        main, engine = running.main, running.engine
        time.sleep(stop_kinds.UNDER_WAY)
        began = time.perf_counter()
        act(site, main, engine)
        running.popen.wait()
        return deleted[0] - began


@part
def stop(minio):
    """TERM to lock free, with a call in flight that outlasts the hold"""

    def term(site, main, engine):
        main.terminate()

    medians(
        *(21, "ms", 1e3),
        directly=lambda: until_unlocked(minio, term),
        as_pid_1=lambda: until_unlocked(minio, term, TFINIT, namespace=True),
        as_a_wrapper=lambda: until_unlocked(minio, term, TFINIT),
    )


@part
def release(minio):
    """Engine killed to lock free, with --unlock own"""

    def by_hand(site, main, engine):
        engine.kill()
        how = {"env": site.env, "cwd": site.folder, "capture_output": True, "text": True}
        probe = subprocess.run([site.engine, "force-unlock", "-no-color", "-force", "1"], **how)
        site.run("force-unlock", "-force", probe.stderr.partition("  ID:")[2].split()[0])

    medians(
        *(21, "ms", 1e3),
        by_hand=lambda: until_unlocked(minio, by_hand),
        tfinit=lambda: until_unlocked(minio, lambda site, main, engine: engine.kill(), TFINIT),
    )


def cpu_seconds(processes):
    """By each process's own clock, which counts all its threads, also those that have ended."""
    return sum(time.clock_gettime((~process.pid << 3) | 2) for process in processes)


@part
def idle(minio):
    """Idle, with a shell and an engine below"""
    with sites(lambda: backends.S3(minio), len(INITS)) as made, contextlib.ExitStack() as stack:
        runs = {
            name: site.init().start(init, "--", *wrappers.shell()).wait_for(MID_APPLY)
            for (name, init), site in zip(INITS.items(), made, strict=True)
        }
        groups = {name: [run.main, *run.canaries()] for name, run in runs.items()}
        for unrelated in (0, 5000):
            if unrelated:
                script = f"for i in $(seq {unrelated}); do sleep 600 & done; echo ready; wait"
                others = made[0].start("sh", "-c", script, namespace=True).wait_for("ready")
                stack.callback(others.signal, signal.SIGKILL)
            time.sleep(2)
            before = {name: cpu_seconds(group) for name, group in groups.items()}
            time.sleep(20)
            for name, group in groups.items():
                share = (cpu_seconds(group) - before[name]) / 20
                print(f"  {name}, {unrelated} unrelated processes: {share:.2%} of a core")
        for name, (main, *helpers) in groups.items():
            extra = sum(helper.memory_full_info().uss for helper in helpers) / 2**20
            print(
                f"  {name}: {main.memory_info().rss / 2**20:.1f} MiB, helper {extra:.1f} MiB more"
            )


def own_processes(running):
    below = running.main.children(recursive=True)
    return [running.main, *(one for one in below if one.name() in ("tfinit", "canary", "relay"))]


def idle_share(processes, seconds=30):
    """After the first quarter of a minute, in which a lock's ID is read and confirmed."""
    time.sleep(15)
    before = cpu_seconds(processes)
    time.sleep(seconds)
    return (cpu_seconds(processes) - before) / seconds


@part
def runs(minio):
    """What an apply with a journal costs, with no option set"""
    for name, form in FORMS.items():
        with sites(lambda: backends.S3(minio), 2) as (one, other):
            commands = ["terraform", *APPLY], wrappers.shell(f"terraform {' '.join(APPLY)}; :")
            direct, wrapped = (
                site.with_defaults().init().start(form, "--", *command).wait_for(MID_APPLY)
                for site, command in zip((one, other), commands, strict=True)
            )
            time.sleep(3)
            groups = own_processes(direct), own_processes(wrapped)
            with ThreadPoolExecutor(2) as pool:
                shares = list(pool.map(idle_share, groups))
            print(
                f"  {name}, as the command: {len(groups[0])} processes, {shares[0]:.2%} of a core"
            )
            print(f"  {name}, behind a shell: {len(groups[1]) - 1} more, {shares[1]:.2%} in all")
        with sites(lambda: backends.S3(minio), 30) as made:
            first = made[0].with_defaults()
            for site in made:
                site.init()
            folders = {"LAB_DIRS": ":".join(str(site.folder) for site in made)}
            command = wrappers.controller(first, "kill", "terraform")
            running = first.start(form, "--", *command, env=folders).wait_for(MID_APPLY, 30, 300)
            time.sleep(15)
            share = idle_share(group := own_processes(running)) / 30
            pss = sum(one.memory_full_info().pss for one in group) / 30 / 2**20
            print(f"  {name}, each of 30 at once: {pss:.1f} MiB (PSS), {share:.2%} of a core")


@part
def scale(minio):
    """One TERM to many engines: seconds to exit, the init's peak memory, and what it reports"""
    samples = {5: [], 50: [], 100: [], 200: []}
    for count in [5, 50] * 3 + [100, 200]:
        with sites(lambda: backends.S3(minio), count) as made:
            running = crowd(made, ["--grace=60s"], made[0].with_defaults().name)
            main, peaks = running.main, []
            running.signal()
            while running.popen.poll() is None:
                peaks.append(attempt(lambda main=main: main.memory_info().rss, 0))
                time.sleep(0.02)
            running.wait()
            assert not any(site.backend.lock() or not site.saved() for site in made)
            locks = collections.Counter(run["lock"] for run in made[0].report()["runs"])
            print(f"  the report on {count} engines has these locks: {dict(locks)}", flush=True)
            if count < 200:  # so many are a known limit on two cores
                assert set(locks) == {"free"}
                assert "lock unknown" not in running.output()
            samples[count].append((running.took, max(peaks) / 2**20))
    for count, values in samples.items():
        seconds, memory = map(statistics.median, zip(*values, strict=True))
        print(f"  {count} engines: {seconds:.2f} s, {memory:.1f} MiB (of {len(values)})")


@part
def backlog(minio):
    """A start behind 2,000 refused records, whose backend hangs"""
    with Proxy(minio.url) as proxy, sites(lambda: backends.S3(minio, via=proxy.url)) as (site,):
        recovering.multiply(recovering.evict(site.init()), 2000)
        proxy.fault = lambda request: proxy.hang()

        def start(state_dir, refusals):
            recovering.mark_as_refused(site, refusals)
            return timed(TFINIT, "--state-dir", state_dir, "true", env=site.env)

        medians(
            *(11, "ms", 1e3),
            none=lambda: start(site.root / "empty", 0),
            resting=lambda: start(site.state_dir, 9),
            due=lambda: start(site.state_dir, 1),
        )


@contextlib.contextmanager
def reader_writer(folder, mode):
    """A lock that lets no new reader past a waiting writer, as Go's RWMutex does."""
    with open(folder / "gate", "w") as gate, open(folder / "room", "w") as room:
        fcntl.flock(gate, fcntl.LOCK_EX)
        fcntl.flock(room, mode)
        fcntl.flock(gate, fcntl.LOCK_UN)
        yield


@part
def cache(minio):
    """A short init and plan beside a 15 s apply and a new workspace's init"""

    def measure(with_tfinit):
        with Registry() as registry, sites(backends.Backend, 5, seconds=15) as made:
            shared = made[0].root / "cache"
            shared.mkdir()

            def run(site, *arguments, new=False):
                if with_tfinit:
                    argv, turn = [TFINIT, "--plugin-cache", shared], contextlib.nullcontext()
                else:
                    argv = ["env", f"TF_PLUGIN_CACHE_DIR={shared}"]
                    turn = reader_writer(shared, fcntl.LOCK_EX if new else fcntl.LOCK_SH)
                with turn:
                    assert site.start(*argv, site.engine, *arguments).wait() == 0

            def short_run(site):
                began = time.perf_counter()
                run(site, "init")
                run(site, "plan")
                return time.perf_counter() - began

            long, new, *short = map(registry.serve, made)
            for site in (long, *short):
                run(site, "init", new=True)
            with ThreadPoolExecutor(5) as pool:
                pool.submit(run, long, *APPLY)
                until(lambda: MID_APPLY in long.started[-1].output())
                pool.submit(run, new, "init", new=True)
                time.sleep(0.1)
                return statistics.median(pool.map(short_run, short))

    medians(3, "s", 1, reader_writer=lambda: measure(False), tfinit=lambda: measure(True))


def main():
    print(f"{os.cpu_count()} cores, Linux {os.uname().release}, Python {sys.version.split()[0]}")
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"no such part: {', '.join(unknown)}; there are {', '.join(PARTS)}")
    with servers.Minio() as minio:
        for name in sys.argv[1:] or PARTS:
            print(f"\n{PARTS[name].__doc__}", flush=True)
            PARTS[name](minio)


if __name__ == "__main__":
    with janitor.on_duty():
        main()
