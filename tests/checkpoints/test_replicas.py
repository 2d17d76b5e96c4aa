"""Replicas that training should keep equal, and that are not."""

import socket

import pytest
import torch
import torch.distributed as dist
from kit import assert_same, caught, whole
from ranks import run_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import waypost
from waypost import events, tools
from waypost.recovery.tier.disk import Disk
from waypost.recovery.tier.handing_in import hand_in
from waypost.storage.locations import open_store


def network(width=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 2))


def flip_a_bit(parameter):
    local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
    local.detach().view(torch.int32).view(-1)[0] ^= 1 << 12


def train(run, model, *, state=None, flips=None, around=torch.enable_grad, steps=6, **options):
    """`flips` maps a step to the parameter that goes wrong in it, once. Returns what was heard of, and the weights."""
    optimizer, heard = torch.optim.SGD(model.parameters(), lr=0.1), []
    state = {**(state or {"model": model}), "optim": optimizer}
    with waypost.Checkpointer(run, state, **{"every": 2, "on_event": heard.append, **options}) as checkpointer:
        for step in checkpointer.steps(steps):
            batch = torch.randn(4, 4, generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))
            with around():
                model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step in (flips or {}):
                flip_a_bit(flips.pop(step))
    kinds = events.ReplicasDiffer | events.AlarmRaised | events.RolledBack
    return [each for each in heard if isinstance(each, kinds)], whole([each.data for each in model.parameters()])


@pytest.mark.parametrize(("width", "is_unwrapped"), [(8, True), (4 << 20, False)], ids=["small", "dealt out"])
def test_the_minority_is_named_once_and_keeps_its_own_weights(run, width, is_unwrapped):
    def work(rank):
        model = DistributedDataParallel(network())
        if not is_unwrapped:
            model.module.register_parameter("large", nn.Parameter(torch.ones(width * 5), requires_grad=False))
            model = DistributedDataParallel(model.module)
        flips = {3: model.module[2].weight if is_unwrapped else model.module.large} if rank == 1 else None
        return train(run, model, state={"model": model.module} if is_unwrapped else None, flips=flips)[0]

    key = "model/2.weight" if is_unwrapped else "model/large"
    for (found,) in run_ranks(3, work):
        assert (found.step, found.keys, found.ranks, found.hosts) == (4, [key], [1], [socket.gethostname()])
    (noted,) = tools.status(run).differing_replicas
    assert f"{key} differ: the minority is rank 1 on {socket.gethostname()}" in noted.description
    last = waypost.checkpoints(run)[-1]
    assert last.step == 6 and not torch.equal(last.read(key, rank=0), last.read(key, rank=1))


def test_hsdps_replicas_are_compared_shard_by_shard(run):
    def work(rank, replicas, odd):
        mesh = init_device_mesh("cpu", (replicas, 2), mesh_dim_names=("replicate", "shard"))
        model = fully_shard(network(), mesh=mesh)
        return train(run / str(replicas), model, flips={3: model[0].weight} if rank == odd else None)[0]

    for replicas, expected, said in ((3, [3], "the minority is rank 3"), (2, [1, 3], "no majority among ranks 1, 3")):
        (found,) = run_ranks(2 * replicas, work, replicas, 3)[0]
        assert (found.step, found.keys, found.ranks) == (4, ["model/0.weight"], expected) and said in found.description


@pytest.mark.parametrize(("step", "has_tier"), [(3, False), (8, False), (5, True)], ids=["midway", "last", "snapshots"])
def test_a_guard_rolls_back_to_where_they_were_equal(run, tmp_path, ram, step, has_tier):
    def work(rank):
        expected = train(tmp_path / "unbroken", DistributedDataParallel(network()), steps=8)[1]
        model, local = DistributedDataParallel(network()), waypost.Local(ram, every=1) if has_tier else None
        flips = {step: model.module[0].weight} if rank else None
        options = {"guard": waypost.Guard(), "local": local, "every": 4 if has_tier else 2}
        heard, weights = train(run, model, flips=flips, steps=8, **options)
        assert_same(weights, expected)
        return heard

    for found, alarm, back in run_ranks(2, work):
        assert found.description == alarm.cause and back.to_step == {3: 2, 8: 6, 5: 4}[step]
    assert [each.health for each in tools.list_checkpoints(run)] == ["ok"] * (2 if has_tier else 4)


def test_a_guard_that_stops_leaves_equal_replicas_to_resume_and_one_that_warns_costs_no_checkpoint(run):
    def work(rank):
        def start(name, **guard):
            model = DistributedDataParallel(network())
            return train(
                run / name, model, flips={3: model.module[0].bias} if rank else None, guard=waypost.Guard(**guard)
            )

        kind, text = caught(start, "stop", action="stop")
        assert kind == "SpikeError" and "model/0.bias" in text
        assert (len(start("off", replicas=False)[0]), len(start("warn", action="warn")[0])) == (1, 2)
        return [waypost.Checkpointer(run / name, {}, allow_extra="*").resume() for name in ("stop", "warn", "off")]

    assert run_ranks(2, work) == [[2, 6, 6]] * 2


def test_buffers_and_methods_that_differ_on_purpose_raise_no_alarm(run):
    def work(rank):
        def differs(name, model, **options):
            heard, weights = train(run / name, model, guard=waypost.Guard(), **options)
            assert heard == [], name
            dist.all_gather_object(each := [None] * 2, [each.tolist() for each in [*weights, *model.buffers()]])
            return each[0] != each[1]

        local_sgd, unsynced, compressed = (
            DistributedDataParallel(network(), broadcast_buffers=False) for _ in range(3)
        )
        own_group = [dist.new_group([each]) for each in range(2)][rank]
        hook_state = post_localSGD_hook.PostLocalSGDState(None, own_group, start_localSGD_iter=1)
        local_sgd.register_comm_hook(hook_state, post_localSGD_hook.post_localSGD_hook)
        compressed.register_comm_hook(None, default_hooks.fp16_compress_hook)
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(experts := network(), ["2.weight"])
        personal = DistributedDataParallel(network())
        return [
            differs("buffers", compressed),
            differs("post-local SGD", local_sgd),
            differs("local SGD", unsynced, around=unsynced.no_sync),
            differs("experts", DistributedDataParallel(experts)),
            differs("islands", DistributedDataParallel(network(), process_group=own_group)),
            differs("unwrapped", network()),
            differs(
                "marked",
                personal,
                state={"model": waypost.PerRank(personal)},
                flips={1: personal.module[0].bias} if rank else None,
            ),
        ]

    assert run_ranks(2, work) == [[True] * 7] * 2


def test_local_sgd_raises_no_alarm_at_the_first_save_after_a_resume(run):
    def work(rank, steps):
        model = DistributedDataParallel(network())
        options = {"state": {"model": model.module}, "around": model.no_sync, "guard": waypost.Guard(), "every": 1}
        return train(run, model, steps=steps, **options)[0]

    assert run_ranks(2, work, 2) == run_ranks(2, work, 4) == [[], []]


@pytest.mark.parametrize("has_tier", [False, True])
def test_where_they_differ_before_the_first_checkpoint_no_restart_goes_on_from_them_unasked(run, ram, has_tier):
    def work(rank):
        def start(location, flip_at=None, **options):
            model = DistributedDataParallel(network())
            flips = {flip_at: model.module[0].bias} if rank else None
            return train(location, model, flips=flips, every=4, **options)

        options = {"guard": waypost.Guard(), "local": waypost.Local(ram, every=1) if has_tier else None}
        assert caught(start, run, 1, **options)[0] == "SpikeError"
        kind, text = caught(start, run, **options)
        assert kind == "CorruptError" and "no healthy checkpoint" in text, text
        return len(start(run / "fork", init_from=waypost.Fork(text.split('"')[1]))[0])

    assert run_ranks(2, work) == [1, 1]
    assert tools.status(run).local_step is None or has_tier
    if has_tier:
        assert hand_in(Disk(str(ram), str(run)), open_store(run)) is None
