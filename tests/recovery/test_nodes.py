"""`waypost run` on two nodes: two torchrun agents on loopback, each with a local folder of its own."""

import os
import random
import shutil
from contextlib import ExitStack

import faulty_job
import pytest
from faulty_job import events, write_plan
from jobs import Command, needs_proc, until
from ranks import run_ranks
from servers import free_port

import waypost

pytestmark = needs_proc
SEED = int(os.environ.get("TEST_SEED", "0"))
# Each save waits for the one before, so a checkpoint of two steps ago is whole.
LOCAL = {"every": 1, "replicas": 1}


class Cluster:
    """Node "a" hosts the rendezvous, which torchrun cannot do without."""

    def __init__(self, folder, stack):
        self._folder, self._stack, self._port = folder, stack, free_port()
        self.nodes = []

    def start(self, name, nodes):
        waits = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=5"
        options = [f"--nnodes={nodes}", "--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-id=test"]
        options += [f"--rdzv-endpoint=127.0.0.1:{self._port}", f"--rdzv-conf=is_host={name == 'a'},{waits}"]
        environment = {"TEST_NODE": name, "WAYPOST_RECOVERY_PATH": self._folder / f"tier-{name}"}
        node = Command(self._folder, "run", *options, faulty_job.__file__, self._folder, **environment)
        self.nodes.append(self._stack.enter_context(node))
        return node

    def cut_power(self, name, node, *, at_fault):
        self.nodes[0].reach(lambda: len(events(self._folder, "fault")) == at_fault)
        node.kill()
        until(lambda: not node.pids(), "the node to die")
        if (tier := self._folder / f"tier-{name}").exists():  # A node that is lost in its first resume has none.
            shutil.rmtree(tier)

    @property
    def output(self):
        return "\n---\n".join(node.output for node in self.nodes)


@pytest.fixture
def cluster(tmp_path):
    with ExitStack() as stack:
        yield Cluster(tmp_path, stack)


def test_a_job_ends_with_the_same_bits_after_losing_a_trainer_a_supervisor_and_a_node(tmp_path, cluster):
    draw = random.Random(SEED)
    faults = [
        {"do": "kill", "at": "save", "on": draw.choice("ab"), "step": draw.randint(11, 15)},
        {"do": "kill supervisor", "at": "resume", "on": draw.choice("ab")},
        {"do": "hang", "at": "save", "on": "b", "step": draw.randint(25, 29)},
        {"do": "hang", "at": "resume", "on": "b"},
    ]
    write_plan(tmp_path, steps=35, every=20, local=LOCAL, faults=faults)
    a, b = cluster.start("a", "2"), cluster.start("b", "2")
    expected = run_ranks(2, faulty_job.unbroken, 35)[0]
    cluster.cut_power("b", b, at_fault=3)
    cluster.cut_power("b", cluster.start("b", "2"), at_fault=4)
    replacement = cluster.start("b", "2")
    assert (a.wait(), replacement.wait()) == (0, 0), cluster.output
    assert a.pids() == replacement.pids() == []
    assert [(each["do"], each["at"]) for each in events(tmp_path, "fault")] == [(f["do"], f["at"]) for f in faults]
    assert [each["state"] for each in events(tmp_path, "end")] == [expected[35]] * 2
    assert events(tmp_path, "resumed")[-1]["step"] >= faults[2]["step"] - 2 > 20, "work since step 20 is not lost"
    assert cluster.output.count("was killed by SIGKILL") == 1
    assert "died. torchrun starts all ranks anew" in cluster.output
    causes = [each.cause.partition(",")[0] for each in waypost.tools.status(tmp_path / "run").failures]
    assert causes[:2] == ["was killed by SIGKILL", "lost its supervisor"] and len(causes) >= 3
    starts = events(tmp_path, "start")
    assert sorted(each["restarts"] for each in starts) == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert len({each["node"] for each in starts}) == 4, "a node keeps its name, and no other has it"


def test_an_elastic_job_shrinks_and_goes_on(tmp_path, cluster):
    write_plan(tmp_path, steps=30, every=10, local=LOCAL, first_size=2, faults=[{"do": "hang", "on": "b", "step": 18}])
    a, b = cluster.start("a", "1:2"), cluster.start("b", "1:2")
    expected = run_ranks(2, faulty_job.unbroken, 18)[0]
    cluster.cut_power("b", b, at_fault=1)
    assert a.wait() == 0, cluster.output
    assert a.pids() == []
    resumed = events(tmp_path, "resumed")[-1]
    assert resumed["step"] >= 16 and resumed["state"] == expected[resumed["step"]]
    last = waypost.checkpoints(tmp_path / "run")[-1]
    assert (last.step, last.world_size) == (30, 1)


def test_sigterm_takes_one_node_out_of_an_elastic_job_and_costs_no_step(tmp_path, cluster):
    write_plan(tmp_path, steps=150, every=1000, first_size=2, faults=[{"do": "terminate node", "on": "b", "step": 5}])
    a, b = cluster.start("a", "1:2"), cluster.start("b", "1:2")
    assert (b.wait(), a.wait()) == (75, 0), cluster.output
    stopped, last = waypost.checkpoints(tmp_path / "run")
    assert stopped.step == events(tmp_path, "resumed")[-1]["step"] >= 5 and stopped.world_size == 2
    assert (last.step, last.world_size) == (150, 1)
