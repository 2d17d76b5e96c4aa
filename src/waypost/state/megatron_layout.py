"""Where Megatron-Core's tensors lie in the whole model. Megatron's own sharded state dicts say so."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from waypost.errors import UnsavableError
from waypost.format.keys import escape
from waypost.format.layout import Box
from waypost.state import memory
from waypost.state.fragments import Fragment
from waypost.state.markers import Trainable, trained_names
from waypost.state.module_view import as_modules

_MODULES, _WRAPPERS = "megatron.core.transformer.module", "megatron.core.distributed.data_parallel_base"
_MAPPING = "megatron.core.dist_checkpointing.mapping"

NAMINGS: tuple[dict[str, bool], ...] = ({"non_homogeneous_layers": True}, {}, {"singleton_local_shards": True})
"""The ways in which Megatron names its tensors. Waypost saves in the first, which gives each layer keys of its own.

The second is Megatron's default, and stacks the layers in one tensor, whose moments have gaps if a layer is frozen.
"""

_wrappers: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def _is(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def as_chunks(value: Any) -> Sequence[nn.Module | Trainable] | None:
    """The model chunks of an item that is one, or a list of them."""
    items = as_modules(value) if _MODULES in sys.modules else None
    return items if items and all(_is(model_of(each), _MODULES, "MegatronModule") for each in items) else None


def as_optimizer_or_scheduler(value: Any) -> list[Any] | None:
    is_optimizer = _is(value, "megatron.core.optimizer.optimizer", "MegatronOptimizer")
    return [value] if is_optimizer or is_scheduler(value) else None


def is_scheduler(value: Any) -> bool:
    return _is(value, "megatron.core.optimizer_param_scheduler", "OptimizerParamScheduler")


def model_of(item: Any) -> Any:
    return item.model if isinstance(item, Trainable) else item


def unwrapped(item: Any) -> Any:
    model = model_of(item)
    while _is(model, _WRAPPERS, "_BaseDataParallel") or _is(model, _MODULES, "Float16Module"):
        model = model.module
    return model


def _refusal(key: str, feature: str) -> UnsavableError:
    return UnsavableError(f"{key} uses Megatron's {feature}, which Waypost cannot save or load. Turn that off.")


class Region(NamedTuple):
    """A stretch of one of this rank's tensors that is one box of a global tensor."""

    name: str
    fragment: Fragment
    """Its `flat` is this rank's tensor."""
    is_saved: bool
    """False for a copy of what another tensor-parallel rank or another stage has too."""

    def cut(self, start: int, stop: int, flat: torch.Tensor) -> Fragment:
        """What it has of the elements `start` to `stop` of this rank's tensor, if `flat` holds just those."""
        own = self.fragment
        low, high = max(start, own.at), min(stop, own.at + own.size)
        is_empty = high <= low
        return own._replace(
            start=low - own.at, size=0 if is_empty else high - low, flat=flat, at=0 if is_empty else low - start
        )


class Chunk:
    """One call of a model chunk's `sharded_state_dict()`."""

    def __init__(self, item: nn.Module | Trainable, key: str, naming: Mapping[str, bool] = NAMINGS[0]) -> None:
        self.item, self.module, self._key = item, unwrapped(item), key
        if getattr(getattr(model_of(item), "ddp_config", None), "use_megatron_fsdp", False):
            raise _refusal(key, "FSDP")
        if odd := set(map(type, self.module.parameters())).difference(memory.PLAIN_TENSORS):
            raise _refusal(key, f"{odd.pop().__name__} weights, as with fp8_param or FSDP2")
        self.regions: list[Region] = []
        self.extra_states: dict[str, tuple[str, Any]] = {}
        """By stored name, each with its name in the module. Transformer Engine keeps its FP8 scales in them."""
        self.local_names: set[str] = set()
        """The names that the tensors have in the module's own `state_dict()`."""
        self.left_out: set[int] = set()
        """The ids of the parameters that a `Trainable` does not save."""
        if isinstance(item, Trainable):
            trained = trained_names(item)
            self.left_out = {id(each) for name, each in item.model.named_parameters() if name not in trained}
        mapping = sys.modules[_MAPPING]
        for local, entry in self.module.sharded_state_dict(metadata=dict(naming)).items():
            if isinstance(entry, mapping.ShardedObject):
                name = entry.key if tuple(entry.global_shape) == (1,) else entry.unique_key
                self.extra_states[escape(name)] = local, entry.data
            elif isinstance(entry, mapping.ShardedTensor | mapping.ShardedTensorFactory):
                self.local_names.add(escape(local))
                self.regions += self._regions(entry, mapping)
            elif not isinstance(entry, mapping.LocalNonpersistentObject):
                raise _refusal(f"{key}/{local}", f"unsharded {type(entry).__name__} in a sharded state dict")

    def _regions(self, entry: Any, mapping: Any) -> Iterator[Region]:
        """A factory splits a tensor, as that of a gated layer into its two halves."""
        tensor, key = entry.data, f"{self._key}/{entry.key}"
        built = entry.build() if isinstance(entry, mapping.ShardedTensorFactory) else entry
        parts, covered = [each for each in _leaves(built) if isinstance(each, mapping.ShardedTensor)], 0
        for part in parts:
            at = (part.data.data_ptr() - tensor.data_ptr()) // tensor.itemsize
            is_inside = tensor.is_contiguous() and part.data.is_contiguous() and 0 <= at <= tensor.numel()
            if not is_inside or part.data.untyped_storage().data_ptr() != tensor.untyped_storage().data_ptr():
                break
            covered += part.data.numel()
            within = Box(tuple(part.global_offset), (1,) * part.prepend_axis_num + tuple(part.local_shape))
            shape, is_padded = tuple(part.global_shape), part.allow_shape_mismatch
            fragment = Fragment(shape, 0, part.data.numel(), tensor, at, None, within, is_padded)
            # The last place in a replica's id is the data-parallel one, and those ranks share the work.
            others = part.replica_id[:-1] if isinstance(part.replica_id, tuple) else ()
            yield Region(escape(part.key), fragment, not any(others))
        if covered != tensor.numel():
            raise _refusal(key, "weights that are reordered for a checkpoint, as with moe_use_legacy_grouped_gemm")


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _leaves(child)
    else:
        yield value


def _wrapper_of(item: Any) -> Any:
    """The chunk's `DistributedDataParallel`, which the script may have taken off. Nothing leads back to it."""
    model, module = model_of(item), unwrapped(item)
    if _is(model, _WRAPPERS, "_BaseDataParallel") or not any(
        hasattr(each, "main_grad") for each in module.parameters()
    ):
        return model
    if module not in _wrappers or _wrappers[module]() is None:
        kinds = [sys.modules[_WRAPPERS]._BaseDataParallel]
        for kind in kinds:
            kinds += kind.__subclasses__()
        found = (each for each in gc.get_referrers(*kinds) if type(each) in kinds and unwrapped(each) is module)
        _wrappers[module] = weakref.ref(next(found, model))
    return _wrappers[module]()


def bucket_groups(item: Any) -> list[Any]:
    """Of a chunk whose parameters a distributed optimizer updates."""
    wrapper = _wrapper_of(item)
    if not getattr(getattr(wrapper, "ddp_config", None), "use_distributed_optimizer", False):
        return []
    return [*getattr(wrapper, "bucket_groups", ()), *getattr(wrapper, "expert_parallel_bucket_groups", ())]


def updated_ranges(item: Any) -> dict[int, tuple[int, int]]:
    """By the id of a chunk's parameter, the elements that this rank updates. Either end may lie outside the parameter.

    With `overlap_param_gather`, the other elements are a step old until the next forward.
    """
    ranges = {}
    for group in bucket_groups(item):
        rank, ranks = group.intra_distributed_optimizer_instance_rank, group.intra_distributed_optimizer_instance_size
        for bucket in group.buckets:
            share = bucket.param_data.numel() // ranks
            for parameter in bucket.params:
                at = (parameter.data_ptr() - bucket.param_data.data_ptr()) // parameter.itemsize
                ranges[id(parameter)] = rank * share - at, (rank + 1) * share - at
    return ranges


def members_of(optimizer: Any, key: str) -> list[Any]:
    """The optimizers in a chain, or the one. Those without parameters on this rank are left out."""
    if hasattr(optimizer, "chained_optimizers"):
        return [member for each in optimizer.chained_optimizers for member in members_of(each, key)]
    unsupported = {
        "use_precision_aware_optimizer": getattr(optimizer.config, "use_precision_aware_optimizer", False),
        "optimizer_cpu_offload": getattr(optimizer.config, "optimizer_cpu_offload", False),
        "FSDP": getattr(getattr(optimizer, "ddp_config", None), "use_megatron_fsdp", False),
    }
    if feature := next((name for name, is_used in unsupported.items() if is_used), None):
        raise _refusal(key, feature)
    return [] if optimizer.optimizer is None else [optimizer]


class Updated(NamedTuple):
    """What one tensor of an inner optimizer stands for: the elements from `start` on of a model's parameter."""

    parameter: torch.Tensor
    start: int
    is_master: bool
    """It is a copy in a wider dtype."""


def updated_by(member: Any) -> dict[int, Updated]:
    """By the id of each tensor of the inner optimizer that is not a model's parameter itself."""
    found = {}
    if hasattr(member, "gbuf_ranges"):
        kinds = [
            (member.model_float16_groups, member.shard_fp32_from_float16_groups, True),
            (member.model_fp32_groups, member.shard_fp32_groups, False),
        ]
    else:
        kinds = [(getattr(member, "float16_groups", []), getattr(member, "fp32_from_float16_groups", []), True)]
    for models, mains, is_master in kinds:
        for parameters, tensors in zip(models, mains, strict=True):
            for parameter, tensor in zip(parameters, tensors, strict=True):
                is_cut = hasattr(member, "gbuf_ranges")
                start = member._get_model_param_range_map(parameter)["param"].start if is_cut else 0
                found[id(tensor)] = Updated(parameter, start, is_master)
    return found
