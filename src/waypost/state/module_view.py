"""Modules: their state under names that do not depend on how they are wrapped."""

from __future__ import annotations

import re
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import nn

from waypost.errors import UnsavableError
from waypost.format.keys import escape
from waypost.state import torch_fsdp1, torch_private
from waypost.state.fragments import Fragment
from waypost.state.markers import Piece, Trainable, trained_names
from waypost.state.module_index import flatten, unusual_metadata
from waypost.state.torch_features import FSDP1, TorchClass

EXTRA_STATE = "_extra_state"
_QUANTIZATION = re.compile(r"((?:.*\.)?)(?:weight\..+|SCB|weight_format)")
_WITH_MATRICES = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def as_modules(value: Any) -> Sequence[nn.Module | Trainable] | None:
    """The modules of an item that is one, or a list of them such as a rank's pipeline stages."""
    items = value if type(value) in (list, tuple) else [value]
    return items if items and all(isinstance(each, nn.Module | Trainable) for each in items) else None


class ModuleView:
    """One call of a module's `state_dict()`, and the stored name of each of its entries."""

    def __init__(self, item: nn.Module | Trainable, *, to_save: bool = False, inside: str | None = None) -> None:
        """`inside` is the name of a child that the module only wraps, if its type does not say so."""
        self.item = item
        self.is_trainable = isinstance(item, Trainable)
        self.module = item.model if isinstance(item, Trainable) else item
        torch_private.require_modules()
        self._wrapped: dict[type, str | None] = {type(None): None} | ({type(self.module): inside} if inside else {})
        self._prefixes: dict[str, tuple[str, nn.Module | None]] = {"": ("", self.module)}
        self.is_described = False
        """A save has listed its parameters themselves, so the `Describer` notices when their flags or ties change."""
        self._is_boxed = False
        """Its `state_dict()` is no dict by names, and so stands in `state` as extra state."""
        self._flat = flatten(self.module, self.name) if to_save else None

    @cached_property
    def state(self) -> dict[str, Any]:
        """What FSDP1 has flattened is there under its original name, as a `Fragment`."""
        state = self._sharded.state if self._sharded else self.module.state_dict()
        self._is_boxed = not (isinstance(state, dict) and set(map(type, state)) <= {str})
        return {EXTRA_STATE: state} if self._is_boxed else state

    def load(self) -> None:
        """Give the module `state`, without what it hands out but does not take."""
        state = self.state
        for raw in self.quantization:
            del state[raw]
        if self._sharded:
            self._sharded.load(strict=not self.quantization)
        elif self.quantization:
            self.module.load_state_dict(state, strict=False)
        else:
            self.module.load_state_dict(state[EXTRA_STATE] if self._is_boxed else state)

    @cached_property
    def units(self) -> list[torch_fsdp1.Unit]:
        """FSDP1's. Over tensor parallelism, they are left to FSDP1's own `state_dict()`."""
        is_imported = FSDP1.home in sys.modules and not self._flat
        units = [torch_fsdp1.Unit(each) for _, each in self.instances(FSDP1)] if is_imported else []
        return [] if any(unit.is_over_dtensors for unit in units) else units

    @cached_property
    def _sharded(self) -> torch_fsdp1.ShardedState | None:
        return torch_fsdp1.ShardedState(self.module, self.units) if self.units else None

    @cached_property
    def shards(self) -> dict[str, tuple[str, torch_fsdp1.Shard]]:
        """By stored name, the parameters that FSDP1 has flattened; each with the raw name of what holds it."""
        return {self.name(raw): each for raw, each in self._sharded.shards.items()} if self._sharded else {}

    @cached_property
    def quantization(self) -> dict[str, str]:
        """By raw name, the entries that describe a quantized weight, as bitsandbytes adds them; and that weight's."""
        found = set()
        for prefix, module in self.submodules if "bitsandbytes" in sys.modules else ():
            if any(kind.__module__.startswith("bitsandbytes.") for kind in type(module).__mro__):
                found.add(self.name(prefix))
        named = {}
        for raw in self.state if found else ():
            if (match := _QUANTIZATION.fullmatch(self.name(raw))) and match[1] in found:
                named[raw] = f"{match[1]}weight"
        return named

    def metadata(self) -> dict[str, Any]:
        """By stored path, the state dict's `_metadata` where that is not the usual."""
        return self._flat.names.metadata if self._flat else unusual_metadata(self.state, self.name)

    def plain_state(self) -> tuple[list[str], list[Any]] | None:
        """The stored names and the tensors themselves, if it takes no `state_dict()` to find them."""
        if self._flat is None:
            return None
        places = self._flat.names.state
        if self.left_out:
            places = {name: at for name, at in places.items() if name not in self.left_out}
        return list(places), list(map(self._flat.tensors.__getitem__, places.values()))

    @cached_property
    def submodules(self) -> list[tuple[str, nn.Module]]:
        """Each with the prefix of its own entries in `state_dict()`, wrappers' parts included."""
        if flat := self._flat:
            places = flat.names.submodules
            return list(zip(places, map(flat.modules.__getitem__, places.values()), strict=True))
        return [(f"{path}." if path else "", module) for path, module in torch_private.named_modules(self.module)]

    @cached_property
    def kinds(self) -> set[type]:
        return set(map(type, self._flat.modules if self._flat else map(itemgetter(1), self.submodules)))

    def instances(self, kind: type | TorchClass) -> list[tuple[str, Any]]:
        """Those of `submodules` that are a `kind`."""
        wanted = {
            each
            for each in self.kinds
            if (kind.covers(each) if isinstance(kind, TorchClass) else issubclass(each, kind))
        }
        return [pair for pair in self.submodules if type(pair[1]) in wanted] if wanted else []

    def in_eval_mode(self) -> list[str] | None:
        """The stored prefixes of the submodules that are, while the model trains. None while all of it evaluates."""
        root = self.unwrapped
        if root is None or not root.training:
            return None
        if all(map(attrgetter("training"), self._flat.modules if self._flat else map(itemgetter(1), self.submodules))):
            return []
        return [
            self.name(prefix) for prefix, each in self.submodules if not (each.training or self._wrapped_name(each))
        ]

    @cached_property
    def is_unwritten(self) -> bool:
        """Whether most parameters have never been changed in place, as initialising them would."""
        counts = [
            torch_private.changes(torch_private.local_tensor(each) if torch_private.is_dtensor(each) else each)
            for _, each in self.parameters.values()
            if not nn.parameter.is_lazy(each)
        ]
        return 2 * counts.count(0) > len(counts)

    def is_unreached(self, value: Any) -> bool:
        return nn.parameter.is_lazy(value) and not all(map(nn.parameter.is_lazy, self.state.values()))

    def owner(self, raw: str) -> nn.Module | None:
        """The module whose own parameter or buffer `raw` is."""
        module = self._unwrap(raw.rpartition(".")[0])[1]
        while inner := self._wrapped_name(module):
            assert module is not None
            module = torch_private.children(module)[inner]
        return module

    @property
    def unwrapped(self) -> nn.Module | None:
        return self.owner("")

    @cached_property
    def buffer_owners(self) -> list[tuple[str, nn.Module]]:
        """Those of `submodules` that have buffers which `state_dict()` leaves out."""
        if self._flat and not any(torch_private.members_of(self._flat.modules, "non_persistent_buffers_set")):
            return []
        return [(prefix, module) for prefix, module in self.submodules if torch_private.unsaved_buffers(module)]

    def refuse_if_partitioned(self, key: str) -> None:
        held = {id(parameter) for unit in self.units for parameter in unit.parameters}
        for name, (_, parameter) in self.parameters.items() if self.shards else ():
            if id(parameter) not in held and torch_fsdp1.is_flattened(parameter):
                raise UnsavableError(
                    f"{key}/{name} is sharded by an FSDP1 wrapper around {key}. Put that wrapper in the state, in "
                    "place of the module inside it."
                )
        for raw in [raw for raw, value in self.state.items() if type(value) is torch.Tensor and not value.numel()]:
            owner, leaf = self.owner(raw), raw.rpartition(".")[2]
            is_flat_weight = isinstance(owner, _WITH_MATRICES) and leaf == "weight" and self.state[raw].dim() == 1
            if is_flat_weight or getattr(getattr(owner, leaf, None), "ds_numel", 0):
                raise UnsavableError(
                    f"{key}/{self.name(raw)} is empty, because its values are partitioned out of sight, as by "
                    "DeepSpeed's ZeRO stage 3 or by FSDP1. Make the engine or the wrapper an item of the state, in "
                    "place of its module."
                )

    def name(self, raw: str) -> str:
        """`raw`, a key of `state_dict()` or `named_parameters()`, without the parts that wrappers add."""
        prefix, _, leaf = raw.rpartition(".")
        return escape(self._unwrap(prefix)[0] + leaf)

    def _unwrap(self, prefix: str) -> tuple[str, nn.Module | None]:
        # By type, because a user's own child may well be called `module`.
        if prefix not in self._prefixes:
            before, _, part = prefix.rpartition(".")
            clean, module = self._unwrap(before)
            while inner := self._wrapped_name(module):
                assert module is not None
                module = torch_private.children(module)[inner]
                if part == inner:  # Otherwise the wrapper has left its part out itself.
                    break
            else:
                clean += f"{part}."
                module = None if module is None else torch_private.children(module).get(part)
            self._prefixes[prefix] = clean, module
        return self._prefixes[prefix]

    def _wrapped_name(self, module: nn.Module | None) -> str | None:
        if type(module) not in self._wrapped and module is not None:
            self._wrapped[type(module)] = torch_private.wrapped_child(module)
        return self._wrapped[type(module)]

    @cached_property
    def parameters(self) -> dict[str, tuple[str, nn.Parameter]]:
        """By stored name: the name as the module gives it, and the parameter."""
        named = torch_private.named_parameters(self.module)
        return {self.name(raw): (raw, parameter) for raw, parameter in named}

    @cached_property
    def originals(self) -> dict[str, tuple[str, nn.Parameter]]:
        """As `parameters`, but a flat parameter of FSDP1 is there under the name of each parameter in it."""
        if not self.shards:
            return self.parameters
        raws = {id(parameter): raw for raw, parameter in reversed(self.parameters.values())}
        named = {name: each for name, each in self.parameters.items() if not torch_fsdp1.is_flat_name(name)}
        held = ((name, shard.parameter) for name, (_, shard) in self.shards.items())
        return {name: (raws.get(id(parameter), name), parameter) for name, parameter in held} | named

    def parameter_names(self) -> Iterable[str]:
        return self._flat.names.parameters if self._flat else list(self.originals)

    def named_parameters(self) -> tuple[Iterable[str], list[nn.Parameter]]:
        """The stored names, and the parameters."""
        if flat := self._flat:
            return flat.names.parameters, list(map(flat.tensors.__getitem__, flat.names.parameters.values()))
        return self.parameters, [parameter for _, parameter in self.parameters.values()]

    @cached_property
    def left_out(self) -> set[str]:
        """The stored names of the parameters that a `Trainable` does not save, and of what describes those."""
        if not isinstance(self.item, Trainable):
            return set()
        trained = trained_names(self.item)
        names = {name for name, (raw, _) in self.originals.items() if raw not in trained}
        return names | {self.name(raw) for raw, weight in self.quantization.items() if weight in names}

    @cached_property
    def frozen(self) -> dict[str, nn.Parameter]:
        """The parameters in `left_out`. peft keeps a head that it has replaced, which is unused, and may be random."""
        left_out = self.left_out
        named = self.originals.items() if left_out else ()
        return {name: each for name, (_, each) in named if name in left_out and ".original_module." not in name}

    def keep(self, names: Sequence[str]) -> None:
        """Note that these frozen parameters now hold loaded values, which later saves must not drop."""
        if isinstance(self.item, Trainable):
            trained_names(self.item).update(self.originals[name][0] for name in names)


class ParameterNames:
    """The key of each parameter in the state, which is how optimizers refer to it."""

    def __init__(self) -> None:
        self.views: list[tuple[str, ModuleView]] = []
        self._loose: list[tuple[str, Any, Any]] = []

    def add_module(self, key: str, view: ModuleView) -> None:
        self.views.append((key, view))

    def add_tensor(self, key: str, tensor: Any) -> None:
        """A parameter outside any module."""
        self._loose.append((key, tensor, tensor))

    def add_tensors(self, keys: Sequence[str], tensors: Sequence[Any]) -> None:
        """Those of `tensors` that are parameters. Mostly none is."""
        if any(map(attrgetter("requires_grad"), tensors)) or nn.Parameter in map(type, tensors):
            for key, tensor in zip(keys, tensors, strict=True):
                if tensor.requires_grad or type(tensor) is nn.Parameter:
                    self.add_tensor(key, tensor)

    def add_pieces(self, key: str, pieces: Sequence[Piece]) -> None:
        """Parameters that are pieces. The optimizer state of a lone piece is sharded as the piece is."""
        if len(pieces) == 1:
            self._loose.append((key, pieces[0].tensor, pieces[0]))
        else:
            self._loose += [(f"{key}/%#{'_'.join(map(str, p.offset))}", p.tensor, p.tensor) for p in pieces]

    @cached_property
    def by_id(self) -> dict[int, tuple[str, Any]]:
        """Use only once the whole state has been walked."""
        names: dict[int, tuple[str, Any]] = {}
        # Sorted, so that the order of the items does not decide the name of a shared parameter.
        for key, view in sorted(self.views, key=lambda pair: pair[0]):
            stored, parameters = view.named_parameters()
            named = zip(map(f"{key}/".__add__, stored), parameters, strict=True)
            deque(map(names.setdefault, map(id, parameters), named), maxlen=0)
        for key, tensor, like in sorted(self._loose, key=lambda each: each[0]):
            names.setdefault(id(tensor), (key, like))
        return names

    @cached_property
    def fragments(self) -> dict[int, list[tuple[str, Fragment]]]:
        """By the id of a parameter that FSDP1 has sharded: the original parameters in it. Use as `by_id`."""
        found: dict[int, dict[int, tuple[str, Fragment]]] = {}
        for key, view in sorted(self.views, key=lambda pair: pair[0]):
            for name, (_, shard) in view.shards.items():
                inside = found.setdefault(id(shard.parameter), {})
                inside.setdefault(shard.index, (f"{key}/{name}", shard.in_parameter))
        return {at: list(inside.values()) for at, inside in found.items()}

    @cached_property
    def module_order(self) -> dict[str, int]:
        """By a parameter's key up to its last dot, the place of its module in the models. Use as `by_id`."""
        starts = (f"{key}/{view.name(prefix)}" for key, view in self.views for prefix, _ in view.submodules)
        return {start: at for at, start in enumerate(dict.fromkeys(starts))}

    def place_of(self, key: str) -> int:
        """Sorts parameters as `parameters()` gave them before FSDP1 flattened them, if each module's are in order."""
        return self.module_order.get(key[: max(key.rfind("."), key.rfind("/")) + 1], len(self.module_order))
