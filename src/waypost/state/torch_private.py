"""Every use of a private part of torch. `tests/state/test_torch_private.py` notices when one moves.

Classes are looked up in modules that are already imported: where nobody imported the module, there is
no instance, and importing it would cost up to a second.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import torch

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
    return module._modules


def is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor._api"), "DTensor", ()))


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


def local_optimizer(optimizer: Any) -> torch.optim.Optimizer | None:
    """The optimizer over this rank's share of a `ZeroRedundancyOptimizer`; None for any other."""
    kind = _imported("torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer")
    if not isinstance(optimizer, kind):
        return None
    if optimizer._overlap_with_ddp:
        raise NotImplementedError("overlap_with_ddp=True keeps its state where torch gives no access to it")
    inner: torch.optim.Optimizer = optimizer.optim
    return inner


def takes_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """False for wrappers that pass for an optimizer without having run its `__init__`."""
    return "_optimizer_load_state_dict_pre_hooks" in vars(optimizer)


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a sparse tensor, coalesced or not."""
    return tensor._indices(), tensor._values()
