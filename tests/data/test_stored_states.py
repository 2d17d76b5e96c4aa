"""States as release 0.1 wrote them. If one of these fails, fix the code: the values never change."""

import random

import numpy as np
import pytest
import torch
from data.samples import write_raw

from waypost.data import Batches, TokenFiles

COMMON = {"version": 1, "seed": 3, "order": "shuffled"}


@pytest.mark.parametrize(
    ("length", "position", "samples"),
    [
        (10, 17, [3, 6, 9, 7, 5, 2]),
        (10**12, 3 * 10**12 + 5, [585585875167, 42887714765, 471411532596, 867732261867]),
    ],
)
def test_a_version_1_state_goes_on_with_the_same_samples(length, position, samples):
    skips = [[position + 2, position + 4]]
    state = COMMON | {"length": length, "position": position, "skips": skips, "epoch": position // length}
    batches = Batches(range(length), batch_size=len(samples), seed=3)
    batches.load_state_dict(state)
    assert batches.state_dict() == state
    assert next(batches).tolist() == samples


def test_a_version_1_state_goes_on_with_the_same_tokens(tmp_path):
    state = COMMON | {
        "length": 12504,
        "position": 12501,
        "skips": [],
        "epoch": 0,
        "file_index": 2,
        "chunk_index": 12496,
        "file_name": "q.bin",
        "seq_len": 4,
        "files": ["p2.bin 9 005ccc895cbfc6be", "p10.bin 13 9c7afbd338fc578d", "q.bin 50000 44836cd82e19bc0d"],
    }
    for name, first, count in [("p2.bin", 0, 9), ("p10.bin", 100, 13), ("q.bin", 200, 50_000)]:
        write_raw(tmp_path / name, first + np.arange(count))
    batches = Batches(TokenFiles(tmp_path / "*.bin", seq_len=4, dtype="uint16"), batch_size=8, seed=3)
    batches.load_state_dict(state)
    assert batches.state_dict() == state
    assert next(batches)[0][:, 0].tolist() == [8040, 34760, 40256, 4, 0, 46632, 19284, 13752]


def test_samples_and_collate_fn_get_the_same_seeds_as_ever():
    def seeded():
        return random.random(), np.random.rand(), torch.initial_seed()

    class Seeds(list):
        def __getitem__(self, index):
            return seeded()

    batches = Batches(Seeds([0]), batch_size=2, seed=3, collate_fn=lambda samples: [*samples, seeded()])
    assert next(batches) == [
        (0.06722836487403383, 0.2936849691132515, 2606914768),
        (0.017899782891542815, 0.1413634265499797, 966383233),
        (0.3266554903657135, 0.413047829981663, 2460175245),
    ]
