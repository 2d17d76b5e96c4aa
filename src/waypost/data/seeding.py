"""Lending the global random generators to a dataset, and giving them back untouched."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from waypost.data.order import derive_key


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
