"""The last good checkpoint goes only for one that is known to be good."""

import math

import pytest
import torch
from command import steps_of
from kit import caught, flip, mlp, scripted
from ranks import run_ranks
from small_disk import on_a_small_disk
from torch.distributed.fsdp import fully_shard

import waypost
from waypost import Keep, Local


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, -math.nan])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_the_last_checkpoint_with_finite_weights_stays(run, caplog, dtype, value):
    model = mlp().to(dtype)
    model.register_buffer("mask", torch.full((2,), -math.inf))
    model[0].weight.data[0, :2] = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min], dtype=dtype)
    with waypost.Checkpointer(run, {"model": model}, every=2, keep=Keep(last=2)) as checkpointer:
        for step in checkpointer.steps(12):
            if step == 5:
                model[0].weight.data[3, 3] = value
    assert steps_of(run) == [4, 10, 12] and caplog.text.count("NaN or infinity after step 4") == 1


def test_it_goes_once_the_weights_are_finite_again(run):
    with waypost.Checkpointer(run, state := {"w": torch.ones(3)}, every=1, keep=Keep(last=1)) as checkpointer:
        for step in checkpointer.steps(4):
            state["w"].fill_(math.nan if step in (2, 3) else 1)
    assert steps_of(run) == [4]


@pytest.mark.parametrize("where", ["location", "both", "tier"])
def test_one_ranks_shard_is_enough(tmp_path, where):
    def work(rank):
        model, local = fully_shard(mlp()), None if where == "location" else Local(tmp_path / "tier", every=1)
        location = None if where == "tier" else tmp_path / "run"
        with waypost.Checkpointer(location, {"model": model}, every=1, keep=Keep(last=1), local=local) as checkpointer:
            for step in checkpointer.steps(5):
                if (step, rank) == (3, 1):
                    model[0].weight.to_local().detach().fill_(math.nan)

    run_ranks(2, work)
    assert steps_of(tmp_path / ("tier" if where == "tier" else "run")) == [2, 5]


@pytest.mark.parametrize("by", ["job", "command"])
def test_checkpoints_whose_save_did_not_look_are_read(run, by):
    for step in range(1, 5):
        waypost.save(run, state := {"w": torch.full((3,), 1.0 if step < 3 else math.nan)}, step=step)
    if by == "job":
        with waypost.Checkpointer(run, state, keep=Keep(last=1)) as checkpointer:
            list(checkpointer.steps(5))
    else:
        waypost.tools.prune(run, Keep(last=1))
    assert steps_of(run) == [2, 5 if by == "job" else 4]


def test_a_checkpoint_that_would_be_the_only_one_is_read_back_first(run, caplog):
    def spoil(operation, key):
        if operation == "create" and key == "step_00000002-a0001/checkpoint.json":
            flip(next(run.glob("step_00000002-*/*.safetensors")))

    with waypost.Checkpointer(scripted(run, spoil), state := {"w": torch.ones(9)}, keep=Keep(last=1)) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step)
    assert "Step 2 does not read back" in caplog.text and waypost.load(run, state).step == 1


def big():
    return {"w": torch.ones(1 << 18)}  # 1 MiB


@pytest.mark.parametrize("has_tier", [False, True])
def test_on_a_full_disk_keep_is_applied_and_the_save_tried_again(tmp_path, has_tier):
    run = tmp_path / "disk" / "run"

    def work():
        for step in (1, 2, 3):
            waypost.save(run, big(), step=step)
        local = Local(tmp_path / "tier") if has_tier else None
        with waypost.Checkpointer(run, big(), every=1, keep=Keep(last=3), local=local) as checkpointer:
            assert list(checkpointer.steps(6)) == [4, 5, 6]
        assert steps_of(run) == [4, 5, 6]

    on_a_small_disk(tmp_path / "disk", 4, work)


@pytest.mark.parametrize("keep", [None, Keep(last=1)], ids=str)
def test_a_full_disk_never_costs_the_only_checkpoint(tmp_path, keep):
    def work():
        with waypost.Checkpointer(run := tmp_path / "disk" / "run", big(), keep=keep) as checkpointer:
            checkpointer.save(1)
            kind, text = caught(lambda: checkpointer.save(2).wait())
        assert kind == "StorageError" and "No space" in text and "Step 1 is intact" in text
        (only,) = waypost.checkpoints(run)
        only.verify()

    on_a_small_disk(tmp_path / "disk", 2, work)


def test_all_ranks_try_again_when_one_finds_the_disk_full(run):
    def work(rank):
        refused = []

        def quota(operation, key):
            if operation == "write" and rank == 1 and len(list(run.glob("*/checkpoint.json"))) == 2:
                refused.append(key)
                raise waypost.StorageError("no space", is_full=True)

        with waypost.Checkpointer(scripted(run, quota), {"r": rank}, every=1, keep=Keep(last=2)) as checkpointer:
            list(checkpointer.steps(4))
        return len(refused)

    assert run_ranks(2, work) == [0, 2] and steps_of(run) == [3, 4]
