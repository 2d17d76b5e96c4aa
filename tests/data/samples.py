"""Datasets and helpers, in a module that spawned workers can import."""

import os
import random
import struct

import numpy as np
import torch

from waypost.data import Batches


def draws():
    return [random.random(), random.gauss(0, 1), np.random.rand(), np.random.randn(), torch.rand(()).item()]


class Augmented:
    """Each sample is its index, then draws from all three global generators."""

    def __len__(self):
        return 23

    def __getitem__(self, index):
        return torch.tensor([index, *draws()], dtype=torch.float64)


class ProcessIds:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return os.getpid()


def noisy_collate(samples):
    return torch.stack(samples) + sum(draws())


def take(batches, steps):
    return [next(batches).tolist() for _ in range(steps)]


def world(dataset, size, state=None, **options):
    ranks = [Batches(dataset, rank=rank, world_size=size, **options) for rank in range(size)]
    if state is not None:
        for batches in ranks:
            batches.load_state_dict(state)
    return ranks


def served(ranks, steps):
    """The samples of `steps` global batches, in the order of the stream."""
    return [sample for _ in range(steps) for batches in ranks for sample in next(batches).tolist()]


def write_raw(path, tokens, dtype="<u2"):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.asarray(tokens, dtype).tofile(path)
    return path


def llmc_bytes(tokens, *, magic=20240520, version=1, dtype="<u2", count=None):
    header = struct.pack("<3i", magic, version, len(tokens) if count is None else count)
    return header.ljust(1024, b"\0") + np.asarray(tokens, dtype).tobytes()
