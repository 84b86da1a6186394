"""Running one of tfinit's own tasks, for what does not show from outside."""

import os
import pickle
import signal
from math import inf

from tfinit.system import spawn, tasks
from tfinit.system.loop import Loop


def drive(work, seconds=20):
    """The value of ``work()``, and how many jobs it ran. In a fork, since the loop reaps all."""
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        with open(reader, "rb") as answer:
            outcome = answer.read()
        os.waitpid(pid, 0)
        return pickle.loads(outcome)
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        loop, values, started, fork = Loop(), [], [], spawn.fork
        spawn.fork = lambda child: started.append(child) or fork(child)

        async def main():
            values.append(await work())

        task = tasks.start(main(), "settle", seconds)
        while not task.done or tasks.count("record"):
            list(loop.events(inf))
        os.write(writer, pickle.dumps((values[0], len(started))))
    finally:
        os._exit(0)
