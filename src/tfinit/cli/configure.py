"""How the options' values, and what a tfinit above has passed down, become ``Settings``."""

import os
from collections.abc import Mapping
from math import inf

from tfinit.core import limits, options
from tfinit.core.hints import Any
from tfinit.core.settings import BadInput, Settings, parse_duration, stricter
from tfinit.shield.inherited import PASSED_DOWN, Above
from tfinit.system import log, tree
from tfinit.system.threads import briefly

PLATFORM_GRACE = (
    "ARGO_TERMINATION_GRACE_PERIOD_SECONDS",
    "BUILDKITE_CANCEL_SIGNAL_TIMEOUT",
    "BUILDKITE_SIGNAL_GRACE_PERIOD_SECONDS",
)
# What a tfinit takes from the one above it, unless it is given a value of its own.
TAKEN = {"subcommand": [], "shield": PASSED_DOWN.split()}
TAKEN["init"] = ["unlock", "records", "state_dir", "no_early_probe", "engine"]


def configure(typed: Mapping[str, Any], environ: Mapping[str, str], role: str) -> Settings:
    """It also sets up the log. ``role`` is a key of ``TAKEN``."""
    above = Above(environ)
    taken = {name: one for name, one in above.options.items() if name in TAKEN[role]}
    given = options.from_variables(environ, taken | dict(typed))
    log.configure(*options.log_style(given, environ))
    for name in ("hook", "on_run", "report"):
        if _is_for_tfinit_above(options.variable_of(name), given.get(name), environ, above):
            del given[name]
    for name in ("report", "state_dir", "plugin_cache"):
        source = f"--{name.replace('_', '-')}" if name in typed else options.variable_of(name)
        given[name] = _checked_path(given.get(name), name == "report", source)
    chosen = {name: given[name] for name in Settings._fields if given.get(name) is not None}
    chosen.setdefault("grace", _platform_grace(environ))
    if (reserve := chosen.get("reserve", 0)) >= (grace := chosen["grace"] or inf):
        if "reserve" not in taken:
            raise BadInput(
                f"--reserve ({reserve:g}s) is a part of the grace period ({grace:g}s), and leaves "
                f"the engines no time; write it like --reserve {grace / 4:g}s"
            )
        del chosen["reserve"], given["reserve"]  # it was meant for a longer grace period
    settings = Settings(**chosen)
    is_set = {name: value for name, value in given.items() if value}
    group = settings.group or "TINI_KILL_PROCESS_GROUP" in environ
    strictest = stricter(settings.unlock, above.strictest)
    return settings._replace(
        shield=False if given.get("no_shield") else settings.shield,
        engines=tuple(given.get("engine") or ()),
        rewrites=dict(given.get("rewrite") or ()),
        group=group and not given.get("single_child"),
        recovers_all="state_dir" in typed or "state_dir" not in taken,
        unlock_above=above.strictest,
        home=above.home,
        passed_down=above.extended(above.options | is_set, strictest),
    )


def _checked_path(text: str | None, is_file: bool, source: str) -> str | None:
    if not text:
        return None
    path = os.path.expanduser(text)
    # Its volume may hang, and then the path gets the benefit of the doubt.
    is_wrong = briefly(limits.ANSWER, os.path.isdir if is_file else os.path.isfile, path)
    if is_wrong or (is_file and path.endswith("/")):
        what, example = ("a file", "report.json") if is_file else ("a directory", "/var/lib/tfinit")
        raise BadInput(f"{source}: {text!r} is not {what}; write it like {example}")
    return os.path.abspath(path)


def _platform_grace(environ: Mapping[str, str]) -> float | None:
    for name in filter(environ.get, PLATFORM_GRACE):
        try:
            return parse_duration(environ[name]) or None
        except ValueError as error:  # the user has not written it, so it is no reason to refuse
            log.warning("setting_ignored", f"ignoring {name}: {error}")
    return None


def _is_for_tfinit_above(
    variable: str, value: object, environ: Mapping[str, str], above: Above
) -> bool:
    """Whether the value comes from a variable that an enclosing tfinit already acts on."""
    if not value or value != environ.get(variable):
        return False
    return above.had(variable) if above.is_known else bool(tree.tfinits_above())
