"""Tensors that are made of other tensors: subclasses such as torchao's, and sparse ones."""

from __future__ import annotations

from typing import Any

import msgspec
import torch
from torch import nn

from waypost.errors import UnsavableError
from waypost.format.containers import find_class, name_of
from waypost.format.keys import escape
from waypost.format.values import ENTRY, Tree, tagged, type_of
from waypost.run.reader import Found
from waypost.state import memory, sparse, torch_private
from waypost.state.describing import refuse_without_bytes
from waypost.state.kinds.kind import Kind
from waypost.state.restore_tensors import LoadMode, TensorRestorer
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk
from waypost.state.sharding import MeshShare, check_local_shape
from waypost.state.small_values import SmallEncoder


class _Described(msgspec.Struct):
    inner: list[str]
    context: Any
    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]


def save(walk: SaveWalk, outer: torch.Tensor, local: torch.Tensor, placed: Any, key: str) -> Tree:
    """The walk calls this for a tensor that is not plain. `placed` is the DTensor whose local tensor `local` is."""
    if type(local) not in memory.PLAIN_TENSORS:
        if (inner := torch_private.inner_tensors(local)) and not local.is_nested:
            return _save_subclass(walk, outer, local, *inner, placed, key)
        local = _without_subclass(local, key)
    if local.layout is not torch.strided or local.is_nested:
        if placed is None and not local.is_nested:
            return walk.tree(walk.encode(sparse.split(local, key), key) | {"type": "sparse"}, key)
        refuse_without_bytes(local, key)
    return walk.add_strided(outer, local, placed, key)


def _save_subclass(
    walk: SaveWalk,
    outer: torch.Tensor,
    local: torch.Tensor,
    inner: dict[str, torch.Tensor],
    context: Any,
    placed: Any,
    key: str,
) -> Tree:
    if placed is not None:
        check_local_shape(walk.locator.share(placed, key), local, key)
    for name, tensor in inner.items():
        # Inner tensors of the local shape are sharded as the outer one is; others, such as scales,
        # have no known place, and are compared between ranks like any plain tensor.
        walk.add_local(tensor, tensor, placed if tensor.shape == local.shape else None, f"{key}/{escape(name)}")
    described = {
        "inner": list(inner),
        "context": walk.encode(context, None),
        "dtype": str(outer.dtype).removeprefix("torch."),
        "shape": list(outer.shape),
        "stride": list(outer.stride()),
    }
    return walk.tree(tagged("subclass", described, name_of(type(local))), key)


def _without_subclass(tensor: torch.Tensor, key: str) -> torch.Tensor:
    if nn.parameter.is_lazy(tensor):
        raise UnsavableError(f"{key} is a lazy parameter without values yet. Run the module once first.")
    if (plain := memory.without_subclass(tensor)) is not None:
        return plain
    raise UnsavableError(
        f"{key} is a {name_of(type(tensor))}, a tensor subclass that does not describe its inner tensors. "
        "Give it __tensor_flatten__ and __tensor_unflatten__, or save a plain tensor or a DTensor."
    )


def restore(restorer: Restorer, tree: Tree, key: str, live: Any) -> Any:
    if type_of(tree) == "sparse":
        return _sparse(restorer, tree, key, live)
    try:
        described = msgspec.convert(tree.get("value"), _Described)
    except msgspec.ValidationError as error:
        raise restorer.malformed(key, error) from None
    name = str(tree.get("of"))
    if isinstance(live, torch.Tensor):
        if _fits(restorer, described, name, key, live):
            return live
        if not restorer.scope.mode.loose:
            restorer.findings.problems.append(
                f"{key} was saved as a {name.rpartition(':')[2]} of shape {described.shape}, and the live "
                "tensor differs in its type, shape or settings; prepare the model as it was when it was saved"
            )
            restorer.take_all(key)
            return live
    return _make(restorer, described, name, key, live)


def _fits(restorer: Restorer, described: _Described, name: str, key: str, live: torch.Tensor) -> bool:
    """Plan to load the inner tensors in place, if `live` is of the same make."""
    share = restorer.locator.share(live, key) if torch_private.is_dtensor(live) else None
    local = torch_private.local_tensor(live) if share else live
    inner, context = torch_private.inner_tensors(local) or ({}, None)
    if (
        type(local).__qualname__ != name.rpartition(":")[2]
        or (list(inner), tuple(live.shape)) != (described.inner, described.shape)
        or SmallEncoder().encode(context, None) != described.context
    ):
        return False
    for part, tensor in inner.items():
        below = f"{key}/{escape(part)}"
        opened = restorer.open(ENTRY, below, tensor)
        if isinstance(opened, Found):
            if not restorer.tensors.into(
                below, opened, tensor, share if tensor.shape == local.shape else None, LoadMode(keeps_ties=True)
            ):
                restorer.findings.problems.append(f"{below} cannot hold what was saved")
        elif type_of(opened) == "subclass":
            with restorer.within(mode=LoadMode()):
                restore(restorer, opened, below, tensor)
    return True


def _make(restorer: Restorer, described: _Described, name: str, key: str, live: Any) -> Any:
    like = restorer.scope.mode.like
    is_sharded = torch_private.is_dtensor(like) and tuple(like.shape) == described.shape
    share = restorer.locator.share(like, key) if is_sharded else None
    problems = len(restorer.findings.problems) + len(restorer.findings.missing)
    inner = {part: _inner(restorer, f"{key}/{escape(part)}", share) for part in described.inner}
    if len(restorer.findings.problems) + len(restorer.findings.missing) > problems:
        return live
    if isinstance(like, torch.Tensor):
        inner = {part: tensor.to(like.device) for part, tensor in inner.items()}
    kind: Any = find_class(name, lambda found: hasattr(found, "__tensor_unflatten__"), live, key)
    context = restorer.decode(described.context, None)
    if share is None:
        return kind.__tensor_unflatten__(inner, context, torch.Size(described.shape), described.stride)
    local = torch_private.local_tensor(like)
    made = kind.__tensor_unflatten__(inner, context, local.shape, local.stride())
    return torch_private.dtensor_like(made, like, described.stride)


def _inner(restorer: Restorer, key: str, share: MeshShare | None) -> Any:
    """Read at once, since a subclass's constructor may look at the values or copy them."""
    found = restorer.pick(key) if key in restorer.source.entries else None
    if share is None or found is None or getattr(found.entry, "shape", None) != share.shape:
        to_cpu = restorer.tensors.to_cpu
        return restorer.read_now(ENTRY, key, as_rank=restorer.scope.as_rank, to_cpu=to_cpu)
    reader = TensorRestorer(restorer.source, restorer.locator, restorer.findings, cast=False)
    tensor = reader.allocate(found, share.local_shape or (0,) * len(share.shape), share.boxes, torch.device("cpu"))
    reader.read()
    return tensor


def _sparse(restorer: Restorer, tree: Tree, key: str, live: Any) -> Any:
    problems = len(restorer.findings.problems)
    fields = tagged("dict", tree.get("value"))
    parts = restorer.read_now(fields, key, as_rank=restorer.scope.as_rank, to_cpu=restorer.tensors.to_cpu)
    if len(restorer.findings.problems) > problems:
        return live
    try:
        made = sparse.build(parts)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError) as error:
        raise restorer.malformed(key, error) from None
    place = live if isinstance(live, torch.Tensor) else restorer.scope.mode.like
    if isinstance(place, torch.Tensor):
        made = made.to(place.device)
    if restorer.scope.mode.loose or not isinstance(live, torch.Tensor):
        return made
    if (live.layout, live.shape, live.dtype) != (made.layout, made.shape, made.dtype):
        restorer.findings.problems.append(
            f"{key} was saved as a {made.layout} tensor of {tuple(made.shape)} and {made.dtype}"
        )
        return live
    return made


KIND = Kind(make=restore)
