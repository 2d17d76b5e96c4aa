import pytest
import ranks  # noqa: F401  Sets up the fork server before anything can start it.
import torch

pytest.register_assert_rewrite("kit")
pytest_plugins = ["servers"]
torch.set_num_threads(1)


@pytest.fixture
def run(tmp_path):
    """Where a run can be made."""
    return tmp_path / "run"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
