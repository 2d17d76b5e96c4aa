"""An ordinary epoch loop, which runs with Waypost or without, and the loaders that it is tried on."""

import os
import random
import signal
from collections import defaultdict

import numpy as np
import torch
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

import waypost

SAMPLES, EPOCHS = 14, 3


def noise():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


class Samples(data.Dataset):
    """Each sample has its number first, and then what it has drawn."""

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return torch.tensor([index, *noise()], dtype=torch.float32)


class WithOwnGenerator(Samples):
    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or np.random.default_rng(getattr(data.get_worker_info(), "seed", 1))
        return torch.tensor([index, *self.generator.random(3)], dtype=torch.float32)


class Stream(data.IterableDataset):
    """It counts its passes, and shuffles in a buffer with the global generator."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        info, buffer = data.get_worker_info(), []
        for index in range(info.id, SAMPLES, info.num_workers) if info else range(SAMPLES):
            buffer.append(torch.tensor([index, self.passes, *noise()[1:]], dtype=torch.float32))
            if len(buffer) > 3:
                yield buffer.pop(torch.randint(4, ()).item())
        yield from buffer


class StreamWithState(data.IterableDataset):
    done = 0

    def __iter__(self):
        info = data.get_worker_info()
        own = range(info.id, SAMPLES, info.num_workers) if info else range(SAMPLES)
        for index in own[self.done :]:
            self.done += 1
            yield self.load(index)
        self.done = 0

    def load(self, index):
        return torch.tensor([index, *noise()], dtype=torch.float32)

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Buckets:
    """It shuffles its batches in place, so each epoch's order depends on all before."""

    def __init__(self):
        self.batches = [[0, 1, 2], [3, 4], [5, 6, 7, 8, 9], [10, 11, 12, 13]]
        self.by_size, self.turns, self.order = defaultdict(list), np.arange(4), torch.arange(4)

    def __iter__(self):
        random.shuffle(self.batches)
        self.by_size[len(self.batches[0])].append(np.int64(1))
        self.turns, self.order = np.roll(self.turns, len(self.by_size)), self.order[torch.randperm(4)]
        self.under_way = iter([self.batches[at] for at in self.order[self.turns]])
        return self.under_way

    def __len__(self):
        return len(self.batches)


class Urn:
    """It draws each sample as it is asked for, from the generator that dropout draws from."""

    def __iter__(self):
        left = list(range(SAMPLES))
        while left:
            yield left.pop(torch.randint(len(left), ()).item())


class Ahead:
    """A wrapper that Waypost does not know."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        held = None
        for batch in self.loader:
            if held is not None:
                yield held
            held = batch
        yield held


def kept(make):
    """One loader for all epochs."""

    def build():
        loader = make()
        return lambda epoch: loader

    return build


def loader(dataset=None, **options):
    return DataLoader(Samples() if dataset is None else dataset, **{"batch_size": 4} | options)


def distributed():
    sampler = data.DistributedSampler(Samples(), num_replicas=1, rank=0)
    made = loader(sampler=sampler)
    return lambda epoch: (sampler.set_epoch(epoch), made)[1]


def rebuilt_around_one_generator():
    generator = torch.Generator().manual_seed(3)
    return lambda epoch: loader(shuffle=True, generator=generator)


def stateful(*arguments, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*arguments, batch_size=4, **options)


WORKERS, PERSISTENT = {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}
LOADERS = {
    "shuffled": kept(lambda: loader(shuffle=True)),
    "workers": kept(lambda: loader(shuffle=True, **WORKERS)),
    "persistent": kept(lambda: loader(shuffle=True, **PERSISTENT)),
    "own generator": kept(lambda: loader(shuffle=True, generator=torch.Generator().manual_seed(3))),
    "sampler's generator": kept(lambda: loader(sampler=data.RandomSampler(Samples(), generator=torch.Generator()))),
    "weighted": kept(lambda: loader(sampler=data.WeightedRandomSampler(range(1, SAMPLES + 1), SAMPLES))),
    "buckets": kept(lambda: DataLoader(Samples(), batch_sampler=Buckets())),
    "urn": kept(lambda: loader(sampler=Urn())),
    "urn with workers": kept(lambda: loader(sampler=Urn(), num_workers=1, prefetch_factor=1)),
    "distributed": distributed,
    "rebuilt subset": lambda: lambda epoch: loader(data.Subset(Samples(), torch.randperm(SAMPLES)[:11].tolist())),
    "rebuilt alike": lambda: lambda epoch: loader(shuffle=True, generator=torch.Generator().manual_seed(3)),
    "rebuilt around one generator": rebuilt_around_one_generator,
    "rebuilt persistent": lambda: lambda epoch: loader(shuffle=True, num_workers=1, persistent_workers=True),
    "data set's generator": kept(lambda: loader(WithOwnGenerator())),
    "data set's generator in workers": kept(lambda: loader(WithOwnGenerator(), **PERSISTENT)),
    "stream": kept(lambda: loader(Stream())),
    "stream in persistent workers": kept(lambda: loader(Stream(), **PERSISTENT)),
    "stream with state": kept(lambda: loader(StreamWithState())),
    "stream with state in workers": kept(lambda: loader(StreamWithState(), **WORKERS)),
    "unknown wrapper": kept(lambda: Ahead(loader(shuffle=True))),
    "torchdata": kept(lambda: stateful(Samples(), shuffle=True, num_workers=1)),
    "list": kept(lambda: list(torch.rand(4, 3, 4))),
}


def build(seed=0):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
    optim = torch.optim.AdamW(model.parameters(), 0.05)
    return {"model": model, "optim": optim, "sched": torch.optim.lr_scheduler.StepLR(optim, 1, 0.5)}


def weights(state):
    return torch.cat([each.flatten().float() for each in state["model"].state_dict().values()])


def loop(state, loader_for, epochs, batches, *, at_top=None, at_batch=None, at_end=None):
    """It accumulates over three batches, across the epochs' ends too. Returns the batches that it has trained on."""
    model, seen = state["model"], []
    for epoch in epochs:
        model.train()
        if at_top:
            at_top(epoch)
        for index, batch in batches(loader_for(epoch)):
            seen.append((epoch, index, batch.tolist()))
            loss = model(torch.cat([batch, batch + 1])).square().mean()
            loss.backward()
            if index % 3 == 1:
                state["optim"].step(), state["optim"].zero_grad()
            if at_batch:
                at_batch(epoch, index, loss)
        model.eval()
        assert loss.item() >= 0  # Scripts count on the loop having run.
        if at_end:
            at_end(epoch)
        if not at_top:
            state["sched"].step()
    return seen


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def stopped_after_each_batch(run, job, most_jobs=60):
    """`job(ckpt_for, at_batch)` is started again and again, and gets SIGTERM in its first batch."""
    for jobs in range(1, most_jobs):
        try:
            return job(lambda state, **more: waypost.Checkpointer(run, state, **more), lambda *_: terminate()), jobs
        except waypost.Preempted:
            pass
    raise AssertionError("The job makes no progress.")
