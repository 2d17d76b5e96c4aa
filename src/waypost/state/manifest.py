"""What a rank holds, without the data: all that planning a save needs to know."""

from __future__ import annotations

import math

import msgspec

from waypost.format.dtypes import ITEM_BYTES
from waypost.format.layout import Box, Shape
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
