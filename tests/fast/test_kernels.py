"""The imitated kernels lack what they should, or the tests that use them would show nothing."""

import subprocess
import sys

import pytest

from lab.kernels import imitating

# The ioctl's number is spelled out again, so that a wrong one in the imitation shows.
# It is sent to no descriptor: every real kernel says EBADF, and only a filter gets in before that.
CALLS = """
import ctypes, errno, os
try:
    os.pidfd_open(os.getpid())
    print("opened")
except OSError as error:
    print(errno.errorcode[error.errno])
PIDFD_GET_INFO, FIONREAD = 3 << 30 | 64 << 16 | 0xFF << 8 | 11, 0x541B
for request in (PIDFD_GET_INFO, FIONREAD):
    ctypes.CDLL(None, use_errno=True).ioctl(-1, ctypes.c_ulong(request), None)
    print(errno.errorcode[ctypes.get_errno()])
"""


@pytest.mark.parametrize(
    ("kernel", "pidfd_open", "get_info"),
    [("current", "opened", "EBADF"), ("6.1", "opened", "ENOTTY"), ("no pidfd", "ENOSYS", "ENOTTY")],
)
def test_only_the_calls_that_a_kernel_lacks_are_refused(kernel, pidfd_open, get_info):
    below_a_shell = ["sh", "-c", '"$@"; true', "-", sys.executable, "-ISc", CALLS]
    answers = subprocess.check_output(below_a_shell, preexec_fn=imitating(kernel), text=True)
    assert answers.split() == [pidfd_open, get_info, "EBADF"]
