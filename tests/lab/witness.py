"""A child that says what reaches it: one line for each signal, and it ends on SIGRTMAX."""

import os
import signal

signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
os.write(1, b"ready\n")
while (number := signal.sigwait(signal.valid_signals())) != signal.SIGRTMAX:
    os.write(1, b"got %d\n" % number)
