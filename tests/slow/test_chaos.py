"""A short slice of the fault campaign: each fault once, aimed at a run that holds its lock."""

import itertools

import pytest

from tools import chaos


@pytest.mark.parametrize("fault", chaos.FAULTS)
def test_a_fault_breaks_no_promise(minio, fault):
    seed = next(seed for seed in itertools.count() if chaos.fault_of(seed) == fault)
    result = chaos.trial(seed, minio.url, aimed=True)
    assert result.violations == []
    assert result.hit
