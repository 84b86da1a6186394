"""What a recovery is asked for, and what it may do with a record."""

import os
import shutil
from collections.abc import Collection, Mapping
from typing import NamedTuple

from tfinit.backends import identity, variables
from tfinit.backends.access import Located, Variable
from tfinit.core import invocation, liveness, ownership
from tfinit.core.liveness import Signs
from tfinit.core.run import Record, Run
from tfinit.core.stop import Stop
from tfinit.core.verdict import Verdict, VerdictReached
from tfinit.engines import names
from tfinit.locks.case import Case
from tfinit.records.store import Store
from tfinit.system import attempt, host, tasks


class Errand(NamedTuple):
    store: Store
    environ: Mapping[str, str]
    stop: Stop
    spoken_of: dict[str, Verdict]  # what the log has had, by the IDs of the runs
    own: Located | None = None  # the state that we have settings for
    on_demand: bool = False  # for `tfinit recover`, which has no command to hold up
    dry_run: bool = False
    accept: Collection[str] = ()
    admits: bool = False  # an apply waits to hear whether it may go ahead
    beside: Case | None = None  # the run of ours that is about to lock that state
    skip: Collection[str] = ()  # the names of records that we have just tried
    given: variables.Options = ()  # to our command, while we do not know its state yet
    unspoken: dict[str, Verdict] | None = None  # a repair takes the verdicts, by their runs' IDs

    @property
    def is_for_all(self) -> bool:
        """Otherwise the store has other states' records too, which we pass over."""
        is_asked_for_all = self.on_demand and self.unspoken is None
        return is_asked_for_all or not self.own or not self.store.is_trusted

    def concerns(self, run: Run) -> bool:
        """A start sees only to the state that it is about to use. This may read files."""
        return self.is_for_all or bool(self.own and identity.is_same_state(run, self.own))

    def accepts(self, run: Run) -> bool:
        return "all" in self.accept or run.id in self.accept

    def tell(self, verdict: Verdict) -> None:
        if self.unspoken is not None:
            self.unspoken[verdict.run.id] = verdict
        tasks.post(VerdictReached(verdict.run.id, verdict, speak=self.unspoken is None))

    def way_to(self, run: Run) -> Located:
        """A recorded run as we may act on it, and the way to its lock. This reads files."""
        if not self.store.is_trusted:
            # A lock under a probe's ID is given back unjudged, so a record may not choose that ID.
            probe_id = run.probe_id and ownership.probe_id_for(run._replace(probe_id=None))
            return identity.with_own_settings(run._replace(probe_id=probe_id), self.own)
        ours, access = self.own or (None, None)
        environ, program = access.environ if access else self.environ, run.executable
        is_engine = names.is_engine(program, self.stop.settings.engines)
        if not (is_engine and os.access(program, os.X_OK)):
            name = names.family(program) or os.path.basename(program)
            program = shutil.which(name, path=environ.get("PATH")) or name
        here = (ours and ours.directory) or attempt(os.getcwd) or "/"
        way = identity.for_record(run, program, environ, here)
        return Located(run, way and way._replace(variables=self._variables_for(run, here)))

    def _variables_for(self, run: Run, here: str) -> tuple[Variable, ...]:
        """The run's own files as they are now, and then whatever we have been given."""
        theirs = variables.on_record(run.backend.fingerprint if run.backend else {})
        found = variables.read(theirs, run.directory or here) or variables.read(theirs, here)
        if self.own and self.own.access:
            return found + self.own.access.variables
        asked = invocation.parse(run.operation.split(), self.environ)
        return found + variables.read([*asked.variables, *self.given], here)


def keeps_children(store: Store, record: Record, signs: Signs) -> bool:
    """Nothing is killed on the word of a store that is not trusted."""
    if store.is_trusted or not liveness.in_sight(record.place, signs.here):
        return False
    return any(host.presence(member) != "gone" for member in record.run.members)
