"""Older kernels, imitated by refusing the calls that they lack."""

import ctypes
import errno
import os
import struct

KERNELS = ["current", "6.1", "no pidfd"]  # the last as under an old seccomp profile

IOCTL = {"x86_64": 16, "aarch64": 29}[os.uname().machine]
INOTIFY_INIT = {"x86_64": 294, "aarch64": 26}[os.uname().machine]
PIDFD_OPEN, PIDFD_GET_INFO = 434, 0xC040FF0B
LOAD, EQUALS, RETURN = 0x20, 0x15, 0x06
ALLOW, REFUSE = 0x7FFF0000, 0x00050000
NUMBER, SECOND_ARGUMENT = 0, 24
PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP, FILTER = 38, 22, 2


def imitating(kernel):
    """A ``preexec_fn`` after which the process and all below it see that kernel."""
    if kernel == "current":
        return None
    steps = [
        (LOAD, 0, 0, NUMBER),
        (EQUALS, 0, 1, PIDFD_OPEN),
        (RETURN, 0, 0, REFUSE | errno.ENOSYS if kernel == "no pidfd" else ALLOW),
        (EQUALS, 0, 3, IOCTL),
        (LOAD, 0, 0, SECOND_ARGUMENT),
        (EQUALS, 0, 1, PIDFD_GET_INFO),
        (RETURN, 0, 0, REFUSE | errno.ENOTTY),
        (RETURN, 0, 0, ALLOW),
    ]
    return _filter(steps)


def without_inotify():
    """A ``preexec_fn``: as when the user's instances are used up."""
    refusal = [(LOAD, 0, 0, NUMBER), (EQUALS, 0, 1, INOTIFY_INIT)]
    return _filter([*refusal, (RETURN, 0, 0, REFUSE | errno.EMFILE), (RETURN, 0, 0, ALLOW)])


def _filter(steps):
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl = ctypes.CDLL(None).prctl

    def install():
        assert prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
        program = struct.pack("HP", len(steps), ctypes.addressof(code))
        assert prctl(PR_SET_SECCOMP, FILTER, program, 0, 0) == 0

    return install
