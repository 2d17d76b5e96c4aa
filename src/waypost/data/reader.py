"""Turning positions into a collated batch, with the same result in any process."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, default_collate

from waypost.data.drawless import Drawless
from waypost.data.order import SampleOrder, derive_key


class Seeder:
    """Seeds Python's, numpy's and torch's CPU generator from a position in the stream."""

    def __init__(self, seed: int, purpose: str) -> None:
        # All three are Mersenne Twisters: under one key, two would draw the same numbers.
        self._keys = [derive_key(purpose, seed, library) for library in ("python", "numpy", "torch")]

    def seed(self, position: int) -> None:
        # numpy and torch keep 32 bits of a seed. A hash would repeat one within some 80,000
        # samples; an odd stride repeats none before all 2**32 are used.
        stride = position * 0x9E3779B1
        for_python, for_numpy, for_torch = self._keys
        random.seed(for_python + stride)
        np.random.seed((for_numpy + stride) & 0xFFFFFFFF)
        # Not torch.manual_seed(), which would reseed the accelerators too.
        torch.default_generator.manual_seed((for_torch + stride) & 0xFFFFFFFF)


@contextmanager
def generators_kept() -> Iterator[None]:
    """Put the three generators back as they were, also after an error."""
    of_python = random.getstate()
    of_numpy = np.random.get_state(legacy=False)
    of_torch = torch.default_generator.get_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.default_generator.set_state(of_torch)


class BatchReader(Dataset[Any]):
    """The dataset that torch's `DataLoader` sees: its index is all the positions of one batch."""

    def __init__(self, dataset: Any, order: SampleOrder, collate_fn: Callable[[list[Any]], Any] | None) -> None:
        self.dataset = dataset
        self.in_worker = False
        self._order = order
        self._collate = default_collate if collate_fn is None else collate_fn
        self._in_bulk = _reads_in_bulk(dataset)
        self._sample_seeder = Seeder(order.seed, "sample")
        self._collate_seeder = None if collate_fn is None else Seeder(order.seed, "collate")

    @cached_property
    def _drawless(self) -> Drawless:
        return Drawless(self.dataset)

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is spawned judges its own copy of the dataset."""
        return {name: value for name, value in vars(self).items() if name != "_drawless"}

    def __getitem__(self, spans: list[range]) -> Any:
        positions = [position for span in spans for position in span]
        indices = [index for span in spans for index in self._order.indices(span)]
        may_draw = not self._drawless
        seeds = may_draw or self._collate_seeder is not None
        try:
            with generators_kept() if seeds and not self.in_worker else nullcontext():
                samples = self._read_seeded(positions, indices) if may_draw else [self.dataset[at] for at in indices]
                if self._collate_seeder is not None:
                    self._collate_seeder.seed(positions[0])
                return self._collate(samples)
        except StopIteration as error:
            # Passed on as it is, it would end the training loop as if all were well.
            raise RuntimeError("The dataset or collate_fn raised StopIteration.") from error

    def _read_seeded(self, positions: list[int], indices: list[int]) -> Any:
        if self._in_bulk:
            self._sample_seeder.seed(positions[0])
            return self.dataset.__getitems__(indices)
        samples = []
        for position, index in zip(positions, indices, strict=True):
            self._sample_seeder.seed(position)
            samples.append(self.dataset[index])
        return samples


def _reads_in_bulk(dataset: Any) -> bool:
    # Subset always has __getitems__, but only loops unless the dataset under it has one too.
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))
