import socket
import types

import pytest
from data_support import SHARED

from fedjax_core.learning.data._storage import memory_budget


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Points downloads at a port of our own on which nothing listens, and at an empty cache."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("FEDJAX_CORE_DATA_MIRROR", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("FEDJAX_CORE_DATA_DIR", str(tmp_path / ".cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the sample data in ../shared/data")
    return SHARED


@pytest.fixture
def container(monkeypatch):
    """Gives a function that limits the memory, as a container does."""

    def limit(size):
        budget = types.SimpleNamespace(limit=size)
        monkeypatch.setattr("proclimits.get_memory_budget", lambda: budget)
        memory_budget.cache_clear()

    yield limit
    memory_budget.cache_clear()
