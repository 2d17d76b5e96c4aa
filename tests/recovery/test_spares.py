"""Spares, on hosts that have their own addresses, names, processes and memory; and the rules for giving up a seat."""

import os
import sys

import faulty_job
import pytest
from faulty_job import events, write_plan
from hosts import hosts
from jobs import Command
from ranks import run_ranks

import waypost
from waypost.launch.checkup import Ailment, why_unfit
from waypost.launch.node import LaunchSettings
from waypost.launch.reports import DRAINED, History, Loss, Report, TrainerFailure
from waypost.launch.restart_policy import following, opening
from waypost.launch.seating import keep_ranks
from waypost.recovery.status import Progress

C10D = ["--rdzv-backend=c10d", "--rdzv-endpoint=a:29400", "--rdzv-id=test"]


def test_spares_take_the_seats_of_bad_nodes_and_the_job_ends_with_the_same_bits(tmp_path):
    """Node a, which hosts the rendezvous, loses a GPU. Then b fails twice. One spare is never needed."""
    faults = [{"do": "lose a GPU", "on": "a", "step": 6, "after": "go"}]
    faults += [{"do": "kill", "on": "b", "step": step} for step in (11, 16)]
    write_plan(tmp_path, steps=20, every=100, local={"every": 1}, faults=faults)
    with hosts(tmp_path, *"abcde") as five:

        def start(name):
            return five.start(name, "run", "--nnodes=2", "--max-restarts=1", *C10D, faulty_job.__file__, tmp_path)

        nodes = {name: start(name) for name in "ab"}
        nodes["a"].reach(lambda: events(tmp_path, "start"))
        nodes |= {name: start(name) for name in "cde"}
        nodes["a"].reach(lambda: five.output.count("waits as a spare") == 3)
        (tmp_path / "go").touch()
        assert [node.wait() for node in nodes.values()] == [DRAINED, DRAINED, 0, 0, 0], five.output
        assert [node.pids() for node in nodes.values()] == [[]] * 5
        assert five.output.count("has taken a seat") == 2 and five.output.count("has not needed this spare") == 1
        assert "a has a hardware fault" in nodes["a"].output and "b has had 2 failures" in nodes["b"].output
    first, second = (events(tmp_path, "start", rank=rank) for rank in (0, 1))
    assert [each["restarts"] for each in first] == [0, 1, 2, 3] and len(events(tmp_path, "fault")) == 3
    assert [each["host"] for each in second[:3]] == ["b"] * 3 and len({each["supervisor"] for each in second[:3]}) == 1
    assert len({each["host"] for each in first[1:]}) == 1, "a healthy node keeps its rank"
    resumed = [each["step"] for each in events(tmp_path, "resumed", rank=0)]
    assert all(step >= fault["step"] - 3 for step, fault in zip(resumed[1:], faults, strict=True)), "from replicas"
    assert [each["state"] for each in events(tmp_path, "end")] == [run_ranks(2, faulty_job.unbroken, 20)[0][20]] * 2
    assert [each.host for each in waypost.tools.status(tmp_path / "run").failures] == ["a", "b", "b"]


def test_a_node_that_fails_the_users_check_stays_out(tmp_path):
    (tmp_path / "train.py").write_text("open('trained', 'w')")
    check = f"{sys.executable} -c 'import sys; sys.exit(len(sys.argv[1]))' '$HOME;'"
    with Command(tmp_path, "run", "--standalone", "--local-addr=127.0.0.1", "--node-check", check, "train.py") as job:
        assert job.wait() == DRAINED, job.output
    assert "--node-check exited with code 6" in job.output and not (tmp_path / "trained").exists()


def test_only_a_grave_finding_of_the_doctor_keeps_a_node_out(capsys):
    slight, grave = Ailment("The tier is small.", is_grave=False), Ailment("Bytes came back changed.", is_grave=True)
    assert why_unfit(lambda _: [slight], 1, ["true"]) is None and slight.text in capsys.readouterr().err
    assert why_unfit(lambda _: [slight, grave], 1, ["true"]) == grave.text
    assert why_unfit(lambda _: os._exit(1), 1, []) is None and "crashed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("before", "after"),
    [([None, None], [0, 1]), ([0, 2, None], [0, 2, 1]), ([1, 2], [1, 0]), ([1, 1, None], [0, 1, 2])],
)
def test_nodes_keep_their_ranks_where_they_can(before, after):
    assert keep_ranks(before) == after


def orders(failures, *, spares=1, min_nodes=2, max_restarts=9, **fields):
    """Each failure is the name of the second node, the step, and what else there is to say of it."""
    history, settings = History(), LaunchSettings(max_restarts=max_restarts, min_nodes=min_nodes)
    for name, step, more in failures:
        failure = TrainerFailure(**{"kind": "failed", "cause": "was killed", "exit_code": 137} | more)
        usual = {"step": step, "spares": spares, "has_replicas": True} | fields
        reports = [Report(rank=0, host="a", node_name="a", **usual)]
        reports += [Report(rank=1, host=name, node=1, node_name=name, failure=failure, **usual)]
        history = (order := following(reports, history, settings)).history
        yield order.action
        if order.action == "regroup":
            history = opening([Report(rank=0, host="a", history=history)], settings).history


TWICE, ECC = [("b", 5, {}), ("b", 9, {})], [("b", 5, {"is_of_hardware": True})]


@pytest.mark.parametrize(
    ("failures", "job", "actions"),
    [
        (TWICE, {}, ["train", "regroup"]),
        (ECC, {"max_restarts": 0}, ["regroup"]),
        ([*TWICE, ("c", 12, {})], {"max_restarts": 1}, ["train", "regroup", "train"]),
        (TWICE, {"spares": 0}, ["train", "train"]),
        (TWICE, {"spares": 0, "min_nodes": 1}, ["train", "regroup"]),
        (TWICE, {"spares": None, "min_nodes": 1}, ["train", "train"]),
        (ECC, {"has_replicas": False, "runs": {"run": Progress(4, 1)}}, ["rescue"]),
        ([("b", step, {"cause": "raised OutOfMemoryError"}) for step in (5, 9)], {}, ["train", "train"]),
        ([("b", step, {"kind": "echo"}) for step in (5, 9)], {}, ["train", "train"]),
        ([(name, 5, {}) for name in "bbccc"], {}, ["train", "regroup", "train", "train", "end"]),
    ],
    ids=[
        *("repeats", "hardware", "restarts come back", "no spare", "elastic", "static", "no replicas"),
        *("out of memory", "another's fault", "the script's fault takes one seat"),
    ],
)
def test_when_a_node_gives_up_its_seat(failures, job, actions):
    assert list(orders(failures, **job)) == actions


def test_a_node_whose_trainer_cannot_be_killed_gives_up_its_seat():
    loss = Loss(1, "b", "survives SIGKILL", 0, 0.0, is_of_hardware=True)
    reports = [
        Report(rank=0, host="a", spares=1, history=History()),
        Report(rank=1, host="b", node=1, spares=1, loss=loss),
    ]
    assert opening(reports, LaunchSettings(max_restarts=3, min_nodes=2)).history.ending.unseated == 1
