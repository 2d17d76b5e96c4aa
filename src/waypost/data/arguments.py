"""Checks of arguments, the wording that their errors share, and which rank they say that this is."""

from __future__ import annotations

import operator
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist


def whole_number(value: Any, *, name: str, least: int) -> int:
    """`value` as a plain int; errors call the argument `name`."""
    problem = f"{name}={value!r} must be a whole number, {least} or more."
    if isinstance(value, bool):
        raise TypeError(problem)
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(problem) from None
    if number < least:
        raise ValueError(problem)
    return number


def listing(problems: Sequence[str], *, most: int = 10) -> str:
    """One line for each problem, cut short so that thousands of files stay readable."""
    lines = [f"- {problem}" for problem in problems[:most]]
    if len(problems) > most:
        lines.append(f"- and {len(problems) - most:,} more")
    return "\n".join(lines)


class DataShare(NamedTuple):
    rank: int
    world_size: int


def given_share(rank: int | None, world_size: int | None) -> DataShare | None:
    """The share that the arguments name, or None if they leave it to `torch.distributed`."""
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise ValueError(
            f"Got rank={rank} and world_size={world_size}. Give both (the data-parallel rank and size), "
            "or neither to take them from torch.distributed."
        )
    share = DataShare(whole_number(rank, name="rank", least=0), whole_number(world_size, name="world_size", least=1))
    if share.rank >= share.world_size:
        raise ValueError(
            f"rank={rank} must be below world_size={world_size}. "
            "Give the rank within the data-parallel group, not the global rank."
        )
    return share


def default_share() -> DataShare:
    """This process's place in the default process group, or in the one its launcher has announced."""
    if dist.is_available() and dist.is_initialized():
        return DataShare(dist.get_rank(), dist.get_world_size())
    # Without this, every rank would get the same batches until init_process_group().
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size):
        return DataShare(int(rank), int(world_size))
    return DataShare(0, 1)
