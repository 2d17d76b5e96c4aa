"""A reader whose tensors are the means of those of several checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import msgspec
import torch

from waypost.convert.foreign import ForeignReader, ForeignTensor, put
from waypost.errors import MismatchError
from waypost.format.finite import weight_keys
from waypost.format.keys import OWN_ITEM, item_of
from waypost.format.layout import Box
from waypost.format.record import AliasEntry, Entry, TensorEntry, ValueEntry
from waypost.format.values import type_of
from waypost.loading.tensors import CheckpointReader
from waypost.run.merging import Merged
from waypost.run.models import FILES_OF_RELEASES, model_keys
from waypost.run.reader import first_held
from waypost.run.stored import Stored
from waypost.state import memory

_NO_WEIGHTS = (OWN_ITEM, FILES_OF_RELEASES)


def mean_of(sources: Sequence[Stored], shares: Sequence[float]) -> ForeignReader:
    """Where the ranks of a source differed, as in BatchNorm's statistics under DDP, the first one's counts."""
    readers = list(map(CheckpointReader, sources))
    last, keys = readers[-1], model_keys(readers[-1])
    if not keys:
        raise MismatchError(f"{last.url} holds no model, so there is nothing to average. Save the modules as items.")
    weights = _shapes(last)
    for reader in readers[:-1]:
        _compare(reader, last, weights)
    entries: dict[str, Entry] = {}
    tensors: dict[str, ForeignTensor] = {}
    for key in keys:
        entry = first_held(last, key).entry
        if isinstance(alias := last.entries[key], AliasEntry):
            entries[key] = alias
        elif isinstance(entry, ValueEntry):
            tree = Merged(last, key, None, past_conflicts=True).tree
            if type_of(tree) in ("subclass", "sparse"):
                raise MismatchError(f"{key} is quantized or sparse, so its parts have no mean. Average plain weights.")
            entries[key] = ValueEntry(json=msgspec.Raw(msgspec.json.encode(tree)))
        else:
            form = msgspec.structs.replace(entry.form, sharding=None)
            entries[key] = TensorEntry(entry.dtype, entry.shape, entry.part, rank=0, form=form)
            has_mean = key in weights and entry.dtype.startswith(("float", "bfloat", "complex"))
            terms = [pair for pair in zip(readers, shares, strict=True) if pair[1]]
            fill = partial(_fill_mean, terms, key) if has_mean else partial(_fill, last, key)
            tensors[key] = ForeignTensor(entry.dtype, entry.shape, fill)
    return ForeignReader(last.url, entries, tensors, threads=1)


def _shapes(reader: CheckpointReader) -> dict[str, tuple[int, ...]]:
    held = {
        key: first_held(reader, key).entry for key in weight_keys(model_keys(reader)) if item_of(key) not in _NO_WEIGHTS
    }
    return {key: entry.shape for key, entry in held.items() if isinstance(entry, TensorEntry)}


def _compare(reader: CheckpointReader, last: CheckpointReader, wanted: dict[str, tuple[int, ...]]) -> None:
    shapes = _shapes(reader)
    if odd := sorted(key for key in shapes | wanted if shapes.get(key) != wanted.get(key)):
        told = (f"{key} is {shapes.get(key, 'absent')} and {wanted.get(key, 'absent')}" for key in odd[:5])
        raise MismatchError(
            f"{reader.url} and {last.url} hold different models: {'; '.join(told)}. Nothing was written. "
            "Average checkpoints of one architecture."
        )


def _fill(reader: CheckpointReader, key: str, box: Box, target: torch.Tensor) -> None:
    reader.read([(reader.prepare(first_held(reader, key), box), target)])


def _fill_mean(terms: Sequence[tuple[CheckpointReader, float]], key: str, box: Box, target: torch.Tensor) -> None:
    wide = target.dtype if memory.DTYPE_NAMES[target.dtype] in ("float64", "complex64", "complex128") else torch.float32
    total, term = (torch.empty(box.size, dtype=wide, device="cpu") for _ in range(2))
    total = target if target.dtype == wide else total
    (first, share), *others = terms
    _fill(first, key, box, total)
    if share != 1:
        total.mul_(share)
    for reader, share in others:
        _fill(reader, key, box, term)
        total.add_(term, alpha=share)
    put(target, total.div_(sum(share for _, share in terms)))
