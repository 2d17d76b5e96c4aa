"""`waypost run` on hosts that have their own addresses, names, processes and memory."""

import os
import signal
import time

import faulty_job
import psutil
import pytest
import torch
from faulty_job import events, write_plan
from hosts import hosts
from ranks import run_ranks

import waypost
from waypost.cluster import channel
from waypost.recovery.tier.disk import Disk

STATIC = ["--master-addr=a", "--master-port=29500"]
C10D = ["--rdzv-backend=c10d", "--rdzv-endpoint=a:29400", "--rdzv-id=test"]


@pytest.fixture
def two(tmp_path):
    with hosts(tmp_path, "a", "b") as made:
        yield made


def start(two, folder, name, rendezvous):
    rank = [f"--node-rank={'ab'.index(name)}"] if rendezvous is STATIC else []
    return two.start(name, "run", "--nnodes=2", *rendezvous, *rank, faulty_job.__file__, folder)


def check_the_end(two, folder, commands, *, resumed_from):
    expected = run_ranks(2, faulty_job.unbroken, 20)[0]
    assert [command.wait() for command in commands] == [0, 0], two.output
    assert [each["state"] for each in events(folder, "end")] == [expected[20]] * 2
    assert events(folder, "resumed")[-1]["step"] >= resumed_from, two.output


def test_peers_find_each_other_though_a_hosts_own_name_is_loopback(tmp_path, two):
    write_plan(
        tmp_path,
        steps=20,
        every=100,
        local={"every": 1},
        faults=[{"do": "kill", "on": "b", "step": step} for step in (6, 12)],
    )
    check_the_end(two, tmp_path, [start(two, tmp_path, name, C10D) for name in "ab"], resumed_from=10)
    assert len(events(tmp_path, "fault")) == 2 and " from 127." not in two.output
    assert "b has had 2 of the last 2 failures" in two.output
    assert [(each.host, each.failures) for each in waypost.tools.status(tmp_path / "run").repeated_hosts] == [("b", 2)]


@pytest.mark.parametrize("rendezvous", [STATIC, C10D], ids=["static", "c10d"])
def test_the_survivor_waits_for_a_new_first_node_and_goes_on_from_its_replica(tmp_path, two, rendezvous):
    write_plan(tmp_path, steps=20, every=100, local={"every": 1}, faults=[{"do": "hang", "on": "a", "step": 12}])
    a, b = (start(two, tmp_path, name, rendezvous) for name in "ab")
    b.reach(lambda: events(tmp_path, "fault"))
    two.cut_power("a", a)
    b.reach(lambda: "Waiting for them" in b.output)
    check_the_end(two, tmp_path, [start(two, tmp_path, "a", rendezvous), b], resumed_from=10)
    assert [each.host for each in waypost.tools.status(tmp_path / "run").failures] == ["a"]


def check_a_partition(two, folder, *, at_least_s=0):
    """The partition lasts until both nodes have noticed it. The soak runs a long one."""
    write_plan(folder, steps=20, every=100, local={"every": 1}, faults=[{"do": "hang", "on": "b", "step": 12}])
    a, b = (start(two, folder, name, C10D) for name in "ab")
    a.reach(lambda: events(folder, "fault"))
    two.cut_off("b")
    time.sleep(at_least_s)
    a.reach(lambda: "has been silent" in a.output)
    b.reach(lambda: "Waiting for them" in b.output)
    assert len(events(folder, "start")) == 2 and "has been silent" in a.output, two.output
    two.connect("b")
    check_the_end(two, folder, [a, b], resumed_from=10)


def test_a_job_goes_on_when_a_partition_heals(tmp_path, two):
    check_a_partition(two, tmp_path)


def test_a_node_that_is_stopped_while_it_waits_for_the_others_saves_what_it_holds(tmp_path, two):
    write_plan(tmp_path, steps=20, every=100, pause=0.5, faults=[{"do": "hang", "on": "a", "step": 4}])
    a, b = (start(two, tmp_path, name, STATIC) for name in "ab")
    b.reach(lambda: events(tmp_path, "fault"))
    two.cut_power("a", a)
    b.reach(lambda: "Waiting for them" in b.output)
    time.sleep(3)  # Into its wait for the new store.
    psutil.Process(b.process.pid).children()[0].terminate()
    assert b.wait(60) == 128 + signal.SIGTERM, b.output
    (saved,) = waypost.checkpoints(tmp_path / "run")
    saved.verify()
    assert saved.step >= 2 and saved.world_size == 2 and len(events(tmp_path, "start")) == 2


def test_a_node_without_room_for_a_replica_keeps_its_own_checkpoints(tmp_path):
    def work(rank):
        channel.Channel.is_on_one_machine = False
        os.environ["WAYPOST_PEER_HOST"] = "127.0.0.1"
        for name, room in (("ample", 1 << 40), ("tight", 1 << 40 if rank else 10_000)):
            Disk.room_bytes, local = lambda _, room=room: room, waypost.Local(tmp_path / f"{name}{rank}", every=1)
            waypost.Checkpointer(tmp_path / name, {"x": torch.full((1000,), rank)}, local=local).maybe_save(1).wait()

    run_ranks(2, work)
    assert [len(list((tmp_path / name).rglob("*.safetensors"))) for name in ("ample1", "tight1")] == [2, 1]
