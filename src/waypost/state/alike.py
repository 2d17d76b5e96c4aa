"""Live tensors in groups, of which a load needs to look closely only at the first."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from waypost.state import memory, torch_private


class Alike(NamedTuple):
    """Plain tensors or DTensors of one type, device, dtype, shape, strides and placement. Each has all its memory."""

    positions: list[int]
    lives: list[Any]
    locals: list[torch.Tensor]
    addresses: list[int]


def groups(lives: Sequence[Any], labels: Iterable[Hashable]) -> Iterator[Alike]:
    """For each label whose `lives` are all alike. Those with any other label are left out."""
    labelled: dict[Hashable, list[int]] = defaultdict(list)
    deque(map(list.append, map(labelled.__getitem__, labels), range(len(lives))), maxlen=0)
    for positions in labelled.values():
        members = list(map(lives.__getitem__, positions))
        local = _locals(members)
        if local is None or not _is_ordinary(first := local[0]):
            continue
        if len(local) > 1 and not torch_private.layout_check([first] * len(local))(*local):
            continue
        if memory.all_hold(local, memory.reach_bytes(first)):
            yield Alike(positions, members, local, list(map(torch.Tensor.data_ptr, local)))


def _locals(members: list[Any]) -> list[Any] | None:
    """None unless all are of one type, and placed alike."""
    if len(set(map(type, members))) > 1:
        return None
    if type(members[0]) is not torch_private.dtensor_type():
        return members
    kinds = list(map(torch_private.dtensor_kind, members))
    return torch_private.local_tensors(members) if kinds.count(kinds[0]) == len(kinds) else None


def _is_ordinary(tensor: Any) -> bool:
    return (
        type(tensor) in memory.PLAIN_TENSORS
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta)
        and tensor.numel() > 0
        and not memory.overlaps_itself(tensor)
    )
