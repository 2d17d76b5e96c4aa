"""What `ckpt.batches` adds to iterating a loader of cheap samples."""

import timeit

import torch
from torch.utils.data import DataLoader

import waypost
from benchmarks.harness import interleaved, scratch, show

BATCHES = 2000


class Drawing:
    def __len__(self):
        return BATCHES * 8

    def __getitem__(self, index):
        return torch.rand(4)


LOADERS = {
    "numbers, batches of 32": lambda: DataLoader(range(BATCHES * 32), 32, shuffle=True),
    "random rows, batches of 8": lambda: DataLoader(Drawing(), 8, shuffle=True),
    "the same, in a worker": lambda: DataLoader(Drawing(), 8, shuffle=True, num_workers=1, persistent_workers=True),
}


def measure(folder, make):
    """Milliseconds a batch."""
    bare, ours = make(), make()
    with waypost.Checkpointer(folder, {"model": torch.nn.Linear(8, 8)}) as checkpointer:
        epochs = checkpointer.epochs(1000)

        def per_batch(batches):
            return timeit.timeit(lambda: sum(1 for _ in batches), "gc.enable()", number=1) / BATCHES * 1000

        def with_waypost():
            next(epochs)
            return per_batch(checkpointer.batches(ours))

        took = interleaved({"bare": lambda: per_batch(enumerate(bare)), "ours": with_waypost})
        checkpointer.stop()
        next(epochs, None)
    return took["bare"], took["ours"], took["ours"] - took["bare"]


def main():
    with scratch() as folder:
        rows = [(name, *measure(folder / str(at), make)) for at, (name, make) in enumerate(LOADERS.items())]
    show("Milliseconds a batch", ["", "enumerate", "ckpt.batches", "added"], rows)
