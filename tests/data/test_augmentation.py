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
