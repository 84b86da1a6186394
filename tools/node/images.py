"""The images that the examples name. All have one root: the single file, an engine and a shell."""

import hashlib
import io
import json
import re
import shutil
import tarfile
from pathlib import Path

from lab import roots
from lab.tools import tool
from tools.node.guest import PAUSE

ROOT = Path(__file__).parents[2]
# Stands in for Atlantis, tofu-controller's runner and any other controller. It handles no signal.
CONTROLLER = """#!/bin/sh
mkdir -p /tmp/run && cd /tmp/run
terraform init -input=false -from-module="$MODULE" && terraform apply -auto-approve
echo "the engine has ended with $?"
"""


def entrypoint(dockerfile):
    return json.loads(re.search(r"(?m)^ENTRYPOINT (.*)", (ROOT / dockerfile).read_text())[1])


ENTRYPOINTS = {
    PAUSE: ["sleep", "1000000"],
    "lab.test/tfinit:1": entrypoint("binary/Dockerfile"),
    "lab.test/tfinit-runner:1": ["tfinit", "--"],
    "lab.test/tf-runner-tfinit:1": entrypoint("examples/images/Dockerfile.tofu-controller"),
    "lab.test/atlantis:1": ["docker-entrypoint.sh"],
    "lab.test/controller:1": ["controller"],
    "lab.test/credentials-proxy:1": ["sh", "-c", "trap exit TERM; sleep 1000000 & wait"],
}


def stand_in_for(image):
    return f"lab.test/{image.rpartition('/')[2].partition(':')[0]}:1"


def build(folder):
    """Returns an archive for containerd to import."""
    root, programs = folder / "root", folder / "root/usr/local/bin"
    roots.make(root, "glibc 2.17")
    (programs / "tofu").unlink()
    shutil.copy(ROOT / "dist/tfinit", programs)
    (root / "tfinit").symlink_to("usr/local/bin/tfinit")
    for name in ("controller", "tf-runner", "docker-entrypoint.sh"):
        (programs / name).write_text(CONTROLLER)
        (programs / name).chmod(0o755)
    for name in ("providers", "gitlab-provider"):
        shutil.copytree(tool(name), root / "providers", dirs_exist_ok=True)
    (root / "rc").write_text(
        'provider_installation {\n filesystem_mirror { path = "/providers" }\n}'
    )
    (root / "tmp").chmod(0o1777)
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        tar.add(root, ".")
    files = {"layer.tar": layer.getvalue()}
    digest = f"sha256:{hashlib.sha256(files['layer.tar']).hexdigest()}"
    env = ["PATH=/usr/local/bin:/bin", "HOME=/tmp", "TF_CLI_CONFIG_FILE=/rc"]
    manifest = []
    for number, (name, words) in enumerate(ENTRYPOINTS.items()):
        config = {"Entrypoint": words, "Env": env, "User": "65532", "WorkingDir": "/workspace"}
        image = {"architecture": "amd64", "os": "linux", "config": config}
        image["rootfs"] = {"type": "layers", "diff_ids": [digest]}
        files[f"{number}.json"] = json.dumps(image).encode()
        manifest.append({"Config": f"{number}.json", "RepoTags": [name], "Layers": ["layer.tar"]})
    files["manifest.json"] = json.dumps(manifest).encode()
    with tarfile.open(folder / "images.tar", "w") as tar:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return folder / "images.tar"
