"""Which client reads a run's lock."""

from collections.abc import Callable

from tfinit.core import backends
from tfinit.core.run import Run
from tfinit.locks.azure import AzureClient
from tfinit.locks.client import Access, Client
from tfinit.locks.engine import EngineClient


def client_for(run: Run, access: Access | None, deadline: Callable[[], float]) -> Client | None:
    """None if there is no lock that we could read."""
    backend = run.backend
    if not access or not backend or backend.type not in backends.TRAITS:
        return None
    if not backends.keeps_locks(backend):
        return None
    probe = backends.TRAITS[backend.type].probe
    if probe == "http":
        from tfinit.locks.http import HttpClient

        return HttpClient(run, access, deadline)
    if probe == "consul":
        from tfinit.locks.consul import ConsulClient

        return ConsulClient(run, access, deadline)
    if backend.type == "azurerm":
        return AzureClient(run, access, deadline)
    return EngineClient(run, access, deadline)
