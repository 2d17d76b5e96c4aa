"""A run remembers what its best checkpoint is, and nothing that might be the best is deleted."""

import logging
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from command import command, shard_of, steps_of
from kit import caught, flip, scripted
from ranks import run_ranks

import waypost
from waypost import Keep, tools
from waypost.cluster import gates
from waypost.training.meeting import Meetings

FIXTURE = Path(__file__).parents[1] / "fixtures/rules-1"
BY_LOSS = Keep(last=9, lowest="val_loss")


def scores(step):
    """The loss is lowest at step 2, and the accuracy highest at step 5."""
    return {"val_loss": abs(step - 2.1), "accuracy": -abs(step - 5)}


def train(run, total, keep, metrics=scores, **options):
    with waypost.Checkpointer(run, {"model": torch.nn.Linear(2, 1)}, every=1, keep=keep, **options) as checkpointer:
        for step in checkpointer.steps(total):
            checkpointer.observe(**metrics(step))


def best_steps(run):
    return [each.step for each in tools.list_checkpoints(run) if each.best]


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ([], [2, 6]),
        (["--weights-every", 2], [2, 4, 6]),
        (["--highest", "accuracy"], [2, 5, 6]),
        (["--highest", "val_loss"], [6]),
        (["--no-best"], [6]),
    ],
)
def test_prune_spares_the_runs_best_unless_told_otherwise(run, flags, left):
    train(run, 6, BY_LOSS)
    command("prune", run, "--last", 1, *flags)
    assert steps_of(run) == left and not waypost.checkpoints(run)[0].thinned


def test_the_best_is_marked_and_a_copy_knows_it(run, tmp_path):
    train(run, 6, Keep(last=9, lowest=("val_loss", 2)))
    tools.copy(run, copy := tmp_path / "copy")
    assert (best_steps(copy), best_steps(f"{copy}@2"), best_steps(f"{copy}@4")) == ([2, 3], [2], [])
    assert [command("list", copy).row(step)[-1] for step in (1, 2)] == ["ok", "best"]
    assert tools.report(copy).count("ok, best") == 2
    assert tools.prune(copy, Keep(last=1))[1].reasons == ["the run's best: lowest val_loss"]
    assert steps_of(copy) == [2, 3, 6]


@pytest.mark.parametrize(
    ("keep", "best"), [(None, 2), (Keep(last=2), 2), (Keep(last=2, highest="accuracy"), 5)], ids=str
)
def test_the_best_outlasts_a_restart_until_a_job_ranks_by_something_else(run, keep, best):
    train(run, 3, BY_LOSS)
    train(run, 6, keep)
    train(run, 8, keep)
    tools.prune(run, Keep(last=1))
    assert (steps_of(run), best_steps(run)) == ([best, 8], [best])


def test_a_damaged_best_does_not_cost_the_runner_up(run):
    train(run, 6, BY_LOSS)
    flip(shard_of(run, 2))
    tools.prune(run, Keep(last=1))
    assert steps_of(run) == [2, 3, 6]


def test_damaged_rules_stop_a_prune_and_not_a_job(run):
    train(run, 4, BY_LOSS)
    flip(next(run.glob("marks/rules*")), at=60)
    assert "--no-best" in command("prune", run, "--last", 1, code=1).err and steps_of(run) == [1, 2, 3, 4]
    train(run, 5, BY_LOSS)
    tools.prune(run, Keep(last=1))
    assert steps_of(run) == [2, 5]


def test_stored_rules_are_heeded(tmp_path):
    run = shutil.copytree(FIXTURE, tmp_path / "run")
    assert (steps_of(run), best_steps(run)) == ([2, 3, 4], [2])
    tools.prune(run, Keep(last=1))
    assert steps_of(run) == [2, 4]


def test_a_prune_leaves_a_live_guard_a_checkpoint_to_roll_back_to(run):
    with waypost.Checkpointer(run, {}, every=1, keep=Keep(last=9), guard=waypost.Guard()) as checkpointer:
        for step in checkpointer.steps(4):
            checkpointer.observe(loss=1.0)
            if step == 4:
                checkpointer.wait()
                while not tools.status(run).alive:
                    time.sleep(0.01)
                tools.prune(run, Keep(last=1))
                assert steps_of(run) == [2, 3]
    tools.prune(run, Keep(last=1))
    assert steps_of(run) == [4]


@pytest.mark.parametrize("keep", [Keep(lowest="dev_loss"), Keep(last=1, highest="dev_loss", weights_every=2)], ids=str)
def test_a_metric_that_never_comes_deletes_nothing_and_the_error_has_the_names(run, keep, caplog):
    train(run, 5, keep)
    assert [(each.step, each.thinned) for each in waypost.checkpoints(run)] == [(step, False) for step in range(1, 6)]
    (error,) = [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]
    assert "dev_loss" in error and "accuracy, val_loss" in error
    for flags in (["--last", 1], ["--lowest", "dev_loss"], ["--weights-every", 2]):
        assert "are: accuracy, val_loss" in command("prune", run, *flags, code=2).err
    command("prune", run, "--lowest", "val_loss")
    assert steps_of(run) == [2, 5]


def test_a_misspelled_metric_ends_the_job_on_all_ranks_with_its_step_saved(run):
    def job(rank):
        def metrics(step):
            return {"val/loss": 1.0} if step == 3 and rank == 1 else {}

        return caught(train, run, 6, Keep(lowest="val_loss"), metrics)

    for kind, text in run_ranks(2, job):
        assert kind == "ValueError" and "val_loss" in text and "the name 'val/loss'" in text
    assert steps_of(run) == [1, 2, 3]
    train(run, 5, Keep(lowest="val/loss"), lambda step: {"val/loss": step})
    assert steps_of(run) == [3, 5]


def test_a_metric_that_comes_late_or_as_a_score_ranks_from_then_on(run, tmp_path, caplog):
    train(run, 7, Keep(highest="accuracy"), lambda step: scores(step) if step > 3 else {})
    assert steps_of(run) == [5, 7] and "no rank has given" not in caplog.text
    train(scored := tmp_path / "scored", 4, Keep(lowest="val_loss"), lambda step: {})
    for checkpoint in waypost.checkpoints(scored):
        checkpoint.score(**scores(checkpoint.step))
    train(scored, 5, Keep(lowest="val_loss"), lambda step: {})
    assert steps_of(scored) == [2, 5]


def test_a_full_disk_costs_unranked_checkpoints_rather_than_the_job_and_never_a_likely_best(run):
    refused = []

    def room_for_four(operation, key):
        if operation == "write" and len(list(run.glob("step_*/checkpoint.json"))) >= 4:
            refused.append(key)
            raise waypost.StorageError("No space is left.", is_outage=False, is_full=True)

    train(scripted(run, room_for_four), 8, Keep(lowest="dev_loss"), lambda step: {"val_loss": abs(step - 2)})
    assert refused and steps_of(run) == [2, 6, 7, 8]


def test_a_metric_whose_name_only_resembles_the_wanted_one_ends_nothing(run):
    train(run, 4, Keep(highest="chrF++"), lambda step: {"chrF": step} | ({"chrF++": 1.0} if step == 3 else {}))
    assert steps_of(run) == [3, 4]


def test_ranks_meet_only_for_a_ranked_or_new_metric_and_save_a_best_at_its_own_step(run):
    def job(rank):
        met, meet = [], Meetings._meet
        Meetings._meet = lambda self, step, *more: met.append(step) or meet(self, step, *more)
        gates._PATIENCE_S = 60
        os.environ["WAYPOST_RECOVERY"] = "0"  # A clock's snapshot would call a meeting.
        losses = {4: 2.0, 7: 3.0, 9: 1.0} if rank == 1 else {}
        with waypost.Checkpointer(run, {"n": 0}, every="1h", keep=BY_LOSS) as checkpointer:
            for step in checkpointer.steps(12):
                checkpointer.observe(loss=1.0, **({"val_loss": losses[step]} if step in losses else {}))
        return met

    assert run_ranks(2, job) == [[1, 4, 7, 9]] * 2
    assert steps_of(run) == [4, 9, 12]
