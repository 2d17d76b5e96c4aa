import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from frameworks.jobs import assert_journal_tells, assert_killed_saving, damage, jobs_from, require, steps
from kit import MOST_READS, assert_same, files_under

import waypost

LAYOUTS = {"alone": {}, "ddp": {"world_size": 2}, "sharded": {"world_size": 2, "sharded": True}}
TOP_2 = {"monitor": "val_loss", "save_top_k": 2, "save_last": True}
EVERY_3 = {"every_n_train_steps": 3, "save_last": True}


@pytest.fixture(scope="module")
def job():
    require("lightning")
    yield from jobs_from("frameworks.lightning_jobs")


def default_run(folder):
    (run,) = folder.glob("waypost_runs/*")
    return run


def own_file(folder, step):
    (path,) = folder.glob(f"names/*step={step}.ckpt")
    return path


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_kill_or_damage_ends_in_the_weights_of_lightnings_unbroken_run(job, tmp_path, run, layout):
    own = tmp_path / "own"
    unbroken = job("fit", own, None, **layout)

    killed = job("fit", tmp_path, run, ckpt_path="last", die={"step": 12}, may_die=True, **layout)
    assert_killed_saving(killed, run, 12)
    resumed = job("fit", tmp_path, run, ckpt_path="last", **layout)
    assert resumed["seen"][0] == 8 and unbroken["seen"][0] == 0
    assert_same(resumed["weights"], unbroken["weights"])
    assert steps(run) == [4, 8, 12, 16]

    run = tmp_path / "damaged"
    assert_same(job("fit", tmp_path, run, **layout)["weights"], unbroken["weights"])
    damage(run, 16)
    resumed = job("fit", tmp_path, run, ckpt_path="last", **layout)
    assert resumed["seen"][0] == 12 and "step_00000012" in resumed["resumed_from"]
    assert_same(resumed["weights"], unbroken["weights"])
    assert not (tmp_path / "names").exists()


@pytest.mark.parametrize(("first", "then"), [("sharded", "alone"), ("ddp", "sharded"), ("sharded", "three")])
def test_a_job_resumes_on_another_layout(job, tmp_path, run, first, then):
    layouts = {**LAYOUTS, "three": {"world_size": 3, "sharded": True}}
    job("fit", tmp_path, run, max_steps=8, **layouts[first])
    before = waypost.checkpoints(run)[-1]
    resumed = job("fit", tmp_path, run, ckpt_path="last", max_steps=8, **layouts[then])
    assert_same(resumed["weights"], dict(before.read("model", rank=0)))
    saved = before.read("optim", rank=0)["0"]["state"]
    assert_same(resumed["moments"], [each["exp_avg"] for each in saved.values()])
    assert job("fit", tmp_path, run, ckpt_path="last", **layouts[then])["seen"][0] == 8
    moments = waypost.checkpoints(run)[-1].read("optim", rank=0)["0"]["state"]
    assert [each["step"].item() for each in moments.values()] == [16] * 6


@pytest.mark.parametrize("layout", [LAYOUTS["alone"], LAYOUTS["sharded"]], ids=["alone", "sharded"])
def test_a_job_resumes_from_a_bucket(job, tmp_path, moto, no_cloud, layout):
    url, options = moto.new_url(), {"storage_options": moto.options(), "savers": [EVERY_3], **layout}
    job("fit", tmp_path, url, max_steps=7, **options)
    resumed = job("fit", tmp_path, url, ckpt_path="last", then_validate="best", **options)
    assert resumed["resumed_from"] == f"{url}/step_00000006-a0001"
    assert resumed["seen"] == list(range(6, 18))
    assert steps(url, storage_options=moto.options()) == [18]


@pytest.mark.parametrize("saver", [TOP_2, {**TOP_2, "filename": "model", "save_last": "link"}], ids=["plain", "link"])
def test_top_k_and_best_mean_what_they_do_in_lightning(job, tmp_path, run, saver):
    options = {"savers": [saver], "validate": True}
    results = []
    for folder, location in ((tmp_path / "own", None), (tmp_path, run)):
        job("fit", folder, location, max_epochs=2, **options)
        results.append(job("fit", folder, location, max_epochs=5, ckpt_path="last", then_validate="best", **options))
    own, ours = results
    assert (ours["best"], ours["top"]) == (own["best"], own["top"])
    assert_same(ours["weights"], own["weights"])
    assert [(each.step, each.metrics["val_loss"]) for each in waypost.checkpoints(run)] == [(12, 2), (24, 3)]
    assert_same(ours["weights"], dict(waypost.checkpoints(run)[0].read("model")))


def test_a_checkpoint_holds_all_that_lightnings_file_does(job, tmp_path, run):
    model = {"extra": {"rng": np.random.get_state(), "pairs": {(1, 2): {3}}}}
    options = {"savers": [{"every_n_train_steps": 4, "save_top_k": -1}], "model": model, "max_steps": 8}
    job("fit", tmp_path, run, **options)
    job("fit", tmp_path, None, **options)
    ours, own = job("read_both", run, "epoch=0-step=4.ckpt", own_file(tmp_path, 4))
    for each in (ours, own):  # Lightning saves before it has counted the batch as done.
        assert each.pop("loops")["fit_loop"]["epoch_loop.batch_progress"]["total"]["processed"] == 4
    assert_same(dict(sorted(ours.items())), dict(sorted(own.items())))
    assert ours["state_dict"]._metadata == own["state_dict"]._metadata
    assert_same(job("fit", tmp_path, run, ckpt_path="last")["loaded"], model["extra"])


def test_two_callbacks_that_ask_for_one_step_share_one_save(job, tmp_path, run):
    savers = [{"every_n_train_steps": 3, "filename": "{step}"}, {"monitor": "val_loss", "save_weights_only": True}]
    job("fit", tmp_path, run, savers=savers, validate=True)
    assert sorted(path.name for path in run.glob("step_*")) == ["step_00000012-a0001", "step_00000018-a0001"]
    job("fit", tmp_path, None, savers=savers, validate=True, max_epochs=1)
    resumed = job("fit", tmp_path, run, savers=savers, validate=True, ckpt_path="last", max_epochs=4)
    assert resumed["seen"][0] == 18 and resumed["best"][1] == "epoch=1-step=12.ckpt"
    waypost.tools.prune(run, waypost.Keep(last=1))
    assert [(each.step, each.best) for each in waypost.tools.list_checkpoints(run)] == [(12, True), (24, False)]


def test_last_passes_over_checkpoints_without_optimizers(job, tmp_path, run):
    savers = [{"every_n_train_steps": 4}, {"every_n_train_steps": 5, "save_weights_only": True}]
    job("fit", tmp_path, run, savers=savers, max_steps=10)
    assert steps(run) == [8, 10]
    assert job("fit", tmp_path, run, savers=savers, ckpt_path="last")["seen"][0] == 8


def test_keep_and_pins_add_to_what_the_callback_keeps(job, tmp_path, run):
    job("fit", tmp_path, run, savers=[EVERY_3], max_steps=3)
    waypost.checkpoints(run)[0].pin()
    job("fit", tmp_path, run, savers=[EVERY_3], ckpt_path="last", keep=waypost.Keep(last=2))
    assert steps(run) == [3, 15, 18]


def test_ckpt_path_takes_a_name_a_url_another_run_or_lightnings_file(job, tmp_path, run):
    unbroken = job("fit", tmp_path, run)
    job("fit", tmp_path / "own", None)
    url = waypost.checkpoints(run)[2].url
    for number, (source, step) in enumerate([(url, 12), (run, 16), (own_file(tmp_path / "own", 8), 8)]):
        assert job("fit", tmp_path, tmp_path / f"fork{number}", ckpt_path=source)["seen"][0] == step
    assert_same(job("fit", tmp_path, tmp_path / "exact", ckpt_path=url)["weights"], unbroken["weights"])
    assert job("fit", tmp_path, run, ckpt_path=url)["seen"][0] == 12
    assert job("fit", tmp_path, run, ckpt_path="epoch=0-step=4.ckpt")["seen"][0] == 4
    assert job("fit", tmp_path, run, ckpt_path=url)[0] == "NotFoundError"
    assert job("fit", tmp_path, run, ckpt_path=tmp_path / "nothing.ckpt")[0] == "FileNotFoundError"


def test_a_job_moves_over_from_lightnings_last_file(job, tmp_path, run):
    job("fit", tmp_path, None, savers=[EVERY_3], max_steps=7)
    assert job("fit", tmp_path, run, savers=[EVERY_3], ckpt_path="last")["seen"][0] == 6
    assert steps(run) == [18]


def test_a_run_is_never_buried_or_silently_started_afresh(job, tmp_path, run):
    job("fit", tmp_path, run, max_steps=4)
    before = files_under(run)
    kind, text = job("fit", tmp_path, run)
    assert kind == "AlreadyExistsError" and 'ckpt_path="last"' in text
    assert files_under(run) == before
    damage(run, 4)
    kind, text = job("fit", tmp_path, run, ckpt_path="last")
    assert kind == "CorruptError" and "safetensors" in text


def test_a_second_fit_goes_on_in_the_same_run(job, tmp_path, run):
    assert job("fit_twice", tmp_path, run) == list(range(12))
    assert steps(run) == [4, 8, 12]


def test_save_on_exception_is_durable_before_the_error_leaves(job, tmp_path, run):
    result = job("fit", tmp_path, run, savers=[{**EVERY_3, "save_on_exception": True}], model={"fail_at": 5})
    assert result == ("RuntimeError", "the loss is on fire")
    assert steps(run) == [3, 5]


@pytest.mark.parametrize(
    ("setup", "why", "ranks"),
    [
        ("pickle", "trainer/extra/hook", 1),
        ("pickle", "trainer/extra/hook", 2),
        ("plugin", "The CheckpointIO plugin Marking", 1),
        ("strategy", "cannot save under Homemade", 1),
        ("saving strategy", "Saving has a save_checkpoint() of its own", 1),
    ],
)
def test_what_waypost_cannot_save_is_left_to_lightning_with_one_warning(job, tmp_path, run, setup, why, ranks):
    (warning,), saved = job("fit_left_to_lightning", tmp_path, run, setup, world_size=ranks)
    assert why in warning and "no save on SIGTERM" in warning
    assert sorted(saved) == [1, 2, 3] and not list(run.glob("step_*/checkpoint.json"))
    assert all(("is_marked" in each) == (setup in ("plugin", "saving strategy")) for each in saved.values())


@pytest.mark.parametrize("who", ["logger", "subclass"])
def test_what_uses_a_checkpoints_file_at_once_gets_that_file(job, tmp_path, run, who):
    assert job("fit_with_a_reader", tmp_path, run, who) == [4, 8]
    assert steps(run) == [8]


@pytest.mark.parametrize("script", ["two trainers", "one trainer", "a loop of fits"])
def test_a_restart_in_a_scripts_last_fit_repeats_no_step_and_ends_as_unbroken(job, tmp_path, run, script, monkeypatch):
    unbroken = job("fit_in_stages", tmp_path / "own", None, script)
    assert job("fit_in_stages", tmp_path, run, script, kill=True, may_die=True).code == -signal.SIGKILL
    monkeypatch.setenv("WAYPOST_RESUME", "1")
    resumed = job("fit_in_stages", tmp_path, run, script)
    assert resumed["seen"] == unbroken["seen"][-2:]
    kept = slice(-3, None)  # The ends of earlier calls are not kept.
    assert_same(resumed["stages"][kept], unbroken["stages"][kept])
    assert len(steps(run)) <= 3


def test_a_script_that_stops_itself_trains_on_when_it_is_launched_again(job, tmp_path, run):
    assert [job("fit_a_slice", tmp_path, run) for _ in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_the_run_records_the_arguments_the_hyperparameters_and_the_config(job, tmp_path, run, monkeypatch):
    monkeypatch.setenv("PL_TRAINER_GRADIENT_CLIP_VAL", "0.5")
    job("fit", tmp_path, run, max_steps=4, model={"lr": 0.25}, config={"data_version": 3})
    config = waypost.checkpoints(run)[-1].config
    assert (config["model"]["lr"], config["data_version"]) == (0.25, 3)
    assert {"max_steps": 4, "gradient_clip_val": 0.5, "min_epochs": None}.items() <= config["trainer"].items()


def test_lightning_cli_takes_every_argument(job, tmp_path, run):
    require("jsonargparse")
    flags = [f"location={run}", "every=2", "keep=waypost.Keep", "keep.last=3", "max_steps=6", "config={'a': 1}"]
    missing = job("fit_from_the_command_line", tmp_path, [f"--trainer.{each}" for each in flags])
    assert missing == [] and steps(run) == [2, 4, 6]
    assert waypost.checkpoints(run)[-1].config["a"] == 1


def test_what_cannot_be_exact_is_said_at_the_start(job, tmp_path, run):
    assert job("warnings_logged", tmp_path, run, max_steps=1) == []
    (text,) = job("warnings_logged", tmp_path, tmp_path / "other", max_steps=1, savers=[{"save_on_exception": True}])
    assert "will not be exact: save_on_exception" in text


@pytest.mark.parametrize("how", ["adopted", "subclass", "assigned"])
def test_a_script_that_never_names_waypost_keeps_its_files_and_resumes_exactly(job, tmp_path, how):
    alone = job("stock_script", tmp_path / "alone", None)
    assert job("stock_script", tmp_path, how, stop_at=2) == 3  # Before its first file.
    assert job("stock_script", tmp_path, how, stop_at=8) == 9
    resumed = job("stock_script", tmp_path, how)
    assert (resumed.pop("seen"), alone.pop("seen")[0]) == (list(range(9, 18)), 0)
    assert_same(resumed, alone)
    assert steps(default_run(tmp_path)) == [18]


def test_an_adopted_script_goes_on_from_the_stock_trainers_files_and_may_start_over(job, tmp_path):
    job("stock_script", tmp_path, None, epochs=1)
    assert job("stock_script", tmp_path, "adopted", epochs=2)["seen"][0] == 6
    job("stock_script", tmp_path, None, epochs=3)
    assert job("stock_script", tmp_path, "adopted", epochs=4)["seen"][0] == 18
    shutil.rmtree(tmp_path / "files")
    assert job("stock_script", tmp_path, "adopted", epochs=1)["seen"][0] == 0
    assert steps(default_run(tmp_path)) == [6]


def test_an_adopted_job_that_is_killed_between_a_file_and_its_save_writes_that_file_again(job, tmp_path, monkeypatch):
    alone = job("stock_script", tmp_path / "alone", None)
    assert job("stock_script", tmp_path, "adopted", kill_after=12, may_die=True).code == -signal.SIGKILL
    assert (tmp_path / "files/epoch=1-step=12.ckpt").exists() and steps(default_run(tmp_path)) == [6]
    monkeypatch.setenv("WAYPOST_RESUME", "1")
    resumed = job("stock_script", tmp_path, "adopted")
    assert (resumed.pop("seen")[0], alone.pop("seen")[0]) == (6, 0)
    assert_same(resumed, alone)


def test_an_adopted_trainer_can_be_pickled_and_keeps_its_signature(job, tmp_path):
    require("jsonargparse")
    assert job("adopted_from_the_command_line", tmp_path) == (2, "WaypostSaves", "WaypostConnector")
    assert steps(default_run(tmp_path)) == [2]
    assert steps(tmp_path / "named") == [4] and not (tmp_path / "names").exists()  # Waypost's own class is left alone.


def test_waypost_run_adopts_a_pytorch_lightning_script_and_restarts_it_after_a_kill(job, tmp_path):
    require("pytorch_lightning")
    script = Path(__file__).with_name("stock_lightning.py")
    job("run_script", script, "lightning.pytorch", tmp_path / "alone", "auto")
    line = [sys.executable, "-m", "waypost", "run", "--adopt", script, "pytorch_lightning", tmp_path, "auto", "13"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and (tmp_path / "killed").exists(), done.stderr
    assert "waypost: adopted" in done.stderr and (tmp_path / "steps").read_text().split().count("0") == 1
    assert_same(torch.load(tmp_path / "export.pt"), torch.load(tmp_path / "alone/export.pt"))


def test_the_jobs_of_a_sweep_get_a_run_each_and_a_resume_gets_its_own_back(job, tmp_path):
    commands = ["--lr 1", "--lr 1 --resume logs/last.ckpt", "--lr 2"]
    first, again, other, *by_folder = job("default_locations", tmp_path, commands)
    assert first == again != other and Path(first).parent == tmp_path / "waypost_runs"
    assert len(set(by_folder)) == 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_fabrics_module_optimizer_and_loader_resume_exactly(job, run, ranks):
    unbroken = job("fabric_loop", None, world_size=ranks)
    assert job("fabric_loop", run, stop_at=(1, 1), world_size=ranks) == 8
    assert_same(job("fabric_loop", run, world_size=ranks), unbroken)
    assert_same(job("load_without_fabric", run), unbroken)


@pytest.mark.parametrize("how", ["export", "best", "path"])
def test_load_from_checkpoint_gets_classes_and_omegaconf_back(job, tmp_path, run, how):
    warned, are_back, reloaded, trained = job("reload_with_odd_hyperparameters", tmp_path, run, how)
    assert are_back
    assert [text.split()[0] for text in warned if "stores no pickle" in text][:1] == [
        "trainer/hyper_parameters/normalise/1"
    ]
    assert_same(reloaded, trained)


@pytest.mark.parametrize("loader", ["shuffled", "stream", "stateful", "batches", "workers"])
def test_a_resume_at_any_step_is_exact(job, tmp_path, run, loader):
    options = {"loader": loader, "max_steps": 14, "accumulate_grad_batches": 1 + (loader == "shuffled")}
    options |= {"validate": True, "max_epochs": 6, "savers": [{"every_n_train_steps": 1}]}
    unbroken = job("fit", tmp_path / "own", None, **options)
    for step in (1, 5, 6, 7, 12):
        failure = job("fit", tmp_path, run, ckpt_path="last", model={"fail_at": step}, **options)
        assert failure == ("RuntimeError", "the loss is on fire") and steps(run) == [step]
    assert_same(job("fit", tmp_path, run, ckpt_path="last", **options)["weights"], unbroken["weights"])


def test_waiting_gradients_watched_metrics_and_the_best_checkpoint_outlive_a_restart(job, tmp_path, run):
    unbroken = job("fit_with_defaults", tmp_path / "own", None)
    assert job("fit_with_defaults", tmp_path, run, 6)[0] == ("RuntimeError", "the loss is on fire")
    assert steps(run) == [3, 5]
    assert_same(job("fit_with_defaults", tmp_path, run), unbroken)
    assert steps(run) == [3, 7]


def test_slurms_requeue_goes_on_from_its_own_step(job, tmp_path, run, monkeypatch):
    unbroken = job("fit", tmp_path / "own", None)
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked')
    (tmp_path / "scontrol").chmod(0o700)
    slurm = {"NTASKS": "1", "JOB_ID": "77", "JOB_NAME": "job", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    for name, value in {"PATH": f"{tmp_path}:{os.environ['PATH']}", **{f"SLURM_{n}": slurm[n] for n in slurm}}.items():
        monkeypatch.setenv(name, value)
    assert job("fit", tmp_path, run, model={"fail_at": (8, "requeue")})[0] == "Preempted"
    assert (tmp_path / "asked").read_text() == "requeue 77\n"
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    resumed = job("fit", tmp_path, run)
    assert resumed["seen"][0] == 9
    assert_same(resumed["weights"], unbroken["weights"])


def test_the_tuner_and_save_checkpoint_still_use_lightnings_files(job, tmp_path, run):
    weights, by_hand = job("tune_then_fit", tmp_path, run)
    assert_same(weights, job("tune_then_fit", tmp_path / "own", None)[0])
    assert_same(dict(by_hand), weights)
    assert steps(run) == [4, 8, 12, 16]


def test_bad_setups_are_refused_at_construction(job, tmp_path, run):
    assert job("construct", tmp_path, run, keep=3)[0] == "TypeError"
    assert job("construct", tmp_path, "ftp://host/run")[0] == "ValueError"
    kind, text = job("construct_with_moved_seam", tmp_path)
    assert kind == "ImportError" and "resume_start" in text and "now takes (source)" in text


@pytest.mark.parametrize("flags", [[], ["--devices", 2], ["--devices", 2, "--shard"]], ids=LAYOUTS)
def test_the_example_resumes(job, run, flags):
    world_size = 2 if flags else 1
    assert job("example", run, "--epochs", 1, *flags, world_size=world_size) is None
    first = waypost.checkpoints(run)[-1]
    assert job("example", run, "--epochs", 2, *flags, world_size=world_size) == first.url
    assert steps(run)[-1] == 2 * first.step


def test_a_pytorch_lightning_script_that_never_asks_to_resume_passes_the_drill(tmp_path):
    require("pytorch_lightning")
    script = Path(__file__).with_name("older_lightning.py")
    line = [Path(sys.executable).with_name("waypost"), "drill", "--seed=1", "--steps=7", script, "run"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "resumes exactly" in done.stdout + done.stderr, done.stderr


def test_a_failure_and_the_logged_metrics_reach_the_journal_and_on_event(job, tmp_path, run):
    assert job("events_heard", tmp_path, run, model={"fail_at": 7}, validate=True)[0] == ("Started", 0)
    heard = job("events_heard", tmp_path, run, ckpt_path="last", validate=True)
    assert_journal_tells(run, heard, "raised RuntimeError: the loss is on fire", 18, "val_loss")


def test_a_communication_hook_resumes_exactly(job, tmp_path, run):
    unbroken = job("fit_with_a_hook", tmp_path / "own", None, world_size=2)
    job("fit_with_a_hook", tmp_path, run, max_steps=8, world_size=2)
    resumed = job("fit_with_a_hook", tmp_path, run, ckpt_path="last", world_size=2)
    assert resumed["seen"][0] == 8 and resumed["hook_steps"] == 18
    assert_same(resumed["weights"], unbroken["weights"])


def test_a_restart_does_not_read_the_runs_history(job, tmp_path, run):
    resume, save = job("restart_a_long_run", tmp_path, run)
    assert 0 < resume <= MOST_READS and 0 < save <= MOST_READS
    assert steps(run) == list(range(1, 32))
