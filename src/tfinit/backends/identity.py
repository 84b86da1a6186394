"""The way to a run's lock, and whether it leads to the very state that the run used.

A probe of the wrong server or account would say "free". So a recorded address is combined with our
own credentials only if the fingerprint that this gives is the recorded one.
"""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from tfinit import backends
from tfinit.backends import base, workdir
from tfinit.backends.access import Access, Located
from tfinit.core.backend import Backend
from tfinit.core.reasons import Why
from tfinit.core.run import Run

# What a record that anybody may have written is not allowed to choose.
_CHOSEN_BY_US = ("executable", "directory", "data_dir", "backend")


def checked(run: Run, access: Access) -> Access | None:
    """With any doubt that it is the run's. None if even a probe could disturb another state."""
    if not run.backend:
        return access
    kind, theirs = backends.named(access.type), run.backend.fingerprint
    access = kind.pinned(access)
    ours = kind.fingerprint_of(access, theirs.get("salt"))
    if kind.is_elsewhere(theirs, ours):
        return None
    doubt = kind.doubt(theirs, ours) if theirs else Why.NO_FINGERPRINT
    return access._replace(doubt=access.doubt or doubt)


def with_settings_of(other: Run, run: Run) -> Run:
    """The run, with the other's program, directory and address."""
    return run._replace(**{name: getattr(other, name) for name in _CHOSEN_BY_US})


def with_own_settings(run: Run, own: Located | None) -> Located:
    """For a record that anybody may have written. It chooses no program, directory or address."""
    untracked = run.untracked and run.untracked._replace(imports=None)
    run = run._replace(untracked=untracked, executable=run.program, directory=None, data_dir=None)
    ours, access = own or (run, None)
    if not (access and run.backend and ours.backend) or ours.backend_guessed:
        return Located(run, None)
    if (run.backend.type, run.workspace) != (ours.backend.type, ours.workspace):
        return Located(run, None)
    is_same = run._replace(directory=ours.directory).state_address == ours.state_address
    if not is_same or not backends.named(access.type).covers(ours.backend, run.backend):
        return Located(run, None)
    way = checked(run, access)
    is_alike = run.backend.settings == ours.backend.settings
    doubt = way.doubt if way and is_alike else Why.OTHER_SETTINGS
    run = with_settings_of(ours, run)
    return Located(run, access._replace(doubt=doubt, from_record=True))


def for_record(run: Run, executable: str, environ: Mapping[str, str], here: str) -> Access | None:
    """The record's address with the credentials that we have in the directory ``here``."""
    if not (backend := run.backend) or not (kind := backends.named(backend.type)).is_whole(backend):
        return None
    env, ways = workdir.anchor_paths(environ, here), list[Access | None]()
    checkout = here, env.get("TF_DATA_DIR")
    for config in _configs(run, backend, checkout):
        ours = Access(executable, env, backend.type, config, from_record=True, checkout=checkout)
        if access := _readdressed(ours, backend):
            # Our own files may have the run's cluster under another name, so we try those too.
            aims = backend.fingerprint, dict[str, str]()
            ways += [checked(run, kind.aimed(access, run.workspace, aim)) for aim in aims]
    return min(filter(None, ways), key=lambda way: bool(way.doubt), default=None)


def is_same_state(theirs: Run, own: Located) -> bool:
    """Two clusters or servers can each have a state at one address. In doubt, it is the same."""
    ours, access = own
    if not (theirs.backend and ours.backend) or theirs.state_address != ours.state_address:
        return False
    kind, recorded = backends.named(ours.backend.type), theirs.backend.fingerprint
    found = kind.fingerprint_of(access, recorded.get("salt")) if access else {}
    known = recorded.keys() & found.keys() & {kind.told_apart_by}
    has_same_server = kind.servers(theirs.backend) == kind.servers(ours.backend)
    return has_same_server and all(recorded[name] == found[name] for name in known)


def why_no_way(run: Run) -> Why:
    return backends.named(run.backend.type if run.backend else "").why_no_way


def _configs(run: Run, backend: Backend, ours: tuple[str, str | None]) -> Iterator[dict[str, Any]]:
    """The settings of each directory that has this address, since they may hold credentials."""
    wanted = {name: value for name, value in backend.settings.items() if not name.isupper()}
    for directory, data_dir in (ours, (run.directory, run.data_dir)):
        found = workdir.backend_in(directory, data_dir) if directory else None
        if found and backends.of(*found) == (backend.type, wanted, {}):
            yield found[1]
    yield {}


def _readdressed(access: Access, backend: Backend) -> Access | None:
    """With the recorded address in place of ours. None if we lack a part that is hidden there."""
    env, config = dict(access.environ), dict(access.config)
    ours = backends.of(backend.type, access.settings).settings
    lost = _lost_files(backend, env)
    for name in backends.named(backend.type).recorded_names():
        settings, value = env if name.isupper() else config, backend.settings.get(name)
        if value == ours.get(name) or name in lost:
            continue
        if base.HIDDEN in str(value):
            return None
        if value is None:
            del settings[name]
        else:
            settings[name] = value if settings is config else str(value)
    return access._replace(environ=env, config=config)


def _lost_files(backend: Backend, environ: Mapping[str, str]) -> set[str]:
    """The settings that name files which are gone with the old checkout. Ours replace them."""
    lost, alike = set(), set(backends.named(backend.type).one_file.split())
    for name, value in backend.settings.items():
        paths = value if isinstance(value, list) else str(value).split(":")
        found = any(os.path.exists(workdir.expand(str(path), environ)) for path in paths)
        if value and workdir.names_a_path(name) and not found:
            lost |= alike if name in alike else {name}
    return lost
