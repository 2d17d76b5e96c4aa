"""Recognising what an adapter was trained on: the frozen weights that a `Trainable` leaves out, and its scaling.

Of each frozen tensor, a few elements are noted by their place in the whole, so they can be compared under any layout
and dtype. A sum of bits, which takes in at least the start of every row, is compared where the dtype and box allow.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import msgspec
import torch

from waypost.format.layout import Box
from waypost.state import memory, notes, scaling, torch_private
from waypost.state.construction import Constructions
from waypost.state.fragments import Fragment
from waypost.state.kinds.kind import Kind
from waypost.state.module_view import ModuleView
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk
from waypost.state.sharding import Locator

FEATURE = "base"
_SAMPLES = 8
_SUMMED_WHOLE, _SUMMED_OF_A_ROW = 1 << 20, 16
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PRECISE = ("float16", "bfloat16", "float32", "float64")


class Print(msgspec.Struct, array_like=True):
    """One rank's part of one frozen tensor. It has no dtype if its values were out of reach."""

    dtype: str = ""
    shape: tuple[int, ...] = ()
    samples: dict[int, float] = {}
    """By position in the flattened whole."""
    sums: list[tuple[tuple[int, ...], tuple[int, ...], int]] = []
    """Each with the offset and the size of its box."""


class Base(msgspec.Struct, omit_defaults=True):
    """By key."""

    frozen: dict[str, Print] = {}
    scaling: dict[str, float] = {}


class _Frozen(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    parts: list[tuple[Box, torch.Tensor]]


_printed: weakref.WeakKeyDictionary[object, tuple[list[Any], dict[str, Print]]] = weakref.WeakKeyDictionary()
"""By `Trainable`: what its frozen tensors were when they were last looked at, and their prints."""


def save(walk: SaveWalk) -> None:
    found: dict[str, Base] = {}
    for key, view in () if walk.is_early else walk.models + walk.of_compounds:
        base = found.setdefault(key, Base())
        base.scaling |= notes.by_key(key, _as_constructed(walk.constructions, view))
        if frozen := view.frozen:
            signature = _signature(frozen)
            if view.item not in _printed or _printed[view.item][0] != signature:
                prints = _prints(_readable(frozen | _fragments(view, frozen), walk.locator, key))
                _printed[view.item] = signature, {name: prints.get(name) or Print() for name in frozen}
            base.frozen |= notes.by_key(key, _printed[view.item][1])
    for key, base in found.items():
        if base.frozen or base.scaling:
            walk.own(FEATURE, key, msgspec.json.encode(base).decode())


def _as_constructed(models: Constructions | None, view: ModuleView) -> dict[str, float]:
    """What training has made of a factor comes back with the model's structure."""
    return models.of(view).scaling if models else scaling.of(view)


def _signature(frozen: Mapping[str, torch.Tensor]) -> list[Any]:
    """With the first element of each, since a merge into the base writes through `.data`, which is not counted."""
    local = [each for each in torch_private.local_tensors(list(frozen.values())) if _is_plain(each) and each.numel()]
    kinds: dict[Any, list[torch.Tensor]] = {}
    for each in local:
        kinds.setdefault((each.device, each.dtype), []).append(each)
    with torch.no_grad():
        ones = [list(map(torch.Tensor.as_strided, each, repeat((1,)), repeat((1,)))) for each in kinds.values()]
        firsts = [torch.cat(each).view(torch.uint8).tolist() for each in ones]
    return [list(frozen), list(map(torch.Tensor.data_ptr, local)), list(map(torch_private.changes, local)), firsts]


def _is_plain(tensor: torch.Tensor) -> bool:
    """Weights that are offloaded or partitioned have nothing here to go by."""
    is_dense = type(tensor) in memory.PLAIN_TENSORS and tensor.layout is torch.strided and not tensor.is_meta
    return is_dense and tensor.dtype in memory.DTYPE_NAMES and not tensor.is_complex() and memory.has_memory(tensor)


def _fragments(view: ModuleView, names: Container[str]) -> dict[str, Fragment]:
    return {name: shard.weights for name, (_, shard) in view.shards.items() if name in names}


def _readable(frozen: Mapping[str, torch.Tensor | Fragment], locator: Locator, key: str) -> dict[str, _Frozen]:
    found = {}
    for name, tensor in frozen.items():
        if isinstance(tensor, Fragment):
            found[name] = _Frozen(memory.DTYPE_NAMES[tensor.flat.dtype], tensor.shape, tensor.parts())
            continue
        share = locator.share(tensor, f"{key}/{name}") if torch_private.is_dtensor(tensor) else None
        local = torch_private.local_tensor(tensor) if share else tensor
        while not share and (inner := torch_private.inner_tensors(local)) and inner[0]:
            local = next(iter(inner[0].values()))  # Of a quantized tensor, its codes.
        if (plain := memory.without_subclass(local)) is not None:
            local = plain
        if _is_plain(local) and (share or local.numel()):
            shape = share.shape if share else tuple(local.shape)
            parts = share.parts(local.detach()) if share else [(Box.whole(shape), local.detach())]
            found[name] = _Frozen(memory.DTYPE_NAMES[local.dtype], shape, parts)
    return found


def _samples(frozen: _Frozen) -> Iterator[tuple[int, torch.Tensor]]:
    count = math.prod(frozen.shape)
    # Not evenly spaced, which would put them all into one column.
    for position in sorted({number * 0x9E3779B97F4A7C15 * count >> 64 for number in range(_SAMPLES)}):
        index, rest = list[int](), position % max(count, 1)
        for size in reversed(frozen.shape) if count else ():
            rest, at = divmod(rest, size)
            index.insert(0, at)
        for box, part in frozen.parts if count else ():
            inside = tuple(at - start for at, start in zip(index, box.offset, strict=True))
            if all(0 <= at < size for at, size in zip(inside, box.size, strict=True)):
                yield position % count, part[inside]


def _sum(frozen: _Frozen, box: Box) -> torch.Tensor | None:
    """None unless this rank has all of `box`. It wraps around, and so does not depend on the order of the terms."""
    for own, part in frozen.parts:
        if box.size == () or (len(box.size) == len(own.size) and own.overlap(box) == box):
            values = memory.box_of(part, tuple(a - b for a, b in zip(box.offset, own.offset, strict=True)), box.size)
            if values.numel() > _SUMMED_WHOLE:
                is_wide = values.dim() > 1 and values.shape[-1] > _SUMMED_OF_A_ROW
                values = values[..., :_SUMMED_OF_A_ROW] if is_wide else values[:: -(-values.numel() // _SUMMED_WHOLE)]
            return values.view(kind := _INTEGERS[values.itemsize]).sum(dtype=kind)
    return None


def _prints(frozen: Mapping[str, _Frozen], like: Mapping[str, Print] | None = None) -> dict[str, Print]:
    """The sums are of this rank's boxes, or else of those in `like`."""
    prints = {name: Print(each.dtype, each.shape) for name, each in frozen.items()}
    samples = [(name, *pair) for name, each in frozen.items() for pair in _samples(each)]
    sums = []
    for name, each in frozen.items():
        boxes = [box for box, _ in each.parts] if like is None else [Box(*box) for *box, _ in like[name].sums]
        sums += [(name, box, total) for box in boxes if (total := _sum(each, box)) is not None]
    for (name, position, _), value in zip(samples, _numbers([each[2] for each in samples], torch.float32), strict=True):
        prints[name].samples[position] = value if math.isfinite(value) else 0.0
    for (name, box, _), value in zip(sums, _numbers([each[2] for each in sums], torch.int64), strict=True):
        prints[name].sums.append((box.offset, box.size, value))
    return prints


def _numbers(scalars: Sequence[torch.Tensor], dtype: torch.dtype) -> list[Any]:
    """With one wait for each device and dtype."""
    kinds: dict[Any, list[int]] = {}
    for at, each in enumerate(scalars):
        kinds.setdefault((each.device, each.dtype), []).append(at)
    found: dict[int, Any] = {}
    for members in kinds.values():
        found.update(zip(members, torch.stack([scalars[at] for at in members]).cpu().to(dtype).tolist(), strict=True))
    return [found[at] for at in range(len(scalars))]


def _agree(stored: Print, live: Print, *, is_resume: bool) -> bool:
    both = [(value, live.samples[at]) for at, value in stored.samples.items() if at in live.samples]
    if stored.dtype == live.dtype:
        return stored.shape == live.shape and all(a == b for a, b in both) and all(s in stored.sums for s in live.sums)
    if stored.dtype not in _PRECISE or live.dtype not in _PRECISE:
        # An adapter is often trained on a quantized base, and then used on the base itself. Its other tensors tell.
        return not is_resume
    if stored.shape != live.shape:
        return False
    kinds = [torch.finfo(memory.DTYPES[name]) for name in (stored.dtype, live.dtype)]
    eps, least = max(kind.eps for kind in kinds), max(kind.tiny * kind.eps for kind in kinds)
    return all(math.isclose(a, b, rel_tol=eps, abs_tol=least) for a, b in both)


def restore(restorer: Restorer) -> None:
    for key, views in restorer.models:
        _check(restorer, key, views)


def _check(restorer: Restorer, key: str, views: Sequence[ModuleView]) -> None:
    """Refuse another base or another scaling, unless `allow_missing` says that it is meant."""
    for base in notes.read(restorer, FEATURE, key, Base):
        factors = notes.by_live_name(restorer, key, base.scaling)
        for view in views if factors else ():
            now = _as_constructed(restorer.constructions, view)
            odd = {n: f"is {now[n]}, but was {was}" for n, was in factors.items() if now.get(n, was) != was}
            refuse(restorer, key, "scaling", "an adapter that is scaled otherwise, as by another lora_alpha", odd)
        if base.frozen:
            _check_frozen(restorer, key, views, notes.by_live_name(restorer, key, base.frozen))


def _check_frozen(restorer: Restorer, key: str, views: Sequence[ModuleView], stored: dict[str, Print]) -> None:
    parameters = {name: each for view in views for name, (_, each) in view.originals.items()}
    unstored = {name: each for name, each in parameters.items() if f"{key}/{name}" not in restorer.source.entries}
    noted: dict[str, Any] = {name: each for name, each in unstored.items() if name in stored and stored[name].dtype}
    for view in views:
        noted |= _fragments(view, noted)
    live, is_resume = _prints(_readable(noted, restorer.locator, key), stored), restorer.constructions is not None
    odd = {name: "differs" for name, each in live.items() if not _agree(stored[name], each, is_resume=is_resume)}
    # Where the ranks had different tensors, as pipeline stages do, no rank can tell that one is new or gone.
    if is_resume and len(views) == 1 and _is_whole(restorer, key, views[0]):
        odd |= {name: "is new" for name in views[0].frozen if name in unstored and name not in stored}
        odd |= {name: "is gone" for name in stored if name not in parameters}
    refuse(restorer, key, "base", "another frozen base than it was saved with", odd)


def _is_whole(restorer: Restorer, key: str, view: ModuleView) -> bool:
    """Whether this rank has every tensor that was stored of the model, and so is no single stage of it."""
    names = restorer.source.children.get(key, ())
    return len(restorer.terms.members) == restorer.source.world_size == 1 or (
        restorer.same_world and set(names) <= set(map(view.name, view.state))
    )


def refuse(restorer: Restorer, key: str, what: str, why: str, odd: Mapping[str, str]) -> None:
    """`odd` says, by name, how things differ."""
    allowed, excuse = restorer.terms.allow_missing, f"{key}/({what})"
    told = [f"{key}/{name} {how}" for name, how in odd.items() if not allowed.covers(f"{key}/{name}")]
    if told and not allowed.covers(excuse):
        more = f", among {len(told)} differences" * (len(told) > 1)
        remedy = f'if you mean that, give allow_missing="{excuse}"'
        restorer.findings.problems.append(f"{key} has {why}: {told[0]}{more}; {remedy}")


KIND = Kind(save_rest=save, restore_rest=restore)
