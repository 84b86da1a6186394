"""An interactive shell on a real pseudo-terminal."""

import contextlib
import fcntl
import os
import select
import struct
import termios
import threading


class Terminal:
    def __init__(self, site):
        self._master, slave = os.openpty()
        self.resize(40, 200)
        self.running = site.start(
            *("bash", "--norc", "--noediting", "-i"),
            env={"PS1": "prompt> ", "TERM": "xterm", "HISTFILE": "/dev/null"},
            stdin=slave,
            stdout=slave,
            stderr=slave,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)
        self._open = True
        self._reader = threading.Thread(target=self._copy, daemon=True)
        self._reader.start()
        self.running.wait_for("prompt> ")

    def _copy(self):
        with open(self.running.log, "ab", buffering=0) as log, contextlib.suppress(OSError):
            while self._open:
                if select.select([self._master], [], [], 0.02)[0]:
                    log.write(os.read(self._master, 1 << 16))

    def press(self, keys):
        os.write(self._master, keys.encode())
        return self.running

    def enter(self, line):
        return self.press(line + "\n")

    def foreground(self):
        return os.tcgetpgrp(self._master)

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def close(self):
        if self._open:
            self._open = False
            self._reader.join()
            os.close(self._master)
