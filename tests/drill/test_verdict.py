import pytest

from waypost.drill.kills import choose_kills
from waypost.drill.messages import Digest, RankSaved
from waypost.drill.verdict import judge


def history(weights="abc", **scalars):
    """A letter for each step's hash."""
    return {
        step: {"weights": Digest(weight)} | {key: Digest(each[step - 1], "1", True) for key, each in scalars.items()}
        for step, weight in enumerate(weights, 1)
    }


def test_a_clock_does_not_hide_a_difference():
    verdict = judge(history(now="abc"), history(now="def"), history("abx", now="ghi"), first_resume=1)
    assert verdict.is_deterministic and verdict.clocks == ["now"]
    assert (verdict.difference.step, list(verdict.difference.keys)) == (3, ["weights"])


@pytest.mark.parametrize("weights", [("abc", "abx"), ("aaa", "aaa")], ids=["tensors differ too", "no tensor trains"])
def test_a_scalar_that_training_may_depend_on_is_no_clock(weights):
    verdict = judge(
        history(weights[0], n="abc"), history(weights[1], n="def"), history(weights[0], n="abc"), first_resume=1
    )
    assert not verdict.is_deterministic and verdict.difference.step == 1


def test_a_difference_before_any_resume_is_not_blamed_on_resuming():
    assert not judge(history(), history(), history("axy"), first_resume=2).is_deterministic
    assert judge(history(), history(), history("axy"), first_resume=1).is_deterministic


@pytest.mark.parametrize("count", [2, 3, 4, 12])
def test_kills_follow_from_the_seed_and_can_all_fire(count):
    saves = [RankSaved(step, 3, [1], {}) for step in range(1, count + 1)]
    plans = [choose_kills(saves, seed) for seed in range(50)]
    assert plans == [choose_kills(saves, seed) for seed in range(50)] and len(set(map(tuple, plans))) > 1
    for kills in plans:
        assert {kill.in_save for kill in kills} == {False, True}
        assert [kill.step for kill in kills] == sorted(kill.step for kill in kills) and kills[0].step > 1
        assert all(kill.rank == 1 for kill in kills if kill.in_save)
