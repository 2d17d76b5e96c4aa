"""The rarer ways in which a seat changes hands, on hosts made of namespaces. It needs root."""

import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path

import faulty_job
import psutil
import pytest
from faulty_job import events, write_plan
from hosts import hosts
from ranks import run_ranks

from waypost.launch.reports import DRAINED, PREEMPTED

STEPS = 20


@contextmanager
def _job(seated, spares, faults, *options):
    """It yields once the spares wait, and the first fault comes only then."""
    with tempfile.TemporaryDirectory() as name, hosts(folder := Path(name), *seated, *spares) as cluster:
        faults = [fault | {"after": "go"} for fault in faults]
        write_plan(folder, steps=STEPS, every=100, pause=0.1, local={"every": 1}, faults=faults)
        line = ["run", f"--nnodes={len(seated)}", "--rdzv-backend=c10d", "--rdzv-endpoint=a:29400", "--rdzv-id=soak"]
        nodes = {name: cluster.start(name, *line, *options, faulty_job.__file__, folder) for name in seated}
        nodes["a"].reach(lambda: events(folder, "start"))
        nodes |= {name: cluster.start(name, *line, *options, faulty_job.__file__, folder) for name in spares}
        nodes["a"].reach(lambda: cluster.output.count("waits as a spare") == len(spares))
        (folder / "go").touch()
        yield folder, cluster, nodes


def _check_the_end(folder, cluster, nodes, codes, *, ranks=2):
    assert {name: nodes[name].wait() for name in codes} == codes, cluster.output
    expected = run_ranks(ranks, faulty_job.unbroken, STEPS)[0][STEPS]
    assert [each["state"] for each in events(folder, "end")] == [expected] * ranks, cluster.output
    assert events(folder, "resumed")[-1]["step"] >= events(folder, "fault")[-1]["step"] - 3, cluster.output


def a_node_is_lost():
    with _job("ab", "c", [{"do": "hang", "on": "b", "step": 8}]) as (folder, cluster, nodes):
        nodes["a"].reach(lambda: events(folder, "fault"))
        cluster.cut_power("b", nodes["b"])
        _check_the_end(folder, cluster, nodes, {"a": 0, "c": 0})


def a_node_is_preempted():
    with _job("ab", "c", [{"do": "terminate node", "on": "b", "step": 8}], "--max-restarts=0") as job:
        _check_the_end(*job, {"a": 0, "b": PREEMPTED, "c": 0})


def a_supervisor_dies_and_no_seat_changes():
    with _job("ab", "c", [{"do": "kill supervisor", "on": "b", "step": 8}]) as (folder, cluster, nodes):
        _check_the_end(folder, cluster, nodes, {"a": 0, "b": 0, "c": 0})
        assert "has taken a seat" not in cluster.output, cluster.output


def the_only_node_is_bad_and_has_no_replica():
    with _job("a", "b", [{"do": "lose a GPU", "on": "a", "step": 8}], "--max-restarts=0", "--tee=3") as job:
        _check_the_end(*job, {"a": DRAINED, "b": 0}, ranks=1)
        assert "[default0]:waypost: Resumed" in job[2]["b"].output, job[1].output


def the_job_fails_and_its_spare_ends_too():
    with _job("ab", "c", [{"do": "exit", "on": "b", "step": 8}], "--max-restarts=0") as (_, cluster, nodes):
        assert [node.wait() for node in nodes.values()] == [3, 3, 3], cluster.output


def all_nodes_are_preempted():
    with _job("ab", "c", [{"do": "nothing", "on": "b", "step": 2}]) as (folder, cluster, nodes):
        nodes["a"].reach(lambda: events(folder, "fault"))
        for node in nodes.values():
            psutil.Process(node.process.pid).children()[0].send_signal(signal.SIGTERM)
        assert [node.wait() for node in nodes.values()] == [PREEMPTED] * 3, cluster.output


def an_elastic_job_shrinks_past_a_bad_node():
    with _job("ab", "", [{"do": "lose a GPU", "on": "b", "step": 8}], "--nnodes=1:2") as (folder, cluster, nodes):
        assert [node.wait() for node in nodes.values()] == [0, DRAINED], cluster.output
        assert events(folder, "start")[-1]["size"] == 1 and events(folder, "resumed")[-1]["step"] >= 5, cluster.output


CASES = [
    *(a_node_is_lost, a_node_is_preempted, a_supervisor_dies_and_no_seat_changes),
    *(the_only_node_is_bad_and_has_no_replica, the_job_fails_and_its_spare_ends_too, all_nodes_are_preempted),
    an_elastic_job_shrinks_past_a_bad_node,
]


def run() -> str:
    try:
        for case in CASES:
            case()
    except pytest.skip.Exception as reason:
        return f"skipped: it {reason}"
    return f"{len(CASES)} ways for a seat to change hands, or not to"
