"""A tensor's element type, the boxes that it is cut into, and the ranks that wrote them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, NamedTuple, TypeAlias

import msgspec
import xxhash

_SAFETENSORS = {
    "bool": ("BOOL", 1),
    "uint8": ("U8", 1),
    "int8": ("I8", 1),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "uint16": ("U16", 2),
    "int16": ("I16", 2),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "uint32": ("U32", 4),
    "int32": ("I32", 4),
    "float32": ("F32", 4),
    "uint64": ("U64", 8),
    "int64": ("I64", 8),
    "float64": ("F64", 8),
}
_ONE_BYTE = [
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"),
    *("bits8", "bits1x8", "bits2x4", "bits4x2"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)),
]

ITEM_BYTES = {
    **{name: size for name, (_, size) in _SAFETENSORS.items()},
    **dict.fromkeys(_ONE_BYTE, 1),
    "bits16": 2,
    "complex32": 4,
    "complex64": 8,
    "complex128": 16,
}
MAX_PIECES = 1 << 20
Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
Shape: TypeAlias = tuple[int, ...]
StoredShape = Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]
Runs = tuple[tuple[Count, Count, int], ...]
"""A sequence of ranks, as (first, count, stride) runs."""

_PRIME = (1 << 127) - 1


def in_header(dtype: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape in a shard's header. Types that safetensors may not know become bytes."""
    if known := _SAFETENSORS.get(dtype):
        return known[0], shape
    return "U8", (*shape, ITEM_BYTES[dtype])


class Box(NamedTuple):
    """Offsets and sizes in a tensor's global coordinates."""

    offset: Shape
    size: Shape

    @classmethod
    def whole(cls, shape: Shape) -> Box:
        return cls((0,) * len(shape), shape)

    def overlap(self, other: Box) -> Box | None:
        starts = tuple(map(max, self.offset, other.offset))
        sizes = tuple(min(a + m, b + n) - start for a, m, b, n, start in zip(*self, *other, starts, strict=True))
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def inside(self, shape: Shape) -> bool:
        return len(self.offset) == len(self.size) == len(shape) and all(
            0 <= start <= start + size <= end for start, size, end in zip(*self, shape, strict=True)
        )


def to_runs(ranks: Iterable[int]) -> Runs:
    runs: list[tuple[int, int, int]] = []
    first = count = stride = 0
    for rank in ranks:
        if count == 1:
            count, stride = 2, rank - first
        elif count and rank == first + count * stride:
            count += 1
        else:
            if count:
                runs.append((first, count, stride))
            first, count, stride = rank, 1, 0
    if count:
        runs.append((first, count, stride))
    return tuple(runs)


def from_runs(runs: Runs) -> Iterator[int]:
    for first, count, stride in runs:
        yield from range(first, first + count * stride, stride) if stride else itertools.repeat(first, count)


def in_runs(rank: int, runs: Runs) -> bool:
    return any(
        rank in range(first, first + count * stride, stride) if stride else rank == first
        for first, count, stride in runs
    )


def runs_are_valid(runs: Runs, world_size: int) -> bool:
    return 0 < sum(count for _, count, _ in runs) <= MAX_PIECES and all(
        count > 0 and first < world_size and 0 <= first + (count - 1) * stride < world_size
        for first, count, stride in runs
    )


def _nth(runs: Runs, index: int) -> int:
    for first, count, stride in runs:
        if index < count:
            return first + index * stride
        index -= count
    raise IndexError(index)


def covers_exactly(boxes: Iterable[Box], shape: Shape) -> bool:
    """Whether `boxes`, which lie inside `shape`, hold every element once.

    Give each coordinate a pseudo-random weight, and a box the product over its dimensions of
    weight(end) - weight(start). That adds up like a volume, but a hole and an overlap of equal size
    no longer cancel, and it takes linear time where comparing boxes takes quadratic.
    """

    def weight(dim: int, at: int) -> int:
        return xxhash.xxh3_128_intdigest(b"%d:%d" % (dim, at))

    def measure(box: Box) -> int:
        edges = enumerate(zip(*box, strict=True))
        return math.prod(weight(dim, start + size) - weight(dim, start) for dim, (start, size) in edges)

    return (sum(map(measure, boxes)) - measure(Box.whole(shape))) % _PRIME == 0


def _slices(split: Sequence[tuple[int, int]], start: int, stop: int) -> list[tuple[int, int, int]]:
    """(index, offset, size) of the slices of one dimension that meet [start, stop)."""
    found = []
    index = offset = 0
    for size, count in split:
        for n in range(max(0, (start - offset) // size), min(count, -((offset - stop) // size))):
            found.append((index + n, offset + n * size, size))
        index += count
        offset += size * count
    return found


class Grid(msgspec.Struct, frozen=True, tag="grid"):
    """Each dimension is cut into slices; the cells, in row-major order, were written by `ranks`."""

    split: tuple[tuple[tuple[Count, Count], ...], ...]
    """For each dimension, its slices as (size, count) runs."""
    ranks: Runs

    @classmethod
    def of(cls, sizes: Iterable[Iterable[int]], ranks: Iterable[int]) -> Grid:
        split = tuple(tuple((size, len(list(same))) for size, same in itertools.groupby(dim)) for dim in sizes)
        return cls(split, to_runs(ranks))

    def pieces(self, wanted: Box) -> Iterator[tuple[Box, int]]:
        """The pieces that overlap `wanted`, each with the rank that wrote it."""
        counts = [sum(count for _, count in dim) for dim in self.split]
        hits = [_slices(dim, at, at + size) for dim, at, size in zip(self.split, *wanted, strict=True)]
        for cell in itertools.product(*hits):
            flat = 0
            for (index, _, _), count in zip(cell, counts, strict=True):
                flat = flat * count + index
            yield Box(tuple(c[1] for c in cell), tuple(c[2] for c in cell)), _nth(self.ranks, flat)

    def is_valid(self, shape: Shape, world_size: int) -> bool:
        return (
            all(size and count for dim in self.split for size, count in dim)
            and tuple(sum(size * count for size, count in dim) for dim in self.split) == shape
            and runs_are_valid(self.ranks, world_size)
            and math.prod(sum(n for _, n in dim) for dim in self.split) == sum(n for _, n, _ in self.ranks)
        )


class Boxes(msgspec.Struct, frozen=True, tag="boxes"):
    """Pieces that form no grid, one by one, as (offset, size, rank)."""

    boxes: tuple[tuple[StoredShape, StoredShape, Count], ...]

    def pieces(self, wanted: Box) -> Iterator[tuple[Box, int]]:
        for offset, size, rank in self.boxes:
            if (box := Box(offset, size)).overlap(wanted):
                yield box, rank

    def is_valid(self, shape: Shape, world_size: int) -> bool:
        boxes = [Box(offset, size) for offset, size, _ in self.boxes]
        return (
            all(rank < world_size for _, _, rank in self.boxes)
            and all(box.inside(shape) and all(box.size) for box in boxes)
            and covers_exactly(boxes, shape)
        )


Layout: TypeAlias = Grid | Boxes


def layout_of(writers: Mapping[Box, int], shape: Shape) -> Layout:
    """The shortest description of boxes that cover `shape` exactly."""
    boxes = sorted(writers)
    slices = [sorted({(box.offset[dim], box.size[dim]) for box in boxes}) for dim in range(len(shape))]
    sizes = [[size for _, size in dim] for dim in slices]
    if tuple(map(sum, sizes)) == shape and math.prod(map(len, sizes)) == len(boxes):
        return Grid.of(sizes, (writers[box] for box in boxes))
    return Boxes(tuple((box.offset, box.size, writers[box]) for box in boxes))


def strides_for(shape: Shape, order: Shape | None) -> Shape:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def span_of(size: Shape, strides: Shape) -> int:
    """How many elements lie from the first of a strided box to its last."""
    return 1 + sum((n - 1) * stride for n, stride in zip(size, strides, strict=True))
