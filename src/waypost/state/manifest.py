"""What a walk through a state yields: its structure, its values, and its tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import torch
from torch.optim import Optimizer

from waypost.format.layout import ITEM_BYTES, Box, Shape
from waypost.format.record import Form
from waypost.state.sharding import Placement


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


class Part(NamedTuple):
    box: Box
    tensor: int
    """An index into `Captured.tensors`."""
    at: Shape | None = None
    """Where the box starts in that tensor, unless it is all of it."""


class Copies(NamedTuple):
    """Parameters that training keeps equal, to the bit, on all of `ranks`."""

    ranks: tuple[int, ...]
    """Global ones."""
    addresses: set[int]
    """Where this rank's lie, which tells them in a state under whatever keys."""


@dataclass
class Captured:
    manifest: Manifest = field(default_factory=Manifest)
    personal: Personal = field(default_factory=Personal)
    tensors: list[torch.Tensor] = field(default_factory=list)
    """The live memory, not copies."""
    parts: dict[str, list[Part]] = field(default_factory=dict)
    """By key, the boxes that this rank holds."""
    replicas: dict[int, int | None] = field(default_factory=dict)
    """For the spec of each DTensor, the replica that this rank is part of."""
    values: dict[str, bytes] = field(default_factory=dict)
    optimizers: list[Optimizer] = field(default_factory=list)
    copies: list[Copies] = field(default_factory=list)
    parameters: list[tuple[str, Iterable[str]]] = field(default_factory=list)
    """For each model, its key and the names of its parameters."""
