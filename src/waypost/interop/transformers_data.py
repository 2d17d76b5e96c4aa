"""Where a Transformers job stands in its data."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

from waypost.data.loaders import Loaders
from waypost.data.passes import PassProgress
from waypost.data.torch_loaders import is_stream
from waypost.errors import MismatchError
from waypost.interop import released_data

log = logging.getLogger("waypost")

_REMEDY = "Keep the ranks, the batch size and the data as they were, or set ignore_data_skip=True to begin it anew."


class TrainerBatches:
    """Between the Trainer and its loader."""

    def __init__(self, ranks: int) -> None:
        self.loaders, self._ranks = Loaders(remedy=_REMEDY), ranks
        self.epoch = self.updates = 0
        """The updates are those made in this epoch."""
        self.batches: Iterator[Any] | None = None
        """After a resume in the middle of an epoch, what takes the place of the Trainer's own iterator."""

    def state(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "updates": self.updates, **self.loaders.state()}

    def load(self, stored: Mapping[str, Any], loader: Any, saved_ranks: int) -> None:
        self.epoch, self.updates = stored["epoch"], stored["updates"]
        if "at_first" in stored:
            streams = is_stream(getattr(loader, "dataset", None))
            self.loaders.progress = released_data.of_transformers(stored, saved_ranks, is_stream=streams)
        else:
            self.loaders.load(stored, keeps_loaders=True)

    def fits(self, loader: Any) -> bool:
        """Whether the epoch can go on at the next sample. The stock Trainer goes on in any case."""
        try:
            self.loaders.plan(loader, self._ranks)
        except MismatchError as error:
            log.warning("%s For now the Trainer goes by its count of steps, and may repeat samples.", error)
            return False
        return True

    def skip(self, batches: int, accumulation: int) -> None:
        """For a checkpoint that knows only its step."""
        self.loaders.progress, self.updates = PassProgress(batches) if batches else None, batches // accumulation

    def batches_left(self, loader: Any) -> int | None:
        """In this epoch; None for a stream."""
        return self.loaders.plan(loader, self._ranks).left()

    def updates_left(self, loader: Any, accumulation: int) -> int | None:
        return None if (left := self.batches_left(loader)) is None else math.ceil(left / accumulation)

    def open(self, loader: Any) -> Iterator[Any]:
        with self.loaders.replaying():
            return self.loaders.begin(loader, self._ranks).open()

    def end_epoch(self) -> None:
        self.loaders.progress = None
        self.loaders.end_epoch()
        self.epoch, self.updates, self.batches = self.epoch + 1, 0, None


class Through:
    """Poses as the Trainer's loader for one epoch."""

    def __init__(self, loader: Any, feed: TrainerBatches) -> None:
        self._loader, self._feed = loader, feed

    def __iter__(self) -> Iterator[Any]:
        return self._feed.open(self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
