"""The digest that a device takes. It is plain arithmetic, so the CPU can show what it sees."""

import pytest
import torch

from waypost.saving.device_digests import device_digests

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.complex64, torch.uint8]
WRITES = {
    "halved": lambda tensor: tensor // 2 if tensor.dtype is torch.uint8 else tensor * 0.5,
    "negated": torch.neg,
    "conjugated": lambda tensor: tensor.conj() if tensor.is_complex() else tensor + 2,
    "rows swapped": lambda tensor: tensor.flip(0),
    "columns rolled": lambda tensor: tensor.roll(2, 1),
    "last element": lambda tensor: tensor.index_put((torch.tensor(-1), torch.tensor(-1)), tensor[-1, -1] + 8),
}


def random(dtype, *shape):
    return (torch.randn(shape, dtype=dtype) if dtype.is_complex else torch.rand(shape) * 100 + 1).to(dtype)


@pytest.mark.parametrize("shape", [(3, 5), (256, 256), (2, 16384), (1030, 1031)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_it_sees_writes_that_change_every_word_alike_or_only_move_words(dtype, shape):
    tensor = random(dtype, *shape)
    assert len(set(device_digests([tensor, *(write(tensor) for write in WRITES.values())]))) == len(WRITES) + 1


def test_it_sees_every_single_bit():
    flipped = [torch.zeros(7, dtype=torch.uint8) for _ in range(57)]
    for bit, tensor in enumerate(flipped[1:]):
        tensor[bit // 8] = 1 << bit % 8
    assert len(set(device_digests(flipped))) == 57


@pytest.mark.parametrize("shape", [(5, 301), (6, 300), (3001, 3001)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_it_depends_on_the_value_alone(dtype, shape):
    tensor = random(dtype, *shape)
    shifted = torch.cat([tensor[0, :1], tensor.flatten()])[1:].view(shape)
    others = [random(dtype, 3), tensor.t().contiguous().t(), random(dtype, *shape), shifted]
    assert device_digests(others)[1::2] == device_digests([tensor]) * 2
