"""An endless iterator of batches whose whole state is one global position."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Mapping
from multiprocessing.context import BaseContext
from typing import Any, Self

from torch.utils.data import DataLoader, IterableDataset

from waypost.data.arguments import default_share, given_share, whole_number
from waypost.data.feed import Feed, LoaderOptions
from waypost.data.order import Cursor, SampleOrder, derive_key
from waypost.data.reader import BatchReader
from waypost.data.saved import StateCodec
from waypost.data.tokens import TokenFiles


class Batches:
    """Batches from a map-style dataset, epoch after epoch, resumable on any world size.

    The epochs form one stream of samples. Each `next()` consumes `batch_size * world_size` of them
    and returns this rank's `batch_size`, so every batch is full and may span two epochs. Call it
    equally often on every rank; nothing here communicates.

    What the dataset and `collate_fn` draw from the global generators of Python, numpy and torch (CPU)
    depends only on `seed` and the place in the stream, and leaves the caller's generators untouched.

    `rank` and `world_size` default to those of `torch.distributed` at the time of use. With tensor or
    pipeline parallelism, give the data-parallel ones. The options from `collate_fn` on mean what they
    mean to `DataLoader`.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        batch_size: int,
        seed: int = 0,
        shuffle: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        prefetch_factor: int | None = None,
        pin_memory: bool = False,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: str | BaseContext | None = None,
    ) -> None:
        _check_dataset(dataset)
        _check_context(multiprocessing_context)
        for name, flag in (("shuffle", shuffle), ("pin_memory", pin_memory)):
            if not isinstance(flag, bool):
                raise TypeError(f"{name}={flag!r} must be True or False.")
        for name, function in (("collate_fn", collate_fn), ("worker_init_fn", worker_init_fn)):
            if function is not None and not callable(function):
                raise TypeError(f"{name}={function!r} must be a function or None.")
        self._batch_size = whole_number(batch_size, name="batch_size", least=1)
        self._share = given_share(rank, world_size)
        self._options = LoaderOptions(
            num_workers=whole_number(num_workers, name="num_workers", least=0),
            prefetch_factor=whole_number(
                2 if prefetch_factor is None else prefetch_factor, name="prefetch_factor", least=1
            ),
            pin_memory=pin_memory,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
        )
        tokens = dataset if isinstance(dataset, TokenFiles) else None
        if tokens is not None and len(tokens) != sum(tokens._chunks):
            raise TypeError(
                f"{type(dataset).__name__} changes the length of TokenFiles, so it cannot be shuffled by "
                "file. Let it hold a TokenFiles instead of deriving from it."
            )
        self._order = SampleOrder(
            [len(dataset)] if tokens is None else tokens._chunks,
            seed=whole_number(seed, name="seed", least=0),
            shuffle=shuffle,
        )
        self._reader = BatchReader(dataset, self._order, collate_fn)
        self._codec = StateCodec(self._order, dataset)
        self._cursor = Cursor()
        self._feed: Feed | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        """This rank's next batch. If it raises, nothing is consumed, and the next call tries again."""
        self._codec.check_parts()
        share = self._share or default_share()
        if self._feed is None or self._feed.share != share:
            self.close()
            self._feed = Feed(
                self._reader,
                self._options,
                batch_size=self._batch_size,
                share=share,
                worker_seed=derive_key("workers", self._order.seed, share.rank),
            )
        try:
            batch, self._cursor = self._feed.take(self._cursor)
        except BaseException:
            self.close()
            raise
        return batch

    @property
    def position(self) -> int:
        """How many samples all ranks together have consumed or skipped. Prefetched ones don't count."""
        return self._cursor.position

    @property
    def epoch(self) -> int:
        """The number of completed epochs, which is the epoch of the next sample, counted from 0."""
        return self._cursor.position // self._order.length

    @property
    def steps_per_epoch(self) -> int:
        """How many batches cover the dataset once at the present world size, rounded up."""
        share = self._share or default_share()
        return -(-self._order.length // (self._batch_size * share.world_size))

    def skip(self, start: int, stop: int) -> None:
        """Leave out the positions from `start` up to, but not including, `stop`. Call on every rank.

        Batches stay full: later samples move up. Ranges merge, and any part that is already behind
        `position` has no effect. They are part of the state, so `load_state_dict()` replaces them.
        """
        start = whole_number(start, name="start", least=0)
        stop = whole_number(stop, name="stop", least=start)
        self._cursor = self._cursor.without([(start, stop)])

    def state_dict(self) -> dict[str, Any]:
        """Plain data, equal on all ranks, that loads on any world size and batch size."""
        return self._codec.encode(self._cursor)

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raise `MismatchError` if `state` was saved with other data or settings. Changes nothing."""
        self._codec.decode(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Check `state` and go on from it, forward or back, also while workers are running."""
        self._cursor = self._codec.load(state)

    def close(self) -> None:
        """End the workers now. The position stays, and a later `next()` starts new ones."""
        feed, self._feed = self._feed, None
        if feed is not None:
            feed.close()

    def __repr__(self) -> str:
        return (
            f"<Batches of {self._batch_size} from {self._order.length:,} samples, "
            f"at position {self.position:,} in epoch {self.epoch}>"
        )


def _check_dataset(dataset: Any) -> None:
    kind = type(dataset).__name__
    if isinstance(dataset, DataLoader):
        raise TypeError(
            "Batches takes a dataset, not a DataLoader. Pass loader.dataset, and give Batches the "
            "loader's options, such as batch_size, num_workers and collate_fn."
        )
    if isinstance(dataset, str | bytes | os.PathLike):
        raise TypeError("Batches takes a dataset, not a path. For tokens, pass TokenFiles(path, seq_len=...).")
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) or not indexable:
        raise TypeError(
            f"Batches cannot jump to a position in this {kind}: it needs a map-style dataset, with "
            "__len__ and __getitem__. For an iterable dataset, put torchdata's StatefulDataLoader "
            "in the state instead."
        )
    if len(dataset) == 0:
        raise ValueError(f"The dataset ({kind}) is empty. Batches needs at least one sample.")


def _check_context(context: object) -> None:
    if context is None or isinstance(context, BaseContext):
        return
    methods = multiprocessing.get_all_start_methods()
    if context not in methods:
        error = ValueError if isinstance(context, str) else TypeError
        raise error(f"multiprocessing_context={context!r} must be one of {methods}, a context or None.")
