"""The private parts of torch's tensors, modules and optimizers. Those of DDP and FSDP2 have files of their own.

A part that exactness depends on is listed in `torch_features`. A part that only saves time has a public way round.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from itertools import repeat
from operator import attrgetter, itemgetter
from types import SimpleNamespace
from typing import Any

import torch

from waypost.format import containers
from waypost.state import torch_features as features

_MAX_LEVELS = 32
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_STATE_METHODS = (
    *("state_dict", "_save_to_state_dict"),  # Libraries also put these on single instances.
    *("get_extra_state", "named_modules", "named_parameters", "_named_members"),
)
_QUICK_STATE = ("_parameters", "_buffers", "_state_dict_hooks", "_state_dict_pre_hooks", *_STATE_METHODS)
_QUICK_LOAD = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks", "load_state_dict", "_load_from_state_dict")
_FSDP2 = "torch.distributed.fsdp._fully_shard."
_UNPLACED = type("Unplaced", (), {"placements": ()})()


def wrapped_child(module: torch.nn.Module) -> str | None:
    """If the module only wraps another, the name of that child."""
    for wrapper in features.WRAPPERS:
        if wrapper.covers(type(module)):
            if wrapper.parts[0] not in children(module):
                raise wrapper.refusal(f"{wrapper.class_name}.{wrapper.parts[0]}")
            return wrapper.parts[0]
    return None


def require_modules() -> None:
    features.MODULES.require(torch.nn.Module())


def children(module: torch.nn.Module) -> dict[str, Any]:
    held = module._modules
    return held if isinstance(held, dict) else dict(held.items())  # TorchScript's is no dict.


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return {name: each for name, each in module._parameters.items() if each is not None}


def own_state(module: torch.nn.Module, prefix: str) -> dict[str, torch.Tensor]:
    """Its own parameters and buffers, as torch puts them into a `state_dict()`."""
    unsaved, held = module._non_persistent_buffers_set, (*module._parameters.items(), *module._buffers.items())
    return {prefix + name: each for name, each in held if each is not None and name not in unsaved}


def named_modules(root: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Each once. Torch passes arguments to a child's method, which a subclass may not take."""
    try:
        return list(root.named_modules())
    except TypeError:
        first: dict[int, tuple[str, torch.nn.Module]] = {}
        return [pair for pair in _paths(root, "") if first.setdefault(id(pair[1]), pair) is pair]


def named_parameters(root: torch.nn.Module) -> list[tuple[str, torch.nn.Parameter]]:
    """A tied one under each of its names. A subclass may keep only part of torch's arguments, as torchrl's do."""
    try:
        return list(root.named_parameters(remove_duplicate=False))
    except TypeError:
        own = ((path, own_parameters(module)) for path, module in _paths(root, ""))
        return [(f"{path}.{name}" if path else name, each) for path, named in own for name, each in named.items()]


def _paths(module: torch.nn.Module, path: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, torch.nn.Module]]:
    yield path, module
    above = (*above, id(module))
    for name, child in children(module).items():
        if child is not None and id(child) not in above:
            yield from _paths(child, f"{path}.{name}" if path else name, above)


def module_tree(root: torch.nn.Module) -> list[torch.nn.Module] | None:
    """`root` and the modules in it, level by level, if its `state_dict()` is just their parameters and buffers.

    FSDP2's hooks, which put the sharded parameters in place, are run.
    """
    if not all(map(hasattr, repeat(torch.nn.Module()), _QUICK_STATE)):
        return None
    modules, level = [], [root]
    for _ in range(_MAX_LEVELS):
        own, kinds = list(map(vars, level)), set(map(type, level))
        if (
            any(map(features.SCRIPT_MODULE.covers, kinds))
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
                if getattr(hook, "__module__", None) != f"{_FSDP2}_fsdp_param_group":
                    return None
                hook()
        modules += level
        level = [each for each in containers.values_in(list(map(itemgetter("_modules"), own))) if each is not None]
        if not level:
            return modules
    return None


def hooks_of_a_plain_load(root: torch.nn.Module) -> list[Callable[[], object]] | None:
    """If `load_state_dict()` only copies into parameters and buffers: FSDP2's hooks, which it would call after that."""
    modules, plain = module_tree(root), torch.nn.Module
    if modules is None or not all(map(hasattr, repeat(plain()), _QUICK_LOAD)):
        return None
    # That of BatchNorm only adds a count, where the state has none.
    copying = plain._load_from_state_dict, torch.nn.BatchNorm1d._load_from_state_dict
    own, kinds = list(map(vars, modules)), set[Any](map(type, modules))
    before, after = (containers.values_in(map(dict.get, own, repeat(name))) for name in _QUICK_LOAD[:2])
    homes = {getattr(getattr(hook, "hook", hook), "__module__", None) or "" for hook in before + after}
    if (
        type(root).load_state_dict is not plain.load_state_dict
        or adapts_to_loads(plain())  # A library has patched torch's class.
        or any(
            kind._load_from_state_dict not in copying or kind.set_extra_state is not plain.set_extra_state
            for kind in kinds
        )
        or any(any(map(dict.get, own, repeat(name))) for name in _QUICK_LOAD[2:])
        or not all(home.startswith(_FSDP2) for home in homes)
    ):
        return None
    keys = SimpleNamespace(missing_keys=[], unexpected_keys=[])
    return (
        [partial(hook, each, keys) for each in modules for hook in each._load_state_dict_post_hooks.values()]
        if after
        else []
    )


def members_of(modules: Sequence[torch.nn.Module], kind: str) -> list[Any]:
    """Each module's own "modules", "parameters" or "buffers", as a dict; or its "non_persistent_buffers_set"."""
    return list(map(itemgetter(f"_{kind}"), map(vars, modules)))


def dtensor_type() -> Any:
    return features.DTENSOR.find()


def is_dtensor(value: Any) -> bool:
    return (kind := type(value)) not in _PLAIN and isinstance(value, torch.Tensor) and features.DTENSOR.covers(kind)


def local_tensors(tensors: Sequence[Any]) -> list[Any]:
    """What each DTensor wraps, even if that is yet to arrive; and any other tensor as it is.

    If the part has moved, a DTensor stays a DTensor, and `local_tensor` refuses it.
    """
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def placings(tensors: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Equal at two times only if each DTensor lies as it did. It keeps no mesh alive."""
    specs = list(map(getattr, tensors, repeat("_spec"), repeat(_UNPLACED)))
    return list(map(weakref.ref, specs)), list(map(attrgetter("placements"), specs))


def marked_as_parameters(tensors: Sequence[Any]) -> list[bool]:
    """How a DTensor passes for an `nn.Parameter`."""
    if not _has_parameter_mark():
        return list(map(isinstance, tensors, repeat(torch.nn.Parameter)))
    return list(map(getattr, tensors, repeat("_is_param"), repeat(False)))


@cache
def _has_parameter_mark() -> bool:
    probe: Any = torch.empty(0, device="cpu")
    probe._is_param = True
    return isinstance(probe, torch.nn.Parameter)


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
    try:
        local: Any = dtensor._local_tensor
    except AttributeError:
        features.DTENSOR.require(dtensor)
        raise
    if type(local) is not torch.Tensor and features.AWAITED_TENSOR.covers(type(local)):
        features.AWAITED_TENSOR.require(local)
        local = local.wait()
    return local  # type: ignore[no-any-return]


def dtensor_kind(dtensor: Any) -> tuple[Hashable, tuple[Any, ...]]:
    """Two parts that are equal for DTensors of one shape and placement: one quick to hash, and one to compare."""
    try:
        spec = dtensor._spec
        return (id(spec.mesh), spec.tensor_meta.shape), (spec.placements, getattr(spec, "shard_order", None))
    except AttributeError:
        features.DTENSOR.require(dtensor)
        raise


def dtensor_spec(dtensor: Any) -> tuple[Any, tuple[Any, ...], Any]:
    """The mesh, the placements, and the order in which they apply if that is on record."""
    features.DTENSOR.require(dtensor)
    spec = dtensor._spec
    return spec.mesh, spec.placements, getattr(spec, "shard_order", None)


def cuts_of(placements: Sequence[Any], order: Any) -> list[tuple[int, int, int]] | None:
    """(mesh dimension, tensor dimension, split factor) in order of application; None if not just boxes."""
    from torch.distributed.tensor import Replicate, Shard

    cuts = []
    for mesh_dim, placement in enumerate(placements):
        if type(placement) is Shard:
            cuts.append((mesh_dim, placement.dim, 1))
        elif type(placement) is not Replicate:
            if placement.is_partial() or not features.STRIDED_SHARD.covers(type(placement)):
                return None
            features.STRIDED_SHARD.require(placement)
            cuts.append((mesh_dim, placement.dim, int(placement.split_factor)))
    if order and all(factor == 1 for _, _, factor in cuts):
        turn = {mesh_dim: index for entry in order for index, mesh_dim in enumerate(entry.mesh_dims)}
        cuts.sort(key=lambda cut: turn.get(cut[0], 0))
    return cuts


@cache
def strides_unevenly_as_assumed() -> bool:
    """Whether a strided shard is cut in two stages. torch 2.9 cuts it in one, which differs for uneven sizes."""
    strided = features.STRIDED_SHARD.find()(0, split_factor=2)
    parts, _ = strided._split_tensor(torch.arange(5, device="cpu"), 2, with_padding=False)
    return bool(parts[0].tolist() == [0, 1, 3])


def dtensor_like(local: torch.Tensor, like: Any, stride: tuple[int, ...]) -> torch.Tensor:
    """A DTensor that holds `local` and is placed exactly as `like`, without any communication."""
    mesh, placements, order = dtensor_spec(like)
    ordering = {} if order is None else {"shard_order": order}
    meta = type(like._spec.tensor_meta)(like.shape, stride, local.dtype)
    spec = type(like._spec)(mesh, placements, meta, **ordering)
    return dtensor_type()(local, spec, requires_grad=False)  # type: ignore[no-any-return]


def inner_tensors(tensor: Any) -> tuple[dict[str, torch.Tensor], Any] | None:
    """What a tensor subclass is made of, by name, and its context; None if it does not say."""
    if not (hasattr(tensor, "__tensor_flatten__") and hasattr(tensor, "__tensor_unflatten__")):
        return None
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def storage_id(tensor: torch.Tensor) -> int:
    """Tells apart the storages of empty tensors, which have no address."""
    features.EMPTY_TENSORS.require(storage := tensor.untyped_storage())
    return int(storage._cdata)


def require_tensors() -> None:
    with torch.inference_mode(False):  # Its tensors count no changes.
        features.TENSORS.require(torch.empty(0, device="cpu"))


def changes(tensor: torch.Tensor) -> int | None:
    """How often the tensor or a view of it has been changed in place; None if torch does not count."""
    try:
        return tensor._version
    except AttributeError:
        require_tensors()
        raise
    except RuntimeError:
        return None


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """One call, so that a thousand small tensors do not cost a thousand trips through Python."""
    if not hasattr(torch, "_foreach_copy_"):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
    elif targets:
        torch._foreach_copy_(targets, sources)


@torch.inference_mode()
def joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The elements of tensors of one dtype, end to end."""
    try:
        return torch._C._nn.flatten_dense_tensors(tensors)
    except AttributeError:
        return torch.cat([tensor.reshape(-1) for tensor in tensors])


def is_zero(optimizer: Any) -> bool:
    return features.ZERO.covers(optimizer.__class__)


def local_optimizer(optimizer: Any) -> torch.optim.Optimizer | None:
    """The optimizer over this rank's share of a `ZeroRedundancyOptimizer`; None for any other."""
    if not is_zero(optimizer):
        return None
    features.ZERO.require(optimizer)
    if optimizer._overlap_with_ddp:
        raise NotImplementedError("overlap_with_ddp=True keeps its state where torch gives no access to it")
    features.ZERO_SHARE.require(optimizer)
    inner: torch.optim.Optimizer = optimizer.optim
    return inner


def takes_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """False for wrappers that pass for an optimizer without having run its `__init__`."""
    bare = object.__new__(torch.optim.Optimizer)  # With its attributes, but none that it forwards to another.
    vars(bare).update(getattr(optimizer, "__dict__", {}))
    try:
        bare.register_load_state_dict_pre_hook(lambda *_: None).remove()
    except AttributeError:
        return False
    return True


def chained_schedulers(scheduler: Any) -> list[Any]:
    """Those that it is made of. Other libraries' chains keep theirs under the same name as torch's."""
    if isinstance(scheduler, torch.optim.lr_scheduler.SequentialLR | torch.optim.lr_scheduler.ChainedScheduler):
        features.SCHEDULER_CHAIN.require(scheduler)
    return list(getattr(scheduler, "_schedulers", ()))


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a sparse tensor, coalesced or not."""
    features.SPARSE_TENSORS.require(tensor)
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


def converts_versions(module: torch.nn.Module) -> bool:
    """Whether the module has any code that could load an older version's state, as BatchNorm has."""
    is_plain = type(module)._load_from_state_dict is torch.nn.Module._load_from_state_dict
    return not is_plain or adapts_to_loads(module)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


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


def graph_nodes_made() -> int:
    """It grows with each operation that autograd records on this thread."""
    features.AUTOGRAD.require(torch)
    return int(torch._C._autograd._get_sequence_nr())
