"""What the trainers' adapters have in place of a Checkpointer.

A framework has saves and a retention of its own, builds its state anew for each save, and needs parts of a checkpoint
before the objects for the rest exist.
"""

from __future__ import annotations

import logging
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import yaml

from waypost.api import load_from
from waypost.cluster.groups import Ranks
from waypost.errors import CheckpointError, NotFoundError, noted_on
from waypost.event_stream import Listener
from waypost.events import Event, StepDone, WaitDone
from waypost.format.config import as_plain, to_yaml
from waypost.format.record import RECORD_NAME
from waypost.loading.checkpoint import Checkpoint
from waypost.loading.load import LoadOptions, read_first_whole
from waypost.loading.sources import RunSource
from waypost.recovery import environment
from waypost.recovery.status import reached_before
from waypost.recovery.tier.settings import Local
from waypost.run.line import Run, start_anew
from waypost.run.names import Folder
from waypost.run.retention import Keep
from waypost.saving.pending import await_end
from waypost.saving.schedule import DEFAULT_EVERY, Schedule
from waypost.storage.locations import Location, StorageOptions, open_store, split_location
from waypost.tools.statuses import status
from waypost.training.assembly import assemble
from waypost.training.callback import check_callback
from waypost.training.core import Framework
from waypost.training.guard import Guard
from waypost.training.signals import DEFAULT

log = logging.getLogger("waypost")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The Checkpointer's arguments that a trainer takes too."""

    every: int | str | timedelta | None = DEFAULT_EVERY
    keep: Keep | None = None
    local: Local | None = None
    guard: Guard | None = None
    on_event: Callable[[Event], object] | None = None
    stop_on: Any = None
    allow_missing: str | Collection[str] = ()
    prefix_strategy: Callable[[int], str] | None = None
    storage_options: StorageOptions | None = None
    timeout: str | timedelta = "10m"
    config: Any = None
    """It is recorded together with the trainer's own arguments."""

    @classmethod
    def take_from(cls, arguments: dict[str, Any], *, but: Collection[str] = ()) -> Settings:
        names = {each.name for each in fields(cls)}.intersection(arguments).difference(but)
        return cls(**{name: arguments.pop(name) for name in names})

    def check(self, location: Location) -> None:
        """Raise now what training would raise once it has been set up."""
        open_store(location, self.storage_options)
        Schedule(self.every)
        check_callback(self.on_event)
        if self.config is not None:
            to_yaml(self.config)
        for name, kind in (("keep", Keep), ("local", Local), ("guard", Guard)):
            if not isinstance(value := getattr(self, name), kind | None):
                raise TypeError(f"{name} must be a waypost.{kind.__name__}(...) or None, not {value!r}.")
        if self.guard and self.guard.action == "rollback":
            raise ValueError(
                "A trainer's loop cannot be taken back to an earlier step while it runs, nor be made to skip a batch. "
                'Give Guard(action="stop") or Guard(action="warn").'
            )


class FoundCheckpoint(NamedTuple):
    checkpoint: Checkpoint
    result: Any
    is_ours: bool
    """Whether it is on this run's line, and so is resumed rather than loaded."""
    is_newest: bool


@dataclass
class _Call:
    folder: str
    has_ended: bool = False


_calls: defaultdict[str, list[_Call]] = defaultdict(list)
"""By location, this process's calls of a trainer's loop."""


def place_call(
    location: Location, settings: Settings, *, asks_to_resume: bool, folder: str = ""
) -> tuple[Location, Callable[[], None]]:
    """The run for one call of a trainer's loop, and what to call once that loop has ended well.

    A later call counts from step 0 again, so it gets the run `train-2` below the location, and so on. A restarted
    script makes its calls in the same order. `folder` tells trainers apart whose script has not chosen the location.
    """
    calls = _calls[url := open_store(location, settings.storage_options).url]
    at = max((at for at, call in enumerate(calls) if call.folder == folder), default=None)
    if at is None or (calls[at].has_ended and not asks_to_resume):
        at = len(calls)
        calls.append(_Call(folder))
    calls[at].has_ended = False
    return f"{url}/train-{at + 1}" if at else location, lambda: setattr(calls[at], "has_ended", True)


class FrameworkRun:
    """One call of a trainer's loop. Call its methods on every rank, unless they say otherwise."""

    def __init__(
        self,
        location: Location,
        settings: Settings,
        *,
        collect: Callable[[], Mapping[str, Any]],
        wanted: Callable[[list[int]], Collection[int]],
        read_apart: Collection[str],
        saves_unasked: bool,
        arguments: Mapping[str, Any] | None = None,
        is_adopted: bool = False,
    ) -> None:
        """`collect` gives the items of a save, and `wanted` those of the run's steps that the framework keeps.

        `read_apart` are the items that the adapter reads itself. Without `saves_unasked`, only `save` saves.
        `arguments` are the trainer's own. `is_adopted` says that the script was written without Waypost in mind.
        """
        self.live: dict[str, Any] = {}
        """The objects that a resume loads in place."""
        self._given, self._is_adopted = settings.config, is_adopted
        options: dict[str, Any] = vars(settings) | {"keep": settings.keep or Keep(last=1)}
        options["config"] = self._config(arguments or {})
        options["stop_on"] = () if not saves_unasked else DEFAULT if settings.stop_on is None else settings.stop_on
        self.ranks, self.storage_options = Ranks(None, options.pop("timeout")), settings.storage_options
        self._core, self._loop, self._closing = assemble(
            self,
            location,
            self.live,
            self.ranks,
            allow_extra=read_apart,
            framework=Framework(collect, wanted),
            **options,
        )
        self.url, self._saves_unasked, self._step = self._core.url, saves_unasked, 0
        if saves_unasked:
            self._closing.expect()

    def _config(self, arguments: Mapping[str, Any]) -> dict[str, Any] | None:
        command = {"command": sys.argv} if self._is_adopted else {}
        return {**arguments, **command, **(as_plain(self._given) or {})} or None

    def record(self, arguments: Mapping[str, Any]) -> None:
        """The trainer's arguments have changed since this was made, as in a search."""
        self._core.config = to_yaml(self._config(arguments))

    def listen(self, listener: Listener) -> None:
        self._core.listen(listener)

    def stops_on(self, number: int) -> bool:
        return self._loop.stops_on(number)

    def warm(self, state: Mapping[str, Any]) -> None:
        """Get staging memory ready for saves of about `state`. Any rank may call this alone."""
        self._core.warm(state)

    @property
    def must_resume(self) -> bool:
        """Whether the job has been started again after a failure or a requeue, whatever the script asks for."""
        is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
        return is_requeued or os.environ.get(environment.RESUME) == "1" or reached_before(self.url) > 0

    def has_checkpoints(self) -> bool:
        """At the location."""
        return self.ranks.from_first("resume()", lambda: any(self._core.checkpoint_folders()), bool)

    def resumes_unasked(self) -> bool:
        """Whether a script that asks for no resume is to get the newest checkpoint all the same, if there is one."""
        if self.must_resume:
            return True
        # With nothing at the location, the local tier may still have the job's last steps.
        if not (self._saves_unasked and self.has_checkpoints()):
            return self._saves_unasked
        return self._is_adopted and self.ranks.from_first("resume()", self._is_the_same_job_again, bool)

    def _is_the_same_job_again(self) -> bool:
        """An adopted script looks for the trainer's own files, which may be far behind, or not there yet."""
        if status(self.url, storage_options=self.storage_options).state in ("finished", "unknown"):
            return False
        stored = next(Run(self._core.store).line(), None)
        return stored is not None and Checkpoint(stored).config == yaml.safe_load(self._core.config or "")

    def begin(self, found: FoundCheckpoint | None, remedy: str, *, may_start_over: bool = False) -> None:
        """Once `live` is filled: load `found` into it, and start the run unless `found` is this run's.

        A run that has checkpoints is then refused with the `remedy`, unless the job is adopted or `may_start_over`.
        """
        if found and found.is_ours:
            step = self._step = found.checkpoint.step
            self._loop.resume(None, before=step + 1) if found.is_newest else self._loop.resume(step)
            return
        if self._saves_unasked and (may_start_over or self._is_adopted):
            self.ranks.from_first("train()", self._start_over)
        elif self._saves_unasked:
            self._core.refuse_to_start_over(remedy)
        self._loop.start_afresh(load=partial(self._load_other, found.checkpoint) if found else None)

    def _load_other(self, checkpoint: Checkpoint, options: LoadOptions) -> None:
        load_from(checkpoint, self.live, options, self.ranks, self.storage_options)

    def _start_over(self) -> None:
        if start_anew(self._core.store):
            log.warning("Training starts over in %s. Its earlier checkpoints go once a new one is saved.", self.url)

    def why_unsavable(self) -> str | None:
        """After the first update: what a save would refuse in the state, if anything."""
        try:
            self._core.rehearse(has_trained=True)
        except CheckpointError as error:
            return str(error)
        return None

    def go_on(self) -> None:
        """In place of `begin`, where the live state is that of the run's newest checkpoint, or further."""
        read_first_whole(source := self._core.source(), lambda _: True, self.ranks)
        self._core.continue_from(source)
        self._loop.start_afresh(source.stored.place.step if source.stored else 0)

    def observe(self, **metrics: Any) -> None:
        """Any ranks may call this."""
        self._loop.observe(metrics)

    def save(self, step: int, metrics: Mapping[str, Any]) -> None:
        """For a save that the framework asks for. It replaces an earlier one of that step."""
        self._loop.save_by_hand(step, metrics, in_a_step=True, anew=True)

    def end_step(self, step: int, metrics: Mapping[str, Any] | None = None, *, is_due: bool = False) -> None:
        """The state stands between two steps: save if that is due, and act on the guard and on signals."""
        if step > self._step:
            self._step = step
            if self._saves_unasked:
                self._loop.between_steps(step, metrics, "framework", is_due=is_due)
            else:
                self._core.emit(StepDone(step))

    def end(self) -> None:
        """The loop has ended. What the framework has not had saved is not saved for it, nor kept in the tier."""
        self._closing.end_training()

    def wait(self) -> Checkpoint | None:
        """The checkpoint that was last saved or resumed, once it is durable. Any rank may call this alone."""
        self._core.wait()
        self._core.emit(WaitDone())
        last = self._core.last_save(at_location=True)
        return last.wait() if last else None

    def await_commit(self) -> None:
        """Return once the last save has ended, well or badly. Any rank may call this alone."""
        if last := self._core.last_save(at_location=False):
            await_end(last)

    def close(self, error: BaseException | None = None) -> None:
        """A failed save does not hide an `error` that is on its way."""
        with noted_on(error):
            self._closing.close_quietly(error)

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
        self, read: Callable[[Checkpoint], Any], *, path: Location | None = None, step: int | None = None
    ) -> FoundCheckpoint | None:
        """The newest checkpoint in which no rank's `read` finds damage or returns None, and what it returned.

        `path` is a run or a checkpoint; by default this run, which gives None if it is empty.
        """
        self._core.wait()
        self._loop.join()
        source = self._core.source(step=step) if path is None else self._source_at(path, step)
        if (result := read_first_whole(source, read, self.ranks)) is None or source.stored is None:
            return None
        is_ours = source.where.url == self.url
        return FoundCheckpoint(Checkpoint(source.stored), result, is_ours, is_ours and source.step is None)

    def _source_at(self, path: Location, step: int | None) -> RunSource:
        parent, name = split_location(path)
        if parent != self.url or not (folder := Folder.parse(name)):
            store = open_store(path, self.storage_options)
            return (
                self._core.source(step=step)
                if store.url == self.url
                else RunSource(store, self.storage_options, step=step)
            )
        if not self.ranks.from_first("resume()", lambda: folder in self._core.checkpoint_folders(folder.step), bool):
            raise NotFoundError(f"{self.url} has no {name} on its line. waypost.checkpoints() lists what it has.")
        return self._core.source(step=folder.step)


def own_part(checkpoint: Checkpoint, item: str, rank: int, ranks: int) -> tuple[Any, bool]:
    """What this rank saved under `item`, and True; or on another number of ranks the first rank's, and False."""
    is_same = checkpoint.world_size == ranks
    return checkpoint.read(item, rank=rank * is_same), is_same
