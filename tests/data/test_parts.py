"""A Subset or ConcatDataset that holds other samples than before does not resume."""

import numpy as np
import pytest
import torch
from ranks import run_ranks
from torch.utils.data import ConcatDataset, Subset, random_split

import waypost
from waypost.data import Batches, TokenFiles


def resumed(before, after):
    next(first := Batches(before, batch_size=4))
    (second := Batches(after, batch_size=4)).load_state_dict(first.state_dict())
    return next(first), next(second)


def test_a_random_split_must_be_the_same_split():
    def split(seed):
        return random_split(range(100), [80, 20], torch.Generator().manual_seed(seed))[0]

    assert torch.equal(*resumed(split(0), split(0)))
    with pytest.raises(waypost.MismatchError, match="Give random_split a seeded generator"):
        resumed(split(0), split(1))


def test_token_files_in_a_concatenation_must_keep_their_contents_and_order(tmp_path):
    for name, first in (("a", 0), ("b", 1000)):
        np.save(tmp_path / f"{name}.npy", np.arange(first, first + 99))
    a, b = (TokenFiles(tmp_path / f"{name}.npy", seq_len=4) for name in "ab")
    assert torch.equal(*(inputs for inputs, _ in resumed(a + b, a + b)))
    for other in (b + a, a + a):
        with pytest.raises(waypost.MismatchError, match="holds other samples"):
            resumed(a + b, other)


def test_ranks_with_subsets_of_their_own_resume(tmp_path):
    def work(rank):
        first, second = (
            Batches(Subset(range(40), range(rank, 40, 2)), batch_size=2, rank=0, world_size=1) for _ in range(2)
        )
        next(first)
        waypost.save(tmp_path / "run", {"data": first}, step=1)
        waypost.load(tmp_path / "run", {"data": second})
        assert torch.equal(next(first), next(second))

    run_ranks(2, work)


@pytest.mark.parametrize("parts", [{}, {"parts": "774ce47b83703df3"}])
def test_stored_states_go_on_with_or_without_the_hash(parts):
    dataset = ConcatDataset([Subset(range(9), [7, 2, 5]), Subset(range(9), range(4))])
    batches = Batches(dataset, batch_size=2, shuffle=False)
    batches.load_state_dict(
        {"version": 1, "seed": 0, "order": "sequential", "length": 7, "position": 2, "skips": []} | parts
    )
    assert next(batches).tolist() == [5, 0]


def test_a_split_whose_indices_are_in_the_state_goes_on(tmp_path):
    def state(seed):
        part, _ = random_split(range(20), [16, 4], generator=torch.Generator().manual_seed(seed))
        return {"data": Batches(part, batch_size=4), "indices": part.indices}

    next((old := state(0))["data"])
    waypost.save(tmp_path / "run", old)
    waypost.load(tmp_path / "run", new := state(1))
    assert torch.equal(next(new["data"]), next(old["data"]))


def test_the_remedy_keeps_the_position():
    next(first := Batches(Subset(range(9), [1, 2, 3]), batch_size=1, shuffle=False))
    (second := Batches(Subset(range(9), [4, 5, 6]), batch_size=1, shuffle=False)).load_state_dict(first.state_dict())
    with pytest.raises(waypost.MismatchError, match="holds other samples"):
        next(second)
    second.load_state_dict(second.state_dict() | {"parts": None})
    assert next(second).item() == 5


@pytest.mark.parametrize("base", [Subset, ConcatDataset])
def test_a_subclass_that_keeps_none_of_the_attributes_resumes(base):
    methods = {"__init__": lambda self: None, "__len__": lambda self: 9, "__getitem__": lambda self, at: at}
    kind = type("Own", (base,), methods | {"__getitems__": lambda self, many: many})
    assert torch.equal(*resumed(kind(), kind()))


def test_a_range_and_a_list_of_the_same_indices_are_alike():
    assert torch.equal(*resumed(Subset(range(20), range(10)), Subset(range(20), list(range(10)))))
