"""A script that says where it can go on is resumed nowhere else."""

import pytest
from command import steps_of
from hurry import settle, snapshot_every_step

import waypost


def own_loop(checkpointer):
    for step in range(checkpointer.resume() + 1, 99):
        yield step
        checkpointer.maybe_save(step)


def steps(checkpointer):
    return checkpointer.steps(99)


def resumed_after_a_failure(run, loop, **options):
    """The failure comes in step 7."""
    with pytest.raises(ZeroDivisionError), waypost.Checkpointer(run, {}, **options) as checkpointer:
        for step in loop(checkpointer):
            settle(checkpointer)
            1 / (7 - step)
    with waypost.Checkpointer(run, {}, **options) as checkpointer:
        return checkpointer.resume()


@pytest.mark.parametrize("has_a_tier", [False, True])
@pytest.mark.parametrize(
    ("loop", "options", "expected"),
    [
        (own_loop, {"every": 4}, 4),
        (own_loop, {"every": 50}, 0),
        (own_loop, {"every": "1h"}, 6),
        (own_loop, {}, 6),
        (steps, {"every": 4}, 6),
    ],
)
def test_only_maybe_save_with_every_in_steps_rules_out_snapshots(
    run, ram, monkeypatch, has_a_tier, loop, options, expected
):
    snapshot_every_step(ram if has_a_tier else None, monkeypatch)
    assert resumed_after_a_failure(run, loop, **options) == expected


@pytest.mark.parametrize("every", ["auto", 3])
def test_a_tier_that_was_asked_for_still_takes_them(run, ram, monkeypatch, every):
    snapshot_every_step(patch=monkeypatch)
    assert resumed_after_a_failure(run, own_loop, every=4, local=waypost.Local(ram, every=every)) == 6


@pytest.mark.parametrize("has_a_tier", [False, True])
def test_a_loop_that_ends_between_two_of_its_points_saves_no_other(run, ram, monkeypatch, has_a_tier):
    snapshot_every_step(ram if has_a_tier else None, monkeypatch)
    with waypost.Checkpointer(run, {}, every=4) as checkpointer:
        for step in range(1, 7):
            checkpointer.maybe_save(step)
            settle(checkpointer)
    assert steps_of(run) == [4]


@pytest.mark.parametrize("step", [1, 5])
def test_a_step_that_goes_backwards_after_a_resume_is_refused(run, step):
    waypost.save(run, {}, step=6)
    with waypost.Checkpointer(run, {}, every=100) as checkpointer:
        checkpointer.resume()
        with pytest.raises(waypost.CheckpointError, match=f"resumed step 6, and now reports step {step}"):
            checkpointer.maybe_save(step)
    assert steps_of(run) == [6]
