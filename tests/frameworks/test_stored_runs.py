"""A run that a release's trainer wrote resumes in every later one. The fixtures are never written again."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
from frameworks.jobs import jobs_from, require, steps
from kit import assert_same

import waypost

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def job():
    require("transformers", "accelerate", "lightning")
    yield from jobs_from("frameworks.stored_jobs")


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
@pytest.mark.parametrize("trainer", ["transformers", "lightning"])
def test_a_releases_run_resumes_with_its_exact_state_and_trains_to_the_end(job, run, trainer, release):
    fixture = FIXTURES / f"{trainer}-{release}"
    shutil.copytree(fixture / "run", run)
    stored = dict(sorted(safetensors.torch.load_file(fixture / "state.safetensors").items()))
    assert any(key.endswith("/exp_avg_sq") for key in stored)

    options = {"counts": True} if "zz_count" in stored else {}  # A callback's attribute.
    states = job(f"with_{trainer}", run, seed=1, resume=True, **options)  # The fixture's job began from other weights.
    assert list(states) == list(range(3, 9))
    assert_same(states[3], stored)
    assert {value.item() for key, value in states[8].items() if key.endswith(("/step", "scheduler"))} == {8}
    assert all(value.isfinite().all() for value in states[8].values())
    assert steps(run) == [3, 6, 9]
    for checkpoint in waypost.checkpoints(run):
        checkpoint.verify()
