import pytest
from frameworks.jobs import assert_journal_tells, assert_killed_saving, damage, jobs_from, require, steps
from kit import MOST_READS, assert_same, files_under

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
def test_a_kill_or_damage_ends_in_the_weights_of_the_stock_trainers_unbroken_run(job, tmp_path, run, kind):
    unbroken = job("train", tmp_path / "own", ours=False, **kind)
    expected = {step: unbroken | {name: unbroken[name][step:] for name in ("seen", "draws")} for step in (4, 8)}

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


@pytest.mark.parametrize("jit", [False, True])
def test_sigterm_saves_that_step_and_the_job_goes_on_exactly(job, tmp_path, run, jit):
    options = {"gradient_accumulation_steps": 3, "logging_steps": 4, "enable_jit_checkpoint": jit}
    unbroken = job("train", tmp_path / "own", ours=False, **options)
    job("train", run, signal_at=4, **options)
    assert steps(run) == [4, 5] and own_steps(run) == []
    resumed = job("train", run, resume=True, **options)
    assert_same_job(resumed, unbroken | {name: unbroken[name][5:] for name in ("seen", "draws")})


def test_a_restart_goes_on_from_a_snapshot_though_the_script_asks_for_no_resume(job, tmp_path, run, ram, monkeypatch):
    options = {"waypost": {"local": waypost.Local(ram, every=1)}, "world_size": 2}
    assert job("train", run, signal_at=(7, "kill"), may_die=True, **options).code == -9 and steps(run) == [4]
    monkeypatch.setenv("WAYPOST_RESUME", "1")
    resumed, unbroken = job("train", run, **options), job("train", tmp_path / "own", ours=False, world_size=2)
    first = resumed["seen"][0]
    assert first > 4 and steps(run) == [4, 8, 12]
    assert_same_job(resumed, unbroken | {name: unbroken[name][first:] for name in ("seen", "draws")})


def test_what_persistent_workers_draw_comes_back(job, tmp_path, run):
    for step in (3, 6):
        assert job("train_on_workers_that_draw", run, signal_at=step) is None and steps(run)[-1] == step + 1
    assert job("train_on_workers_that_draw", run) == job("train_on_workers_that_draw", tmp_path / "own", ours=False)


def test_timed_saves_and_keep_add_to_the_trainers_own(job, run):
    job("train", run, save_steps=5, save_total_limit=2, waypost={"every": 2, "keep": waypost.Keep(last=1, every=4)})
    assert steps(run) == [4, 8, 10, 12]


def test_the_guard_stops_before_a_diverged_step_is_saved_and_a_rollback_is_refused(job, run):
    kind, text = job("train", run, waypost={"guard": waypost.Guard()})
    assert kind == "ValueError" and 'action="stop"' in text
    kind, text = job("train", run, learning_rate=1e30, save_steps=1, waypost={"guard": waypost.Guard(action="stop")})
    assert kind == "SpikeError", text
    assert steps(run)[-1] < int(text.split()[2].strip(","))


@pytest.mark.parametrize("stream", [False, True], ids=["map", "stream"])
@pytest.mark.parametrize(("first", "then"), [(2, 1), (1, 3)])
def test_another_number_of_ranks_neither_skips_nor_repeats_a_sample(job, run, stream, first, then):
    seen = job("samples_seen", run, stream=stream, stop_at=5, world_size=first, batch_size=3)
    assert len(seen) == 15 * first
    seen += job("samples_seen", run, stream=stream, world_size=then, batch_size=3 if then == 1 else 1)
    assert sorted(seen) == (list(range(15 * first + 12)) if stream else sorted([*range(48)] * 2))


@pytest.mark.parametrize("kind", ["tied", "experts", "lora", "resized"])
def test_an_export_is_what_save_model_writes(job, tmp_path, kind):
    exported, saved, *merged = job("export_and_save_model", tmp_path, kind)
    assert "tokenizer.json" in saved
    assert_same(exported, saved)
    if merged:
        assert_same(*merged)
    if kind == "resized":
        name, again = "base_model.model.transformer.wte.weight", job("export_and_save_model", tmp_path, kind, 4)[1]
        assert_same(again["adapter_model.safetensors"][name], saved["adapter_model.safetensors"][name])


def test_a_checkpointers_export_is_what_save_pretrained_writes(job, tmp_path):
    assert_same(*job("export_from_a_checkpointer", tmp_path))


def test_on_save_finds_its_folder_when_folders_are_asked_for(job, run):
    assert job("folders_in_on_save", run) == [True] * 3
    assert own_steps(run) == steps(run) == [8, 12]


@pytest.mark.parametrize("mixin_first", [False, True])
def test_a_subclass_finds_its_own_files_when_it_resumes(job, run, mixin_first):
    assert [job("with_own_files", run, mixin_first, steps) for steps in (2, 3)] == [[], ["at 2"]]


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
        assert [each.step for each in waypost.tools.list_checkpoints(run) if each.best] == [4]
        waypost.tools.prune(run, waypost.Keep(last=1))
        assert steps(run) == sorted({4, kept[-1]})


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


def test_a_job_resumes_on_fewer_ranks_and_less_data_by_its_count_of_steps(job, run):
    job("train", run, max_steps=4, world_size=2)
    assert job("train", run, resume=True)["seen"] == list(range(4, 12))


def test_save_only_model_with_no_saves_of_waypost_resumes_as_the_trainer_does(job, tmp_path, run):
    results = []
    for folder, options in ((tmp_path / "own", {"ours": False}), (run, {"waypost": {"every": None}})):
        options |= {"save_only_model": True, "dropout": 0.0}  # Such a checkpoint has no random streams.
        job("train", folder, **options, stop_at=5)
        results.append(job("train", folder, **options, resume=True))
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
    assert job("train", run, resume=True, max_steps=4)["seen"] == [0, 1, 2, 3]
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


def test_a_failure_and_the_logged_metrics_reach_the_journal_and_on_event(job, run):
    assert job("events_heard", run, stop_at=7)[0] == ("Started", 0)
    assert_journal_tells(run, job("events_heard", run, resume=True), "raised RuntimeError: stopped", 12, "loss")


def test_a_communication_hook_resumes_exactly(job, tmp_path, run):
    unbroken = job("train_with_a_hook", tmp_path / "own", ours=False, world_size=2)
    assert_killed_saving(job("train_with_a_hook", run, die=8, may_die=True, world_size=2), run, 8)
    resumed = job("train_with_a_hook", run, resume=True, world_size=2)
    assert resumed["seen"][0] == 4 and resumed["hook_steps"] == 12
    assert_same(resumed["weights"], unbroken["weights"])


def test_a_restart_does_not_read_the_runs_history(job, run):
    resume, save = job("restart_a_long_run", run)
    assert 0 < resume <= MOST_READS and 0 < save <= MOST_READS
    assert steps(run) == list(range(1, 32))
