from types import SimpleNamespace

import pytest

from tests.sites.nearby import Nearby


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    """The server's clock moves only while nothing comes."""
    monkeypatch.setattr("plfed.sites.serving.time", SimpleNamespace(monotonic=lambda: Nearby.clock))
    monkeypatch.setattr("os.fsync", lambda _: None)
