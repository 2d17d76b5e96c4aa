import pytest
from frameworks.jobs import assert_killed_saving, jobs_from, require
from kit import assert_same


@pytest.fixture(scope="module")
def job():
    require("trl", "datasets", "peft", "torchtitan")
    yield from jobs_from("frameworks.trl_jobs")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SFT", {}),
        ("SFT", {"lora": True, "stream": True}),
        ("SFT", {"stream": True, "world_size": 2}),
        ("DPO", {"stream": True}),
        ("DPO", {"lora": True}),
        ("DPO", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        ("GRPO", {"steps_per_generation": 6}),  # The saves fall between two generations.
    ],
    ids=str,
)
def test_kills_during_saves_end_in_the_stock_trainers_unbroken_run(job, tmp_path, run, kind, options):
    job("make_base", base := tmp_path / "base")
    unbroken = job("train", tmp_path / "own", base, kind, ours=False, **options)
    for step in (4, 8):
        assert_killed_saving(job("train", run, base, kind, die=step, may_die=True, **options), run, step)
    assert_same(job("train", run, base, kind, **options), unbroken)
    assert (run / "README.md").exists()  # The model card, which their _save_checkpoint writes.


def test_the_torchtitan_example_resumes_exactly_and_on_other_ranks(job, tmp_path, run):
    unbroken = job("torchtitan_example", tmp_path / "unbroken", 30, world_size=2)
    assert_killed_saving(job("torchtitan_example", run, 30, die=20, may_die=True, world_size=2), run, 20)
    assert_same(job("torchtitan_example", run, 30, world_size=2), unbroken)
    assert_same(job("torchtitan_example", run, 30, world_size=3), unbroken)
