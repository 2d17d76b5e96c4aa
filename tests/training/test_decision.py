"""The decision between two steps, as a table."""

import itertools

import pytest

from waypost.training.decision import Action, Facts, decide

EVERYTHING = Facts(None, *[True] * (len(Facts._fields) - 1))


@pytest.mark.parametrize(
    ("facts", "action"),
    [
        (Facts(), Action.GO_ON),
        (Facts(may_roll_back=True), Action.GO_ON),
        (Facts(is_due_locally=True), Action.SAVE_LOCALLY),
        (Facts(is_wanted=True, is_due_locally=True), Action.SAVE_UNFORESEEN),
        (Facts(is_due=True, is_wanted=True, is_due_locally=True), Action.SAVE),
        (Facts(has_mistake=True, is_due=True), Action.SAVE_AND_RAISE),
        (Facts(is_signalled=True, has_mistake=True, is_due=True), Action.PREEMPT),
        (Facts(is_last=True, is_signalled=True), Action.FINISH),
        (EVERYTHING, Action.FINISH),
        (Facts(is_time=True, is_due_locally=True), Action.SAVE_UNASKED),
        (Facts(is_time=True, is_timer_asked_for=True), Action.SAVE_UNFORESEEN),
        (Facts(is_time=True, is_wanted=True), Action.SAVE_UNFORESEEN),
        (Facts(is_time=True, is_looking_back=True), Action.GO_ON),
        (Facts(is_time=True, is_timer_asked_for=True, is_looking_back=True), Action.SAVE_UNFORESEEN),
        (Facts(is_signalled=True, is_looking_back=True), Action.EXIT),
        (Facts(is_signalled=True, is_signal_asked_for=True, is_looking_back=True), Action.PREEMPT),
        (Facts(is_signalled=True, is_due=True, is_looking_back=True), Action.PREEMPT),
        (Facts(alarm="warn"), Action.GO_ON),
        (Facts(alarm="warn", is_due=True), Action.SAVE),
        (Facts(alarm="stop", may_roll_back=True), Action.RAISE_ALARM),
        (Facts(alarm="rollback"), Action.RAISE_ALARM),
        (EVERYTHING._replace(alarm="rollback"), Action.ROLL_BACK),
    ],
)
def test_the_most_pressing_fact_wins(facts, action):
    assert decide(facts) is action


@pytest.mark.parametrize("alarm", ["stop", "rollback"])
def test_nothing_is_saved_under_an_alarm(alarm):
    for others in itertools.product([False, True], repeat=len(Facts._fields) - 1):
        assert decide(Facts(alarm, *others)) in (Action.ROLL_BACK, Action.RAISE_ALARM)
