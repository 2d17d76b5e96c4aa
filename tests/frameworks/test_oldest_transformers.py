import pytest
from frameworks import test_transformers as newest
from frameworks.jobs import OLDEST, jobs_from, require


@pytest.fixture(scope="module")
def job():
    require("transformers", "accelerate", "peft", OLDEST)
    yield from jobs_from("frameworks.transformers_jobs", str(OLDEST))


def test_the_oldest_release_that_is_allowed_resumes_resizes_and_exports(job, tmp_path):
    assert job("release") == "5.3.0"
    newest.test_a_kill_or_damage_ends_in_the_weights_of_the_stock_trainers_unbroken_run(
        job, tmp_path, tmp_path / "a", {}
    )
    newest.test_another_number_of_ranks_neither_skips_nor_repeats_a_sample(job, tmp_path / "b", False, 2, 1)
    newest.test_sigterm_saves_that_step_and_the_job_goes_on_exactly(job, tmp_path / "c", tmp_path / "d", True)
    for kind in ("experts", "lora"):
        newest.test_an_export_is_what_save_model_writes(job, tmp_path / kind, kind)
