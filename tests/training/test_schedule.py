import json
import math
import threading
import time

import pytest
import torch
import torch.distributed as dist
from kit import reseal, scripted
from ranks import run_ranks

import waypost
from waypost.saving.schedule import Schedule, best_interval
from waypost.units import to_seconds


def steps_of(run):
    return [checkpoint.step for checkpoint in waypost.checkpoints(run)]


def test_durations_are_read_as_people_write_them():
    texts = ["30s", "10m", "1h30m", "1.5 h", "250ms", "2d", "5min"]
    assert [to_seconds(text, name="x") for text in texts] == [30, 600, 5400, 5400, 0.25, 172_800, 300]


def test_the_interval_wastes_the_least_time():
    def waste(interval, cost=30, mtbf=20_000):  # Daly's expected time per second of work.
        return mtbf * math.expm1((interval + cost) / mtbf) / interval

    assert best_interval(30, 20_000) == pytest.approx(min(range(1, 5000), key=waste), abs=1)
    assert best_interval(30, 10) == 10


def test_auto_follows_the_cost_and_the_failures():
    now = [0.0]
    schedule = Schedule("auto", clock=lambda: now[0])
    assert schedule.is_time()
    schedule.cost_s = 2.0
    calm = schedule.interval_s
    schedule.resumed(age_s=0, trained_s=3600, restarts=49)
    assert schedule.interval_s == pytest.approx(best_interval(2, 360)) and schedule.interval_s < calm / 5
    assert not schedule.is_time()
    now[0] += 40
    assert schedule.is_time()
    given = Schedule("auto", "1h")
    given.cost_s = 2.0
    assert given.interval_s == best_interval(2, 3600)


def test_auto_saves_once_to_measure_and_restarts_are_counted(run):
    for total in (30, 60, 90):
        with waypost.Checkpointer(run, {"x": torch.ones(10)}, every="auto", mtbf="1000000d") as checkpointer:
            list(checkpointer.steps(total))
    assert steps_of(run) == [1, 30, 60, 90]
    assert json.loads(max(run.rglob("checkpoint.json")).read_bytes())["restarts"] == 2


def test_the_clock_counts_from_the_last_commit_across_restarts(run):
    waypost.save(run, {})
    reseal(next(run.rglob("checkpoint.json")), lambda record: record.update(created="2020-01-01T00:00:00+00:00"))
    for total in (5, 10):
        with waypost.Checkpointer(run, {}, every="1h") as checkpointer:
            list(checkpointer.steps(total))
    assert steps_of(run) == [0, 1, 5, 10]


def test_a_timed_save_waits_for_its_turn(run):
    go = threading.Event()
    location = scripted(run, lambda operation, key: operation == "write" and go.wait(60))
    with waypost.Checkpointer(location, {}, every="0.001ms") as checkpointer:
        started = [step for step in range(1, 50) if checkpointer.maybe_save(step)]
        go.set()
        checkpointer.wait()
        assert started == [1] and checkpointer.maybe_save(50)


def test_ranks_that_run_far_apart_agree_on_the_steps_of_timed_saves(run):
    def work(rank):
        saved = []
        with waypost.Checkpointer(run, state := {"n": 0}, every="5ms") as checkpointer:
            for state["n"] in range(1, 100_000):
                time.sleep(0.001 * (rank != 1))
                saved += [state["n"]] * bool(checkpointer.maybe_save(state["n"]))
                if len(saved) == 4:
                    return saved
        return None

    assert run_ranks(3, work) == [steps_of(run)] * 3
    assert all(checkpoint.read("n") == checkpoint.step for checkpoint in waypost.checkpoints(run))


def test_a_new_best_on_one_rank_forces_a_save_of_its_step_also_after_a_restart(run):
    losses = {2: 0.9, 3: math.nan, 4: 0.5, 5: 0.7, 7: 0.6, 8: 0.4, 9: 0.4}

    def work(rank, total):
        with waypost.Checkpointer(run, {}, keep=waypost.Keep(lowest=("val", 2))) as checkpointer:
            for step in checkpointer.steps(total):
                if dist.get_rank() == 1 and step in losses:
                    checkpointer.observe(val=losses[step])
        return steps_of(run)

    assert run_ranks(2, work, 6)[0] == [2, 4, 6]
    assert run_ranks(2, work, 10)[0] == [4, 8, 10]
    assert waypost.checkpoints(run)[1].metrics == {"val": 0.4}
