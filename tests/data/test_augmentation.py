import random

import numpy as np
import pytest
import torch
from data.samples import Augmented, draws, noisy_collate, served, take, world
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from waypost.data import Batches


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@pytest.mark.parametrize(("workers", "context"), [(0, None), (1, "fork"), (2, "fork"), (1, "spawn")])
def test_augmentation_replays_with_any_workers(workers, context):
    options = {"batch_size": 4, "collate_fn": noisy_collate}
    unbroken = Batches(Augmented(), **options)
    take(unbroken, 3)
    resumed = Batches(Augmented(), num_workers=workers, multiprocessing_context=context, **options)
    resumed.load_state_dict(unbroken.state_dict())
    expected = take(unbroken, 8)
    seed_all(99)
    assert take(resumed, 8) == expected


@pytest.mark.parametrize("dataset", [Augmented(), Subset(Augmented(), range(3, 20))])
def test_a_sample_is_augmented_alike_on_any_world_size(dataset):
    assert served(world(dataset, 3, batch_size=2), 10) == served(world(dataset, 1, batch_size=5), 12)


def test_draws_differ_between_samples_epochs_seeds_and_libraries():
    samples = [row for seed in (0, 1) for row in next(Batches(Augmented(), batch_size=46, seed=seed)).tolist()]
    values = [round(value, 7) for sample in samples for value in sample[1:]]
    assert len(set(values)) == len(values) == 92 * 5


def test_a_dataset_that_reads_in_bulk_gets_whole_batches_and_replays():
    class Bulk(Augmented):
        def __getitems__(self, indices):
            return [torch.tensor([len(indices), *draws()]) for _ in indices]

    plain = take(Batches(Bulk(), batch_size=4), 3)
    assert plain[0][0][0] == 4
    assert plain[0] != plain[1]
    assert take(Batches(Bulk(), batch_size=4, num_workers=2, multiprocessing_context="fork"), 3) == plain


@pytest.mark.parametrize("workers", [0, 2])
def test_the_training_generators_are_left_alone(workers):
    # One draw first, so that Python and numpy each hold a spare Gaussian.
    seed_all(5)
    expected = [draws(), draws()]
    seed_all(5)
    first = draws()
    batches = Batches(Augmented(), batch_size=4, num_workers=workers, collate_fn=noisy_collate)
    state = batches.state_dict()
    take(batches, 7)
    batches.load_state_dict(state)
    take(batches, 2)
    batches.close()
    assert [first, draws()] == expected
    assert torch.initial_seed() == 5


def test_a_failing_sample_leaves_the_generators_alone():
    before = torch.get_rng_state()
    with pytest.raises(ZeroDivisionError):
        next(Batches(Augmented(), batch_size=2, collate_fn=lambda samples: 1 / 0))
    assert torch.equal(torch.get_rng_state(), before)


def test_the_accelerators_are_not_reseeded():
    torch.manual_seed(5)
    before = torch.cuda.get_rng_state() if torch.cuda.is_available() else None
    # Until CUDA starts, torch queues the seed for it here.
    queued = torch.cuda._lazy_seed_tracker.get_calls()
    take(Batches(Augmented(), batch_size=4, collate_fn=noisy_collate), 2)
    assert torch.cuda._lazy_seed_tracker.get_calls() == queued
    assert before is None or torch.equal(torch.cuda.get_rng_state(), before)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return (torch.rand(()),)


@pytest.mark.parametrize("kind", [TensorDataset, Noisy])
def test_only_a_dataset_that_cannot_draw_is_spared_the_seeding(kind, monkeypatch):
    seeds = []
    monkeypatch.setattr(random, "seed", seeds.append)
    rows = torch.zeros(4)
    next(Batches(Subset(ConcatDataset([TensorDataset(rows), kind(rows)]), range(6)), batch_size=6))
    assert len(seeds) == (6 if kind is Noisy else 0)


WIDTH = 2


class Dice:
    def __getitem__(self, index):
        return random.random()


def rows_of(getter, **more):
    """A class of the user's, with `getter` as its `__getitem__`."""
    members = {"__getitem__": getter, "__len__": lambda self: 6, "noise": property(lambda self: random.random())}
    rows = type("Rows", (torch.utils.data.Dataset,), members | more)()
    vars(rows).update(x=torch.arange(12.0), y=np.arange(12), columns=(("ids", np.eye(6)),), transform=None)
    vars(rows).update(transforms=[], dice=(Dice(),) * 6, boxed=np.array([Dice()] * 6), rand=torch.zeros(6))
    return rows


def imports(self, at):
    from random import random

    return random()


def counts(self, at):
    self.last = at
    return at


def transformed(self, at):
    return self.transform(self.x[at]) if self.transform else self.x[at]


ONLY_INDEX = {
    "pairs": lambda self, at: (self.x[at], self.y[at]),
    "windows": lambda self, at: torch.from_numpy(self.y[at * WIDTH : (at + 1) * WIDTH].astype(np.int64)).long(),
    "columns": lambda self, at: {name: torch.as_tensor(column[at]) for name, column in self.columns},
    "no transform": transformed,
}
MAY_DRAW = {
    "torch": lambda self, at: self.x[at] + torch.rand(()),
    "at one index": lambda self, at: random.random() if at == 5 else 0.0,
    "a method": lambda self, at: self.x[at].clone().normal_(),
    "the seed": lambda self, at: torch.initial_seed(),
    "a name that the dataset has too": lambda self, at: self.rand[at] + torch.rand(()),
    "a comprehension": lambda self, at: [np.random.rand() for _ in range(2)],
    "a list that may grow": lambda self, at: [at, *(transform(at) for transform in self.transforms)],
    "a property": lambda self, at: self.noise,
    "an item": lambda self, at: self.dice[at][0],
    "an array of objects": lambda self, at: self.boxed[at][0],
    "a default": lambda self, at, draw=random.random: draw(),
    "a closure": (lambda draw: lambda self, at: draw())(random.random),
    "a global": lambda self, at: Dice()[at],
    "itself": lambda self, at: len(self),
    "an import": imports,
    "a write": counts,
}


@pytest.mark.parametrize("name", [*ONLY_INDEX, *MAY_DRAW])
def test_a_class_of_the_users_is_seeded_unless_its_code_only_indexes(name, monkeypatch):
    seeds = []
    monkeypatch.setattr(random, "seed", seeds.append)
    next(Batches(rows_of((ONLY_INDEX | MAY_DRAW)[name]), batch_size=6))
    assert len(seeds) == (0 if name in ONLY_INDEX else 6)


def test_a_bulk_read_is_seeded_whatever_getitem_does():
    rows = rows_of(ONLY_INDEX["pairs"], __getitems__=lambda self, indices: torch.rand(len(indices)).tolist())
    assert torch.equal(*(next(Batches(rows, batch_size=6)) for _ in range(2)))


def test_a_transform_that_is_set_later_draws_as_if_it_had_always_been_there():
    early, late = rows_of(transformed), rows_of(transformed)
    early.transform = torch.rand_like
    first, second = Batches(early, batch_size=3), Batches(late, batch_size=3)
    assert not torch.equal(next(first), next(second))
    late.transform = torch.rand_like
    assert torch.equal(next(first), next(second))
