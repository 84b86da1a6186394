"""What sees the truth of a trial: a proxy for the lock, and readers of the run's output."""

import contextlib
import fcntl
import os
import threading
import time

from lab.running import attempt
from lab.standins import Proxy


class LockProxy(Proxy):
    """Knows whose the lock is. The twin's requests are told by their User-Agent."""

    def __init__(self, upstream):
        super().__init__(upstream)
        self.owner = None
        self.stolen = self.contested = self.took_from_live_run = False
        self.locked_at = None  # by our run
        self.is_run_alive = bool
        self.twin_is_eager = False  # its request waits here, and wins the moment that we unlock
        self.delays_unlock = False  # the reply to it
        self.busy = 0
        self._has_twin = True

    def turn_twin_away(self):
        with self.mutex:
            self._has_twin = False

    def answer(self, request):
        if is_twin(request):  # it may be kept waiting
            return super().answer(request)
        with self.mutex:
            self.busy += 1
        try:
            return super().answer(request)
        finally:
            with self.mutex:
                self.busy -= 1

    def _pass_on(self, request):
        if not request.path.endswith(".tflock") or request.method not in ("PUT", "DELETE"):
            return super()._pass_on(request)
        sender = "twin" if is_twin(request) else "ours"
        if sender == "twin" and self.twin_is_eager:
            self.contested |= self.owner == "ours"
            self._wait(lambda: self.owner != "ours", 10)
        with self.mutex:
            if sender == "twin" and not self._has_twin:
                return 503, b""
            reply = super()._pass_on(request)
            self.contested |= reply[0] == 412
            if reply[0] < 300:
                self._note(request, sender)
        if sender == "ours" and request.method == "DELETE":
            self._wait(lambda: not self.delays_unlock, 2)
        return reply

    def _note(self, request, sender):
        if request.method == "PUT":
            self.owner = sender
            self.locked_at = time.monotonic() if sender == "ours" else self.locked_at
            return
        self.stolen |= (self.owner, sender) == ("twin", "ours")
        is_recovery = "lab-recovery" in request.headers.get("User-Agent", "")
        self.took_from_live_run |= is_recovery and self.owner == "ours" and self.is_run_alive()
        self.owner = None

    def _wait(self, condition, seconds):
        end = time.monotonic() + seconds
        while not condition() and time.monotonic() < end and not self.closing.wait(0.003):
            pass


def is_twin(request):
    return "lab-twin" in request.headers.get("User-Agent", "")


class Reader(threading.Thread):
    """Copies one of the run's output pipes to its log, until told to close or stall."""

    def __init__(self, log):
        super().__init__(daemon=True)
        self.read, self.write = os.pipe()
        self.log, self.mode = log, "copy"
        os.set_blocking(self.read, False)
        self.start()

    def run(self):
        with open(self.log, "ab", buffering=0) as log:
            while self.mode != "close":
                data = self.mode == "copy" and attempt(lambda: os.read(self.read, 1 << 16))
                log.write(data) if data else time.sleep(0.003)
        os.close(self.read)

    def stall(self):
        """Whether the pipe is now full."""
        self.mode = "stall"
        time.sleep(0.01)
        with contextlib.suppress(OSError):
            fd = os.open(f"/proc/self/fd/{self.read}", os.O_WRONLY | os.O_NONBLOCK)
            try:
                while True:
                    os.write(fd, b"\n" * fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ))
            except BlockingIOError:
                return True
            finally:
                os.close(fd)
        return False
