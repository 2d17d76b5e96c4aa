"""The rules for snapshots and restarts, as tables."""

import pytest

from waypost.launch.node import LaunchSettings
from waypost.launch.reports import History, Report, TrainerFailure
from waypost.launch.restart_policy import following, opening
from waypost.recovery.status import Progress
from waypost.recovery.tier.admission import Circumstances, Finiteness, admits, share_of, slack_bytes

MIB, GIB = 1 << 20, 1 << 30
AHEAD, LEVEL = {"/run": Progress(local=7, stored=5)}, {"/run": Progress(local=5, stored=5)}


@pytest.mark.parametrize(
    ("circumstance", "is_on_a_budget", "is_asked_for", "expected"),
    [
        (None, True, False, True),
        ("is_looking_back", True, False, False),
        ("is_looking_back", False, True, False),
        ("has_own_resume_points", True, False, False),
        ("has_own_resume_points", True, True, True),
        ("is_out_of_step", True, False, False),
        ("is_out_of_step", True, True, False),
        ("is_out_of_step", False, True, True),
    ],
)
def test_which_steps_may_have_a_snapshot(circumstance, is_on_a_budget, is_asked_for, expected):
    circumstances = Circumstances(**{circumstance: True} if circumstance else {})
    assert admits(circumstances, is_on_a_budget=is_on_a_budget, is_asked_for=is_asked_for) is expected


@pytest.mark.parametrize(
    ("room", "share"),
    [(-MIB, 0), (0, 0), (64 * MIB, 16 * MIB), (GIB, GIB / 4), (1.5 * GIB, GIB / 2), (80 * GIB, 40 * GIB)],
)
def test_the_job_keeps_half_of_its_room_or_three_quarters_of_a_little(room, share):
    assert share_of(room) == share


@pytest.mark.parametrize("room", [8 * MIB, GIB, 1.5 * GIB, 2 * GIB, 500 * GIB])
def test_snapshots_are_given_back_before_the_room_is_gone_but_not_as_soon_as_they_are_taken(room):
    held = share_of(room)
    assert slack_bytes(held, room - held) > 0 > slack_bytes(held, held / 4)


@pytest.mark.parametrize(
    ("resumed", "looks", "spoilt"),
    [
        (None, [[], ["w"], []], [[], ["w"], []]),
        (None, [["mask"], ["mask"], ["w", "mask"]], [[], [], ["w"]]),
        (0, [["w"], []], [["w"], []]),
        (1, [["mask"], ["mask", "w"]], [[], ["w"]]),
    ],
)
def test_only_a_parameter_that_was_finite_can_spoil_a_snapshot(resumed, looks, spoilt):
    finiteness = Finiteness()
    finiteness.go_on_from(resumed)
    assert [finiteness.spoilt(each) for each in looks] == spoilt


def failed(step, **fields):
    failure = TrainerFailure(kind="failed", cause="was killed", exit_code=137)
    return Report(rank=0, host="a", step=step, failure=failure, **fields)


def orders(reports, **settings):
    history, taken = History(), []
    for report in reports:
        taken.append(following([report], history, LaunchSettings(**{"max_restarts": 50, **settings})))
        history = taken[-1].history
    return taken


@pytest.mark.parametrize(
    ("steps", "runs", "max_restarts", "expected"),
    [
        ([7] * 4, AHEAD, 50, "train train back end"),
        ([7] * 3, LEVEL, 50, "train train end"),
        ([7] * 3, {}, 50, "train train end"),
        ([7] * 3, AHEAD, 2, "train back end"),
        ([7] * 2, AHEAD, 1, "train end"),
        ([7, 8, 9], AHEAD, 2, "train train end"),
        ([7, 7, 7, 20, 20, 20, 20], AHEAD, 50, "train train back train train back end"),
        ([7, 7, 7, 6, 6, 6], AHEAD, 50, "train train back train train end"),
    ],
)
def test_a_failure_that_repeats_from_the_tier_goes_back_to_the_location_once(steps, runs, max_restarts, expected):
    taken = orders([failed(step, runs=runs) for step in steps], max_restarts=max_restarts)
    assert ["back" if order.falls_back else order.action for order in taken] == expected.split()
    assert all(("goes back to its location" in order.message) == order.falls_back for order in taken)


@pytest.mark.parametrize("runs", [AHEAD, {}])
def test_the_oom_killer_is_remembered_for_the_rest_of_the_job(runs):
    taken = orders([failed(step, runs=runs, has_met_the_oom_killer=step == 2) for step in (1, 2, 3)])
    assert [order.history.is_short_of_memory for order in taken] == [False, True, True]
    assert ["out of memory" in order.message for order in taken] == [False, bool(runs), False]


@pytest.mark.parametrize(
    ("cause", "text", "is_short"),
    [
        ("raised OSError", "[Errno 28] No space left on device", True),
        ("raised RuntimeError", "DataLoader worker (pid 7) is killed by signal: Bus error.", True),
        ("raised MemoryError", "", True),
        ("raised StorageError", "No space left on device", False),
        ("raised ValueError", "a bad batch", False),
    ],
)
def test_a_job_that_says_it_lacks_room_is_treated_as_after_the_oom_killer(cause, text, is_short):
    failure = TrainerFailure(kind="failed", cause=cause, exit_code=1, text=text)
    (order,) = orders([Report(rank=0, host="a", step=1, failure=failure)])
    assert order.history.is_short_of_memory == is_short


def test_the_oom_killer_on_one_node_counts_for_all_and_for_new_supervisors():
    settings, other = LaunchSettings(max_restarts=5), Report(rank=1, host="b", has_met_the_oom_killer=True)
    assert following([failed(3), other], History(), settings).history.is_short_of_memory
    assert opening([Report(rank=0, host="a", history=History()), other], settings).history.is_short_of_memory


@pytest.mark.parametrize(
    ("uses_waypost", "is_asked_for", "actions"),
    [
        ([False], False, ["end"]),
        ([False], True, ["train"]),
        ([True], False, ["train"]),
        ([True, False], False, ["train", "train"]),
    ],
)
def test_a_script_without_waypost_is_restarted_only_on_request(uses_waypost, is_asked_for, actions):
    taken = orders([failed(None, uses_waypost=each) for each in uses_waypost], restarts_any_script=is_asked_for)
    assert [order.action for order in taken] == actions
    assert all(order.exit_code == 137 and "--max-restarts" in order.message for order in taken if order.action == "end")


@pytest.mark.parametrize(("uses_waypost", "action"), [(False, "end"), (True, "train")])
def test_nor_is_it_restarted_for_a_lost_supervisor(uses_waypost, action):
    report = Report(rank=0, host="a", history=History(), cold_restarts=1, uses_waypost=uses_waypost)
    assert opening([report], LaunchSettings(max_restarts=5, restarts_any_script=False)).action == action
