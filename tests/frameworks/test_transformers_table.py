"""Waypost's Trainer, stopped, against the stock Trainer, unbroken. WAYPOST_WHOLE_TABLES=1 runs every row."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from frameworks.jobs import jobs_from, require, steps
from frameworks.transformers_table import BEST, CALLBACKS, NOT_IN_A_ROW, ROWS, SAMPLE, TWO
from kit import assert_same

import waypost
from waypost import tools


@pytest.fixture(scope="module")
def job():
    require("transformers", "accelerate", "peft")
    yield from jobs_from("frameworks.table_jobs")


@pytest.mark.parametrize("name", ROWS if os.environ.get("WAYPOST_WHOLE_TABLES") else SAMPLE)
def test_a_stopped_job_ends_as_the_stock_trainers_unbroken_one(job, tmp_path, run, name):
    row = ROWS[name]
    all_steps, unbroken = job("train", tmp_path / "stock", ours=False, **row)
    began = []
    for stop in (3, 5, 9):  # In the middle of an epoch, at its end, and in the next.
        steps_now, _ = job("train", run, stop=stop, resume=True, **row)
        assert steps_now[-1] == stop == steps(run)[-1]
        began += steps_now
    steps_now, ended = job("train", run, resume=True, **row)
    assert_same(ended, unbroken)
    assert began + steps_now == all_steps
    if not row.get("save_only_model"):  # Once more, as a restart after the job's end would.
        steps_now, ended = job("train", run, resume=True, **row)
        assert_same(ended, unbroken)
        assert not steps_now or name in ("only the best", "stopped epochs")  # The Trainer has not saved their ends.


def test_every_argument_and_callback_of_the_trainer_has_been_judged(job):
    arguments, callbacks = job("upstream_names")
    judged = {name for row in ROWS.values() for name in row}.union(*map(str.split, NOT_IN_A_ROW.values()))
    assert not arguments - judged, "Add a row for each of these, or a reason why it needs none."
    assert callbacks == CALLBACKS.keys() and set(CALLBACKS.values()) <= ROWS.keys()


def test_the_best_model_is_found_from_another_output_dir_and_after_a_stop_there(job, tmp_path, run):
    unbroken = job("train", tmp_path / "stock", ours=False, **BEST)[1]
    job("train", tmp_path / "first", stop=7, **BEST)
    job("train", run, stop=11, resume=str(tmp_path / "first"), **BEST)
    assert_same(job("train", run, resume=True, **BEST)[1], unbroken)


@pytest.mark.parametrize("row", [{}, {"model": "lora", **TWO}], ids=["whole", "lora on two ranks"])
def test_the_stock_trainer_trains_on_exactly_from_an_export_and_from_a_folder(job, tmp_path, run, row):
    unbroken = job("train", tmp_path / "stock", ours=False, save_steps=3, **row)[1]["weights"]
    job("train", run, stop=8, save_steps=3, folders=True, **row)
    exported = tools.export(f"{run}@8", tmp_path / "checkpoint-8", format="trainer").files
    stock = set(os.listdir(tmp_path / "stock/checkpoint-6"))
    assert set(os.listdir(run / "checkpoint-6")) == stock
    assert set(exported) == stock - {"training_args.bin", "README.md"}
    for folder, first in ((tmp_path / "checkpoint-8", 9), (run / "checkpoint-6", 7)):
        began, ended = job("train", tmp_path / f"back{first}", ours=False, resume=str(folder), **row)
        assert began[0] == first
        assert_same(ended["weights"], unbroken)
    with pytest.raises(waypost.MismatchError, match="not saved by a Transformers Trainer"):
        tools.export(waypost.save(tmp_path / "other", {"model": 1}), tmp_path / "none", format="trainer")


def test_a_job_goes_on_from_the_stock_trainers_folder_if_that_has_trained_further(job, run):
    job("train", run, stop=3, save_steps=4)
    job("train", run, ours=False, save_steps=4, max_steps=8)
    assert job("train", run, resume=True, save_steps=4)[0][0] == 9
    assert steps(run) == [12, 15]


def test_a_second_call_of_train_gets_a_run_of_its_own_also_after_a_restart(job, tmp_path, run, monkeypatch):
    unbroken = job("twice", tmp_path / "stock", ours=False)[1]
    assert job("twice", run, stop=3) == ([1, 2, 3], None)
    monkeypatch.setenv("WAYPOST_RESUME", "1")
    began, ended = job("twice", run)
    assert began == [4] and steps(run) == steps(run / "train-2") == [2, 4]
    assert_same(ended, unbroken)


def test_running_out_of_memory_after_a_save_starts_over_as_the_stock_trainer_does(job, tmp_path, run):
    assert_same(job("out_of_memory_late", run, ours=True), job("out_of_memory_late", tmp_path / "stock", ours=False))
    assert steps(run) == [2, 4, 6, 8, 10, 12, 14, 15] and waypost.checkpoints(run)[0].attempt > 1


def test_a_trial_never_resumes_from_one_that_had_other_values(job, tmp_path, run, monkeypatch):
    job("search", run, ours=True, rates=[0.1, 0.2])
    monkeypatch.setenv("WAYPOST_RESUME", "1")
    again = job("search", run, ours=True, rates=[0.3, 0.4])
    assert_same(again, job("search", tmp_path / "stock", ours=False, rates=[0.3, 0.4]))
    assert [each.config["learning_rate"] for each in waypost.checkpoints(run / "run-1")] == [0.4]


@pytest.mark.parametrize("how", ["optimizer", "loop", "sagemaker"])
def test_where_waypost_cannot_save_the_stock_save_runs_and_one_warning_says_so(job, tmp_path, run, how):
    weights, warnings = job("said", "with_what_waypost_cannot_save", run, how)
    assert_same(weights, job("with_what_waypost_cannot_save", tmp_path / "stock", how, ours=False))
    assert len(warnings) == 1 and "as it does without Waypost" in warnings[0]
    assert os.listdir(run / "checkpoint-4") == os.listdir(tmp_path / "stock/checkpoint-4") and steps(run) == []


def test_what_cannot_be_exact_is_said_at_the_start(job, run):
    row = {"dataloader_in_order": False, "dataloader_num_workers": 1, "ignore_data_skip": True, "max_steps": 1}
    (warning,) = job("said", "train", run, **row)[1]
    assert "dataloader_in_order" in warning and "ignore_data_skip" in warning


def test_a_run_records_the_arguments_and_the_scripts_config(job, run):
    job("train", run, max_steps=1, hub_token="hf_dummy", waypost={"config": {"data": "toy"}})
    config = waypost.checkpoints(run)[-1].config
    assert (config["learning_rate"], config["data"]) == (0.01, "toy") and "hf_dummy" not in str(config)


def test_the_class_can_be_assigned_to_transformers(job, run):
    assert {"processing_class", "location", "every"} <= set(job("with_the_class_assigned", run))
    assert steps(run) == [2]


def _began(folder):
    return list(map(int, (folder / "steps").read_text().split()))


def _final(folder):
    return (folder / "final/model.safetensors").read_bytes()


def test_an_adopted_script_keeps_its_files_and_its_resume_and_loses_no_step(job, tmp_path, run):
    job("stock_script", alone := tmp_path / "alone", 12)
    job("stock_script", run, 4)  # The stock Trainer begins the run.
    assert not job("stock_script", run, 12, signal.SIGTERM.value, 10, adopted=True)
    assert job("stock_script", run, 12, adopted=True)
    assert _began(run) == _began(alone) and _final(run) == _final(alone) and steps(run) == [12]
    for folder in alone.glob("checkpoint-*"):
        assert os.listdir(run / folder.name) == os.listdir(folder)
    assert sorted(each.name for each in run.glob("checkpoint-*")) == ["checkpoint-12", "checkpoint-8"]


def test_an_adopted_script_that_asks_for_no_resume_starts_over_only_once_it_has_finished(job, run, monkeypatch):
    monkeypatch.setenv("NO_RESUME", "1")
    ends = [job("stock_script", run, 4, signal.SIGTERM.value, 2, adopted=True) for _ in range(3)]
    assert ends == [False, True, True] and _began(run) == [1, 2, 3, 4] * 2


def test_waypost_run_adopts_a_script_and_restarts_it_after_a_kill(job, tmp_path, run):
    job("stock_script", alone := tmp_path / "alone", 12)
    script = Path(__file__).with_name("stock_transformers.py")
    line = [sys.executable, "-m", "waypost", "run", "--adopt", script, run, "12", str(signal.SIGKILL.value), "11"]
    settings = {"WAYPOST_LOCATION": str(tmp_path / "apart"), "WAYPOST_EVERY": "1", "NO_RESUME": "1"}
    settings["OMP_NUM_THREADS"] = "1"  # As in the job that it is compared with.
    done = subprocess.run(line, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0 and (run / "signalled").exists(), done.stderr
    assert "waypost: adopted __main__.Own" in done.stderr and _began(run).count(9) == 1
    assert _final(run) == _final(alone) and steps(tmp_path / "apart") == [8, 12] and not list(run.glob("step_*"))
