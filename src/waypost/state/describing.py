"""From the tensors that a walk has found to their manifest. That is worked out again only when they have changed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn

from waypost.errors import UnsavableError
from waypost.format import sealed
from waypost.format.layout import Box
from waypost.format.record import Form
from waypost.state import memory, torch_private
from waypost.state.manifest import Captured, Manifest, Part, Spec
from waypost.state.sharding import Locator, MeshShare, check_local_shape

_SHORTEST_ENTRY = len('"":{"type":"tensor","dtype":"","shape":[],"rank":0},')


class Batch(NamedTuple):
    """Tensors that were found together. The lists run side by side."""

    keys: list[str]
    locals: list[torch.Tensor]
    """Plain and strided."""
    placed: list[Any] | None
    """What each is the local tensor of, if any is a DTensor's."""
    outers: list[torch.Tensor] | None
    """What says whether each is a parameter, and whether it trains. None if it is saved as neither."""
    part: str


class _Kind(NamedTuple):
    """What tensors of one dtype, shape, strides and placement have in common."""

    spec: int
    reach_bytes: int
    box: Box | None
    """The one box that each holds, if it holds exactly one."""


class _Known(NamedTuple):
    signature: list[Any]
    is_laid_out_alike: Callable[..., bool]
    described: Captured


class Describer:
    """Remembers the last structure, and none of its tensors."""

    def __init__(self) -> None:
        self._known: _Known | None = None
        self.memo: dict[Any, Any] = {}
        """For what else follows from the structure. It is emptied when that changes."""

    def describe(self, batches: list[Batch], members: Sequence[int]) -> Captured:
        """A new `Captured`, to which the caller may add."""
        tensors = list(itertools.chain.from_iterable(batch.locals for batch in batches))
        _refuse_too_many(batches, tensors)
        signature, known = [members, *map(_signature, batches), *_memory_signature(tensors)], self._known
        if known is None or known.signature != signature or not known.is_laid_out_alike(*tensors):
            self.memo.clear()
            described = _Description(members).of(batches)
            known = self._known = _Known(signature, torch_private.layout_check(tensors), described)
        manifest = known.described.manifest
        return Captured(
            Manifest(manifest.specs.copy(), manifest.tensors.copy(), manifest.aliases),
            tensors=tensors,
            parts=known.described.parts.copy(),
            replicas=known.described.replicas,
        )


def _signature(batch: Batch) -> tuple[Any, ...]:
    keys, local, placed, outers, part = batch
    flags: Any = outers is not None  # Where they are the local tensors, the check of those covers them.
    if outers is not None and outers is not local:
        flags = list(map(attrgetter("requires_grad"), outers)), torch_private.marked_as_parameters(outers)
    return keys, part, placed and torch_private.placings(placed), flags


def _memory_signature(tensors: list[torch.Tensor]) -> list[Any]:
    """Which tensors start at the same place, and how much room each has. Where that is does not matter."""
    addresses: list[Hashable] = list(map(torch.Tensor.data_ptr, tensors))
    if 0 in addresses:
        addresses = [at or memory.address(tensor) for at, tensor in zip(addresses, tensors, strict=True)]
    return [memory.repeats(addresses), memory.storage_bytes(tensors), list(map(torch.Tensor.storage_offset, tensors))]


def _refuse_too_many(batches: list[Batch], tensors: list[torch.Tensor]) -> None:
    """The record itself would show it, but only after all the work."""
    if len(tensors) * 1024 > sealed.MAX_BYTES:
        size = sum(sum(map(len, batch.keys)) for batch in batches) + len(tensors) * (_SHORTEST_ENTRY - 1)
        size += sum(map(len, map(memory.DTYPE_NAMES.get, map(attrgetter("dtype"), tensors), itertools.repeat(""))))
        if size + 2 * sum(map(torch.Tensor.dim, tensors)) > sealed.MAX_BYTES:
            most = max(batches, key=lambda batch: len(batch.keys)).keys[0].rpartition("/")[0]
            raise UnsavableError(
                f"The state has {len(tensors):,} tensors, as in {most}, and their list would pass the record's limit "
                f"of {sealed.MAX_BYTES >> 20} MiB. Stack them into fewer, larger ones."
            )


class _Description:
    def __init__(self, members: Sequence[int]) -> None:
        self._out, self._locator, self._ties = Captured(), Locator(members), memory.Ties()
        self._kinds: dict[Hashable, _Kind] = {}

    def of(self, batches: list[Batch]) -> Captured:
        numbers = itertools.count()
        for keys, local, placed, outers, self._part in batches:
            nothing = itertools.repeat(None)
            for each in zip(keys, local, placed or nothing, outers or nothing, numbers, strict=False):
                self._add(*each)
        return self._out

    def _add(self, key: str, local: torch.Tensor, placed: Any, outer: torch.Tensor | None, number: int) -> None:
        """What holds for a whole kind of tensor is left to `_kind`."""
        share = self._locator.share(placed, key) if placed is not local and torch_private.is_dtensor(placed) else None
        flags = (False, False) if outer is None else (isinstance(outer, nn.Parameter), outer.requires_grad)
        alike = id(share), local.dtype, local.shape, local.stride(), local.is_cpu or local.device, flags, self._part
        if (kind := self._kinds.get(alike)) is None:
            kind = self._kinds[alike] = self._kind(key, local, share, *flags)
        index, reach_bytes, box = kind
        if not memory.holds(local, reach_bytes):
            refuse_without_bytes(local, key)
        out = self._out
        out.manifest.tensors[key] = index
        out.parts[key] = [Part(box, number)] if box else [Part(b, number, at) for b, at in share.boxes] if share else []
        if (share or box) and (first := self._ties.first(key, local, id(share))) is not key:
            out.manifest.aliases[key] = first

    def _kind(self, key: str, local: torch.Tensor, share: MeshShare | None, is_parameter: bool, trains: bool) -> _Kind:
        refuse_without_bytes(local, key)
        if share:
            if not share.placement.ranks:
                raise UnsavableError(f"{key} is a DTensor on ranks outside group=. Pass a group that has them all.")
            check_local_shape(share, local, key)
        form = Form(
            accelerator=not local.is_cpu,
            parameter=is_parameter,
            requires_grad=trains,
            order=memory.order_of(local),
            sharding=share.sharding() if share else None,
        )
        whole, placement = (share.shape, share.placement) if share else (tuple(local.shape), None)
        specs = self._out.manifest.specs
        specs.append(Spec(memory.DTYPE_NAMES[local.dtype], whole, self._part, form, placement))
        if share:
            self._out.replicas[len(specs) - 1] = share.replica
            box = share.boxes[0][0] if len(share.boxes) == 1 else None
        else:
            box = Box.whole(whole) if local.numel() else None
        return _Kind(len(specs) - 1, memory.reach_bytes(local), box)


def refuse_without_bytes(tensor: torch.Tensor, key: str) -> None:
    if tensor.is_meta:
        raise UnsavableError(f"{key} is on the meta device and has no values. Initialise it first.")
    if tensor.dtype not in memory.DTYPE_NAMES or tensor.is_nested or tensor.layout is not torch.strided:
        kind = "nested" if tensor.is_nested else f"{tensor.layout} {tensor.dtype}".replace("torch.", "")
        raise UnsavableError(f"{key} is a {kind} tensor, which has no plain bytes. Save the tensors it is made of.")
    if not memory.has_memory(tensor):
        raise UnsavableError(f"{key} has had its storage freed, as by offloading. Bring it back first.")
