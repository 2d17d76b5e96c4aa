"""What every kind of object needs at a save: a place for its values, and a list of its tensors with their boxes."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from waypost.errors import UnsavableError
from waypost.format.containers import name_of
from waypost.format.keys import OWN_ITEM, escape
from waypost.format.layout import Box
from waypost.format.record import DEFAULT_PART, Form
from waypost.format.values import ENTRY, Tree, tagged
from waypost.state import memory, sparse, torch_private
from waypost.state.describing import Batch, Describer, refuse_without_bytes
from waypost.state.manifest import Captured, Part, Spec
from waypost.state.markers import Piece
from waypost.state.modules import ParameterNames
from waypost.state.sharding import Locator, check_local_shape
from waypost.state.small_values import SmallEncoder

_PLAIN = frozenset(memory.PLAIN_TENSORS)
_FORM = attrgetter("layout", "is_nested")


class Within(enum.Enum):
    """Where the walk is. An object's own state may hold what `torch.save` would pickle, if that can come back."""

    STATE = enum.auto()
    CONSTRUCTED = enum.auto()
    """In what a new object has too, so that a function there need not be stored."""
    GROWN = enum.auto()
    """In what training makes, where there is nothing live to load into."""


class Capturer(SmallEncoder):
    """One rank's walk through a state. `Capture` adds how each kind of object is taken apart."""

    def __init__(self, members: Sequence[int], *, models: Any = None) -> None:
        super().__init__()
        self.models = models
        """A Checkpointer's `Constructions`, or None. That class builds on this one, so it is not imported."""
        self.out, self.names, self.part = Captured(), ParameterNames(), DEFAULT_PART
        self.members = members
        self.rank = dist.get_rank() if len(members) > 1 else 0
        """For values that must say whose they are."""
        self.optimizers: dict[str, list[Any]] = {}
        self._within = Within.STATE
        self._like: Any = None  # The parameter whose optimizer state is being walked.
        self._batches: list[Batch] = []
        self._described: dict[str, tuple[Spec, list[tuple[Box, torch.Tensor]]]] = {}
        """Arrays and pieces, which say what they are."""
        self._own: set[str] = set()

    def describe(self, describer: Describer) -> Captured:
        """Once all tensors have been found. Values may be added until `complete`."""
        return describer.describe(self._batches, self.members)

    def complete(self, out: Captured) -> Captured:
        out.personal, out.values, out.optimizers = self.out.personal, self.out.values, self.out.optimizers
        specs: dict[Spec, int] = {}
        for key, (spec, parts) in self._described.items():
            if spec not in specs:
                specs[spec] = len(out.manifest.specs)
                out.manifest.specs.append(spec)
            out.manifest.tensors[key] = specs[spec]
            out.parts[key] = [Part(box, number) for number, (box, _) in enumerate(parts, len(out.tensors))]
            out.tensors += [tensor for _, tensor in parts]
        out.manifest.values, out.manifest.features = list(out.values), sorted(self.features)
        return out

    @cached_property
    def locator(self) -> Locator:
        return Locator(self.members)

    def entry(self, value: Any, key: str) -> Tree:
        """Store `value` under a key of its own."""
        if isinstance(value, torch.Tensor):
            return self._tensor(value, key)
        tree = self.encode(value, key)
        return tree if tree is ENTRY else self.tree(tree, key)

    def own(self, feature: str, name: str | None, value: Any, *, like: Any = None) -> None:
        """Store something of Waypost's own. `like` is the parameter that it is placed as."""
        key = f"{OWN_ITEM}/{feature}" + ("" if name is None else f"/{name}")
        if key not in self._own:
            self._own.add(key)
            self._like = like
            self._inside(Within.GROWN, self.entry, value, key)
            self._like = None
            self.features.add(feature)

    def within(self, within: Within, value: Any, key: str) -> Tree:
        """`entry`, for a value that stands where `within` says."""
        return self._inside(within, self.entry, value, key)

    def _inside(self, within: Within, walk: Callable[[Any, str], Tree], value: Any, key: str) -> Tree:
        before, self._within = self._within, within
        try:
            return walk(value, key)
        finally:
            self._within = before

    def tree(self, tree: Tree, key: str) -> Tree:
        """Store a value that has been encoded."""
        self.out.values[key] = msgspec.json.encode(tree)
        return ENTRY

    def _batch(self, keys: list[str], values: list[Any], *, detached: bool = False) -> bool:
        """Take all of `values` at once, if they are ordinary tensors. Nothing here goes through Python for each."""
        kinds, local = set(map(type, values)), values
        if kinds <= {*memory.PLAIN_TENSORS, torch_private.dtensor_type()} and not kinds <= _PLAIN:
            kinds = set(map(type, local := torch_private.local_tensors(values)))
        if not kinds <= _PLAIN or set(map(_FORM, local)) != {(torch.strided, False)}:
            return False
        self._batches.append(
            Batch(keys, local, None if local is values else values, None if detached else values, self.part)
        )
        return True

    def _tensor(self, tensor: torch.Tensor, key: str) -> Tree:
        if self._like is None:
            if tensor.requires_grad or type(tensor) is nn.Parameter:
                self.names.add_tensor(key, tensor)
        elif isinstance(like := self._like, Piece) and tensor.dim() and tensor.shape == like.tensor.shape:
            return self._pieces([Piece(tensor, offset=like.offset, global_shape=like.global_shape)], key)
        if type(tensor) is torch.Tensor or not torch_private.is_dtensor(tensor):
            return self._local(tensor, tensor, None, key)
        return self._local(tensor, torch_private.local_tensor(tensor), tensor, key)

    def _local(self, outer: torch.Tensor, local: torch.Tensor, placed: Any, key: str) -> Tree:
        """`placed` is the DTensor as whose local tensor `local` lies, if it does."""
        if type(local) not in _PLAIN:
            if (inner := torch_private.inner_tensors(local)) and not local.is_nested:
                return self._subclass(outer, local, *inner, placed, key)
            local = _without_subclass(local, key)
        if local.layout is not torch.strided or local.is_nested:
            if placed is None and not local.is_nested:
                return self.tree(self.encode(sparse.split(local, key), key) | {"type": "sparse"}, key)
            refuse_without_bytes(local, key)
        held = [local]
        self._batches.append(
            Batch([key], held, None if placed is None else [placed], held if outer is local else [outer], self.part)
        )
        return ENTRY

    def _add(self, key: str, spec: Spec, parts: list[tuple[Box, torch.Tensor]]) -> Tree:
        self._described[key] = spec, [(box, tensor) for box, tensor in parts if tensor.numel()]
        return ENTRY

    def _subclass(
        self,
        outer: torch.Tensor,
        local: torch.Tensor,
        inner: dict[str, torch.Tensor],
        context: Any,
        placed: Any,
        key: str,
    ) -> Tree:
        if placed is not None:
            check_local_shape(self.locator.share(placed, key), local, key)
        for name, tensor in inner.items():
            # Inner tensors of the local shape are sharded as the outer one is; others, such as scales,
            # have no known place, and are compared between ranks like any plain tensor.
            self._local(tensor, tensor, placed if tensor.shape == local.shape else None, f"{key}/{escape(name)}")
        described = {
            "inner": list(inner),
            "context": self.encode(context, None),
            "dtype": str(outer.dtype).removeprefix("torch."),
            "shape": list(outer.shape),
            "stride": list(outer.stride()),
        }
        return self.tree(tagged("subclass", described, name_of(type(local))), key)

    def _array(self, array: np.ndarray[Any, Any], key: str) -> Tree:
        described = memory.describe_numpy_dtype(array.dtype)
        if described is None:
            raise UnsavableError(f"{key} is an array of {array.dtype}, which has no plain bytes. Make it a list.")
        tensor = memory.array_as_tensor(np.asarray(array, order="C"))
        dtype, shape = memory.array_layout(array.dtype, array.shape)
        return self._add(key, Spec(dtype, shape, self.part, Form(numpy=described)), [(Box.whole(shape), tensor)])

    def _pieces(self, pieces: Sequence[Piece], key: str) -> Tree:
        first = pieces[0]
        for piece in pieces:
            refuse_without_bytes(piece.tensor, key)
        if self._like is None:
            self.names.add_pieces(key, pieces)
        parts = [(Box(piece.offset, tuple(piece.tensor.shape)), piece.tensor) for piece in pieces]
        boxes = [box for box, tensor in parts if tensor.numel()]
        if len(set(boxes)) < len(boxes) or any(piece.tensor.dtype != first.tensor.dtype for piece in pieces):
            raise UnsavableError(
                f"{key} is a list of pieces that repeat a box or differ in dtype. Such a list stands for "
                "one tensor; put the pieces of different tensors in a dict."
            )
        self.out.personal.pieces[key] = boxes
        form = Form(accelerator=not first.tensor.is_cpu)
        spec = Spec(memory.DTYPE_NAMES[first.tensor.dtype], first.global_shape, self.part, form, in_pieces=True)
        return self._add(key, spec, parts)


def _without_subclass(tensor: torch.Tensor, key: str) -> torch.Tensor:
    if nn.parameter.is_lazy(tensor):
        raise UnsavableError(f"{key} is a lazy parameter without values yet. Run the module once first.")
    if (plain := memory.without_subclass(tensor)) is not None:
        return plain
    raise UnsavableError(
        f"{key} is a {name_of(type(tensor))}, a tensor subclass that does not describe its inner tensors. "
        "Give it __tensor_flatten__ and __tensor_unflatten__, or save a plain tensor or a DTensor."
    )
