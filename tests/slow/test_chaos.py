"""A short slice of the fault campaign: one trial of each fault."""

import itertools

import pytest

from tools import chaos


@pytest.mark.parametrize("fault", chaos.FAULTS)
def test_a_fault_breaks_no_promise(minio, fault):
    seed = next(seed for seed in itertools.count() if chaos.fault_of(seed) == fault)
    assert chaos.trial(seed, 1.5, minio.url).violations == []
