"""What every kind of object needs at a save: a place for its values, and a list of its tensors with their boxes."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from waypost.errors import UnsavableError
from waypost.format.keys import OWN_ITEM
from waypost.format.layout import Box
from waypost.format.record import DEFAULT_PART, Form
from waypost.format.values import ENTRY, Tree
from waypost.state import memory, torch_private
from waypost.state.describing import Batch, Describer
from waypost.state.manifest import Captured, Part, Spec
from waypost.state.markers import Piece
from waypost.state.module_view import ModuleView, ParameterNames
from waypost.state.sharding import Locator
from waypost.state.small_values import SmallEncoder
from waypost.state.survey import Behind

_PLAIN = frozenset(memory.PLAIN_TENSORS)
_FORM = attrgetter("layout", "is_nested")


class Within(enum.Enum):
    """Where the walk is. An object's own state may hold what `torch.save` would pickle, if that can come back."""

    STATE = enum.auto()
    CONSTRUCTED = enum.auto()
    """In what a new object has too, so that a function there need not be stored."""
    GROWN = enum.auto()
    """In what training makes, where there is nothing live to load into."""


class SaveWalk(SmallEncoder):
    """One rank's walk through a state. `capture.py` adds the choice of a kind for each value."""

    def __init__(
        self,
        members: Sequence[int],
        state: Mapping[str, Any],
        *,
        tracker: Any,
        describer: Describer,
        is_early: bool,
        takes_rngs: bool,
    ) -> None:
        """`tracker` is a Checkpointer's `Tracker`, or None. That class builds on this one, so it is not imported.

        `is_early`: it is a look before the first step, which passes over whatever may not be ready yet.
        """
        super().__init__()
        self.state, self.tracker, self.describer = state, tracker, describer
        self.is_early, self.takes_rngs = is_early, takes_rngs
        self.constructions: Any = None if tracker is None or is_early else tracker.models
        self.behind = Behind({})
        self.models: list[tuple[str, ModuleView]] = []
        """These two are known once all items have been walked. The models include those behind other objects."""
        self.of_compounds: list[tuple[str, ModuleView]] = []
        """The models inside compounds, as the script has given them."""
        self.notes: dict[str, Any] = {}
        """By a kind's name, what it keeps from one of its calls to the next."""
        self.out, self.names, self.part = Captured(), ParameterNames(), DEFAULT_PART
        self.members = members
        self.rank = dist.get_rank() if len(members) > 1 else 0
        """For values that must say whose they are."""
        self.optimizers: dict[str, list[Any]] = {}
        self._within = Within.STATE
        self.like: Any = None
        """The parameter whose optimizer state is being walked."""
        self.batches: list[Batch] = []
        self.described: dict[str, tuple[Spec, list[tuple[Box, torch.Tensor]]]] = {}
        """Arrays and pieces, which say what they are."""
        self.ties: dict[str, str] = {}
        """Those among `described` that are an earlier one."""
        self._own: set[str] = set()

    def complete(self, out: Captured) -> Captured:
        out.personal, out.values, out.optimizers = self.out.personal, self.out.values, self.out.optimizers
        out.parameters = self.out.parameters + [(key, view.parameter_names()) for key, view in self.names.views]
        specs: dict[Spec, int] = {}
        for key, (spec, parts) in self.described.items():
            if spec not in specs:
                specs[spec] = len(out.manifest.specs)
                out.manifest.specs.append(spec)
            out.manifest.tensors[key] = specs[spec]
            out.parts[key] = [Part(box, number) for number, (box, _) in enumerate(parts, len(out.tensors))]
            out.tensors += [tensor for _, tensor in parts]
        if self.ties:  # A new dict, since the `Describer` keeps the one that it gave.
            out.manifest.aliases = out.manifest.aliases | self.ties
        out.manifest.values, out.manifest.features = list(out.values), sorted(self.features)
        return out

    @cached_property
    def locator(self) -> Locator:
        return Locator(self.members)

    def entry(self, value: Any, key: str) -> Tree:
        """Store `value` under a key of its own."""
        if isinstance(value, torch.Tensor):
            return self.add_tensor(value, key)
        tree = self.encode(value, key)
        return tree if tree is ENTRY else self.tree(tree, key)

    def own(self, feature: str, name: str | None, value: Any, *, like: Any = None) -> None:
        """Store something of Waypost's own. `like` is the parameter that it is placed as."""
        key = f"{OWN_ITEM}/{feature}" + ("" if name is None else f"/{name}")
        if key not in self._own:
            self._own.add(key)
            self.like = like
            self.inside(Within.GROWN, self.entry, value, key)
            self.like = None
            self.features.add(feature)

    def within(self, within: Within, value: Any, key: str) -> Tree:
        """`entry`, for a value that stands where `within` says."""
        return self.inside(within, self.entry, value, key)

    def inside(self, within: Within, walk: Callable[[Any, str], Tree], value: Any, key: str) -> Tree:
        before, self._within = self._within, within
        try:
            return walk(value, key)
        finally:
            self._within = before

    def tree(self, tree: Tree, key: str) -> Tree:
        """Store a value that has been encoded."""
        self.out.values[key] = msgspec.json.encode(tree)
        return ENTRY

    def add_tensors(self, keys: list[str], values: list[Any], *, detached: bool = False) -> bool:
        """Take all of `values` at once, if they are ordinary tensors. Nothing here goes through Python for each."""
        kinds, local = set(map(type, values)), values
        if kinds <= {*memory.PLAIN_TENSORS, torch_private.dtensor_type()} and not kinds <= _PLAIN:
            kinds = set(map(type, local := torch_private.local_tensors(values)))
        if not kinds <= _PLAIN or set(map(_FORM, local)) != {(torch.strided, False)}:
            return False
        self.batches.append(
            Batch(keys, local, None if local is values else values, None if detached else values, self.part)
        )
        return True

    def add_tensor(self, tensor: torch.Tensor, key: str) -> Tree:
        if self.like is None:
            if tensor.requires_grad or type(tensor) is nn.Parameter:
                self.names.add_tensor(key, tensor)
        elif isinstance(like := self.like, Piece) and tensor.dim() and tensor.shape == like.tensor.shape:
            return self.entry(Piece(tensor, offset=like.offset, global_shape=like.global_shape), key)
        if type(tensor) is torch.Tensor or not torch_private.is_dtensor(tensor):
            return self.add_local(tensor, tensor, None, key)
        return self.add_local(tensor, torch_private.local_tensor(tensor), tensor, key)

    def add_local(self, outer: torch.Tensor, local: torch.Tensor, placed: Any, key: str) -> Tree:
        """`placed` is the DTensor as whose local tensor `local` lies, if it does."""
        if type(local) not in _PLAIN or local.layout is not torch.strided or local.is_nested:
            return self._add_unusual(outer, local, placed, key)
        return self.add_strided(outer, local, placed, key)

    def _add_unusual(self, outer: torch.Tensor, local: torch.Tensor, placed: Any, key: str) -> Tree:
        raise NotImplementedError

    def add_strided(self, outer: torch.Tensor, local: torch.Tensor, placed: Any, key: str) -> Tree:
        held = [local]
        self.batches.append(
            Batch([key], held, None if placed is None else [placed], held if outer is local else [outer], self.part)
        )
        return ENTRY

    def add_boxes(self, key: str, spec: Spec, parts: list[tuple[Box, torch.Tensor]]) -> Tree:
        self.described[key] = spec, [(box, tensor) for box, tensor in parts if tensor.numel()]
        return ENTRY

    def _array(self, array: np.ndarray[Any, Any], key: str) -> Tree:
        described = memory.describe_numpy_dtype(array.dtype)
        if described is None:
            raise UnsavableError(f"{key} is an array of {array.dtype}, which has no plain bytes. Make it a list.")
        tensor = memory.array_as_tensor(np.asarray(array, order="C"))
        dtype, shape = memory.array_layout(array.dtype, array.shape)
        return self.add_boxes(key, Spec(dtype, shape, self.part, Form(numpy=described)), [(Box.whole(shape), tensor)])
