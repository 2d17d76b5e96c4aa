import signal

import pytest

from waypost.recovery.supervision.node import Settings
from waypost.recovery.supervision.verdict import Failure, History, Report, following, opening

SETTINGS = Settings(max_restarts=50)


def report(rank, step=None, kind=None, cause="was killed", order=0, **fields):
    failure = kind and Failure(kind=kind, cause=cause, exit_code=137, order=order)
    return Report(rank=rank, host=f"host{rank}", node=rank, step=step, failure=failure, **fields)


def orders(steps, settings=SETTINGS, **fields):
    history = History()
    for step in steps:
        order = following([report(0, step, "failed", **fields)], history, settings)
        history = order.history
        yield order


@pytest.mark.parametrize(
    ("reports", "rank"),
    [
        ([report(0, 5, "echo", order=1), report(1, 5, "failed", order=2)], 1),
        ([report(0, 4, "failed", order=2), report(1, 5, "failed", order=1)], 1),
        ([report(0, 5, "hung", order=1), report(1, 5, "stopped")], 1),
        ([report(0, 5, "hung", order=1), report(1, 4, "hung", order=2)], 1),
        ([report(0, 5, "echo"), report(1, 5)], 0),
    ],
)
def test_the_cause_is_blamed_and_not_its_effects(reports, rank):
    assert following(reports, History(), SETTINGS).message.startswith(f"rank {rank} on host{rank} ")


def test_restarts_wait_longer_while_the_job_gets_no_further():
    steps = [50, 49, 48, 47, 46, 45, 44, 43, 60]
    assert [order.delay_s for order in orders(steps)] == [0, 1, 2, 4, 8, 16, 30, 30, 0]


@pytest.mark.parametrize("step", [None, 7])
def test_the_third_failure_in_a_row_at_one_step_ends_the_job(step):
    *retried, last = orders([step, step, 8, step, step, step])
    assert {order.action for order in retried} == {"train"}
    assert (last.action, last.exit_code) == ("end", 137)


@pytest.mark.parametrize(("cold", "actions"), [(0, ["train", "train", "end"]), (1, ["train", "end"])])
def test_max_restarts_counts_lost_supervisors_too(cold, actions):
    taken = orders(range(len(actions)), Settings(max_restarts=2), cold_restarts=cold)
    assert [order.action for order in taken] == actions


@pytest.mark.parametrize(("outcome", "told"), [(None, "s3://b/run is up to date"), ("hung", "may not have reached")])
def test_a_rescue_ends_in_the_original_error_however_it_goes(outcome, told):
    settings = Settings(max_restarts=0)
    (rescue,) = orders([7], settings, rescue="s3://b/run")
    assert rescue.action == "rescue"
    end = following([report(0, 7, outcome, cause="did not finish")], rescue.history, settings)
    assert (end.action, end.exit_code) == ("end", 137)
    assert told in end.message and end.message.endswith("was killed after step 7.")


def test_new_supervisors_go_on_from_any_node_that_remembers():
    history = History(generation=4, failures=3, rescue="/run")
    reports = [report(0), report(1, history=history, cold_restarts=1)]
    order = opening(reports, SETTINGS)
    assert (order.action, order.history.generation) == ("train", 5)
    assert opening(reports, Settings(max_restarts=3)).action == "rescue"


def test_a_supervisor_that_cannot_start_is_not_retried():
    assert opening([report(0), report(1, kind="failed")], SETTINGS).action == "end"


@pytest.mark.parametrize(
    ("first", "min_nodes", "expected"),
    [
        (report(0, preempted=True), 2, ("end", 75)),
        (report(0, stop_signal=signal.SIGINT, obeyed=True), 1, ("end", 130)),
        (report(0, stop_signal=signal.SIGTERM, obeyed=True), 2, ("end", 143)),
        (report(0, stop_signal=signal.SIGTERM, obeyed=True), 1, ("regroup", 0)),
        (report(0, 5, "failed", stop_signal=signal.SIGTERM), 2, ("end", 137)),
    ],
)
def test_a_job_that_was_told_to_stop_is_not_retried(first, min_nodes, expected):
    order = following([first, report(1, 5, "echo")], History(), Settings(max_restarts=9, min_nodes=min_nodes))
    assert (order.action, order.exit_code) == expected
