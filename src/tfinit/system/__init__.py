"""Processes and signals. What differs between operating systems is behind ``system``."""

import os
import sys

from tfinit.system.portable import Portable

system: Portable
if sys.platform == "linux" and not os.environ.get("TFINIT_PORTABLE"):
    from tfinit.system.linux import Linux

    system = Linux()
else:
    system = Portable()
