"""Where a private part of torch has moved, Waypost refuses by name, and only a job that relies on that part.

Each test changes torch for good, so it runs in processes of its own.
"""

import ast
import gc
import sys
import types
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from kit import assert_same, caught, mlp, whole
from ranks import run_alone, run_ranks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import waypost
from waypost.state import torch_ddp, torch_features, torch_fsdp, torch_fsdp1, torch_private

HAS_LAYOUT = torch.__version__ >= "2.15"


def rename(old, new=None):
    """In all of torch's Python code, classes and modules, as a new release would. torch itself goes on working."""
    new, count = new or f"{old}_moved", 0

    def rewritten(code):
        names = tuple(new if name == old else name for name in code.co_names)
        constants = tuple(
            rewritten(each) if type(each) is types.CodeType else new if type(each) is str and each == old else each
            for each in code.co_consts
        )
        return code.replace(co_names=names, co_consts=constants)

    for each in gc.get_objects():
        if type(each) is types.FunctionType and each.__globals__.get("__name__", "").startswith("torch."):
            if old in each.__code__.co_names or old in each.__code__.co_consts:
                each.__code__, count = rewritten(each.__code__), count + 1
        elif issubclass(type(each), type | types.ModuleType) and old in vars(each):
            home = each.__name__ if issubclass(type(each), types.ModuleType) else each.__module__
            if str(home).partition(".")[0] == "torch":
                with suppress(TypeError):  # A class that is written in C.
                    setattr(each, new, vars(each)[old])
                    delattr(each, old)
                    count += 1
    assert count, f"torch has no {old}"


def build(job):
    """A model, its optimizer, and what turns its syncs on or off."""
    model, sync = mlp(), lambda on: nullcontext()
    if job in ("FSDP", "HSDP", "FSDP with syncs"):
        shape = (dist.get_world_size(), 1) if job == "HSDP" else (dist.get_world_size(),)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])
        fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        if job != "FSDP with syncs":
            switch = model.set_requires_all_reduce if job == "HSDP" else model.set_requires_gradient_sync
            sync = lambda on: nullcontext(switch(on))  # noqa: E731
    elif job.startswith("DDP"):
        model = DistributedDataParallel(model, static_graph=job == "DDP with a static graph")
    elif job == "checkpointed":
        model[0] = checkpoint_wrapper(model[0])
    if job == "ZeRO":
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam), sync
    return model, torch.optim.Adam(model.parameters()), sync


def life(run, job, total, built=None):
    model, optimizer, sync = built or build(job)
    state = {"model": model, "optim": optimizer}
    if job == "chained":
        state["sched"] = torch.optim.lr_scheduler.ChainedScheduler([torch.optim.lr_scheduler.StepLR(optimizer, 1)])
    torch.manual_seed(1 + dist.get_rank())
    with waypost.Checkpointer(run, state) as checkpointer:
        for step in checkpointer.steps(total):
            with sync(step % 2 == 0):
                model(torch.randn(4, 5)).square().mean().backward()
            if step % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
    return whole(list(model.parameters()))


def assert_refusal(outcome, part):
    kind, text = outcome
    assert kind in ("UnsavableError", "RankError"), outcome
    assert all(each in text for each in (part, f"torch {torch.__version__}", "pip install 'torch==")), text


def assert_refused(folder, job, part, change, ranks):
    """At the save, and at the load, which leaves the model as it was. A job without the feature is still exact."""

    def work(rank):
        unbroken = life(folder / "plain unbroken", "plain", 4) if ranks == 1 else None
        life(folder / "earlier", job, 3)
        change()
        assert_refusal(caught(life, folder / "new", job, 3), part)
        assert waypost.checkpoints(folder / "new") == []
        built = build(job)
        before = whole(list(built[0].parameters()))
        assert_refusal(caught(life, folder / "earlier", job, 4, built), part)
        assert_same(whole(list(built[0].parameters())), before)
        if ranks == 1:
            life(folder / "plain", "plain", 3)
            assert_same(life(folder / "plain", "plain", 4), unbroken)

    run_ranks(ranks, work)


REFUSED = {
    "FSDP": "_get_fsdp_state fsdp_params sharded_param _unsharded_param init_unsharded_param to_unsharded _orig_size "
    + ("_post_backward_pending " if HAS_LAYOUT else "unsharded_accumulated_grad ")
    + ("_fsdp_param_groups" if torch.__version__ >= "2.13" else "_fsdp_param_group"),
    "HSDP": "_partial_reduce_output replicate_process_group" + " _partial_reduce_output_layout" * HAS_LAYOUT,
    "DDP": "reducer _comm_hooks _has_rebuilt_buckets _pre_forward _ddp_init_helper _push_all_rebuilt_params",
    "DDP with a static graph": "_static_graph_delay_allreduce_enqueued",
    "ZeRO": "_overlap_with_ddp",
    "chained": "_schedulers",
    "checkpointed": "_checkpoint_wrapped_module ActivationWrapper",
}


@pytest.mark.parametrize(("job", "part"), [(job, part) for job, parts in REFUSED.items() for part in parts.split()])
def test_a_renamed_part_is_refused_by_name(tmp_path, job, part):
    ranks = 3 if job.startswith("DDP") else 2 if job == "HSDP" else 1
    assert_refused(tmp_path, job, part, lambda: rename(part), ranks)


@pytest.mark.parametrize(
    ("job", "parts"),
    [
        ("plain", "_state_dict_hooks _state_dict_pre_hooks _named_members _save_to_state_dict _is_param"),
        ("plain", "_foreach_copy_ flatten_dense_tensors TensorGuards _optimizer_load_state_dict_pre_hooks"),
        ("FSDP with syncs", "init_unsharded_param _partial_reduce_output _is_param"),
        ("DDP", "_ddp_init_helper _has_rebuilt_buckets"),  # Between two ranks, the order of the buckets is no matter.
    ],
)
def test_a_part_that_the_job_can_do_without_costs_nothing(tmp_path, job, parts):
    def work(rank):
        unbroken = life(tmp_path / "unbroken", job, 6)
        life(tmp_path / "broken", job, 1)
        for part in parts.split():
            rename(part)
        life(tmp_path / "broken", job, 3)
        assert_same(life(tmp_path / "broken", job, 6), unbroken)

    run_ranks(2 if job == "DDP" else 1, work)


def test_a_hook_that_torch_keeps_under_another_name_still_runs(run):
    def work(rank):
        rename("_state_dict_hooks")
        (model := mlp()).register_state_dict_post_hook(lambda _, state, *__: state.update(more=torch.ones(1)))
        return waypost.save(run, {"model": model}).read("model/more")

    assert run_alone(work) == 1


def test_a_class_that_has_moved_to_another_module_is_refused(run):
    def work(rank):
        model = torch.compile(mlp(), backend="eager")
        type(model).__module__ = "torch._compiler.wrappers"
        del sys.modules["torch._dynamo.eval_frame"].OptimizedModule
        assert_refusal(caught(waypost.save, run, {"model": model}), "OptimizedModule")
        waypost.save(run, {"model": mlp()})
        assert_refusal(caught(waypost.load, run, {"model": model}), "OptimizedModule")

    run_alone(work)


@pytest.mark.parametrize("part", ["_local_tensor", "_spec", "DTensor"])
def test_a_dtensor_without_a_part_is_refused(run, part):
    def work(rank):
        sharded = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])
        waypost.save(run / "earlier", {"x": sharded})
        delattr(sys.modules["torch.distributed.tensor"] if part == "DTensor" else sharded, part)
        assert type(sharded) is DTensor
        assert_refusal(caught(waypost.save, run / "new", {"x": sharded}), part)
        assert_refusal(caught(waypost.load, run / "earlier", {"x": sharded}), part)

    run_ranks(1, work)


@pytest.mark.parametrize("part", ["_version", "_non_persistent_buffers_set"])
def test_a_part_that_every_model_needs_is_refused(run, part):
    def work(rank):
        waypost.save(run / "earlier", {"model": mlp()})
        setattr(torch.Tensor, part, property()) if part == "_version" else rename(part)
        assert_refusal(caught(waypost.save, run / "new", {"model": mlp()}), part)
        assert_refusal(caught(waypost.load, run / "earlier", {"model": mlp()}), part)

    run_alone(work)


@pytest.mark.parametrize("value", [torch.ones(1), {"weight": 3}], ids=["a gradient", "an account of the gradients"])
def test_something_new_that_fsdp_keeps_about_its_gradients_is_refused(run, value):
    def work(rank):
        built = build("FSDP")
        torch_fsdp.groups(built[0])[0]._deferred_grads = value
        assert_refusal(caught(life, run, "FSDP", 1, built), "_deferred_grads")

    run_ranks(1, work)


def test_fsdp_never_computes_with_a_stand_in_for_a_parameter(run):
    def work(rank):
        life(run, "FSDP", 1)
        built = build("FSDP")
        kind = type(torch_fsdp.groups(built[0])[0].fsdp_params[0])
        rename("init_unsharded_param")
        kind.init_unsharded_param = kind.init_unsharded_param_moved  # It is kept, but FSDP2 calls the other.
        assert_refusal(caught(life, run, "FSDP", 2, built), "no longer calls FSDPParam.init_unsharded_param")

    run_ranks(1, work)


def test_every_private_name_that_is_used_is_a_features_part_or_has_a_way_round():
    declared = [each for each in vars(torch_features).values() if isinstance(each, torch_features.Feature)]
    text = Path(torch_features.__file__).read_text(encoding="utf-8")
    parts = {name for each in declared for part in each.parts for name in part.split(".")}
    later = {"_partial_reduce_output_layout", "_post_backward_pending", "_unsharded_dtensor_spec"}
    assert all(name in text for name in later)
    checked_in_place = {"_fsdp_param_groups", "_fsdp_param_group", "_unsharded_param"}
    checked_in_place |= {"_lazy_init_ran"}  # Without it, a hook's stored settings win over the script's.
    checked_in_place |= {*torch_fsdp1._HOOKS, "_flat_param", "_fsdp_flattened"}
    checked_in_place |= {"_local_shard", "_saved_grad_shard", "_metadata"}  # These are there only at times.
    speed_ups = {"_C", "_dynamo", "_nn", "_foreach_copy_", "_is_param", *torch_private._QUICK_STATE}
    speed_ups |= {"_load_state_dict_post_hooks"}
    used = set()
    for module in (torch_private, torch_ddp, torch_fsdp, torch_fsdp1):
        for node in ast.walk(ast.parse(Path(module.__file__).read_text(encoding="utf-8"))):
            name = getattr(node, "attr", node.value if isinstance(node, ast.Constant) else None)
            is_own = getattr(getattr(node, "value", None), "id", None) == "self"
            if (
                not is_own
                and isinstance(name, str)
                and name.isidentifier()
                and name[:1] == "_"
                and name[1:2] not in ("_", "")
            ):
                used.add(name)
    assert len(used) > 30 and used - parts - later - checked_in_place - speed_ups == set()
