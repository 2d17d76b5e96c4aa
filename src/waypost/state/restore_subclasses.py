"""Loading tensors that are made of other tensors: subclasses such as torchao's, and sparse ones."""

from __future__ import annotations

from typing import Any

import msgspec
import torch

from waypost.format.containers import find_class
from waypost.format.keys import escape
from waypost.format.values import ENTRY, Tree, tagged, type_of
from waypost.run.reader import Found
from waypost.state import sparse, torch_private
from waypost.state.restore_tensors import LoadMode, TensorRestorer
from waypost.state.restorer import Restorer
from waypost.state.sharding import MeshShare
from waypost.state.small_values import SmallEncoder


class _Described(msgspec.Struct):
    inner: list[str]
    context: Any
    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]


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
