"""A rank that is slow in its own work is named, though all ranks' steps take equally long."""

import json
import socket
import time

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard

import waypost
from waypost import events, tools
from waypost.cluster import waits
from waypost.parallel import Latch
from waypost.training.stragglers import Judge, Work


def job(rank, run, kind, slow, where, steps=45):
    def delay(here):
        if rank == slow and here == where:
            until = time.thread_time() + 0.03
            while where == "compute" and time.thread_time() < until:
                torch.ones(64, 64).square()
            time.sleep(0.04 * (where != "compute"))

    model, heard = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.Linear(256, 64)), []
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)
    elif kind == "fsdp":
        for each in (model[0], model[2], model):
            fully_shard(each)
    optimizer = torch.optim.AdamW(model.parameters())
    with waypost.Checkpointer(
        run, {"model": model, "optim": optimizer}, every=20, on_event=heard.append
    ) as checkpointer:
        for _ in checkpointer.steps(steps):
            time.sleep(0.005)
            delay("data")
            loss = model(torch.randn(32, 64)).square().mean()
            delay("compute")
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if kind == "pipeline":
                batch = [dist.P2POp(op, torch.ones(1), 1 - rank) for op in (dist.isend, dist.irecv)]
                for work in dist.batch_isend_irecv(batch):
                    work.wait()
            if kind == "by hand":
                dist.all_reduce(loss.detach())
            delay("end")
    return [(each.slow_rank, each.host) for each in heard if isinstance(each, events.StragglerFound)]


@pytest.mark.parametrize(
    ("ranks", "kind", "slow", "where"),
    [(3, "ddp", 2, "data"), (2, "fsdp", 0, "compute"), (3, "by hand", 1, "end"), (2, "pipeline", 1, "data")],
)
def test_a_slowed_rank_is_named_once(run, ranks, kind, slow, where):
    assert run_ranks(ranks, job, run, kind, slow, where, 60)[0] == [(slow, socket.gethostname())]
    (found,) = tools.status(run).stragglers
    assert found.rank == slow and found.own_seconds > found.others_seconds + 0.015


@pytest.mark.parametrize(("ranks", "kind"), [(3, "ddp"), (4, "fsdp")])
def test_no_rank_is_named_where_none_is_slowed(run, ranks, kind):
    assert run_ranks(ranks, job, run, kind, None, None, 80)[0] == [] and tools.status(run).stragglers == []


def test_slowness_must_last_and_is_named_again_after_a_recovery():
    judge, named = Judge([10, 11]), []
    for block, is_slow in enumerate("1111011111110000011111"):
        for rank in (0, 1):
            work = Work(block, block, 0.2 if rank and is_slow == "1" else 0.1, 0.2)
            named += [(each.step, each.slow_rank) for each in judge.hear(rank, "host", work)]
    assert named == [(9, 11), (21, 11)]


@pytest.mark.parametrize("recorder", [None, "nccl2", "nccl-lazy"], ids=["before torch 2.15", "nccl2", "nccl-lazy"])
def test_nccls_timings_are_taken_off_and_untimed_collectives_give_no_verdict(monkeypatch, recorder):
    """The recorder has kept the last half of a block of 4 s, in which the rank waited for 0.5 s."""
    (end := Latch()).set()
    monkeypatch.setattr(waits, "_DEVICE_LAG_S", 0)
    for duration, expected in (("250.0", 3.0), ("null", None)):
        entries = ",".join(f'{{"time_created_ns": {at}000000000, "duration_ms": {duration}}}' for at in (12, 13, 15))
        trace = f'{{"entries": [{entries}]}}'.encode()

        def dump(with_entries, only_active, backend=None, trace=trace):
            return trace if backend == recorder else b"{}"

        for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json"):
            monkeypatch.setattr(torch._C._distributed_c10d, name, dump, raising=False)
        monkeypatch.setattr(waits.time, "time_ns", iter([10 * 10**9, 14 * 10**9]).__next__)
        assert waits.DeviceWork().measure(end, bool) == expected


@pytest.mark.parametrize(
    "batch",
    [[(True, None), (True, None), (False, 1000.0)], [(True, 1000.0), (True, 1000.0)]],
    ids=["before torch 2.15", "later"],
)
def test_a_batch_of_sends_and_receives_is_one_wait(monkeypatch, batch):
    (end := Latch()).set()
    entries = [{"time_created_ns": 10 * 10**9, "is_p2p": is_p2p, "duration_ms": ms} for is_p2p, ms in batch]
    trace = json.dumps({"entries": entries}).encode()
    monkeypatch.setattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", lambda *_: trace, raising=False)
    monkeypatch.setattr(waits, "_DEVICE_LAG_S", 0)
    monkeypatch.setattr(waits.time, "time_ns", iter([10 * 10**9, 14 * 10**9]).__next__)
    assert waits.DeviceWork().measure(end, bool) == 3.0
