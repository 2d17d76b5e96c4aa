"""The Checkpointer: resume, and save while training goes on."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from waypost.catalog.writer import Writer
from waypost.cluster.groups import check_group
from waypost.durations import to_seconds
from waypost.engine import arguments, pending
from waypost.engine.checkpoint import Checkpoint
from waypost.engine.estimate import staging_needs
from waypost.engine.load import LoadOptions, load_into
from waypost.engine.pending import PendingSave
from waypost.engine.save import Saver
from waypost.engine.stage import Staging
from waypost.format.record import Cut
from waypost.state.findings import Globs
from waypost.storage.locations import Location, StorageOptions, open_store

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

log = logging.getLogger("waypost")


class Checkpointer:
    """Keeps `state` in the run at `location`. Make one on every rank, and call its methods on every rank.

    `state` is held by reference, read anew at each save, and restored in place. `every` is the number
    of steps between the saves of `maybe_save` and `steps`. `timeout` is how long a rank waits for the others.
    """

    def __init__(
        self,
        location: Location,
        state: MutableMapping[str, Any],
        *,
        every: int | None = None,
        allow_missing: str | Iterable[str] = (),
        allow_extra: str | Iterable[str] = (),
        prefix_strategy: Callable[[int], str] | None = None,
        storage_options: StorageOptions | None = None,
        group: ProcessGroup | None = None,
        timeout: str | timedelta = "10m",
    ) -> None:
        check_group(group)
        arguments.check_state(state, to_load=True)
        arguments.check_prefix_strategy(prefix_strategy)
        if every is not None and (isinstance(every, bool) or not isinstance(every, int)):
            raise TypeError(f"every must be a number of steps, not {every!r}.")
        if every is not None and every < 1:
            raise ValueError(f"every must be at least 1, not {every}. Leave it out to save only on request.")
        self._state, self._every = state, every
        self._options = LoadOptions(
            allow_missing=Globs(allow_missing, name="allow_missing"),
            allow_extra=Globs(allow_extra, name="allow_extra"),
            group=group,
            timeout_s=to_seconds(timeout, name="timeout"),
            storage_options=storage_options,
            to_resume=True,
        )
        self._writer = Writer(open_store(location, storage_options))
        self._staging = Staging()
        self._saver = Saver(
            self._writer,
            staging=self._staging,
            group=group,
            timeout_s=self._options.timeout_s,
            prefix_strategy=prefix_strategy,
        )
        self._last: PendingSave | None = None
        self._completed: int | None = None
        self._has_staged = self._has_stepped = self._closed = False
        self._warm()

    def resume(self, *, step: int | None = None) -> int:
        """Load the newest checkpoint that is whole, or the one of `step`, and return its step.

        Returns 0, and changes nothing, only if the run has never committed a checkpoint. Writes nothing.
        """
        self._check_open()
        failure = self._settle()
        step = None if step is None else arguments.check_step(step)
        next_attempt, _, stored = load_into(self._state, self._writer.store, step, self._options)
        folder = stored.folder if stored else None
        self._writer.resumed(Cut(folder.attempt, folder.step) if folder else None, next_attempt, [])
        self._saver.last_good = folder.step if folder else None
        self._completed, self._last = folder.step if folder else 0, None
        if stored:
            self._last = PendingSave(self._completed)
            pending.end(self._last, Checkpoint(stored))
            self._warm()
        if failure:
            raise failure
        return self._completed

    def save(self, step: int, *, metrics: Mapping[str, Any] | None = None) -> PendingSave:
        """Start saving the state as it stands after `step` updates.

        Training may go on once this returns; the checkpoint survives a crash once `wait()` has returned.
        Saving the step just saved or resumed does nothing. If the save before failed and that has not
        been raised yet, it is raised here, after this one has started.
        """
        self._check_open()
        step = arguments.check_step(step)
        if self._last and self._last.step == step and not pending.has_failed(self._last):
            return self._last
        # The failure waits, because another rank may have raised it already and be saving again.
        failure = self._settle()
        self._has_staged = True
        self._last = self._saver.start(self._state, step, metrics)
        if failure:
            raise failure
        return self._last

    def maybe_save(self, step: int, *, metrics: Mapping[str, Any] | None = None) -> PendingSave | None:
        """`save`, if one is due after `step` updates."""
        self._check_open()
        step = arguments.check_step(step)
        if self._every and step and step % self._every == 0:
            return self.save(step, metrics=metrics)
        if not self._has_stepped:  # The optimizers have their state now.
            self._has_stepped = True
            self._warm()
        return None

    def steps(self, total: int | None) -> Iterator[int]:
        """Resume, then yield each step up to `total` (None: without end), saving when due and at the end.

        A step counts as done when the loop asks for the next, so `break` and exceptions start no save.
        """
        self._check_open()
        return self._steps(None if total is None else arguments.check_step(total, name="total"))

    def _steps(self, total: int | None) -> Iterator[int]:
        done = self.resume() if self._completed is None else self._completed
        for step in itertools.count(done + 1) if total is None else range(done + 1, total + 1):
            yield step
            self._completed = step
            if step == total:
                self.save(step)
            else:
                self.maybe_save(step)
        self.wait()

    def wait(self) -> None:
        """Return once the last save is durable, or raise why it is not. Any rank may call this alone."""
        if failure := self._settle():
            raise failure

    def close(self) -> None:
        """`wait`, and give back the staging memory. Leaving a `with` block does the same."""
        failure = self._settle()
        self._closed = True
        self._staging.release()
        if failure:
            raise failure

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        try:
            self.close()
        except Exception as failure:
            if error is None:
                raise
            error.add_note(f"Also: {failure}")

    def _settle(self) -> BaseException | None:
        self._saver.join()
        return pending.take_error(self._last) if self._last else None

    def _warm(self) -> None:
        if not self._has_staged:
            size, on_gpu = staging_needs(self._state)
            self._staging.memory.warm(size, pin=on_gpu)

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("This Checkpointer is closed. Make a new one.")
