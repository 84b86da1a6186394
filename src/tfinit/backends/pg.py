"""pg, whose lock ends with the engine's connection."""

import re

from tfinit.backends.access import Access
from tfinit.backends.base import Digest, Fingerprint, Kind


class Postgres(Kind):
    has_lasting_lock, told_apart_by, route = False, "database", "schema_name PG_SCHEMA_NAME"

    def address(self, workspace: str, directory: str) -> str:
        schema = self.get("schema_name", "PG_SCHEMA_NAME") or "terraform_remote_state"
        return self._url(self.fingerprint.get("database", ""), schema, workspace)

    def facts(self, access: Access, digest: Digest) -> dict[str, str]:
        text = str(access.get("conn_str", "PG_CONN_STR"))
        # Whatever is unusual is left out, since it could be a part of the password.
        if url := re.fullmatch(r"\w+://(?:[^/?]*@)?([\w.:,\[\]-]*)/?([\w.-]*)(?:\?[^@]*)?", text):
            server, name = url.groups()
        else:
            words = (
                {} if "'" in text else dict(re.findall(r"(?:^| )(host|dbname)=([\w./-]+)", text))
            )
            server, name = words.get("host", ""), words.get("dbname", "")
        return {"database": f"{server or access.get('PGHOST')}/{name or access.get('PGDATABASE')}"}

    def is_elsewhere(self, theirs: Fingerprint, ours: Fingerprint) -> bool:
        return "database" in theirs and super().is_elsewhere(theirs, ours)
