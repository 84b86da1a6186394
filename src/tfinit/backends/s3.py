"""Where an s3 backend's credentials lead, as far as that shows without a request."""

import base64
import re
from collections.abc import Callable
from typing import Any

from tfinit.backends.base import Access
from tfinit.backends.workdir import expand, text_of
from tfinit.system import host


def account(access: Access, digest: Callable[[str], str]) -> str:
    """The account's number, or else the credentials' source. In the order that the SDK looks."""
    get, profile = access.get, _section(access, "profile", _profile_name(access))

    def of_key(key: str) -> str:
        return _account_in_key(key) or f"access key {digest(key)}"

    def of_profile() -> str:
        if role := profile.get("role_arn"):
            return _account_in_arn(role)
        if key := profile.get("aws_access_key_id"):
            return of_key(key)
        if number := profile.get("sso_account_id"):
            return f"account {number}"
        if helper := profile.get("credential_process"):
            return f"profile {_profile_name(access)} with helper {digest(helper)}"
        # Only the same machine, and the same container's credentials there, are the same role.
        uri = get("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI")
        return f"the role of machine or container {digest(host.place().boot + uri)}"

    if role := _role(get("assume_role")) or get("role_arn"):
        return _account_in_arn(role)
    if web_identity := get("assume_role_with_web_identity"):
        return _account_in_arn(_role(web_identity) or get("AWS_ROLE_ARN"))
    if key := get("access_key"):
        return of_key(str(key))
    if key := get("AWS_ACCESS_KEY_ID", "AWS_ACCESS_KEY"):
        # Old engines prefer the variables to the block's profile, and new ones do not.
        sources = {of_key(key), of_profile()} if get("profile") else {of_key(key)}
        return " or ".join(sorted(sources))
    if get("AWS_WEB_IDENTITY_TOKEN_FILE") and not get("profile"):
        return _account_in_arn(get("AWS_ROLE_ARN"))
    return of_profile()


def endpoints(access: Access) -> dict[str, str]:
    """The servers that the profile names."""
    profile = _section(access, "profile", _profile_name(access))
    found = profile | _section(access, "services", profile.get("services", ""))
    wanted = ("endpoint_url", "s3.endpoint_url", "dynamodb.endpoint_url")
    return {name: found[name] for name in wanted if name in found}


def _role(block: Any) -> Any:
    last = block[-1] if block and isinstance(block, list) else block  # roles can be chained
    return last.get("role_arn") if isinstance(last, dict) else None


def _account_in_arn(arn: Any) -> str:
    match = re.match(r"arn:[\w-]+:iam::(\d+):", str(arn))
    return f"account {match[1]}" if match else f"role {arn}"


def _account_in_key(key: str) -> str | None:
    """AWS's key IDs since 2019 begin with a set bit and 40 bits of the account's number."""
    if not re.fullmatch(r"A[KS]IA[Q-Z2-7][A-Z2-7]{15}", key):
        return None
    return f"account {(int.from_bytes(base64.b32decode(key[4:])) >> 39) % 2**40:012}"


def _profile_name(access: Access) -> str:
    return str(access.get("profile", "AWS_PROFILE", "AWS_DEFAULT_PROFILE") or "default")


def _section(access: Access, kind: str, name: str) -> dict[str, str]:
    """From the shared files. A later one overrides, and credentials override configuration."""
    get, found = access.get, dict[str, str]()
    config = get("shared_config_files", "AWS_SHARED_CONFIG_FILE", "AWS_CONFIG_FILE")
    keys = get("shared_credentials_files", "shared_credentials_file", "AWS_SHARED_CREDENTIALS_FILE")
    titles = [f"{kind} {name}", *(["default"] if name == "default" else [])]
    places = (config or "~/.aws/config", titles), (keys or "~/.aws/credentials", [name])
    for paths, wanted in places:
        for path in paths if isinstance(paths, list) else [paths]:
            found |= _settings_in(text_of(expand(str(path), access.environ)), wanted)
    return found


def _settings_in(text: str, titles: list[str]) -> dict[str, str]:
    found, inside, parent = {}, False, ""
    for line in text.splitlines():
        line = re.sub(r"(^|\s)[#;].*", "", line)
        if title := re.match(r"\s*\[(.*?)\]", line):
            inside, parent = " ".join(title[1].replace('"', "").split()) in titles, ""
        elif inside and (setting := re.match(r"(\s*)(\w+)\s*[=:](.*)", line)):
            name, value = setting[2].lower(), setting[3].strip().strip("\"'")
            if setting[1] and parent:
                found[f"{parent}.{name}"] = value
            else:
                found[name], parent = value, "" if value else name
    return found
