"""A provider mirror on loopback that counts its downloads."""

import io
import zipfile

from lab.standins import Web
from lab.tools import tool


class Registry(Web):
    secure = True

    def __init__(self):
        (binary,) = tool("providers").glob("*/*/*/*/*/terraform-provider-*")
        self.version, self.platform = binary.parts[-3:-1]
        self.size = binary.stat().st_size
        self.before_download = lambda: None
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w") as package:
            package.write(binary, binary.name)
        self._package = archive.getvalue()

    @property
    def downloads(self):
        return sum(request.path.endswith(".zip") for request in self.requests)

    def serve(self, site):
        mirror = f'provider_installation {{\n network_mirror {{ url = "{self.url}/" }}\n}}'
        (site.root / "rc").write_text(mirror)
        site.env["SSL_CERT_FILE"] = str(self.certificate)
        site.write()
        return site

    def answer(self, request):
        if request.path.endswith("index.json"):
            return 200, {"versions": {self.version: {}}}
        if request.path.endswith(".json"):
            return 200, {"archives": {self.platform: {"url": "package.zip"}}}
        self.before_download()
        return 200, self._package
