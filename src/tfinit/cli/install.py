"""``tfinit --install DIR``: the single file copies itself, for an init container."""

import os
import shutil

from tfinit.core.settings import BadInput
from tfinit.system import files, is_single_file

SHIMS = ("terraform", "tofu")


def into(folder: str) -> None:
    if not is_single_file:
        problem = "only the single file can copy itself, and this tfinit needs its Python"
        raise BadInput(f"--install: {problem}; build that file with `make binary`")
    try:
        target = os.path.join(os.path.abspath(folder), "tfinit")
        os.umask(0o022)  # the container that runs it may have any user
        with open("/proc/self/exe", "rb") as source, files.replacing(target, 0o755) as copy:
            shutil.copyfileobj(source, copy)
        os.makedirs(os.path.join(folder, "shims"), exist_ok=True)
        for link in (os.path.join(folder, "shims", name) for name in SHIMS):
            if not os.path.islink(link) or os.readlink(link) != "../tfinit":
                os.symlink("../tfinit", link)
    except OSError as error:
        place = error.filename2 or folder
        raise BadInput(f"--install: cannot write to {place}: {error.strerror}") from None
