"""What the trainers' adapters add to the Checkpointer's core.

A framework decides when to save and what to keep, builds its state anew for each save, and needs parts of a checkpoint
before the objects for the rest exist.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from typing import Any, TypeVar

from waypost.cluster.groups import Ranks
from waypost.errors import NotFoundError, noted_on
from waypost.format.keys import item_of
from waypost.format.record import RECORD_NAME
from waypost.loading.checkpoint import Checkpoint, stored_of
from waypost.loading.load import read_first_whole
from waypost.loading.sources import RunSource
from waypost.options import RunOptions, settled
from waypost.run.line import Run
from waypost.run.names import Folder
from waypost.run.retention import Keep
from waypost.saving.snapshot import SaveDetails
from waypost.storage.locations import Location, StorageOptions, open_store, split_location
from waypost.training.core import Core

T = TypeVar("T")


class FrameworkRun:
    """Call its methods on every rank, unless they say otherwise."""

    def __init__(
        self,
        location: Location,
        keep: Keep | None,
        prefix_strategy: Callable[[int], str] | None,
        storage_options: StorageOptions | None,
        timeout: str | timedelta,
    ) -> None:
        self._arguments = location, keep, prefix_strategy, storage_options, timeout
        keep = Keep(last=1) if keep is None else keep
        options = settled(RunOptions(client="framework", location=location, storage_options=storage_options, keep=keep))
        self.core = Core(options, Ranks(None, timeout), prefix_strategy=prefix_strategy)
        self.url, self.ranks, self.storage_options = self.core.store.url, self.core.ranks, storage_options
        self._is_warm = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Launchers that spawn their ranks pickle the trainer."""
        return FrameworkRun, self._arguments

    def save(
        self,
        state: Mapping[str, Any],
        step: int,
        metrics: Mapping[str, Any],
        wanted: Callable[[list[int]], Collection[int]],
    ) -> None:
        """Start a save. Once it is committed, `wanted` says which of the run's steps stay."""
        details = SaveDetails()
        self.core.wait()
        assert self.core.writer.pruner is not None
        self.core.writer.pruner.also_keep = wanted
        self.core.start(state, step, lambda: metrics, details, scheduled=False)

    def warm(self, state: Mapping[str, Any]) -> None:
        """Any rank may call this alone, at every step."""
        if not self._is_warm:
            self._is_warm = True
            self.core.warm(state)

    def wait(self) -> Checkpoint | None:
        """The checkpoint that was last saved or resumed, once it is durable. Any rank may call this alone."""
        self.core.wait()
        saves = self.core.durable
        return saves.last.wait() if saves.last and not saves.has_failed else None

    def release(self, error: BaseException | None = None) -> None:
        """`wait`, and give back the staging memory. A failed save does not hide an `error` that is on its way."""
        try:
            with noted_on(error):
                self.core.wait()
        finally:
            self.core.release()
            self._is_warm = False

    def refuse_to_bury(self, remedy: str) -> None:
        """Raise now what the first save would raise hours from now."""
        self.ranks.from_first("train()", lambda: self.core.writer.refuse_to_bury(remedy))

    def recognises(self, path: Location) -> bool:
        """Whether `path` is a Waypost run or checkpoint, and not the framework's own. One rank may call this."""
        try:
            if Folder.parse(split_location(path)[1]):
                return True
        except ValueError:  # A kind of URL that only the framework knows.
            return False
        store = open_store(path, self.storage_options)
        listing = store.list("")
        return store.url == self.url or RECORD_NAME in listing.files or any(map(Folder.parse, listing.folders))

    def read_newest(
        self,
        read: Callable[[Checkpoint], T | None],
        *,
        path: Location | None = None,
        step: int | None = None,
        to_resume: bool,
    ) -> tuple[Checkpoint, T] | None:
        """The newest checkpoint in which no rank's `read` finds damage or returns None, and what it returned.

        `path` is a run or a checkpoint; by default this run, which gives None if it is empty. With `to_resume`, the
        next save continues from that checkpoint, if it is one of this run's.
        """
        self.core.wait()
        source = self.core.source(step=step) if path is None else self._source_at(path, step)
        if (result := read_first_whole(source, read, self.ranks)) is None or source.stored is None:
            return None
        if to_resume and source.where.url == self.url:
            self.core.continue_from(source)
        return Checkpoint(source.stored), result

    def holds(self, checkpoint: Checkpoint) -> bool:
        return split_location(checkpoint.url)[0] == self.url

    def _source_at(self, path: Location, step: int | None) -> RunSource:
        parent, name = split_location(path)
        if parent != self.url or not (folder := Folder.parse(name)):
            return RunSource(open_store(path, self.storage_options), self.storage_options, step=step)
        if not self.ranks.from_first(
            "resume()", lambda: folder in [s.folder for s in Run(self.core.store).line()], bool
        ):
            raise NotFoundError(f"{self.url} has no {name} on its line. waypost.checkpoints() lists what it has.")
        return self.core.source(step=folder.step)


def items_of(checkpoint: Checkpoint) -> set[str]:
    return {item_of(key) for key in stored_of(checkpoint).record().entries}
