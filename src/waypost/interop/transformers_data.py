"""Where a Transformers job stands in its data, counted in samples, so that it holds on another number of ranks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from waypost.interop import draws, seams


@dataclass
class DataPosition:
    """In one epoch."""

    epoch: int = 0
    updates: int = 0
    skipped: int = 0
    """The samples that were consumed in batches of another size."""
    batches: int = 0
    """Those that each rank has consumed since."""
    batch_size: int = 0
    """Of all ranks together."""
    at_first: draws.Draws | None = None
    at_last: draws.Draws | None = None
    """The random streams before the epoch's first batch was asked for, and before the last so far."""

    def resize(self, batch_size: int) -> None:
        if batch_size != self.batch_size:
            self.skipped += self.batches * self.batch_size
            self.batches, self.batch_size, self.at_last = 0, batch_size, None


class _Rest:
    """A sampler without its first samples."""

    def __init__(self, whole: Any, skipped: int) -> None:
        self._whole, self._skipped = whole, skipped

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._whole, self._skipped, None)

    def __len__(self) -> int:
        return max(0, len(self._whole) - self._skipped)


class _RestOfStream(_Rest, IterableDataset[Any]):
    pass


def without_first(loader: Any, skipped: int) -> AbstractContextManager[object]:
    """Have a loader that Accelerate has prepared begin after so many samples."""
    if not skipped:
        return nullcontext()
    holder = getattr(loader, "base_dataloader", loader)
    if not isinstance(getattr(holder, "dataset", None), IterableDataset):
        while hasattr(holder, "batch_sampler"):
            holder = holder.batch_sampler
        if type(holder) is BatchSampler:
            return seams.replaced(holder, sampler=_Rest(holder.sampler, skipped))
    elif holder.num_workers <= 1:
        holder = holder.dataset if type(holder.dataset).__name__ == "IterableDatasetShard" else holder
        return seams.replaced(holder, dataset=_RestOfStream(holder.dataset, skipped))
    raise ValueError(
        "The global batch has changed in the middle of an epoch, and this loader cannot begin at a given sample: it "
        "has a batch sampler of its own, or a stream on several workers. Keep the ranks times the batch size as they "
        "were, or set ignore_data_skip=True to begin the epoch anew."
    )


class TrainerBatches:
    """Between the Trainer and its loader. Accelerate fetches one batch ahead, which draws random numbers early."""

    def __init__(self) -> None:
        self.place = DataPosition()
        self._batches: Iterator[Any] | None = None

    def batches_left(self, loader: Any) -> int | None:
        """In this epoch; None for a stream."""
        with without_first(loader, self.place.skipped):
            try:
                return max(0, len(loader) - self.place.batches)
            except TypeError:
                return None

    def updates_left(self, loader: Any, accumulation: int) -> int | None:
        return None if (left := self.batches_left(loader)) is None else math.ceil(left / accumulation)

    def replay(self, loader: Any, stack: ExitStack) -> None:
        """Go on in the middle of the epoch. `stack` lasts until its end."""
        from accelerate import skip_first_batches

        place = self.place
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(place.epoch)
        stack.enter_context(without_first(loader, place.skipped))
        again = min(place.batches, 2)
        if place.batches > again:
            loader = skip_first_batches(loader, place.batches - again)
            if hasattr(loader, "iteration"):
                loader.iteration = place.epoch
        draws.give(place.at_first)  # A sampler may draw its order from them.
        self._batches = iter(loader)
        for state in [None, place.at_last][2 - again :]:
            draws.give(state)
            next(self._batches, None)
        if not again:  # Its first batch is yet to be fetched, under the streams as they were then.
            self._batches = itertools.chain(list(itertools.islice(self._batches, 1)), self._batches)

    def end_epoch(self) -> None:
        self.place, self._batches = DataPosition(self.place.epoch + 1, batch_size=self.place.batch_size), None

    def counting(self, batches: Iterator[Any]) -> Iterator[Any]:
        """For one update. After a resume, it takes the place of `batches`."""
        place, batches = self.place, self._batches or batches
        while True:
            before = draws.take()
            try:
                batch = next(batches)
            except StopIteration:
                return
            place.at_first, place.at_last, place.batches = place.at_first or before, before, place.batches + 1
            yield batch
