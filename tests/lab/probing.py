"""Having a lock probed: by killing its run, or by calling a backend's client."""

import time

from tfinit.backends import client_for
from tfinit.core.invocation import Invocation
from tfinit.core.process import Launch
from tfinit.core.run import Run
from tfinit.engines.directory import locate


def kill(running):
    running.holding().engine.kill()
    running.wait()
    return running


def released(site):
    return (site.verdict()["lock"], site.backend.lock()) == ("released", None)


def client_of(site, **known):
    run = Run(1, 1, site.engine, "apply", time.time(), directory=str(site.folder), **known)
    return client_for(*locate(run, Launch([], site.env, 0), Invocation("apply")))
