"""Saves that nobody asked for do not pile up."""

import shutil
from pathlib import Path

import pytest
import torch
from command import command, steps_of
from hurry import snapshot_every_step, ten_minutes_pass
from small_disk import on_a_small_disk

import waypost


def train(run, total, *, timed, by_hand=(), state=None, **options):
    with waypost.Checkpointer(run, {"x": torch.ones(3)} if state is None else state, **options) as checkpointer:
        for step in range(checkpointer.resume() + 1, total + 1):
            if step in timed:
                ten_minutes_pass(checkpointer)
            checkpointer.maybe_save(step)
            if step in by_hand:
                checkpointer.save(step)
            checkpointer.wait()
    return steps_of(run)


@pytest.mark.parametrize("has_a_tier", [False, True])
@pytest.mark.parametrize(
    ("options", "by_hand", "kept"),
    [
        ({}, [], [6, 8]),
        ({}, [1, 3, 7], [1, 3, 6, 7, 8]),
        ({}, [2], [2, 6, 8]),
        ({"every": "10m"}, [], [2, 4, 6, 8]),
        ({"keep": waypost.Keep(last=3)}, [], [4, 6, 8]),
    ],
)
def test_the_newest_two_stay_and_all_that_were_asked_for(run, ram, monkeypatch, has_a_tier, options, by_hand, kept):
    snapshot_every_step(ram if has_a_tier else None, monkeypatch)
    assert train(run, 8, timed=[2, 4, 6, 8], by_hand=by_hand, **options) == kept
    assert len(list(run.glob("step_*/checkpoint.json"))) == len(kept)


def test_those_of_earlier_starts_count_too_unless_they_are_pinned(run):
    assert train(run, 2, timed=[1, 2]) == [1, 2]
    command("pin", next(run.glob("step_00000001-*")))
    assert [train(run, total, timed=[total]) for total in (3, 4, 5)] == [[1, 2, 3], [1, 3, 4], [1, 4, 5]]


def test_the_end_of_each_loop_of_steps_stays(run):
    with waypost.Checkpointer(run, {}) as checkpointer:
        for total in (3, 6, 9):
            for _ in checkpointer.steps(total):
                ten_minutes_pass(checkpointer)
    assert steps_of(run) == [3, 6, 7, 8, 9]


def test_what_a_job_with_a_schedule_has_saved_stays(run):
    train(run, 3, timed=[1, 2, 3], every="10m")
    assert train(run, 7, timed=range(8)) == [1, 2, 3, 6, 7]


def test_what_an_earlier_release_stored_stays(run):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/tier-0.2.0/run", run)
    assert train(run, 7, timed=range(8), state={}, allow_extra="*") == [2, 6, 7]


def test_a_job_that_keeps_failing_does_not_pile_up_its_last_snapshots(run, monkeypatch):
    snapshot_every_step(patch=monkeypatch)
    for fails_at in (3, 5, 7, 9):
        with pytest.raises(ZeroDivisionError), waypost.Checkpointer(run, {}) as checkpointer:
            for step in checkpointer.steps(20):
                1 / (fails_at - step)
    assert steps_of(run) == [6, 8]


@pytest.mark.parametrize("room_mib", [6, 10])
def test_a_disk_with_room_for_the_last_save_is_enough(tmp_path, room_mib):
    def work():
        with waypost.Checkpointer(disk / "run", {"x": torch.ones(1 << 20)}) as checkpointer:
            for _ in checkpointer.steps(8):
                ten_minutes_pass(checkpointer)
        assert steps_of(disk / "run")[-1] == 8

    on_a_small_disk(disk := tmp_path / "disk", room_mib, work)


def test_a_timed_save_makes_way_for_the_same_step_saved_by_hand(tmp_path):
    def work():
        assert train(disk / "run", 4, timed=[2, 4], by_hand=[4], state={"x": torch.ones(1 << 20)}) == [4]

    on_a_small_disk(disk := tmp_path / "disk", 10, work)
