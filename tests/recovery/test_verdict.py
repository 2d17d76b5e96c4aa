import signal

import pytest

from waypost.launch.blame import behind
from waypost.launch.node import LaunchSettings
from waypost.launch.reports import History, Report, TrainerFailure
from waypost.launch.restart_policy import following, opening
from waypost.recovery.status import Progress

SETTINGS = LaunchSettings(max_restarts=50)


def report(rank, step=None, kind=None, cause="was killed", order=0, **fields):
    failure = kind and TrainerFailure(kind=kind, cause=cause, exit_code=137, order=order)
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


@pytest.mark.parametrize(
    ("kinds", "entered", "rank"),
    [
        (["waited", "hung", "waited"], [8, 7, 8], 1),
        (["waited", "hung", "hung"], [7, 8, 8], 0),
        (["waited", "hung", "hung"], [8, 8, 8], None),
        (["waited", "hung", "failed"], [8, 7, 8], 2),
    ],
)
def test_a_rank_that_gave_up_waiting_is_blamed_only_if_it_is_behind(kinds, entered, rank):
    reports = [report(n, 5, kind, collectives={"0": entered[n]}) for n, kind in enumerate(kinds)]
    assert following(reports, History(), SETTINGS).history.incidents[-1].blame.rank == rank


def test_the_launcher_names_the_step_that_the_journal_gets():
    order = following(
        [report(0, 6, reached={"run": 6}), report(1, 5, "failed", reached={"run": 5})], History(), SETTINGS
    )
    assert "after step 6." in order.message and order.history.incidents[-1].blame_in("run").step == 6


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
    taken = orders(range(len(actions)), LaunchSettings(max_restarts=2), cold_restarts=cold)
    assert [order.action for order in taken] == actions


@pytest.mark.parametrize(
    ("outcome", "progress", "told"),
    [
        (None, Progress(7, 7, True), "s3://b/run is up to date with the local tier, at step 7"),
        (None, Progress(None, None, True), "s3://b/run has no checkpoint"),
        (None, Progress(7, 5), "may not have reached s3://b/run"),
        ("hung", Progress(7, 5), "may not have reached s3://b/run"),
    ],
)
def test_a_rescue_ends_in_the_original_error_however_it_goes(outcome, progress, told):
    settings = LaunchSettings(max_restarts=0)
    (rescue,) = orders([7], settings, runs={"s3://b/run": Progress(7, 5, needs_script=True)})
    assert rescue.action == "rescue"
    last = report(0, 7, outcome, cause="did not finish", runs={"s3://b/run": progress})
    end = following([last], rescue.history, settings)
    assert (end.action, end.exit_code) == ("end", 137)
    assert told in end.message and end.message.endswith("was killed after step 7.")


@pytest.mark.parametrize(("step", "hours"), [(7, 6), (None, 0.1)])
def test_an_outage_uses_up_nothing_and_is_given_up_only_after_a_long_time(step, hours):
    history, now = History(), 0.0
    failure = TrainerFailure(kind="failed", cause="raised StorageError", exit_code=1, is_outage=True)
    for _ in range(10_000):
        out = Report(rank=0, host="a", step=step, failure=failure, time_s=now)
        order = following([out, report(1, step, "echo")], history, LaunchSettings(max_restarts=0))
        if order.action != "train":
            break
        history, now = order.history, now + order.delay_s
    assert (order.action, history.failures) == ("end", 0) and now / 3600 == pytest.approx(hours, abs=0.02)


def test_new_supervisors_go_on_from_any_node_that_remembers():
    history = History(generation=4, failures=3, runs={"/run": Progress(3, 1, needs_script=True)})
    reports = [report(0), report(1, history=history, cold_restarts=1)]
    order = opening(reports, SETTINGS)
    assert (order.action, order.history.generation) == ("train", 5)
    assert opening(reports, LaunchSettings(max_restarts=3)).action == "rescue"


def test_a_supervisor_that_cannot_start_is_not_retried():
    assert opening([report(0), report(1, kind="failed")], SETTINGS).action == "end"


@pytest.mark.parametrize(
    ("first", "min_nodes", "expected"),
    [
        (report(0, preempted=True), 2, ("end", 75)),
        (report(0, stop_signal=signal.SIGINT, obeyed=True), 1, ("end", 130)),
        (report(0, stop_signal=signal.SIGTERM, obeyed=True), 2, ("end", 143)),
        (report(0, stop_signal=signal.SIGTERM, obeyed=True), 1, ("regroup", 143)),
        (report(0, stop_signal=signal.SIGTERM, preempted=True, stops_by_default=True), 1, ("regroup", 75)),
        (report(0, stop_signal=signal.SIGTERM, preempted=True), 1, ("end", 75)),
        (report(0, 5, "failed", stop_signal=signal.SIGTERM), 2, ("end", 137)),
    ],
)
def test_a_job_that_was_told_to_stop_is_not_retried(first, min_nodes, expected):
    order = following([first, report(1, 5, "echo")], History(), LaunchSettings(max_restarts=9, min_nodes=min_nodes))
    assert (order.action, order.exit_code) == expected


@pytest.mark.parametrize(
    ("odd", "named"),
    [
        ({"collectives": {"0": 7, "1": 3}}, [1]),
        ({"collectives": {"0": 8, "2": 1}}, []),
        ({"step": 4}, [1]),
        ({"collectives": None}, [1]),
        ({"is_stopped": True}, [1]),
        ({}, []),
    ],
)
def test_the_rank_that_is_behind(odd, named):
    usual = {"host": "a", "step": 5, "collectives": {"0": 8, "1": 3}}
    assert [
        each.rank for each in behind([Report(rank=n, **usual | (odd if n == 1 else {})) for n in range(3)])
    ] == named
