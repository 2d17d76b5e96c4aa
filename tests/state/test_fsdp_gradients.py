"""An FSDP2 job that is saved while its syncs are off goes on bit for bit, wherever this torch keeps the gradients."""

import gc

import pytest
import torch
import torch.distributed as dist
from kit import assert_same, caught, whole
from ranks import run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import waypost
from waypost.state import torch_fsdp

SYNC, ALL_REDUCE = "set_requires_gradient_sync", "set_requires_all_reduce"
PRECISIONS = {
    "float32": {},
    "bfloat16": {"param_dtype": torch.bfloat16},
    "bfloat16 reduced in float32": {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32},
    "float32 reduced in bfloat16": {"reduce_dtype": torch.bfloat16},
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.rare = nn.Linear(5, 8), nn.Linear(8, 5), nn.Linear(5, 5)
        self.unused, self.frozen = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(5), requires_grad=False)
        self.gain = nn.Parameter(torch.ones(5))

    def forward(self, x, *, rarely=True, twice=False):
        for _ in range(2 if twice else 0):  # Each of these adds its own term to the gain's gradient.
            x = checkpoint(lambda x: x.sin() * self.gain, x.requires_grad_(), use_reentrant=True)
        x = self.down(self.up(x * self.gain * self.frozen).relu())
        return self.rare(x) if rarely else x


def build(shape, precision="float32", *, parallel=False):
    torch.manual_seed(0)
    model, mesh = Model(), init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])
    if parallel:
        parallelize_module(model, mesh["b"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    options = {"mesh": mesh["a"] if parallel else mesh, "mp_policy": MixedPrecisionPolicy(**PRECISIONS[precision])}
    for module in (model.up, model.down, model.rare, model):
        fully_shard(module, **options)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.01, foreach=False)
    torch.manual_seed(1 + (mesh["a"].get_local_rank() if parallel else dist.get_rank()))
    return model, optimizer


def life(run, total, off, shape, *, precision="float32", parallel=False, rare_steps=range(99), twice=False, built=None):
    """An optimizer step follows every fourth batch."""
    model, optimizer = built or build(shape, precision, parallel=parallel)
    with waypost.Checkpointer(run, {"model": model, "optim": optimizer}) as checkpointer:
        for step in checkpointer.steps(total):
            getattr(model, off)(step % 4 == 0)
            model(torch.randn(6, 5), rarely=step in rare_steps, twice=twice).square().mean().backward()
            if step % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
    return whole(dict(model.state_dict()))


def check(folder, ranks, *arguments, stops=(2, 3, 4, 5), **options):
    def work(rank):
        unbroken = life(folder / "unbroken", 8, *arguments, **options)
        for stop in stops:
            life(folder / "broken", stop, *arguments, **options)
            stored = waypost.checkpoints(folder / "broken")[-1]._stored.record().entries
            assert any("/gradients/" in key for key in stored) == bool(stop % 4)
        assert_same(life(folder / "broken", 8, *arguments, **options), unbroken)

    run_ranks(ranks, work)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("off", "shape"), [(SYNC, (2,)), (ALL_REDUCE, (2, 1))], ids=["FSDP", "HSDP"])
def test_in_any_precision(tmp_path, off, shape, precision):
    check(tmp_path, 2, off, shape, precision=precision)


@pytest.mark.parametrize("off", [SYNC, ALL_REDUCE])
def test_with_both_shards_and_replicas(tmp_path, off):
    check(tmp_path, 4, off, (2, 2), precision="bfloat16 reduced in float32", stops=(2,))


def test_with_tensor_parallelism(tmp_path):
    check(tmp_path, 4, SYNC, (2, 2), parallel=True, stops=(2,))


@pytest.mark.parametrize("precision", ["float32", "bfloat16 reduced in float32"])
@pytest.mark.parametrize(("off", "shape"), [(SYNC, (2,)), (ALL_REDUCE, (2, 1))], ids=["FSDP", "HSDP"])
def test_of_a_block_that_is_not_used_again_before_the_sync(tmp_path, off, shape, precision):
    check(tmp_path, 2, off, shape, precision=precision, rare_steps=(1, 7), stops=(1, 2))


def test_where_one_backward_adds_several_terms(tmp_path):
    check(tmp_path, 2, SYNC, (2,), twice=True, stops=(2,))


@pytest.mark.parametrize("off", [SYNC, ALL_REDUCE])
def test_another_number_of_ranks_is_refused_only_a_partial_sum(run, off):
    run_ranks(2, lambda rank: life(run, 2, off, (2, 1)))
    outcomes = run_ranks(3, lambda rank: caught(life, run, 4, off, (3, 1)))
    if off == SYNC:
        assert [kind for kind, _ in outcomes] == [None] * 3
    else:
        assert all(kind == "MismatchError" and "resume on 2 ranks" in text for kind, text in outcomes)


@pytest.mark.parametrize("stop", [2, 4])
@pytest.mark.parametrize(("off", "shape"), [(SYNC, (2,)), (ALL_REDUCE, (2, 1))], ids=["FSDP", "HSDP"])
def test_into_a_model_that_holds_later_gradients_as_in_a_rollback(tmp_path, off, shape, stop):
    def work(rank):
        precision = "bfloat16 reduced in float32"
        unbroken = life(tmp_path / "unbroken", 8, off, shape, precision=precision)
        life(tmp_path / "broken", stop, off, shape, built=(built := build(shape, precision)))
        getattr(built[0], off)(False)
        built[0](torch.randn(6, 5)).sum().backward()
        assert_same(life(tmp_path / "broken", 8, off, shape, built=built), unbroken)

    run_ranks(2, work)


@pytest.mark.skipif(torch.__version__ < "2.15", reason="This torch needs no order.")
@pytest.mark.parametrize("has_unused", [False, True])
def test_a_partial_sum_that_an_older_torch_saved_without_its_order(tmp_path, has_unused):
    def work(rank):
        def go(name, total):
            model, optimizer = build((2, 1))
            model.unused.requires_grad_(has_unused)
            return life(tmp_path / name, total, ALL_REDUCE, (2, 1), built=(model, optimizer))

        unbroken, holders = go("unbroken", 4), torch_fsdp.holders
        torch_fsdp.holders = lambda module: (each for each in holders(module) if each.kind != "order")
        go("broken", 2)
        torch_fsdp.holders = holders
        if has_unused:
            assert "Resume with the torch that saved it" in caught(go, "broken", 4)[1]
        else:
            assert_same(go("broken", 4), unbroken)

    run_ranks(2, work)


@pytest.mark.parametrize("is_rollback", [False, True])
@pytest.mark.parametrize("stop", [1, 2])
def test_sharded_gradients_outlive_the_collection_of_a_loads_garbage(run, stop, is_rollback):
    def work(rank):
        def train(model, optimizer):
            with waypost.Checkpointer(run, {"model": model, "optim": optimizer}) as checkpointer:
                for step in checkpointer.steps(stop):
                    model(torch.randn(6, 5)).sum().backward()
                    if step == 2:
                        optimizer.step()
                        optimizer.zero_grad(set_to_none=False)
            gc.collect()
            return whole(model.gain.grad)

        saved = train(*(built := build((1,))))
        assert_same(train(*(built if is_rollback else build((1,)))), saved)

    run_ranks(1, work)
