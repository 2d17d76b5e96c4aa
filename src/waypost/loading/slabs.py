"""Reading tensors a slab at a time, so that memory does not grow with the checkpoint or its tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

import torch

from waypost.format.layout import ITEM_BYTES, Box, Shape
from waypost.format.record import TensorEntry
from waypost.run.reader import Found, StateReader
from waypost.state import memory

SLAB_BYTES = 16 << 20


def slabs(shape: Shape, max_elements: int) -> Iterator[Box]:
    """Boxes that hold a tensor's elements one after another, in row-major order."""
    if not all(shape):
        return
    if math.prod(shape) <= max_elements:
        yield Box.whole(shape)
        return
    dim = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= max_elements)
    rest = shape[dim + 1 :]
    rows = max_elements // math.prod(rest)
    for outer in itertools.product(*map(range, shape[:dim])):
        for at in range(0, shape[dim], rows):
            yield Box((*outer, at, *(0 for _ in rest)), (*(1 for _ in outer), min(rows, shape[dim] - at), *rest))


def read_slabs(source: StateReader, wanted: Iterable[tuple[Found, Box, str | None]]) -> Iterator[torch.Tensor]:
    """Each box in new memory, as the dtype given or as stored. Small ones are read together."""
    reads: list[tuple[object, torch.Tensor]] = []
    size = 0
    for found, box, dtype in wanted:
        assert isinstance(found.entry, TensorEntry)
        prepared = source.prepare(found, box)
        tensor = torch.empty(box.size, dtype=memory.torch_dtype(dtype or found.entry.dtype, found.key), device="cpu")
        reads.append((prepared, tensor))
        size += tensor.nbytes
        if size >= SLAB_BYTES // 2:
            source.read(reads)
            yield from (tensor for _, tensor in reads)
            reads, size = [], 0
    source.read(reads)
    yield from (tensor for _, tensor in reads)


class TensorStream:
    """The bytes of tensors, which must be taken in the order in which they were listed."""

    def __init__(self, source: StateReader, tensors: Iterable[tuple[Found, str | None]]) -> None:
        cuts = [(found, _cut(found, dtype), dtype) for found, dtype in tensors]
        self._counts = iter([len(boxes) for _, boxes, _ in cuts])
        self._slabs = read_slabs(source, ((found, box, dtype) for found, boxes, dtype in cuts for box in boxes))

    def next_tensor(self) -> Iterator[memoryview]:
        return map(memory.bytes_of, itertools.islice(self._slabs, next(self._counts)))

    def rest(self) -> Iterator[memoryview]:
        return map(memory.bytes_of, self._slabs)


def _cut(found: Found, dtype: str | None) -> list[Box]:
    entry = found.entry
    assert isinstance(entry, TensorEntry)
    # A transposed source is read in full for each slab, so a large tensor gets no more than 16.
    elements = max(SLAB_BYTES // ITEM_BYTES[dtype or entry.dtype], math.prod(entry.shape) // 16 + 1)
    return list(slabs(entry.shape, elements))
