import os
import tempfile
from pathlib import Path

import pytest
import ranks  # noqa: F401  Sets up the fork server before anything can start it.
import torch

from waypost.training import shared_loops, signals

pytest.register_assert_rewrite("kit")
pytest_plugins = ["servers"]
torch.set_num_threads(1)
# A loader that the garbage collector finds waits this long for each of its workers. torch's own value is 5 s.
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.5


@pytest.fixture
def run(tmp_path):
    """Where a run can be made."""
    return tmp_path / "run"


LONGEST = (
    "test_hosts",
    "drill/",
    "test_examples",
    "recovery/test_run",
    "test_nodes",
    "frameworks/",
    "test_exact_resume",
)


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left alone with one at the end.

    The recovery tests spend much of their time waiting, so they run beside files that can use both cores.
    """
    items.sort(key=lambda item: next((at for at, name in enumerate(LONGEST) if name in item.location[0]), len(LONGEST)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="module")
def _no_checkpointer_left():
    """One that a test has left open keeps its signals, and counts as a sibling, until it is collected files later."""
    yield
    for listener in signals._listeners.copy():
        listener.release()
    shared_loops._open.clear()


@pytest.fixture(autouse=True)
def _no_signal_left():
    """A signal in the last step of one test's loop would stop the next test's."""
    yield
    signals._put_off.clear()


@pytest.fixture
def ram():
    """A folder on a RAM disk."""
    if not os.access("/dev/shm", os.W_OK):
        pytest.skip("needs /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)
