"""About how much a save will stage, found without calling any `state_dict()`."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from waypost.device import Device
from waypost.format import containers
from waypost.state import kinds, torch_private

_MAX_CHILDREN = 20_000


def _tensors(value: Any, depth: int = 0) -> Iterator[tuple[torch.Tensor, int]]:
    """Tensors, each with how many of its size to expect."""
    if isinstance(value, torch.Tensor):
        yield value, 1
    elif type(value) is not dict and (found := next(kinds.claiming(value), None)):
        for child, times in found[0].contents(found[1]):
            yield from ((tensor, count * times) for tensor, count in _tensors(child, depth + 1))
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
