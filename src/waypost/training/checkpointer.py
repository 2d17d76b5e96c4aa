"""The Checkpointer: a run that looks after itself."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar

from waypost.cluster.groups import Ranks
from waypost.errors import noted_on
from waypost.events import Event, WaitDone
from waypost.loading.checkpoint import Checkpoint
from waypost.recovery.tier.settings import Local
from waypost.run.names import check_step
from waypost.run.retention import Keep
from waypost.saving.overlap import WhatOverlaps
from waypost.saving.pending import PendingSave
from waypost.saving.schedule import DEFAULT_EVERY
from waypost.state.small_values import plain_metrics
from waypost.storage.locations import Location, StorageOptions
from waypost.training.assembly import assemble
from waypost.training.fork import Fork
from waypost.training.guard import Guard
from waypost.training.late_metrics import LateMetrics
from waypost.training.restoring import RestoreEvent
from waypost.training.signals import DEFAULT
from waypost.training.steps import Steps

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from waypost.training.epochs import Epochs

T = TypeVar("T")


class Enumerated(Generic[T]):
    """What `Checkpointer.batches` returns. It has the loader's length, for a progress bar."""

    def __init__(self, begin: Callable[[], Iterator[tuple[int, T]]], loader: Any) -> None:
        self._begin, self._loader = begin, loader

    def __iter__(self) -> Iterator[tuple[int, T]]:
        return self._begin()

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True


class Checkpointer:
    """Keeps `state` in the run at `location`. Make one on every rank, with the same arguments.

    `state` is held by reference, read anew at each save, and restored in place. `every` is a number of
    steps, a duration, "epoch", None for saves by hand only, or "auto", which works from the cost of a save and from
    `mtbf`, the mean time between failures, given or observed. SIGTERM saves the next step and exits with 75, unless the
    script handles it or `stop_on` names other signals. With `overlap`, the optimizers' parameters and state are copied
    during the next forward and backward. `docs/checkpointer.md` describes all the arguments.
    """

    def __init__(
        self,
        location: Location | None,
        state: MutableMapping[str, Any],
        *,
        every: int | str | timedelta | None = DEFAULT_EVERY,
        mtbf: str | timedelta | None = None,
        max_failed_saves: int | None = None,
        keep: Keep | None = None,
        local: Local | None = None,
        guard: Guard | None = None,
        config: Any = None,
        init_from: Location | Checkpoint | Fork | Callable[..., object] | None = None,
        allow_missing: str | Iterable[str] = (),
        allow_extra: str | Iterable[str] = (),
        allow_unsaved: str | Iterable[str] = (),
        on_restore: Callable[[RestoreEvent], object] | None = None,
        on_event: Callable[[Event], object] | None = None,
        stop_on: Iterable[int | str] | int | str = DEFAULT,
        prefix_strategy: Callable[[int], str] | None = None,
        overlap: WhatOverlaps = False,
        storage_options: StorageOptions | None = None,
        group: ProcessGroup | None = None,
        timeout: str | timedelta = "10m",
    ) -> None:
        self._saves_each_epoch = isinstance(every, str) and every == "epoch"
        self._core, self._loop, self._closing = assemble(
            self,
            location,
            state,
            Ranks(group, timeout),
            every=DEFAULT_EVERY if self._saves_each_epoch else every,
            mtbf=mtbf,
            max_failed_saves=max_failed_saves,
            keep=keep,
            local=local,
            guard=guard,
            config=config,
            init_from=init_from,
            allow_missing=allow_missing,
            allow_extra=allow_extra,
            allow_unsaved=allow_unsaved,
            on_restore=on_restore,
            on_event=on_event,
            stop_on=stop_on,
            prefix_strategy=prefix_strategy,
            overlap=overlap,
            storage_options=storage_options,
        )
        self._steps = Steps(self._loop, self._closing)
        self._epochs: Epochs | None = None
        self._late = LateMetrics(self._loop) if self._core.best else None

    def resume(self, *, step: int | None = None) -> int:
        """Load the newest checkpoint that is whole and healthy, or the one of `step`, and return its step.

        Call on every rank. Returns 0 if the run has never committed a checkpoint. Writes nothing.
        """
        self._closing.check_open()
        return self._loop.resume(None if step is None else check_step(step))

    def save(self, step: int, *, metrics: Mapping[str, Any] | None = None) -> PendingSave:
        """Start saving the state as it stands after `step` updates.

        Call on every rank. Training may go on once this returns; the checkpoint survives a crash once
        `wait()` has returned. Saving the step just saved or resumed does nothing. If the save before
        failed and that has not been raised yet, it is raised here, after this one has started.
        """
        self._closing.check_open()
        if self._epochs and self._epochs.is_under_way:
            raise ValueError(
                "Inside epochs(), a save belongs between two batches, where the loop makes it. Give the Checkpointer "
                'every="epoch", or a number of batches.'
            )
        with self._at_a_boundary(step):
            return self._loop.save_by_hand(check_step(step), metrics, in_a_step=self._steps.is_under_way)

    def _at_a_boundary(self, step: int) -> AbstractContextManager[None]:
        return self._late.at_boundary(step) if self._late and not self._steps.is_under_way else nullcontext()

    def maybe_save(self, step: int, *, metrics: Mapping[str, Any] | None = None) -> PendingSave | None:
        """Save if that is due after `step` updates, and act on the guard and on signals.

        Call on every rank, after every step. `steps` does so itself.
        """
        self._closing.check_open()
        if self._steps.is_under_way:  # The loop is about to do this itself, and can roll back too.
            self._loop.observe(plain_metrics(metrics))
            return None
        self._refuse_epochs_unseen()
        with self._at_a_boundary(step):
            is_due = self._late is not None and self._late.owes_a_save
            return self._loop.between_steps(check_step(step), metrics, "script", is_due=is_due)

    def _refuse_epochs_unseen(self) -> None:
        if self._saves_each_epoch:
            raise ValueError('every="epoch" needs the loop of epochs(). Here, give a number of steps or a duration.')

    def steps(self, total: int | None) -> Iterator[int]:
        """Resume, then yield each step up to `total` (None: without end), saving when due and at the end.

        A step counts as done when the loop asks for the next, so `break` and exceptions start no save, and
        calling this again after one goes back to a checkpoint. After a rollback, the steps go on from the
        checkpoint's.
        """
        self._closing.check_open()
        self._refuse_epochs_unseen()
        return self._each_step(None if total is None else check_step(total, name="total"))

    def _each_step(self, total: int | None) -> Iterator[int]:
        """This generator keeps the Checkpointer alive, for a script that holds only the loop."""
        yield from self._steps.up_to(total)

    def epochs(self, start_or_total: int, total: int | None = None, /) -> Iterator[int]:
        """Resume, then yield each epoch that `range` would, saving when due and at the end.

        Call on every rank. A job that was stopped inside an epoch enters that epoch again. The code at its top gets
        the random streams that it had the first time, and what it does to the state is undone when `batches` goes on.
        """
        from waypost.training.epochs import Epochs

        self._closing.check_open()
        self._epochs = self._epochs or Epochs(self._loop, self._steps, saves_each=self._saves_each_epoch)
        start, total = (0, start_or_total) if total is None else (start_or_total, total)
        return self._each_epoch(self._epochs, check_step(start, name="start"), check_step(total, name="total"))

    def _each_epoch(self, epochs: Epochs, start: int, total: int) -> Iterator[int]:
        yield from epochs.each(start, total)

    def batches(
        self, loader: Iterable[T], start: int = 0, *, on_change: Literal["error", "restart"] = "error"
    ) -> Enumerated[T]:
        """`enumerate(loader, start)`, inside `epochs`. Each batch is a step, and a resume goes on with the next batch.

        Call on every rank; all need the same number of batches. Where the loader has changed so that the epoch cannot
        go on without losing or repeating samples, that is an error, or with `on_change="restart"` begins it anew.
        """
        self._closing.check_open()
        if on_change not in ("error", "restart"):
            raise ValueError(f'on_change must be "error" or "restart", not {on_change!r}.')
        start = operator.index(start)
        if not (hasattr(type(loader), "__iter__") or hasattr(type(loader), "__getitem__")):
            raise TypeError(f"batches() takes a DataLoader or another iterable, not a {type(loader).__name__}.")

        def begin() -> Iterator[tuple[int, T]]:
            if not (self._epochs and self._epochs.is_under_way):
                raise ValueError("batches() goes inside epochs(). For one pass, write: for _ in ckpt.epochs(1):")
            return self._epochs.through(loader, start, may_restart=on_change == "restart")

        return Enumerated(begin, loader)

    def stop(self) -> None:
        """End the loop of `steps()` or `epochs()` early: all ranks finish the step, save it, and leave the loop.

        Any ranks may call this. If another has begun the next step by then, that step is the last.
        """
        self._closing.check_open()
        if not self._steps.is_under_way:
            raise ValueError("stop() ends the loop of steps(). To end a loop of your own, call save() and break.")
        self._steps.stop()

    def observe(self, **metrics: Any) -> None:
        """Give this step's metrics to the guard, to `Keep`, and to the checkpoint if one is saved.

        Any ranks may call this, with numbers or one-element tensors. It never waits for a device.
        """
        self._closing.check_open()
        self._loop.observe(metrics)
        if self._late and not self._steps.is_under_way:
            self._late.observed(metrics)

    def wait(self) -> None:
        """Return once the last save is durable, or raise why it is not. Any rank may call this alone."""
        self._core.wait()
        self._core.emit(WaitDone())

    def close(self) -> None:
        """`wait`, and give back the staging memory, the signals and the local tier. Leaving `with` does so too.

        Call on every rank. The local tier is kept while an error is on its way, since a restart needs it. A lone
        process without a tier saves its last snapshot.
        """
        self._closing.close(self._closing.error_on_its_way())

    def __enter__(self) -> Self:
        self._closing.check_open()
        self._closing.expect()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        with noted_on(error):
            self._closing.close(error)
