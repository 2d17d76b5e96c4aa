"""Two Checkpointers in one loop save, snapshot and resume at the same steps."""

import pytest
import torch
from command import steps_of
from hurry import die, settle, snapshot_every_step, ten_minutes_pass
from ranks import run_ranks

import waypost


def two(folder, first=None, second=None):
    states = [{"n": 0, "x": torch.zeros(5)} for _ in range(2)]
    both = [
        waypost.Checkpointer(folder / name, state, **options or {})
        for name, state, options in zip("ab", states, (first, second), strict=True)
    ]
    return *both, states


def count(states, step):
    for state in states:
        assert state["n"] == step - 1
        state["n"] = step


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("rings_for", [0, 1])
def test_the_timer_of_either_saves_both(tmp_path, rings_for, is_nested):
    a, b, _ = two(tmp_path)
    with a, b:
        a.resume(), b.resume()
        for step in a.steps(7) if is_nested else range(1, 8):
            settle(a, b)
            if step in (3, 5):
                ten_minutes_pass((a, b)[rings_for])
            a.maybe_save(step), b.maybe_save(step)
            if step == 6:
                assert steps_of(tmp_path / "a") == steps_of(tmp_path / "b") == [3, 5]


def test_a_timer_that_rings_between_their_calls_waits_for_the_next_step(tmp_path):
    a, b, _ = two(tmp_path)
    with a, b:
        for step in range(1, 5):
            a.maybe_save(step)
            if step == 3:
                ten_minutes_pass(b)
            b.maybe_save(step)
    assert steps_of(tmp_path / "a") == steps_of(tmp_path / "b") == [4]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("kind", ["save", "snapshot"])
def test_a_kill_between_the_two_takes_both_back_in_either_order(tmp_path, ram, kind, order):
    def work(_):
        if kind == "snapshot":
            snapshot_every_step(ram)
        a, b, states = two(tmp_path)
        with a, b:
            resumed = [each.resume() for each in (a, b)[::order]]
            for step in range(resumed[0] + 1, 12):
                count(states, step)
                if kind == "save":
                    ten_minutes_pass(a, b)
                settle(a, b)
                is_saved = a.maybe_save(step) or kind == "snapshot"  # A rank may learn of the timer a step late.
                if is_saved and step >= 5 and not resumed[0]:
                    settle(a, b)
                    die()
                b.maybe_save(step)
        return resumed

    assert [each.code for each in run_ranks(2, work, may_die=True)] == [-9, -9]
    held = sorted(int(path.name[5:13]) for path in (ram if kind == "snapshot" else tmp_path).rglob("step_*"))
    assert held[-1] > held[-2] == held[-3], "only one of the two has the newest step"
    assert run_ranks(2, work) == [[held[-2]] * 2] * 2
    assert steps_of(tmp_path / "a")[-1] == steps_of(tmp_path / "b")[-1] >= 10


@pytest.mark.parametrize("has_a_tier", [False, True])
@pytest.mark.parametrize(
    ("every", "fails_at", "is_between", "at_least"),
    [
        ((None, None), 5, False, 4),
        ((None, None), 5, True, 0),
        ((None, None), 1, True, 0),
        ((3, None), 5, False, 3),
        ((None, 3), 6, True, 3),
        ((3, None), 6, True, 3),
        ((3, 3), 6, True, 3),
    ],
    ids=str,
)
def test_an_error_leaves_both_at_one_step(
    tmp_path, ram, monkeypatch, has_a_tier, every, fails_at, is_between, at_least
):
    snapshot_every_step(ram if has_a_tier else None, monkeypatch)
    a, b, states = two(tmp_path, *(options := [each and {"every": each} for each in every]))
    with pytest.raises(KeyError), a, b:
        a.resume(), b.resume()
        for step in range(1, fails_at + 1):
            count(states, step)
            settle(a, b)
            if step < fails_at or is_between:
                a.maybe_save(step)
            if step < fails_at:
                b.maybe_save(step)
        raise KeyError
    a, b, _ = two(tmp_path, *options)
    with a, b:
        assert a.resume() == b.resume() >= at_least


def test_two_that_are_used_one_after_the_other_keep_their_own_steps(tmp_path):
    for _ in range(2):
        a, b, _ = two(tmp_path)
        with a, b:
            resumed = a.resume(), b.resume()
            list(a.steps(5)), list(b.steps(3))
    assert resumed == (5, 3)


@pytest.mark.parametrize("has_a_tier", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_a_nan_in_one_of_them_takes_both_back(tmp_path, ram, monkeypatch, has_a_tier, order):
    def start():
        models = [torch.nn.Linear(2, 2) for _ in "ab"]
        return *(waypost.Checkpointer(tmp_path / str(n), {"m": each}) for n, each in enumerate(models)), models[0]

    snapshot_every_step(ram if has_a_tier else None, monkeypatch)
    a, b, model = start()
    with pytest.raises(KeyError), a, b:
        a.resume(), b.resume()
        for step in range(1, 9):
            settle(a, b)
            if step == 2:
                ten_minutes_pass(a, b)
            model.weight.data *= torch.nan if step == 5 else 1
            a.maybe_save(step), b.maybe_save(step)
        raise KeyError
    a, b, model = start()
    with a, b:
        (step,) = {each.resume() for each in (a, b)[::order]}
    assert step in (2, 4) and model.weight.isfinite().all()


def test_a_loop_of_steps_that_is_left_keeps_both_at_one_step(tmp_path, monkeypatch):
    snapshot_every_step(patch=monkeypatch)
    a, b, states = two(tmp_path)
    with a, b:
        b.resume()
        for step in a.steps(9):
            count(states, step)
            b.maybe_save(step)
            if step == 4:
                break
    a, b, states = two(tmp_path)
    with a, b:
        assert a.resume() == b.resume()


def test_mates_that_were_resumed_apart_are_refused_until_the_script_names_a_step(tmp_path):
    a, b, states = two(tmp_path, {"every": 2}, {"every": 2})
    with a, b:
        a.resume(), b.resume()
        for step in range(1, 5):
            count(states, step)
            a.maybe_save(step)
            if step < 4:
                b.maybe_save(step)
    assert (steps_of(tmp_path / "a"), steps_of(tmp_path / "b")) == ([2, 4], [2])

    def resume_in_turn(step=None):
        with waypost.Checkpointer(tmp_path / "a", states[0]) as a:
            first = a.resume(step=step)
            with waypost.Checkpointer(tmp_path / "b", states[1]) as b:
                return first, b.resume()

    with pytest.raises(waypost.MismatchError, match=r"has resumed step 4, and .* step 2.*resume\(step=...\)"):
        resume_in_turn()
    assert resume_in_turn(step=2) == (2, 2) and steps_of(tmp_path / "a") == [2, 4]


def test_a_checkpointer_that_an_earlier_job_left_open_is_no_mate(tmp_path):
    with waypost.Checkpointer(tmp_path / "a", {}, every=1) as left_open:
        left_open.resume()
        for expected in (0, 1):
            with waypost.Checkpointer(tmp_path / "b", {}, every=1) as own:
                assert own.resume() == expected
                own.maybe_save(expected + 1)
