"""A committed checkpoint, as users see it. Only `read` needs torch."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, cached_property, partial
from typing import Any, cast

from waypost.errors import CorruptError, NotFoundError, StorageError
from waypost.format.keys import OWN_ITEM, item_of, leaves
from waypost.format.layout import ITEM_BYTES
from waypost.format.record import Summary, TensorEntry
from waypost.parallel import each
from waypost.run import marks
from waypost.run.damage import verify
from waypost.run.holding import LONG_READ_BYTES, holding
from waypost.run.line import Run
from waypost.run.reader import StateReader, first_held
from waypost.run.retiring import is_lost
from waypost.run.stored import Stored, lone_checkpoint
from waypost.storage.locations import Location, StorageOptions, open_store

log = logging.getLogger("waypost")


class Checkpoint:
    """The state at one step, committed and never changed. It holds no tensors and needs no process group.

    Get one from `waypost.checkpoints`, `waypost.follow`, `waypost.save` or `PendingSave.wait`.
    """

    def __init__(self, _stored: Stored) -> None:
        self._stored = _stored
        self._marks: Callable[[], marks.Marks] | None = None
        """A look that it shares with the others of one listing."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self._stored,)

    @cached_property
    def _reader(self) -> StateReader:
        from waypost.loading.tensors import CheckpointReader

        return CheckpointReader(self._stored)

    @cached_property
    def _summary(self) -> Summary:
        return self._stored.summary()

    @property
    def url(self) -> str:
        """Its folder, which `waypost.load` and `waypost.checkpoints` also take."""
        return self._stored.url

    @property
    def step(self) -> int:
        return self._stored.place.step

    @property
    def attempt(self) -> int:
        return self._stored.place.attempt

    @property
    def epoch(self) -> int | None:
        """The state's item "epoch", or else the `.epoch` of the first of its objects that has one."""
        return self._summary.epoch

    @property
    def world_size(self) -> int:
        return self._summary.world_size

    @property
    def metrics(self) -> dict[str, Any]:
        """Those that it was saved with, and its scores."""
        return marks.metrics_of(self._summary) | self._scores()

    def _scores(self) -> dict[str, Any]:
        if self._stored.folder:
            return (self._marks() if self._marks else marks.Marks(self._stored.run)).scores(self._stored.place)
        with suppress(StorageError):  # Whoever was given one folder may not be let into the one above it.
            return marks.Marks(self._stored.run).scores(self._stored.place)
        return {}

    @property
    def thinned(self) -> bool:
        """Whether `Keep(weights_every=...)` has left only its models."""
        return self._summary.is_thinned

    @property
    def config(self) -> dict[str, Any] | None:
        """The `config=` that it was saved with, as plain data."""
        import yaml

        try:
            data = self._stored.config(self._summary)
            config = None if data is None else yaml.load(data, yaml.CSafeLoader)
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            raise CorruptError(f"The config of {self.url} is malformed: {error}") from None
        except CorruptError as error:
            raise self._stored.explain(error) from None
        if not isinstance(config, dict | None):
            raise CorruptError(f"The config of {self.url} is malformed: it is not a mapping.")
        return config

    def keys(self) -> list[str]:
        """The keys of its tensors, and of the values that hold no tensors."""
        return leaves([key for key in self._stored.record().entries if item_of(key) != OWN_ITEM])

    def read(self, key: str, *, rank: int | None = None) -> Any:
        """What is stored at or below `key`, verified, on the CPU: tensors whole, objects as their state dicts.

        For something that differed between the ranks, `rank` says whose to read.
        """
        from waypost.loading.lookup import read_key

        if not isinstance(key, str):
            raise TypeError(f'A key is a string such as "model/head.weight", not {key!r}.')
        record = self._stored.record()
        if rank is not None and rank not in range(record.world_size):
            raise ValueError(f"{self.url} was saved by {record.world_size} ranks, so there is no rank {rank!r}.")
        try:
            with self._holding(key):
                return read_key(self._reader, key, rank)
        except CorruptError as error:
            raise self._stored.explain(error) from None

    def _holding(self, key: str) -> AbstractContextManager[None]:
        size_bytes = self._bytes_at(key)
        # One small tensor is read from a folder in less time than a lease would take.
        if size_bytes < LONG_READ_BYTES and key not in self._reader.children and not self._stored.is_remote:
            return nullcontext()
        return holding(self._stored, size_bytes=size_bytes)

    def _bytes_at(self, key: str) -> int:
        """Of the tensors at or below `key`."""
        reader = self._reader
        entry = first_held(reader, key).entry if key in reader.entries else None
        if isinstance(entry, TensorEntry):
            return math.prod(entry.shape) * ITEM_BYTES[entry.dtype]
        return sum(self._bytes_at(f"{key}/{name}") for name in reader.children.get(key, ()))

    def verify(self) -> None:
        """Read every byte, and raise `CorruptError`, naming each bad file, unless all are as they were saved."""
        with holding(self._stored, at_once=True):
            verify(self._stored)

    def score(self, **metrics: Any) -> None:
        """Attach metrics that came after the save, such as an evaluator's. Durable on return; one process is enough.

        They are numbers or one-element tensors. `Keep` ranks by them, and each replaces any earlier one of its name.
        """
        if not metrics:
            raise ValueError("score() needs a metric, as in score(val_loss=1.5).")
        stored, numbers = self._stored, {name: _number(name, value) for name, value in metrics.items()}
        kind, self._marks = marks.put_score(stored.run, stored.place, numbers), None
        if is_lost(stored):
            marks.remove(stored.run, stored.place, kind)
            raise NotFoundError(
                f"{self.url} cannot be scored, because it has been deleted. waypost.follow() spares it."
            )

    def pin(self) -> None:
        """Keep it whatever the retention policy says, until `unpin`."""
        stored, was_thinned = self._stored, self._stored.is_thinned()
        marks.put(stored.run, stored.place, marks.PIN)
        # Looked for after pinning, so that a deletion that won the race is not missed.
        if is_lost(stored):
            self.unpin()
            raise NotFoundError(f"{self.url} cannot be pinned, because it has been deleted.")
        if stored.is_thinned() and not was_thinned:
            raise NotFoundError(f"{self.url} was thinned just before the pin, which now keeps only its models.")

    def unpin(self) -> None:
        marks.remove(self._stored.run, self._stored.place, marks.PIN)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and self.url == other.url

    def __hash__(self) -> int:
        return hash(self.url)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.url}>"


def _number(name: str, value: Any) -> int | float:
    with suppress(ValueError, RuntimeError):
        if type(number := value.item() if hasattr(value, "item") else value) in (int, float):
            return cast("int | float", number)
    raise TypeError(f"The score {name} must be a number or a one-element tensor, not a {type(value).__name__}.")


def stored_of(checkpoint: Checkpoint) -> Stored:
    return checkpoint._stored


def newest_first(location: Location, options: StorageOptions | None, step: int | None = None) -> Iterator[Checkpoint]:
    """Of `checkpoints`, all or the one of `step`. Each record is read only when the caller comes to it."""
    run = Run(store := open_store(location, options))
    line = run.line(replaced=True, wanted=lambda each: step in (None, each))
    seen = set()
    for stored in [lone_checkpoint(store, options)] if run.is_lone_checkpoint else line:
        checkpoint = Checkpoint(stored)
        try:
            found = checkpoint._summary.step
        except (CorruptError, NotFoundError):
            continue
        if found not in seen and step in (None, found):
            seen.add(found)
            yield checkpoint


def checkpoints(location: Location, *, storage_options: StorageOptions | None = None) -> list[Checkpoint]:
    """The checkpoints on a run's line, oldest first; or the one in a checkpoint's own folder.

    Needs no process group. One whose record is damaged is left out, with a warning; if that leaves
    none, this raises `CorruptError`, since the run is not empty. Shards are not read: see `verify`.
    """
    store = open_store(location, storage_options)
    damage: list[CorruptError] = []
    marked = cache(partial(marks.Marks, store))

    def opened(stored: Stored) -> Checkpoint | None:
        checkpoint = Checkpoint(stored)
        checkpoint._marks = marked
        try:
            checkpoint._summary = stored.summary()
        except CorruptError as error:
            damage.append(error)
        except NotFoundError:
            pass
        else:
            return checkpoint
        return None

    while True:
        run, newest = Run(store), None
        if run.is_lone_checkpoint:
            found = [lone_checkpoint(store, storage_options)]
        else:
            newest = next(run.line(), None)
            found = [Stored(store, folder) for folder in run.line_folders()]
        damage.clear()
        whole = [checkpoint for checkpoint in each(opened, found, threads=store.hints.parallel) if checkpoint]
        # A live job may have pruned the newest since the listing, for one that the listing lacks.
        if newest is None or newest.exists():
            break
    if damage and not whole:
        raise CorruptError(" ".join(map(str, damage[:8])) + " No checkpoint of the run is left whole.")
    for error in damage:
        log.warning("%s It is left out.", error)
    return sorted({each.step: each for each in reversed(whole)}.values(), key=lambda each: each.step)
