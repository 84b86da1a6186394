"""The options taken from tini and dumb-init, around an engine."""

import pytest

from lab import wrappers
from lab.running import is_alive


def test_a_rewritten_term_still_is_an_interrupt_to_the_engine(site):
    script = wrappers.shell(f"{wrappers.SCRIPT}; exec sleep 600")
    running = site.supervise(*script, options=["--rewrite=TERM:QUIT"]).holding()
    assert running.signal().wait() == 131
    assert (site.verdict()["lock"], site.stopped_well()) == ("free", True)


@pytest.mark.parametrize("options", [[], ["--forward-first"]])
def test_signalling_the_group_spares_a_working_engines_providers(site, options):
    script = f"trap 'echo shell got it' TERM; {wrappers.SCRIPT} & wait; wait"
    running = site.supervise(
        *wrappers.shell(script), options=["-g", "--drain=1s", *options]
    ).holding()
    providers = running.freeze_providers()
    running.signal().wait_for("Interrupt received")
    assert ("shell got it" in running.output()) == bool(options)
    for provider in providers:
        assert is_alive(provider)
        with open(f"/proc/{provider.pid}/status") as status:
            assert "ShdPnd:\t0000000000000000" in status.read()
        provider.resume()
    running.wait()
    assert (running.interrupts(), site.stopped_well()) == (1, True)
