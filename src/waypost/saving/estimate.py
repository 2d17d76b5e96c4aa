"""About how much a save will stage, found without calling any `state_dict()`."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from waypost.device import Device
from waypost.format import containers
from waypost.state import torch_private
from waypost.state.markers import PerRank, Piece, Trainable

_MAX_CHILDREN = 20_000


def _tensors(value: Any, depth: int = 0) -> Iterator[tuple[torch.Tensor, int]]:
    """Tensors, each with how many of its size to expect."""
    if isinstance(value, torch.Tensor):
        yield value, 1
    elif isinstance(value, Piece):
        yield value.tensor, 1
    elif isinstance(value, PerRank):
        yield from _tensors(value.obj, depth + 1)
    elif isinstance(value, Trainable):
        yield from ((parameter, 1) for parameter in value.model.parameters() if parameter.requires_grad)
    elif isinstance(value, torch.nn.Module):
        yield from ((tensor, 1) for tensor in (*value.parameters(), *value.buffers()))
    elif isinstance(value, torch.optim.Optimizer):
        holder: Any = getattr(value, "optim", value)
        if state := getattr(holder, "state", None):
            yield from _tensors(list(state.values()), depth + 1)
        else:  # It has not stepped yet.
            for group in getattr(holder, "param_groups", ()):
                moments = 2 if "betas" in group else int(bool(group.get("momentum")))
                yield from ((parameter, moments) for parameter in group["params"] if parameter.requires_grad)
    elif depth < 6 and (branch := containers.split(value)):
        children = branch.children.values() if isinstance(branch.children, dict) else branch.children
        for child in itertools.islice(children, _MAX_CHILDREN):
            if type(child) not in (int, float, str):
                yield from _tensors(child, depth + 1)


def staging_needs(state: Mapping[str, Any], sharers: Callable[[int], int]) -> dict[Device | None, int]:
    """The bytes that come from each device, and from the host.

    `sharers` says, given the size of the unsharded tensors, among how many ranks they are likely to be dealt out.
    """
    sharded, whole = Counter[Device | None](), Counter[Device | None]()
    for tensor, count in _tensors(dict(state)):
        replicas, sizes = 1, whole
        if torch_private.is_dtensor(tensor):
            mesh, placements, _ = torch_private.dtensor_spec(tensor)
            for dim, placement in enumerate(placements):
                replicas *= mesh.size(dim) if placement.is_replicate() else 1
            tensor, sizes = torch_private.local_tensor(tensor), sharded
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided:
            sizes[Device.of(tensor)] += 0 if tensor.is_meta else tensor.nbytes * count // replicas
    ranks = sharers(whole.total())
    return sharded + Counter({device: size // ranks for device, size in whole.items()})
