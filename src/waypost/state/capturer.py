"""What every kind of object needs at a save: a place for its values, and a list of its tensors with their boxes."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from waypost.errors import UnsavableError
from waypost.format.containers import name_of
from waypost.format.keys import OWN_ITEM, escape
from waypost.format.layout import ITEM_BYTES, Box, Shape
from waypost.format.record import DEFAULT_PART, Form
from waypost.format.values import ENTRY, Tree, tagged
from waypost.state import memory, sparse, torch_private
from waypost.state.markers import Piece
from waypost.state.modules import ParameterNames
from waypost.state.sharding import Locator, MeshShare, Placement, check_local_shape
from waypost.state.small_values import SmallEncoder


class Spec(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """A global tensor. With neither `placement` nor `in_pieces`, the rank holds all of it."""

    dtype: str
    shape: Shape
    part: str
    form: Form
    placement: Placement | None = None
    in_pieces: bool = False

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


class Manifest(msgspec.Struct, array_like=True):
    """The structure of a rank's state. Ranks that run the same model have equal ones."""

    specs: list[Spec] = []
    tensors: dict[str, int] = {}
    """By key, an index into `specs`."""
    aliases: dict[str, str] = {}
    """The tensors that are the same memory as an earlier one."""
    values: list[str] = []
    features: list[str] = []
    """What a reader must know of, for the record's `requires`."""


class Personal(msgspec.Struct, array_like=True):
    """The part of the structure that is expected to differ from rank to rank."""

    pieces: dict[str, list[Box]] = {}
    per_rank: dict[str, int | str | None] = {}


@dataclass
class Captured:
    manifest: Manifest = field(default_factory=Manifest)
    personal: Personal = field(default_factory=Personal)
    parts: dict[str, list[tuple[Box, torch.Tensor]]] = field(default_factory=dict)
    """By key, the boxes that this rank holds. They are the live memory, not copies."""
    replicas: dict[int, int | None] = field(default_factory=dict)
    """For the spec of each DTensor, the replica that this rank is part of."""
    values: dict[str, bytes] = field(default_factory=dict)
    optimizers: list[Optimizer] = field(default_factory=list)


class _Kind(NamedTuple):
    """What tensors of one dtype, shape, strides and placement have in common."""

    spec: int
    reach_bytes: int
    box: Box | None
    """The one box that each holds, if it holds exactly one."""


class Within(enum.Enum):
    """Where the walk is. An object's own state may hold what `torch.save` would pickle, if that can come back."""

    STATE = enum.auto()
    CONSTRUCTED = enum.auto()
    """In what a new object has too, so that a function there need not be stored."""
    GROWN = enum.auto()
    """In what training makes, where there is nothing live to load into."""


class Capturer(SmallEncoder):
    """One rank's walk through a state. `Capture` adds how each kind of object is taken apart."""

    def __init__(self, members: Sequence[int]) -> None:
        super().__init__()
        self.out, self.names, self.part = Captured(), ParameterNames(), DEFAULT_PART
        self.members = members
        self.rank = dist.get_rank() if len(members) > 1 else 0
        """For values that must say whose they are."""
        self.optimizers: dict[str, list[Any]] = {}
        self._within = Within.STATE
        self._like: Any = None  # The parameter whose optimizer state is being walked.
        self._specs: dict[Spec, int] = {}
        self._kinds: dict[Hashable, _Kind] = {}
        self._ties = memory.Ties()

    @cached_property
    def _locator(self) -> Locator:
        return Locator(self.members)

    def entry(self, value: Any, key: str) -> Tree:
        """Store `value` under a key of its own."""
        if isinstance(value, torch.Tensor):
            return self._tensor(value, key)
        tree = self.encode(value, key)
        return tree if tree is ENTRY else self._value(tree, key)

    def own(self, feature: str, name: str | None, value: Any, *, like: Any = None) -> None:
        """Store something of Waypost's own. `like` is the parameter that it is placed as."""
        key = f"{OWN_ITEM}/{feature}" + ("" if name is None else f"/{name}")
        if key not in self.out.manifest.tensors:
            self._like = like
            self._inside(Within.GROWN, self.entry, value, key)
            self._like = None
            self.features.add(feature)

    def _inside(self, within: Within, walk: Callable[[Any, str], Tree], value: Any, key: str) -> Tree:
        before, self._within = self._within, within
        try:
            return walk(value, key)
        finally:
            self._within = before

    def _value(self, tree: Tree, key: str) -> Tree:
        self.out.values[key] = msgspec.json.encode(tree)
        return ENTRY

    def _tensor(self, tensor: torch.Tensor, key: str) -> Tree:
        trains = tensor.requires_grad
        if self._like is None:
            if trains or type(tensor) is nn.Parameter:
                self.names.add_tensor(key, tensor)
        elif isinstance(like := self._like, Piece) and tensor.dim() and tensor.shape == like.tensor.shape:
            return self._pieces([Piece(tensor, offset=like.offset, global_shape=like.global_shape)], key)
        if type(tensor) is torch.Tensor or not torch_private.is_dtensor(tensor):
            return self._local(tensor, tensor, None, key, trains)
        share = self._locator.share(tensor, key)
        if not share.placement.ranks:
            raise UnsavableError(f"{key} is a DTensor on ranks outside group=. Pass a group that has them all.")
        return self._local(tensor, torch_private.local_tensor(tensor), share, key, trains)

    def _local(self, outer: torch.Tensor, local: torch.Tensor, share: MeshShare | None, key: str, trains: bool) -> Tree:
        """This runs for every tensor while training waits, so what holds for a whole kind is left to `_kind`."""
        if type(local) not in memory.PLAIN_TENSORS:
            if (inner := torch_private.inner_tensors(local)) and not local.is_nested:
                return self._subclass(outer, local, *inner, share, key)
            local = _without_subclass(local, key)
        if local.layout is not torch.strided or local.is_nested:
            if share is None and not local.is_nested:
                return self._value(self.encode(sparse.split(local, key), key) | {"type": "sparse"}, key)
            _refuse_without_bytes(local, key)
        device = local.is_cpu or local.device
        alike = id(share), local.dtype, local.shape, local.stride(), device, type(outer), trains, self.part
        if (kind := self._kinds.get(alike)) is None:
            kind = self._kinds[alike] = self._kind(outer, local, share, key)
        index, reach_bytes, box = kind
        if not memory.holds(local, reach_bytes):
            _refuse_without_bytes(local, key)
        out = self.out
        out.manifest.tensors[key] = index
        out.parts[key] = [(box, local)] if box else share.parts(local) if share else []
        if (share or box) and (first := self._ties.first(key, local, id(share))) is not key:
            out.manifest.aliases[key] = first
        return ENTRY

    def _kind(self, outer: torch.Tensor, local: torch.Tensor, share: MeshShare | None, key: str) -> _Kind:
        _refuse_without_bytes(local, key)
        if share:
            check_local_shape(share, local, key)
        form = Form(
            accelerator=not local.is_cpu,
            parameter=isinstance(outer, nn.Parameter),
            requires_grad=outer.requires_grad,
            order=memory.order_of(local),
            sharding=share.sharding() if share else None,
        )
        whole, placement = (share.shape, share.placement) if share else (tuple(local.shape), None)
        index = len(self.out.manifest.specs)
        self.out.manifest.specs.append(Spec(memory.DTYPE_NAMES[local.dtype], whole, self.part, form, placement))
        if share:
            self.out.replicas[index] = share.replica
            box = share.boxes[0][0] if len(share.boxes) == 1 else None
        else:
            box = Box.whole(whole) if local.numel() else None
        return _Kind(index, memory.reach_bytes(local), box)

    def _add(self, key: str, spec: Spec, parts: list[tuple[Box, torch.Tensor]]) -> Tree:
        if spec not in self._specs:
            self._specs[spec] = len(self.out.manifest.specs)
            self.out.manifest.specs.append(spec)
        self.out.manifest.tensors[key] = self._specs[spec]
        self.out.parts[key] = [(box, tensor) for box, tensor in parts if tensor.numel()]
        return ENTRY

    def _subclass(
        self,
        outer: torch.Tensor,
        local: torch.Tensor,
        inner: dict[str, torch.Tensor],
        context: Any,
        share: MeshShare | None,
        key: str,
    ) -> Tree:
        if share:
            check_local_shape(share, local, key)
        for name, tensor in inner.items():
            # Inner tensors of the local shape are sharded as the outer one is; others, such as scales,
            # have no known place, and are compared between ranks like any plain tensor.
            placed = share if tensor.shape == local.shape else None
            self._local(tensor, tensor, placed, f"{key}/{escape(name)}", tensor.requires_grad)
        described = {
            "inner": list(inner),
            "context": self.encode(context, None),
            "dtype": str(outer.dtype).removeprefix("torch."),
            "shape": list(outer.shape),
            "stride": list(outer.stride()),
        }
        return self._value(tagged("subclass", described, name_of(type(local))), key)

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
            _refuse_without_bytes(piece.tensor, key)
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


def _refuse_without_bytes(tensor: torch.Tensor, key: str) -> None:
    if tensor.is_meta:
        raise UnsavableError(f"{key} is on the meta device and has no values. Initialise it first.")
    if tensor.dtype not in memory.DTYPE_NAMES or tensor.is_nested or tensor.layout is not torch.strided:
        kind = "nested" if tensor.is_nested else f"{tensor.layout} {tensor.dtype}".replace("torch.", "")
        raise UnsavableError(f"{key} is a {kind} tensor, which has no plain bytes. Save the tensors it is made of.")
    if not memory.has_memory(tensor):
        raise UnsavableError(f"{key} has had its storage freed, as by offloading. Bring it back first.")
