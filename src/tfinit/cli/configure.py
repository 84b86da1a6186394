"""How the options' values, and what a tfinit above has passed down, become ``Settings``."""

from collections.abc import Mapping
from math import inf
from signal import SIGTERM

from tfinit.core import options
from tfinit.core.hints import Any
from tfinit.core.settings import BadInput, Settings, bare, parse_duration, split_list, stricter
from tfinit.shield.inherited import PASSED_DOWN, Above
from tfinit.system import log, tree

PLATFORM_GRACE = (
    "ARGO_TERMINATION_GRACE_PERIOD_SECONDS",
    "BUILDKITE_CANCEL_SIGNAL_TIMEOUT",
    "BUILDKITE_SIGNAL_GRACE_PERIOD_SECONDS",
)
# What a tfinit takes from the one above it, unless it is given a value of its own.
TAKEN = {"subcommand": [], "shield": PASSED_DOWN.split()}
TAKEN["init"] = ["unlock", "records", "state_dir", "no_early_probe", "engine", "plugin_cache"]
TAKEN["init"] += ["finish"]
MAY_HAVE_NO_EFFECT = {"reserve", "hook_timeout", "no_shield", "records"}


def configure(
    typed: Mapping[str, Any], environ: Mapping[str, str], role: str, above: Above | None = None
) -> Settings:
    """It also sets up the log. ``role`` is a key of ``TAKEN``."""
    above = above or Above(environ)
    taken = {name: one for name, one in above.options.items() if name in TAKEN[role]}
    given = options.from_variables(environ, taken | dict(typed))
    log.configure(*options.log_style(given, environ))
    for name in ("hook", "on_run", "report"):
        if _is_for_tfinit_above(options.variable_of(name), given.get(name), environ, above):
            del given[name]
    sources = {
        name: _source_of(name, typed) for name in given if name in typed or name not in taken
    }
    given |= _read_with_the_disk(given, sources, environ)
    given["engine"] = tuple(glob for one in given.get("engine", ()) for glob in split_list(one))
    chosen = {name: given[name] for name in Settings._fields if given.get(name) is not None}
    chosen.setdefault("grace", _platform_grace(environ))
    if (reserve := chosen.get("reserve", 0)) >= (grace := chosen["grace"] or inf):
        if "reserve" not in taken:
            raise BadInput(
                f"--reserve ({reserve:g}s) is a part of the grace period ({grace:g}s), and leaves "
                f"the engines no time; write it like --reserve {grace / 4:g}s"
            )
        del chosen["reserve"], given["reserve"]  # it was meant for a longer grace period
    settings, suspects = Settings(**chosen), options.suspects(environ)
    if suspects or given.keys() & MAY_HAVE_NO_EFFECT:  # a plain launch is spared the import
        from tfinit.cli import no_effect

        no_effect.of_variables((name for name in suspects if not above.saw(name)), environ)
        new = {name: one for name, one in sources.items() if name in typed or not above.had(one)}
        no_effect.of_combinations(given | chosen, new if role == "init" else {})
        if role != "subcommand" and "records" in given:
            settings = no_effect.with_usable_records(settings, environ)
            given["records"] = settings.records
    is_set = {name: value for name, value in given.items() if value or name == "finish"}
    group = settings.group or "TINI_KILL_PROCESS_GROUP" in environ
    is_same = "grace" not in typed and (
        not environ.get("TFINIT_GRACE") or above.had("TFINIT_GRACE")
    )
    strictest = stricter(settings.unlock, above.strictest)
    shield = False if given.get("no_shield") else settings.shield
    rewrites = dict(given.get("rewrite") or ())
    marks = {"watches": ""} if shield is False else {}
    marks |= {"deaf": ""} if rewrites.get(SIGTERM) == 0 else {}
    return settings._replace(
        shield=shield,
        engines=given["engine"],
        rewrites=rewrites,
        group=group and not given.get("single_child"),
        recovers_all="state_dir" in typed or "state_dir" not in taken,
        is_first_with_cache="plugin_cache" in sources,
        grace_is_from_above=above.is_known and is_same and role != "subcommand",
        unlock_above=above.strictest,
        home=above.home,
        passed_down=marks | above.extended(above.options | is_set, suspects, strictest),
    )


def _source_of(name: str, typed: Mapping[str, Any]) -> str:
    return f"--{name.replace('_', '-')}" if name in typed else options.variable_of(name)


def _read_with_the_disk(
    given: Mapping[str, Any], sources: Mapping[str, str], environ: Mapping[str, str]
) -> dict[str, str | None]:
    """What a tfinit above has passed down has no source, and has been read already."""
    found: dict[str, str | None] = {}
    for name in filter(sources.get, ("report", "state_dir", "plugin_cache", "hook", "on_run")):
        from tfinit.cli import local_paths

        text = given[name]
        if name in ("hook", "on_run"):  # a flag's quotes were typed for the shell
            found[name] = text if sources[name][0] == "-" else local_paths.shell_line(text)
        elif not bare(text):
            found[name] = None
        else:
            found[name] = local_paths.absolute(text, name == "report", sources[name], environ)
    return found


def _platform_grace(environ: Mapping[str, str]) -> float | None:
    for name in filter(environ.get, PLATFORM_GRACE):
        try:
            return parse_duration(bare(environ[name])) or None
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
