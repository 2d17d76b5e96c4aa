"""Every use of a private part of torch. `tests/state/test_torch_private.py` notices when one moves.

Classes are looked up in modules that are already imported: where nobody imported the module, there is
no instance, and importing it would cost up to a second.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from itertools import repeat
from operator import attrgetter, itemgetter
from typing import Any

import torch

from waypost.format import containers

_MAX_LEVELS = 32
_STATE_METHODS = (
    *("state_dict", "_save_to_state_dict"),  # Libraries also put these on single instances.
    *("get_extra_state", "named_modules", "named_parameters", "_named_members"),
)
_UNPLACED = type("Unplaced", (), {"placements": ()})()
_WRAPPERS = (
    ("torch.nn.parallel.distributed", "DistributedDataParallel", "module"),
    ("torch.nn.parallel.data_parallel", "DataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
    (
        "torch.distributed.fsdp.fully_sharded_data_parallel",
        "FullyShardedDataParallel",
        "_fsdp_wrapped_module",
    ),
)


def _imported(module: str, name: str) -> Any:
    """The class, or an empty tuple, of which nothing is an instance."""
    return getattr(sys.modules.get(module), name, ())


def wrapper_types() -> list[tuple[type, str]]:
    """Modules that only wrap another, each with the name of that child."""
    return [(kind, child) for module, name, child in _WRAPPERS if (kind := _imported(module, name))]


def children(module: torch.nn.Module) -> dict[str, Any]:
    held = module._modules
    return held if isinstance(held, dict) else dict(held.items())  # TorchScript's is no dict.


def module_tree(root: torch.nn.Module) -> list[torch.nn.Module] | None:
    """`root` and the modules in it, level by level, if its `state_dict()` is just their parameters and buffers.

    FSDP2's hooks, which put the sharded parameters in place, are run.
    """
    modules, level = [], [root]
    for _ in range(_MAX_LEVELS):
        own, kinds = list(map(vars, level)), set(map(type, level))
        if (
            any(issubclass(kind, torch.jit.ScriptModule) for kind in kinds)
            or not all(map(dict.__contains__, own, repeat("_modules")))
            or any(
                getattr(kind, name) is not getattr(torch.nn.Module, name) for kind in kinds for name in _STATE_METHODS
            )
            or any(any(map(dict.get, own, repeat(name))) for name in _STATE_METHODS[:2])
            or any(map(dict.get, own, repeat("_state_dict_hooks")))
        ):
            return None
        for hooks in filter(None, map(dict.get, own, repeat("_state_dict_pre_hooks"))):
            for hook in hooks.values():
                if getattr(hook, "__module__", None) != "torch.distributed.fsdp._fully_shard._fsdp_param_group":
                    return None
                hook()
        modules += level
        level = [each for each in containers.values_in(list(map(itemgetter("_modules"), own))) if each is not None]
        if not level:
            return modules
    return None


def members_of(modules: Sequence[torch.nn.Module], kind: str) -> list[Any]:
    """Each module's own "modules", "parameters" or "buffers", as a dict; or its "non_persistent_buffers_set"."""
    return list(map(itemgetter(f"_{kind}"), map(vars, modules)))


def dtensor_type() -> Any:
    return _imported("torch.distributed.tensor._api", "DTensor")


def is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor._api"), "DTensor", ()))


def local_tensors(tensors: Sequence[Any]) -> list[Any]:
    """What each DTensor wraps, even if that is yet to arrive; and any other tensor as it is."""
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def placings(tensors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Equal at two times only if each DTensor lies as it did. It keeps no mesh alive."""
    specs = list(map(getattr, tensors, repeat("_spec"), repeat(_UNPLACED)))
    return list(map(weakref.ref, specs)), list(map(attrgetter("placements"), specs))


def marked_as_parameters(tensors: Sequence[Any]) -> list[bool]:
    """How a DTensor passes for an `nn.Parameter`."""
    return list(map(getattr, tensors, repeat("_is_param"), repeat(False)))


def layout_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tells in one call whether as many others have the same types, devices, dtypes, shapes, strides and flags.

    It holds none of them. Where torch has no such thing, it always says no.
    """
    try:
        guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    except (AttributeError, TypeError):
        return lambda *_: False
    check: Callable[..., bool] = guards.check
    return check


def local_tensor(dtensor: Any) -> torch.Tensor:
    """The rank's own part. `to_local()` goes through autograd, which costs more than copying a small one."""
    local: Any = dtensor._local_tensor
    if type(local) is not torch.Tensor and isinstance(
        local, _imported("torch.distributed._functional_collectives", "AsyncCollectiveTensor")
    ):
        local = local.wait()
    return local  # type: ignore[no-any-return]


def dtensor_kind(dtensor: Any) -> tuple[Hashable, tuple[Any, ...]]:
    """Two parts that are equal for DTensors of one shape and placement: one quick to hash, and one to compare."""
    spec = dtensor._spec
    return (id(spec.mesh), spec.tensor_meta.shape), (spec.placements, getattr(spec, "shard_order", None))


def dtensor_spec(dtensor: Any) -> tuple[Any, tuple[Any, ...], Any]:
    """The mesh, the placements, and the order in which they apply if that is on record."""
    spec = dtensor._spec
    return spec.mesh, spec.placements, getattr(spec, "shard_order", None)


def cuts_of(placements: Sequence[Any], order: Any) -> list[tuple[int, int, int]] | None:
    """(mesh dimension, tensor dimension, split factor) in order of application; None if not just boxes."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    cuts = []
    for mesh_dim, placement in enumerate(placements):
        if type(placement) is _StridedShard:
            cuts.append((mesh_dim, placement.dim, int(placement.split_factor)))
        elif type(placement) is Shard:
            cuts.append((mesh_dim, placement.dim, 1))
        elif type(placement) is not Replicate:
            return None
    if order and all(factor == 1 for _, _, factor in cuts):
        turn = {mesh_dim: index for entry in order for index, mesh_dim in enumerate(entry.mesh_dims)}
        cuts.sort(key=lambda cut: turn.get(cut[0], 0))
    return cuts


@cache
def strides_unevenly_as_assumed() -> bool:
    """Whether a strided shard is cut in two stages. torch 2.9 cuts it in one, which differs for uneven sizes."""
    from torch.distributed.tensor.placement_types import _StridedShard

    parts, _ = _StridedShard(0, split_factor=2)._split_tensor(torch.arange(5, device="cpu"), 2, with_padding=False)
    return parts[0].tolist() == [0, 1, 3]


def dtensor_like(local: torch.Tensor, like: Any, stride: tuple[int, ...]) -> torch.Tensor:
    """A DTensor that holds `local` and is placed exactly as `like`, without any communication."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    mesh, placements, order = dtensor_spec(like)
    ordering = {} if order is None else {"shard_order": order}
    spec = DTensorSpec(mesh, placements, TensorMeta(like.shape, stride, local.dtype), **ordering)
    make: Any = DTensor
    return make(local, spec, requires_grad=False)  # type: ignore[no-any-return]


def inner_tensors(tensor: Any) -> tuple[dict[str, torch.Tensor], Any] | None:
    """What a tensor subclass is made of, by name, and its context; None if it does not say."""
    if not (hasattr(tensor, "__tensor_flatten__") and hasattr(tensor, "__tensor_unflatten__")):
        return None
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def storage_id(tensor: torch.Tensor) -> int:
    """Tells apart the storages of empty tensors, which have no address."""
    return int(tensor.untyped_storage()._cdata)


def changes(tensor: torch.Tensor) -> int | None:
    """How often the tensor or a view of it has been changed in place; None if torch does not count."""
    try:
        return tensor._version
    except RuntimeError:
        return None


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """One call, so that a thousand small tensors do not cost a thousand trips through Python."""
    if targets:
        torch._foreach_copy_(targets, sources)


@torch.inference_mode()
def joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The elements of tensors of one dtype, end to end."""
    return torch._C._nn.flatten_dense_tensors(tensors)


def is_zero(optimizer: Any) -> bool:
    return isinstance(
        optimizer, _imported("torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer")
    )


def local_optimizer(optimizer: Any) -> torch.optim.Optimizer | None:
    """The optimizer over this rank's share of a `ZeroRedundancyOptimizer`; None for any other."""
    if not is_zero(optimizer):
        return None
    if optimizer._overlap_with_ddp:
        raise NotImplementedError("overlap_with_ddp=True keeps its state where torch gives no access to it")
    inner: torch.optim.Optimizer = optimizer.optim
    return inner


def takes_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """False for wrappers that pass for an optimizer without having run its `__init__`."""
    return "_optimizer_load_state_dict_pre_hooks" in getattr(optimizer, "__dict__", ())


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a sparse tensor, coalesced or not."""
    return tensor._indices(), tensor._values()


def unsaved_buffers(module: torch.nn.Module) -> set[str]:
    """The names of the module's own buffers that `state_dict()` leaves out."""
    return module._non_persistent_buffers_set


def adapts_to_loads(module: torch.nn.Module) -> bool:
    """Whether the module has load hooks that may resize or make its tensors. Of torch's own, only quantization's do."""
    kind = type(module)
    hooks = [getattr(each, "hook", each) for each in module._load_state_dict_pre_hooks.values()]
    homes = [
        getattr(each, "__module__", None) or "" for each in (kind._load_from_state_dict, kind.load_state_dict, *hooks)
    ]
    return any(not home.startswith("torch.") or home.startswith("torch.ao.") for home in homes)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def fsdp_type() -> Any:
    return _imported("torch.distributed.fsdp._fully_shard._fully_shard", "FSDPModule")


def fsdp_groups(module: Any) -> list[Any]:
    """The groups of parameters that FSDP2 reduces together for this very module, which is a `fsdp_type`."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def fsdp_replicated(module: Any) -> Iterator[tuple[Any, list[torch.Tensor]]]:
    """Under HSDP: the process group among which this very module's shards are replicated, and those parameters."""
    for group in fsdp_groups(module):
        if (replicas := getattr(group.mesh_info, "replicate_process_group", None)) is not None:
            yield replicas, [held.sharded_param for held in group.fsdp_params]


def unreduced_gradients(group: Any) -> Iterator[tuple[str, torch.Tensor, Any, Callable[[Any], None]]]:
    """What FSDP2 accumulates while its syncs are off: a kind, the parameter to file it under, it, and its setter."""

    def put(held: Any, gradient: Any) -> None:
        held.unsharded_accumulated_grad = gradient
        if hasattr(held, "_unsharded_param"):
            held._unsharded_param.grad = None

    for held in group.fsdp_params:
        gradient = held.unsharded_accumulated_grad
        if gradient is None and hasattr(held, "_unsharded_param"):
            gradient = held._unsharded_param.grad
        yield "unreduced", held.sharded_param, gradient, partial(put, held)
    for first in group.fsdp_params[:1]:
        yield (
            "partial",
            first.sharded_param,
            group._partial_reduce_output,
            partial(setattr, group, "_partial_reduce_output"),
        )


def ddp_order(ddp: Any) -> list[int] | None:
    """The order of the reducer's parameters in its buckets, from DDP's second step on; None before a backward."""
    ddp.logger.set_runtime_stats_and_log()  # As its next forward would.
    known = ddp._get_ddp_logging_data()
    text = known.get("rebuilt_per_bucket_param_indices") or known.get("prev_iteration_grad_ready_order_indices")
    return [int(index) for index in text.replace(",", " ").split()] if text else None


def ddp_has_stepped(ddp: Any) -> bool:
    """For a static graph."""
    return bool(ddp._static_graph_delay_allreduce_enqueued)


def ddp_has_regrouped(ddp: Any) -> bool:
    return bool(ddp._has_rebuilt_buckets)


def reorder_ddp(ddp: Any, order: Sequence[int] | None) -> None:
    """Give DDP a new reducer, whose next forward fills its buckets in `order`. No hook runs, and no rank is asked.

    With `gradient_as_bucket_view`, the gradients that there are become views of its buckets.
    """
    parameters, are_sparse = ddp._build_params_for_reducer()
    if order is not None:
        if sorted(order) != list(range(len(parameters))):
            return
        parameters, are_sparse = ([each[index] for index in order] for each in (parameters, are_sparse))
    hook_name, hooks, ddp._comm_hooks = ddp._get_ddp_logging_data().get("comm_hook", ""), ddp._comm_hooks, []
    ddp.reducer._remove_autograd_hooks()
    ddp._ddp_init_helper(parameters, are_sparse, ddp._build_debug_param_to_name_mapping(parameters), ddp.static_graph)
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
    if hook_name.startswith("BuiltinCommHookType."):
        ddp._register_builtin_comm_hook(attrgetter(hook_name)(torch.distributed))
    if order is not None:
        ddp.reducer._push_all_rebuilt_params()


def ddp_parameters(ddp: Any) -> list[torch.Tensor]:
    return list(ddp._build_params_for_reducer()[0])


def ddp_managed(ddp: Any) -> list[torch.Tensor]:
    """All of its module's parameters but those that it was told to ignore."""
    return list(ddp._module_parameters)


def ddp_hooks(ddp: Any) -> list[Any]:
    """The communication hooks that were registered from Python."""
    return [hook for hook, _ in ddp._comm_hooks]


def around_next_forward(ddp: Any, before: Callable[[], None], after: Callable[[], None]) -> None:
    """Around the preparations of DDP's next forward with gradients, which is where it regroups its buckets."""

    def pre_forward(*inputs: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return type(ddp)._pre_forward(ddp, *inputs, **options)
        del ddp._pre_forward
        before()
        prepared = type(ddp)._pre_forward(ddp, *inputs, **options)
        after()
        return prepared

    ddp._pre_forward = torch.compiler.disable(pre_forward)


def describe_dtensor(dtensor: Any) -> dict[str, Any]:
    """As plain data, what `described_dtensor` needs besides the local tensor."""
    placements = [getattr(each, "reduce_op", None) or getattr(each, "dim", None) for each in dtensor.placements]
    return {"mesh": dtensor.device_mesh.mesh_dim_names, "placements": placements, "stride": tuple(dtensor.stride())}


def described_dtensor(local: torch.Tensor, parameter: Any, described: dict[str, Any]) -> torch.Tensor:
    """A DTensor of the parameter's shape, on its mesh or a part of that."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    kinds: dict[type, Any] = {str: Partial, int: Shard}
    placements = [Replicate() if each is None else kinds[type(each)](each) for each in described["placements"]]
    mesh = (
        parameter.device_mesh
        if parameter.device_mesh.ndim == len(placements)
        else parameter.device_mesh[described["mesh"]]
    )
    return DTensor.from_local(local, mesh, placements, shape=parameter.shape, stride=described["stride"])
