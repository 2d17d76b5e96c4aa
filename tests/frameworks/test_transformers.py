import pytest
from frameworks.jobs import assert_killed_saving, damage, jobs_from, require, steps
from kit import assert_same, files_under

import waypost

KINDS = {"alone": {}, "ddp": {"world_size": 2}, "lora": {"lora": True}}
BEST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
    "greater_is_better": False,
}


@pytest.fixture(scope="module")
def job():
    require("transformers", "accelerate", "peft")
    yield from jobs_from("frameworks.transformers_jobs")


def own_steps(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


def assert_same_job(ours, own):
    for name in ("seen", "draws", "losses", "weights"):
        assert_same(ours[name], own[name], name)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_kill_or_damage_ends_in_the_weights_that_the_trainers_own_files_give(job, tmp_path, run, kind):
    own = tmp_path / "own"
    job("train", own, ours=False, stop_at=8, **kind)
    expected = {step: job("train", own, ours=False, resume=str(own / f"checkpoint-{step}"), **kind) for step in (8, 4)}

    assert_killed_saving(job("train", run, die=8, may_die=True, **kind), run, 8)
    resumed = job("train", run, resume=True, **kind)
    assert resumed["seen"][0] == 4
    assert_same_job(resumed, expected[4])
    assert steps(run) == [4, 8, 12] and own_steps(run) == []

    damage(run, 12)
    resumed = job("train", run, resume=True, **kind)
    assert resumed["seen"][0] == 8
    assert_same_job(resumed, expected[8])
    waypost.checkpoints(run)[-1].verify()


def test_peft_stores_the_adapters_alone(job, run):
    job("train", run, lora=True, max_steps=4)
    weights = [key for key in waypost.checkpoints(run)[0].keys() if key.startswith("model/")]  # noqa: SIM118
    assert len(weights) == 2 and all("lora_" in key for key in weights)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"save_total_limit": 2, "save_steps": 2}, [10, 12]),
        ({**BEST, "save_total_limit": 3}, [4, 10, 12]),
        ({**BEST, "save_total_limit": 2, "lora": True}, [4, 12]),
        ({**BEST, "save_strategy": "best"}, [2, 4]),
    ],
    ids=["limit", "best", "best-lora", "only-the-best"],
)
def test_the_limit_and_the_best_model_keep_their_meaning_across_a_restart(job, tmp_path, run, options, kept):
    results = []
    for folder, ours in ((tmp_path / "own", False), (run, True)):
        assert job("train", folder, ours=ours, stop_at=7, **options) == ("RuntimeError", "stopped")
        results.append(job("train", folder, ours=ours, resume=True, **options))
    assert_same_job(results[1], results[0])
    assert steps(run) == own_steps(tmp_path / "own") == kept
    if "metric_for_best_model" in options:
        (best,) = [each for each in waypost.checkpoints(run) if each.metrics.get("eval_score") == 1]
        assert (best.step, best.url) == (4, results[1]["best"])


def test_the_best_model_comes_back_from_a_bucket_on_all_ranks(job, tmp_path, moto, no_cloud):
    place = {"location": moto.new_url(), "storage_options": moto.options()}
    options = {**BEST, "save_total_limit": 1, "max_steps": 8, "waypost": place, "world_size": 2}
    job("train", tmp_path, stop_at=7, **options)
    result = job("train", tmp_path, resume=True, **options)
    best, newest = waypost.checkpoints(**place)
    assert (result["seen"][0], best.step, newest.step, result["best"]) == (6, 4, 8, best.url)
    assert_same(result["weights"], dict(best.read("model")))


def test_callbacks_get_their_state_back(job, run):
    options = {**BEST, "patience": 3, "restore_callback_states_from_checkpoint": True}
    job("train", run, stop_at=9, **options)
    assert job("train", run, resume=True, **options)["seen"] == [8, 9]


def test_a_job_resumes_on_fewer_ranks(job, run):
    job("train", run, max_steps=4, world_size=2)
    assert job("train", run, resume=True)["seen"] == list(range(4, 12))


def test_save_only_model_resumes_as_the_trainer_does(job, tmp_path, run):
    results = []
    for folder, ours in ((tmp_path / "own", False), (run, True)):
        job("train", folder, ours=ours, save_only_model=True, stop_at=5)
        results.append(job("train", folder, ours=ours, save_only_model=True, resume=True))
    assert_same_job(*results)
    assert not [key for key in waypost.checkpoints(run)[0].keys() if key.startswith("optim")]  # noqa: SIM118


def test_a_resume_takes_a_url_another_run_or_the_trainers_own_folder(job, tmp_path, run):
    job("train", run)
    url = waypost.checkpoints(run)[0].url
    assert job("train", tmp_path / "fork", resume=url)["seen"][0] == 4
    assert job("train", run, resume=url, stop_at=5) == ("RuntimeError", "stopped")
    assert steps(run) == [4, 8, 12]
    own = tmp_path / "own"
    job("train", own, ours=False, stop_at=5)
    assert job("train", tmp_path / "moved", resume=str(own / "checkpoint-4"))["seen"][0] == 4
    assert job("train", own, resume=True)["seen"][0] == 4
    assert steps(own) == [8, 12]


def test_a_run_is_never_buried_or_silently_started_afresh(job, run):
    kind, text = job("train", run, resume=True)
    assert kind == "ValueError" and "No valid checkpoint" in text
    job("train", run, max_steps=4)
    before = files_under(run)
    kind, text = job("train", run)
    assert kind == "AlreadyExistsError" and "resume_from_checkpoint=True" in text
    assert files_under(run) == before
    damage(run, 4)
    kind, text = job("train", run, resume=True)
    assert kind == "CorruptError" and "safetensors" in text


def test_another_programs_checkpoint_is_refused(job, run):
    waypost.save(run, {"model": 1}, step=3)
    kind, text = job("train", run, resume=True)
    assert kind == "MismatchError" and "waypost.load" in text


def test_a_failed_save_stops_the_training(job, tmp_path, run):
    run.mkdir()
    (run / "attempts").write_text("in the way")
    kind, text = job("train", run)
    assert kind == "StorageError" and "Step 4 was not saved" in text


def test_the_mixin_goes_with_a_subclass_and_save_model_stays_ordinary(job, tmp_path):
    reloaded, trained, (kind, text) = job("mix_into_a_subclass", tmp_path)
    assert_same(reloaded, trained)
    assert steps(tmp_path / "run") == [1]
    assert kind == "TypeError" and "first" in text


def test_a_moved_seam_is_named(job, run):
    kind, text = job("construct_with_moved_seam", run)
    assert kind == "ImportError" and "_load_rng_state(checkpoint), which is gone" in text


@pytest.mark.parametrize("flags", [[], ["--lora"]], ids=["whole", "lora"])
def test_the_example_resumes(job, run, flags):
    first = job("example", run, "--steps", 10, *flags)
    second = job("example", run, "--steps", 30, *flags)
    assert second[0] == first[0] and steps(run) == [20, 30]


@pytest.mark.parametrize("world_size", [1, 2])
def test_the_accelerate_example_ends_as_accelerates_own_files_do(job, tmp_path, run, world_size):
    job("accelerate_own", tmp_path, 0, 10, world_size=world_size)
    expected = job("accelerate_own", tmp_path, 10, 30, world_size=world_size)
    assert_killed_saving(job("accelerate_example", run, 30, die=20, may_die=True, world_size=world_size), run, 20)
    assert_same(job("accelerate_example", run, 30, world_size=world_size), expected)
    damage(run, 30)
    assert_same(job("accelerate_example", run, 30, world_size=world_size), expected)
    assert [(each.step, each.attempt) for each in waypost.checkpoints(run)] == [(20, 2), (30, 3)]


@pytest.mark.parametrize("world_size", [1, 2])
def test_accelerate_resumes_in_the_middle_of_an_accumulation(job, tmp_path, run, world_size):
    job("accumulating", run, 4, world_size=world_size)
    kind, text = job("accumulating", run, 9, peeks=True, world_size=world_size)
    assert kind == "MismatchError" and "Call resume() before taking the first batch" in text
    expected = job("accumulating", tmp_path / "unbroken", 9, world_size=world_size)
    assert_same(job("accumulating", run, 9, world_size=world_size), expected)
