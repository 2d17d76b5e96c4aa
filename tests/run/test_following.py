"""Another process reads a live run, and reports back."""

import itertools
import os
import signal
import threading
import time

import pytest
import torch
from command import command, steps_of
from kit import flip, scripted
from ranks import Died, run_alone, run_ranks

import waypost
from waypost import Keep, tools
from waypost.run import leases


def job(location, keep=None, **options):
    state = {"x": torch.zeros(2)}
    checkpointer = waypost.Checkpointer(location, state, keep=keep or Keep(last=1), stop_on=(), **options)
    checkpointer.resume()

    def save(*steps):
        for step in steps:
            state["x"].fill_(step)
            checkpointer.save(step)
            checkpointer.wait()

    return checkpointer, save


def test_a_follower_gets_each_checkpoint_across_restarts_and_rollbacks(run):
    following = waypost.follow(run, after=1, timeout=0)
    job(run, Keep(last=9))[1](1, 2, 3)
    assert [next(following).step for _ in range(2)] == [2, 3]
    checkpointer, save = job(run, Keep(last=9))
    save(4, 5)
    assert next(following).step == 4
    checkpointer.resume(step=3)
    save(4, 6)
    assert [(each.step, each.attempt) for each in following] == [(4, 3), (6, 3)]
    assert not list(run.glob("marks/lease*"))


def test_an_evaluator_in_another_process_scores_a_live_run_and_keep_ranks_by_that(run, caplog):
    def train_or_evaluate(rank):
        if rank == 0:
            while not list(run.glob("marks/lease*")):
                time.sleep(0.01)
            return job(run, Keep(lowest="loss"))[1](*range(1, 9))
        for checkpoint in waypost.follow(run, timeout="60s"):
            checkpoint.score(loss=(checkpoint.read("x")[0] - 3).abs())
            if checkpoint.step == 8:
                return checkpoint.metrics
        return None

    assert run_ranks(2, train_or_evaluate, group=False) == [None, {"loss": 5.0}]
    with waypost.Checkpointer(run, {"x": torch.zeros(2)}, keep=Keep(lowest="loss")) as checkpointer:
        assert list(checkpointer.steps(9)) == [9]
    assert [(each.step, each.metrics) for each in waypost.checkpoints(run)] == [(3, {"loss": 0.0}), (9, {})]
    assert len(list(run.glob("marks/*score*"))) == 1 and "no rank has given" not in caplog.text


@pytest.mark.parametrize("place", ["local", "moto", "minio", "gcs", "azurite"], indirect=True)
def test_the_checkpoint_in_hand_and_eight_more_are_spared(place):
    options = {"storage_options": place.options}
    _, save = job(place.url, **options)
    save(1)
    following = waypost.follow(place.url, timeout=0, **options)
    next(following).score(loss=0.5)
    most = 11 if place.url.startswith("/") else 3
    save(*range(2, most + 1))
    assert steps_of(place.url, **options) == [step for step in range(1, most + 1) if step != 10]
    assert waypost.checkpoints(place.url, **options)[0].metrics == {"loss": 0.5}
    assert all(each.reasons for each in tools.prune(place.url, Keep(last=1), **options))
    following.close()
    save(12)
    assert steps_of(place.url, **options) == [12]


def test_the_lease_of_a_dead_follower_runs_out(run, monkeypatch):
    def die(rank):
        following = waypost.follow(run)
        next(following)
        os.kill(os.getpid(), signal.SIGKILL)

    _, save = job(run)
    save(1)
    assert isinstance(run_alone(die, may_die=True), Died)
    save(2)
    assert steps_of(run) == [1, 2]
    later = time.time() + leases.LEASE_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    save(3)
    assert steps_of(run) == [3] and not list(run.glob("marks/lease*"))


def test_a_busy_followers_lease_is_renewed(run, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.04)
    written = threading.Semaphore(0)
    following = waypost.follow(scripted(run, lambda operation, key: operation == "write" and written.release()))
    assert all(written.acquire(timeout=60) for _ in range(5))
    assert 1 <= len(list(run.glob("marks/lease*"))) <= 3
    following.close()


def test_a_reader_that_may_not_write_follows_without_a_lease(run, caplog):
    def read_only(operation, key):
        if operation in ("write", "create", "delete"):
            raise waypost.StorageError("Access was denied.", is_outage=False)

    job(run, Keep(last=2))[1](1, 2)
    first, second = waypost.follow(scripted(run, read_only), timeout=0)
    assert (first.step, second.step, caplog.text.count("without a lease")) == (1, 2, 1)
    with pytest.raises(waypost.StorageError, match="denied"):
        first.score(loss=1)


def test_a_follower_that_comes_at_any_moment_of_a_deletion_can_read_what_it_gets(ram):
    outcomes = set()
    for at in itertools.count():
        run, operations, held = ram / str(at), itertools.count(), []
        job(run, Keep(last=2))[1](1, 2)

        def script(operation, key, at=at, operations=operations, held=held, run=run):
            if next(operations) == at:
                held += [following := waypost.follow(run, timeout=0), next(following)]

        tools.prune(scripted(run, script), Keep(last=1))
        if not held:
            break
        assert held[1].read("x")[0] == held[1].step
        outcomes.add(held[1].step)
    assert outcomes == {1, 2}


@pytest.mark.parametrize("keep", [Keep(last=1), Keep(last=1, every=5)], ids=["newest alone", "with a milestone"])
def test_a_load_of_the_newest_outlasts_retention_at_any_moment(tmp_path, keep):
    for at in itertools.count():
        run, operations, (_, save) = tmp_path / str(at), itertools.count(), job(tmp_path / str(at), keep)
        save(5, 6)

        def script(operation, key, at=at, operations=operations, save=save):
            if next(operations) == at:
                save(7)

        report = waypost.load(scripted(run, script), {"x": (x := torch.zeros(2))})
        assert report.step == x[0] >= 6 and not report.damaged
        if next(operations) <= at:
            break
    assert at > 4


def test_a_load_ends_though_the_job_saves_faster_than_it_reads(run):
    (_, save), steps = job(run), itertools.count(2)
    save(1)
    location = scripted(run, lambda operation, key: operation == "open" and save(next(steps)))
    assert waypost.load(location, {"x": (x := torch.zeros(2))}).step == x[0] == 2
    assert not list(run.glob("marks/lease*"))


@pytest.mark.parametrize("moment", ["read", "open"])
def test_all_ranks_turn_to_the_newer_checkpoint_when_one_loses_the_race(run, moment):
    job(run)[1](1)

    def load(rank):
        own = [torch.distributed.new_group([each]) for each in range(2)][rank]

        def script(operation, key):
            if rank == 1 and operation == moment and key.startswith("step_00000001") and steps_of(run) == [1]:
                job(run, group=own)[1](2)

        return waypost.load(scripted(run, script), {"x": (x := torch.zeros(2))}).step, x[0].item()

    assert run_ranks(2, load) == [(2, 2.0)] * 2


def test_scores_are_listed_shown_reported_and_copied(run, tmp_path):
    checkpoint = waypost.save(run, {"x": 1}, step=4, metrics={"loss": 3.0, "kept": 1})
    for value in range(12, 0, -1):
        checkpoint.score(loss=torch.tensor(value / 4))
    checkpoint.score(accuracy=0.875)
    expected = {"loss": 0.25, "kept": 1, "accuracy": 0.875}
    tools.copy(run, tmp_path / "copy")
    assert tools.show(run).metrics == waypost.checkpoints(tmp_path / "copy")[0].metrics == expected
    assert command("list", run).row(4)[-4:] == ["0.25", "1", "0.875", "ok"]
    assert "step 4: 0.875" in tools.report(run)
    flip(next(run.glob("marks/*score-13-*")), at=60)
    assert checkpoint.metrics == {"loss": 0.25, "kept": 1}


def test_bad_scores_and_bad_arguments_are_refused(run):
    checkpoint = waypost.save(run, {"x": 1})
    for value in ("good", torch.ones(2), None):
        with pytest.raises(TypeError, match="score loss must be a number"):
            checkpoint.score(loss=value)
    with pytest.raises(ValueError, match="not a run"):
        waypost.follow(checkpoint.url)
    with pytest.raises(ValueError, match="timeout='soon' is not a duration"):
        waypost.follow(run, timeout="soon")
    waypost.save(run, {"x": 1}, step=1)
    tools.prune(run, Keep(last=1))
    with pytest.raises(waypost.NotFoundError, match="has been deleted"):
        checkpoint.score(loss=1.0)
    assert not list(run.glob("marks/*"))
