"""The loop, processes and files. What differs between operating systems is behind ``host``."""

import os
import sys

from tfinit.system.interface import Host
from tfinit.system.posix import attempt as attempt

is_single_file = getattr(sys, "frozen", False)  # that is for Linux only, and has no psutil

host: Host
if is_single_file or (sys.platform == "linux" and not os.environ.get("TFINIT_PORTABLE")):
    from tfinit.system.linux import Linux, is_gvisor

    if is_gvisor():
        from tfinit.system.gvisor import Gvisor

        host = Gvisor()
    else:
        host = Linux()
else:
    from tfinit.system.portable import Portable

    host = Portable()
