import pytest
from frameworks.jobs import APART, jobs_from, require
from kit import assert_same


@pytest.fixture(scope="module")
def job():
    require(APART)
    yield from jobs_from("frameworks.torchrl_jobs", str(APART))


def test_a_loss_with_its_target_network_and_a_replay_buffer_resume_exactly(job, tmp_path):
    job("train", tmp_path / "broken", 3)
    unbroken = job("train", tmp_path / "unbroken", 8)
    assert any(name.startswith("target_") for name in unbroken)
    assert_same(job("train", tmp_path / "broken", 8), unbroken)
