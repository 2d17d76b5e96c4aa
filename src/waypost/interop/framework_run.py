"""A run whose saves a framework schedules, and whose state it builds anew each time.

A `Checkpointer` does not fit there: frameworks save one step twice, have their own rules for what to
keep, and need parts of a checkpoint before the objects for the rest exist.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from typing import Any, TypeVar

from waypost.cluster.channel import Operation
from waypost.cluster.groups import job_of
from waypost.drilled import stand_in
from waypost.errors import AlreadyExistsError, CorruptError, NotFoundError
from waypost.format.keys import item_of
from waypost.format.record import RECORD_NAME, Cut
from waypost.loading.checkpoint import Checkpoint, stored_of
from waypost.loading.sources import Candidates, lone_checkpoint
from waypost.run.line import Run
from waypost.run.names import Folder
from waypost.run.pruning import Pruner
from waypost.run.retention import Keep
from waypost.run.stored import Stored
from waypost.run.writer import RunWriter
from waypost.saving import pending
from waypost.saving.destination import RunLocation
from waypost.saving.host_memory import staging_needs
from waypost.saving.save import SaveDetails, Saver
from waypost.saving.snapshot import Staging
from waypost.storage.base import Store
from waypost.storage.locations import Location, StorageOptions, open_store, split_location
from waypost.storage.prefixes import check_prefix_strategy
from waypost.units import to_seconds

log = logging.getLogger("waypost")
T = TypeVar("T")

Wanted = Callable[[list[int]], Collection[int]]
"""Of a run's steps, oldest first, those that the framework wants kept."""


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
        if drill := stand_in():
            drill.refuse_framework()
        if keep is not None and not isinstance(keep, Keep):
            raise TypeError(f"keep must be a waypost.Keep, such as Keep(last=2), not {keep!r}.")
        check_prefix_strategy(prefix_strategy)
        self._arguments = location, keep, prefix_strategy, storage_options, timeout
        self.storage_options, self.timeout_s = storage_options, to_seconds(timeout, name="timeout")
        self._store = open_store(location, storage_options)
        self.url = self._store.url
        self._pruner = Pruner(self._store, keep or Keep(last=1))
        self._writer = RunWriter(self._store, pruner=self._pruner)
        self._staging = Staging()
        self._saver = Saver(self._writer, staging=self._staging, group=None, timeout_s=self.timeout_s)
        self._destination = RunLocation(self._writer, prefix_strategy)
        self._has_head = self._is_warm = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Launchers that spawn their ranks pickle the trainer."""
        return FrameworkRun, self._arguments

    def save(self, state: Mapping[str, Any], step: int, metrics: Mapping[str, Any], wanted: Wanted) -> None:
        """Start a save. Once it is committed, checkpoints that are not `wanted` are deleted."""
        details = SaveDetails(metrics=lambda: metrics)
        self.wait()
        self._pruner.also_keep, self._is_warm = wanted, True  # First, since warming would write over a snapshot.
        self._saver.start(state, step, details, self._destination)
        self._has_head = True

    def warm(self, state: Mapping[str, Any]) -> None:
        """Get staging memory ready for the first save. Any rank may call this alone."""
        if not self._is_warm:
            self._is_warm = True
            size, on_gpu = staging_needs(state)
            self._staging.memory.warm(size, pin=on_gpu)

    def wait(self) -> Checkpoint | None:
        """Return the last save's checkpoint once it is durable, or raise why not. Any rank may call this alone."""
        self._saver.join()
        last = self._saver.last
        if last and pending.has_failed(last):
            self._saver.last = None
            if failure := pending.take_error(last):
                raise failure
            return None
        return last.wait() if last else None

    def release(self, error: BaseException | None = None) -> None:
        """`wait`, and give back the staging memory. A failed save does not hide an `error` that is on its way."""
        try:
            self.wait()
        except Exception as failure:
            if error is None:
                raise
            error.add_note(f"Also: {failure}")
        finally:
            if not self._saver.busy:
                self._staging.release()
            self._is_warm = False

    def agreed(self, label: str, look: Callable[[], T], kind: Any) -> T:
        """What `look` returns on the first rank."""
        with self._operation(label) as operation:
            return operation.from_first(look, kind)

    def refuse_to_bury(self, remedy: str) -> None:
        """Raise now what the first save would raise hours from now."""

        def look() -> None:
            if not self._has_head and (newest := next(Run(self._store).line(), None)):
                raise AlreadyExistsError(
                    f"{self.url} already has checkpoints, up to {newest.url}, and this job did not resume from "
                    f"them. Nothing was written. {remedy}, or use a new location."
                )

        self.agreed("train()", look, None)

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
        source: Location | None = None,
        step: int | None = None,
        to_resume: bool,
    ) -> tuple[Checkpoint, T] | None:
        """The newest checkpoint in which no rank's `read` finds damage or returns None, and what it returned.

        `source` is a run or a checkpoint; by default this run, which gives None if it is empty. With
        `to_resume`, the next save continues from that checkpoint, if it is one of this run's.
        """
        self.wait()
        store, step = self._find(source, step)
        candidates: list[Candidates] = []
        offered: list[Stored] = []

        def offer() -> tuple[Folder | None, int] | None:
            if not candidates:
                may_be_empty = source is None and step is None
                candidates.append(Candidates(store, step, self.storage_options, to_resume=may_be_empty))
            if (found := candidates[0].next()) is None:
                return None
            offered.append(found[0])
            return found[0].folder, candidates[0].next_attempt

        def judge(verdicts: list[tuple[bool, str | None]]) -> bool:
            if damage := " ".join(dict.fromkeys(text for _, text in verdicts if text)):
                candidates[0].damage.append(damage)
            return all(usable for usable, _ in verdicts)

        while chosen := self.agreed("resume()", offer, tuple[Folder | None, int] | None):
            folder, next_attempt = chosen
            checkpoint = Checkpoint(offered[-1] if offered else self._open(store, folder))
            result, damage = None, None
            try:
                result = read(checkpoint)
            except CorruptError as error:
                damage = str(error)
            except BaseException:
                with self._operation("resume()"):
                    raise
            with self._operation("resume()") as operation:
                if not operation.agree((result is not None, damage), judge, types=(tuple[bool, str | None], bool)):
                    continue
            for text in candidates[0].damage if candidates else ():
                log.warning("Fell back to step %d, past a damaged checkpoint: %s", checkpoint.step, text)
            if to_resume and folder and store.url == self.url:
                self._writer.resumed(Cut(folder.attempt, folder.step), next_attempt, [])
                self._saver.last_good, self._has_head = folder.step, True
            assert result is not None
            return checkpoint, result
        return None

    def holds(self, checkpoint: Checkpoint) -> bool:
        return split_location(checkpoint.url)[0] == self.url

    def _find(self, source: Location | None, step: int | None) -> tuple[Store, int | None]:
        if source is None:
            return self._store, step
        parent, name = split_location(source)
        if parent == self.url and (folder := Folder.parse(name)):
            on_line = self.agreed("resume()", lambda: folder in [s.folder for s in Run(self._store).line()], bool)
            if not on_line:
                raise NotFoundError(f"{self.url} has no {name} on its line. waypost.checkpoints() lists what it has.")
            return self._store, folder.step
        return open_store(source, self.storage_options), step

    def _open(self, store: Store, folder: Folder | None) -> Stored:
        return Stored(store, folder) if folder else lone_checkpoint(store, self.storage_options)

    def _operation(self, label: str) -> Operation:
        return job_of(None).channel.operation(label, self.timeout_s)


def items_of(checkpoint: Checkpoint) -> set[str]:
    return {item_of(key) for key in stored_of(checkpoint).record().entries}


def verify_share(checkpoint: Checkpoint, rank: int, world_size: int) -> None:
    """Verify this rank's share of the files, so that all ranks together read the checkpoint once."""
    stored = stored_of(checkpoint)
    record = stored.record()
    try:
        for file in record.files[rank::world_size]:
            stored.shard(record, file).verify()
    except CorruptError as error:
        raise stored.explain(error) from None
