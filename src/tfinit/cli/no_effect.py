"""Warnings of settings that have no effect. The command runs all the same."""

import os
from collections.abc import Collection, Iterable, Mapping

from tfinit.core import options
from tfinit.core.hints import Any
from tfinit.core.settings import Settings
from tfinit.system import log


def say(line: str) -> None:
    log.warning("setting_ignored", line)


def of_variables(names: Iterable[str], environ: Mapping[str, str]) -> None:
    for name in names:
        from tfinit.core import misspelt

        if found := misspelt.complaint(name, environ[name]):
            say("{}, so that has no effect; {}".format(*found))


def of_combinations(given: Mapping[str, Any], sources: Mapping[str, str]) -> None:
    """``sources`` has the flag or variable of each option that was meant for this very tfinit."""
    if "reserve" in sources and not given.get("grace"):
        say(f"{sources['reserve']} has no effect with no grace period; add --grace")
    if "hook_timeout" in sources and not (given.get("hook") or given.get("on_run")):
        say(f"{sources['hook_timeout']} has no effect with no --hook or --on-run")
    if given.get("no_shield") and sources.get("shield") == "--shield":
        say("--shield has no effect together with --no-shield; drop one of them")


def of_flags(typed: Collection[str], used: Collection[str], subcommand: str) -> None:
    for option in options.ALL:
        if option.name in typed and option.name not in used:
            say(f"{option.spellings[0]} has no effect on tfinit {subcommand}")


def with_usable_records(settings: Settings, environ: Mapping[str, str]) -> Settings:
    """With no records at all, nothing would refuse a retry that is not safe."""
    if cause := why_no_leases(settings, environ):
        place = settings.state_dir or "the default state directory"
        line = f"--records kubernetes: {cause}, so records are kept in {place} instead. "
        log.warning("records_unavailable", line + "Here, set --records directory")
        return settings._replace(records="directory")
    return settings


def why_no_leases(settings: Settings, environ: Mapping[str, str]) -> str | None:
    if settings.records != "kubernetes":
        return None
    if not environ.get("KUBERNETES_SERVICE_HOST"):
        return "this is no pod (KUBERNETES_SERVICE_HOST is not set)"
    from tfinit.records.cluster import ACCOUNT

    has_token = os.access(f"{ACCOUNT}/token", os.R_OK)
    return None if has_token else "this pod has no service account token that tfinit can read"
