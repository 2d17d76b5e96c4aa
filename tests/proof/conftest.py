import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck), "print_blob": True}


def pytest_collection_modifyitems(items):
    if "WAYPOST_SOAK" in os.environ:
        for item in items:
            item.add_marker(pytest.mark.timeout(0))


@pytest.fixture
def effort():
    """How many times the usual work to do. `make soak` sets it, and then seeds are drawn anew."""
    return int(os.environ.get("WAYPOST_SOAK", 1))


@pytest.fixture
def examples(effort):
    """Hypothesis settings for so many examples at the usual effort."""
    return lambda count, **more: settings(max_examples=count * effort, derandomize=effort == 1, **_COMMON, **more)


@pytest.fixture
def scratch():
    """A folder in memory where there is one: these tests make thousands of saves."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        yield Path(folder)


@pytest.fixture
def one_thread(monkeypatch):
    """The local store then makes its calls one at a time, so that a run can be repeated."""
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4096")


@pytest.fixture(autouse=True)
def _journal_only_at_the_end(monkeypatch):
    """A write by the clock would keep a run from being repeated."""
    monkeypatch.setattr("waypost.journal.keeper.FIRST_WRITE_S", 3600)
