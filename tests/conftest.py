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
