import pytest
from frameworks.jobs import OLDEST, jobs_from, require
from kit import assert_same

BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "metric_for_best_model": "loss"}


@pytest.fixture(scope="module")
def job():
    require("transformers", "accelerate", "peft")
    yield from jobs_from("frameworks.hub_jobs")


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": None},
        {"strategy": "end", "under": "runs/[a]", "folders": True},
        {"strategy": "every_save", "lora": True, "folders": True},
        {"strategy": "every_save", "world_size": 2},
        {"strategy": "checkpoint", "save_total_limit": 1, **BEST},
        {"strategy": "all_checkpoints", "under": "run", "folders": True},
    ],
    ids=lambda options: str(options["strategy"]),
)
def test_each_push_is_the_stock_trainers(job, tmp_path, options):
    own = job("push", tmp_path / "own", ours=False, **options)
    assert "journal/mine.txt" in own[-1] and any(own[-1].values())
    assert job("push", tmp_path / "ours", ours=True, **options) == own


def test_the_stock_trainer_trains_on_from_a_pushed_checkpoint(job, tmp_path):
    job("push", tmp_path / "ours", ours=True, strategy="all_checkpoints")
    options = {"ours": False, "max_steps": 4}
    resumed = job("train", tmp_path / "a", resume=str(tmp_path / "ours/hub/checkpoint-2"), **options)
    assert resumed["seen"] == [2, 3]
    assert_same(resumed["weights"], job("train", tmp_path / "b", **options)["weights"])


@pytest.fixture
def oldest_job():
    require("transformers", "accelerate", "peft", OLDEST)
    yield from jobs_from("frameworks.hub_jobs", str(OLDEST))


def test_so_it_is_on_the_oldest_release_that_is_allowed(oldest_job, tmp_path):
    test_each_push_is_the_stock_trainers(oldest_job, tmp_path, {"strategy": "checkpoint"})
