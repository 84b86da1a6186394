"""A volume that hangs: ``volumes.py DIR`` mounts FUSE there, and never answers."""

import ctypes
import os
import signal
import sys

device = os.open("/dev/fuse", os.O_RDWR)
options = f"fd={device},rootmode=40000,user_id=0,group_id=0".encode()
if ctypes.CDLL(None).mount(b"hung", os.fsencode(sys.argv[1]), b"fuse", 0, options):
    sys.exit("could not mount FUSE")
print("it hangs now", flush=True)
signal.pause()
