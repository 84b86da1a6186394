"""Variables that seem to be meant for tfinit, though it reads none of that name."""

import re
from difflib import get_close_matches

from tfinit.core import options

_NOT_SETTINGS = (
    # tfinit sets these, for a hook or for itself.
    "REASON|EXIT_CODE|VERDICT|LOCK|LOCK_ID|BACKEND|WORKSPACE|WORKDIR|STATE|STATE_ADDRESS",
    "HELPER|TRIED|CACHE_TURN|PORTABLE",
    # Kubernetes sets these for each Service whose name begins with tfinit.
    r"(\w+_)?(SERVICE_(HOST|PORT(_\w+)?)|PORT(_\d+_(TCP|UDP|SCTP)(_(PROTO|PORT|ADDR))?)?)",
    # An image or a pipeline says with these which tfinit to install.
    "VERSION|SHA256|IMAGE",
)
_PREFIX = "TFINIT"
# The words that people use for an option, where the spelling would lead to another or to none.
_MEANT = {
    "NOSHIELD": "TFINIT_SHIELD=false",
    "TIMEOUT": "TFINIT_GRACE",
    "DEBUG": "TFINIT_VERBOSE",
    "LOGLEVEL": "TFINIT_VERBOSE",
    "CACHEDIR": "TFINIT_PLUGIN_CACHE",
}


def complaint(name: str, value: str) -> tuple[str, str] | None:
    """What is wrong with that variable, and what to do. Its value may be a secret."""
    is_other = re.fullmatch(f"{_PREFIX}(_({'|'.join(_NOT_SETTINGS)}))?", name[:300])
    is_state_dir = name == "TFINIT_STATE" and "/" in value  # a hook gets one word in it
    if name in options.VARIABLES or (is_other and not is_state_dir):
        return None
    known = {_letters(one).removeprefix(_PREFIX): one for one in sorted(options.VARIABLES)}
    letters = _letters(name[:100].removeprefix("export "))
    if name.upper().startswith(_PREFIX):
        likely = _likely(letters.removeprefix(_PREFIX), known)
    else:  # Scripts have their own TF_INIT_ARGS, so here the rest has to be an option's very name.
        heads = {letters[: -len(end)]: one for end, one in known.items() if letters.endswith(end)}
        if not (close := get_close_matches(_PREFIX, heads, 1, 0.82)):
            return None
        likely = heads[close[0]]
    advice = f"write it like {likely}" if likely else "tfinit --help lists the options"
    return f"tfinit has no variable {name[:100]!r}", advice


def _likely(letters: str, known: dict[str, str]) -> str | None:
    known = known | _MEANT
    within = sorted((one for one in known if one in letters), key=len, reverse=True)
    found = get_close_matches(letters, known, 1, 0.8) or within
    found = found or get_close_matches(letters, known, 1, 0.65)
    return known[found[0]] if found else None


def _letters(name: str) -> str:
    return re.sub("[^A-Z0-9]", "", name.upper())
