"""FSDP1's private parts: which range of which parameter a rank holds, and the gradients that wait outside a sync.

A *unit* is one `FullyShardedDataParallel`. It keeps its parameters end to end in a *flat parameter*, of which each rank
has one shard. With `use_orig_params`, the optimizer gets the original parameters, which are then views of that shard.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import xxhash
from torch import nn

from waypost.errors import UnsavableError
from waypost.state import memory
from waypost.state import torch_features as features
from waypost.state.fragments import Fragment
from waypost.state.torch_fsdp import Holder

_HOOKS = ("_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_HOME_OF_HOOKS = "torch.distributed.fsdp._state_dict_utils"
_FLAT = "_flat_param"


class Shard(NamedTuple):
    """This rank's part of one original parameter."""

    weights: Fragment
    parameter: nn.Parameter
    """What the optimizer has: the original parameter, or the flat one."""
    in_parameter: Fragment
    """Where the elements lie in that, and so in the optimizer's state."""
    index: int  # type: ignore[assignment]
    """Its place in its unit."""


class Unit:
    def __init__(self, wrapper: Any) -> None:
        features.FSDP1_UNIT.require(wrapper)
        self.wrapper, self._handle = wrapper, wrapper._handle
        self.flat: Any = None
        if self._handle is not None:
            features.FSDP1_HANDLE.require(self._handle)
            self.flat = self._handle.flat_param

    @property
    def parameters(self) -> list[nn.Parameter]:
        """Those that an optimizer may have."""
        flat = self.flat
        return [] if flat is None else [flat] if flat._params is None else [*flat._params, *flat._shared_params]

    @property
    def is_over_dtensors(self) -> bool:
        """Its parameters are split by tensor parallelism before they are flattened."""
        return self.flat is not None and any(each is not None for each in self.flat._param_extensions)

    @property
    def _is_flattened(self) -> bool:
        """False where the original parameters are whole, and so like any other model's."""
        return self.flat is not None and (self._handle.uses_sharded_strategy or self.flat._params is None)

    def shards(self) -> Iterator[tuple[torch.Tensor, str | None, Shard]]:
        """Each with what `state_dict()` has in its place, and with its name beside that if it is the flat parameter."""
        if not self._is_flattened:
            return
        if self._handle._training_state.name == "SUMMON_FULL_PARAMS":
            raise UnsavableError("An FSDP1 model cannot be saved or loaded inside summon_full_params(). Leave that.")
        flat = self.flat
        local, found = getattr(flat, "_local_shard", flat), {}
        for index, (info, place) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
            shape, order = tuple(flat._shapes[index]), None
            if not flat._contiguities[index]:
                order = memory.order_of(torch.empty_strided(shape, flat._strides[index], device="meta"))
            start, size, at = place.intra_param_start_idx or 0, place.numel_in_shard or 0, place.offset_in_shard or 0
            weights = Fragment(shape, start, size, local, at, order)
            if flat._params is None:
                shard = found[id(info.module), info.param_name] = Shard(weights, flat, weights, index)
                yield flat, flat._fqns[index], shard
                continue
            parameter = flat._params[index]
            own = Fragment(shape, start, size, parameter, 0, order)
            # FSDP1 takes over what was assigned to a parameter's `.data` only at the next forward.
            is_assigned = parameter.data_ptr() != local.data_ptr() + at * local.itemsize
            if is_assigned and size and (parameter.shape, parameter.dtype) == ((size,), local.dtype):
                weights = own
            shard = found[id(info.module), info.param_name] = Shard(weights, parameter, own, index)
            yield getattr(info.module, info.param_name), None, shard
        for name, module, path, first_name, first_module, _ in flat._shared_param_infos:
            shard = found[id(first_module), first_name]
            if flat._params is None:
                yield flat, f"{path}.{name}" if path else name, shard
            else:
                yield getattr(module, name), None, shard

    def buffer_dtypes(self) -> dict[int, torch.dtype]:
        """By id, for the buffers that mixed precision casts at the first forward: the dtype that they had before."""
        if self.wrapper.mixed_precision.buffer_dtype is None:
            return {}
        from torch.distributed.fsdp._common_utils import clean_tensor_name

        built = self.wrapper._buffer_name_to_orig_dtype
        named = ((clean_tensor_name(name), each) for name, each in self.wrapper.module.named_buffers())
        return {id(each): built[name] for name, each in named if built.get(name, each.dtype) != each.dtype}

    @torch.no_grad()
    def after_load(self, loaded: Sequence[Shard]) -> None:
        """Drop what was gathered before the load, as the root's parameters still are after an evaluation."""
        if not self._is_flattened:
            return
        local = getattr(self.flat, "_local_shard", self.flat)
        for shard, place in zip(loaded, self.flat._shard_param_infos, strict=False):
            if shard.weights.flat is not local:
                local.narrow(0, place.offset_in_shard, place.numel_in_shard).copy_(shard.weights.flat)
        if local is not self.flat:
            self._handle.reshard(self._handle.uses_sharded_strategy)
            self._handle._prefetched = False
        elif self.flat._params is not None:
            self._handle._use_sharded_views()

    def layouts(self) -> dict[int, str]:
        """By the id of each parameter that an optimizer may have: a digest of how this rank's shard is made up."""
        if not self._is_flattened:
            return {}
        made_of = self.flat._fqns, list(map(tuple, self.flat._shard_param_infos))
        return dict.fromkeys(map(id, self.parameters), xxhash.xxh3_64_hexdigest(ascii(made_of).encode()))

    def holders(self) -> Iterator[Holder]:
        """Under `no_sync()`: the sum that earlier syncs left, and the whole gradient that has been added up since."""
        if self.flat is None or not self._handle.uses_sharded_strategy:
            return
        first, waits = self.parameters[0], self.has_whole_gradient
        earlier = getattr(self.flat, "_saved_grad_shard", None) if waits else None
        yield Holder("unreduced", first, self.flat.grad if waits else None, self._put_whole, _nothing)
        yield Holder("partial", first, earlier, self._put_earlier, _nothing)

    @property
    def has_whole_gradient(self) -> bool:
        flat = self.flat
        if flat is None or flat.grad is None or flat.grad.shape == flat._sharded_size:
            return False
        return flat._params is None or any(each.grad is not None for each in flat._params)

    def _put_whole(self, gradient: torch.Tensor | None) -> None:
        if gradient is None and not self.has_whole_gradient:
            return
        for parameter in (self.flat, *self.parameters):
            parameter.grad = None
        if gradient is not None:
            put_gradient(self.flat, gradient.to(self._handle.device))
            if self.flat._params is not None:
                self._handle._use_unsharded_grad_views()

    def _put_earlier(self, gradient: torch.Tensor | None) -> None:
        if gradient is None:
            vars(self.flat).pop("_saved_grad_shard", None)
        else:
            self.flat._saved_grad_shard = gradient.to(self._handle.device)


def _nothing() -> None:
    pass


def put_gradient(parameter: torch.Tensor, gradient: torch.Tensor) -> None:
    """FSDP1's gradients need not have their parameter's shape or dtype, which torch checks on an assignment."""
    parameter.grad = torch.empty_like(parameter)
    parameter.grad.data = gradient


def is_flattened(parameter: torch.Tensor) -> bool:
    return bool(getattr(parameter, "_fsdp_flattened", False))


def is_flat_name(name: str) -> bool:
    return name.endswith(_FLAT)


class ShardedState:
    """The `state_dict()` of a module with units in it, without any gathering."""

    def __init__(self, module: nn.Module, units: Sequence[Unit]) -> None:
        self._module, self._units = module, units
        self._by_unit = [list(unit.shards()) for unit in units]
        held: dict[int, list[tuple[str | None, Shard]]] = {}
        for tensor, name, shard in (each for found in self._by_unit for each in found):
            held.setdefault(id(tensor), []).append((name, shard))
        dtypes = {at: dtype for unit in units for at, dtype in unit.buffer_dtypes().items()}
        with self._without_hooks():
            self._own = module.state_dict(keep_vars=True)
        self.state: dict[str, Any] = type(self._own)()
        """Under the original names, with a `Fragment` for each parameter that is flattened."""
        self.shards: dict[str, tuple[str, Shard]] = {}
        """By the same names, each with the name that the module has for the shard's `parameter`."""
        for raw, value in self._own.items():
            for name, shard in held.get(id(value), ()):
                original = raw if name is None else raw.removesuffix(_FLAT) + name
                self.state[original], self.shards[original] = shard.weights, (raw, shard)
            if id(value) not in held:
                self.state[raw] = value.detach().to(dtypes.get(id(value))) if torch.is_tensor(value) else value
        if hasattr(self._own, "_metadata"):
            vars(self.state)["_metadata"] = self._own._metadata

    def load(self, *, strict: bool) -> None:
        """Give the module `state`, whose fragments have been filled in place."""
        for unit, found in zip(self._units, self._by_unit, strict=True):
            unit.after_load([shard for *_, shard in found])
        state: dict[str, Any] = type(self.state)(each for each in self.state.items() if each[0] not in self.shards)
        state.update((raw, shard.parameter) for raw, shard in self.shards.values())
        if hasattr(self.state, "_metadata"):
            vars(state)["_metadata"] = self.state._metadata
        with self._without_hooks():
            self._module.load_state_dict(state, strict=strict)

    @contextmanager
    def _without_hooks(self) -> Iterator[None]:
        """FSDP1's own hooks gather the parameters, in whichever way the script has chosen."""
        with ExitStack() as stack:
            for own in (vars(unit.wrapper) for unit in self._units):
                for name in _HOOKS:
                    others = {at: hook for at, hook in own[name].items() if _home_of(hook) != _HOME_OF_HOOKS}
                    if len(others) == len(own[name]):
                        raise features.FSDP1_UNIT.refusal(f"{_HOME_OF_HOOKS} among its {name}")
                    stack.callback(partial(own.__setitem__, name, own[name]))
                    own[name] = others
            yield


def _home_of(hook: Any) -> str | None:
    return getattr(getattr(hook, "hook", hook), "__module__", None)
