"""All that it takes to reach a lock. It has credentials, so it is never logged or stored."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tfinit.core.reasons import Reason
from tfinit.core.run import Run


class Variable(NamedTuple):
    path: str  # of a `-var-file`; a `-var` has none
    text: str


class Access(NamedTuple):
    executable: str
    environ: Mapping[str, str]
    type: str
    config: Mapping[str, Any]
    doubt: Reason | None = None  # why this may not be the account or cluster that the run used
    from_record: bool = False  # if so, the state may have been deleted since
    variables: tuple[Variable, ...] = ()
    checkout: tuple[str, str | None] | None = None  # our own directory, and its TF_DATA_DIR

    @property
    def settings(self) -> dict[str, Any]:
        return {**{k: v for k, v in self.environ.items() if k.isupper()}, **self.config}

    def get(self, *names: str) -> Any:
        """The first of these settings and variables that is set."""
        return next(filter(None, map(self.settings.get, names)), "")


class Located(NamedTuple):
    """A run whose backend has been looked for."""

    run: Run
    access: Access | None
