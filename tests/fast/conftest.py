import pytest

from lab import tools


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    """A test here that asks for an engine or a server fails, even where one is cached."""
    monkeypatch.setattr(tools, "TOOLS", {})
