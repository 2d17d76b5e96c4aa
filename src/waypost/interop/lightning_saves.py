"""The callback through which a Lightning `Trainer` saves."""

from __future__ import annotations

import dataclasses
import os
import signal
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from waypost.errors import Preempted, UnsavableError
from waypost.events import Event, Stopping
from waypost.format.config import as_plain
from waypost.interop import (
    lightning_callbacks,
    lightning_limits,
    lightning_loads,
    lightning_logged,
    lightning_state,
    seams,
)
from waypost.interop.framework_run import FoundCheckpoint, FrameworkRun, Settings
from waypost.interop.lightning_names import Names
from waypost.interop.lightning_place import FitPlace, around
from waypost.loading.checkpoint import stored_of
from waypost.storage.locations import Location

_READ_APART = ("model", "optim", "trainer", "names", "epoch", "place", "wrapper")
_fits: Counter[str] = Counter()
"""By location, this process's calls of `fit` that have ended well."""


@dataclasses.dataclass
class LightningOptions:
    location: Location
    settings: Settings
    arguments: dict[str, Any]
    """The trainer's own, as plain data."""
    files: bool
    is_adopted: bool
    """The script was written without Waypost in mind."""
    is_announced: bool = False


class _Wrapper:
    """Has no state of its own, but a save looks behind it: for DDP's buckets, running metrics and frozen layers."""

    def __init__(self, trainer: Any) -> None:
        self.model = None if lightning_state.is_sharded(trainer) else trainer.strategy.model
        self.metrics = lightning_callbacks.metrics(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class SavesMixin:
    """The last callback. What the `ModelCheckpoint`s have asked for, it saves once the batch or the epoch is over.

    Lightning's own saves are made from inside its hooks, and a resume from them leaves out whatever was still to come,
    such as a validation or a scheduler's step.
    """

    _KEPT = ("options", "location", "fit_number", "may_be_behind", "_has_fitted", "_names", "_whole_step")

    def __init__(self, options: LightningOptions) -> None:
        self.options, self.location = options, options.location
        self.fit_number = 0
        """Among the script's calls of `fit` on this run."""
        self.may_be_behind = True
        """The run may have later steps than the trainer."""
        self._has_fitted, self._names = False, Names()
        self._whole_step: int | None = None
        """The newest step that was saved with its optimizers."""
        self._reset()

    def _reset(self) -> None:
        self.run: Any = None
        self._found: FoundCheckpoint | None = None
        self._trainer: Any = None
        self._patches: ExitStack | None = None
        self._place: Any = None
        self._must_wait = False
        """A sharded trainer is in the middle of an update, so what is asked for is saved once that is made."""
        self._weights_only = self._is_accumulating = self._must_requeue = False
        self.has_loaded_a_file = self.is_file_newer = False
        """Lightning has loaded one of its own; and that one has gone on from the run's last checkpoint."""
        self._moment: str | None = None
        """"batch" or "epoch" while one has just ended."""
        self._has_ended = self._has_rehearsed = False
        self._wanted: set[int] = set()
        self._without_optimizers: set[int] = set()
        self._collected_at: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Launchers that spawn their ranks pickle the trainer."""
        return {name: vars(self)[name] for name in self._KEPT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    @contextmanager
    def counting_a_fit(self) -> Iterator[None]:
        self.fit_number = _fits[location := os.fspath(self.location)] + 1
        yield
        _fits[location] += 1

    def is_used(self, trainer: Any) -> bool:
        return bool(trainer.checkpoint_callbacks) and not (trainer.fast_dev_run or lightning_limits.is_tuning(trainer))

    # Starting

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # The module's own callbacks have been added since.
        trainer.callbacks = [*(each for each in trainer.callbacks if each is not self), self]
        self._close(None)
        if lightning_limits.is_tuning(trainer):
            return
        settings, requeue = self.options.settings, self._requeue_signal(trainer) if stage == "fit" else None
        if requeue and settings.stop_on is None:
            settings = dataclasses.replace(settings, stop_on=(signal.SIGTERM, requeue))
        self._trainer, self._patches = trainer, ExitStack()
        if self.options.is_adopted:  # A launcher may give the other ranks another command.
            self.location = trainer.strategy.broadcast(self.location)
        self.run = FrameworkRun(
            self.location,
            settings,
            collect=self._collect,
            wanted=self._wanted_among,
            read_apart=_READ_APART,
            saves_unasked=stage == "fit" and self.is_used(trainer),
            arguments=_config(trainer, self.options.arguments),
            is_adopted=self.options.is_adopted,
        )
        self._handler = signal.getsignal(signal.SIGTERM)
        if stage == "fit":
            self.run.listen(partial(self._hear, requeue))
            self._patch(trainer, self._patches)

    def _wanted_among(self, steps: list[int]) -> set[int]:
        """With the newest that training can go on from."""
        return self._wanted.union(sorted(set(steps) - self._without_optimizers)[-1:])

    @staticmethod
    def _requeue_signal(trainer: Any) -> signal.Signals | None:
        environment = trainer._accelerator_connector.cluster_environment
        return signal.Signals(environment.requeue_signal) if getattr(environment, "auto_requeue", False) else None

    def _hear(self, requeue: signal.Signals | None, event: Event) -> None:
        self._must_requeue |= isinstance(event, Stopping) and requeue is not None and event.signal == requeue.name

    def _patch(self, trainer: Any, patches: ExitStack) -> None:
        def is_trial() -> bool:
            """A finder takes the callbacks away."""
            return self not in trainer.callbacks

        self._place = FitPlace(trainer, is_trial, self._begin)
        self._place.watch(patches)
        self._names.watch(trainer, patches, self.run.await_commit, files=self.options.files)
        around(patches, is_trial, trainer.fit_loop, "on_advance_end", self._end_epoch)
        around(patches, is_trial, trainer.fit_loop.epoch_loop, "on_advance_end", self._end_batch)
        lightning_callbacks.mend(trainer, is_restart=self.run.must_resume)

    def take(self, found: FoundCheckpoint) -> None:
        """`fit` is about to go on from this checkpoint."""
        self._found, checkpoint, place = found, found.checkpoint, found.result.place
        lightning_callbacks.mend(self._trainer, is_restart=found.is_ours)
        if place:
            self._place.take(checkpoint, place, is_restart=self.run.must_resume)
        if found.is_ours:
            lost_since = lightning_loads.saved_at(checkpoint) if found.is_newest else None
            self._names.resumed(found.result.names, (place or {}).get("files", []), lost_since=lost_since)
            self._whole_step = checkpoint.step

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self.run and self.run.stops_on(signal.SIGTERM):  # Lightning's handler would end the job without a save.
            signal.signal(signal.SIGTERM, self._handler)

    def _begin(self) -> None:
        run, found, trainer = self.run, self._found, self._trainer
        if self.fit_number > 1 and self._whole_step is not None:
            self._names.note_end_of_fit(self.fit_number - 1, self._whole_step)
        self._wanted = self._names.wanted_steps()
        wrapper = {"wrapper": _Wrapper(trainer)}
        entries = stored_of(found.checkpoint).record().entries if found else {}
        # An import has only what Lightning's file had, and Lightning has loaded that.
        rest = found if found and (found.is_ours or "place" in entries) else None
        if rest is None or "wrapper" in entries:
            run.live.update(wrapper)
        if found is None and self._has_fitted and not self.has_loaded_a_file:
            run.go_on()
        else:
            # A restarted job that has found nothing to resume has saved only weights.
            run.begin(rest, 'Call fit(..., ckpt_path="last")', may_start_over=self.is_file_newer or run.must_resume)
        run.live.update(wrapper)
        self._has_fitted, self.may_be_behind = True, bool(found and found.is_ours and not found.is_newest)
        if lightning_state.is_sharded(trainer) or trainer.is_global_zero:
            run.warm({"model": trainer.lightning_module, "optim": list(trainer.optimizers)})
        if self.is_used(trainer):
            lightning_limits.tell_what_is_inexact(trainer, writes_files=self._names.writes_files)

    # Between two steps

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        if self.run and (guard := self.options.settings.guard):
            loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
            watched = {name: trainer.callback_metrics.get(name) for name in guard.metrics} | (
                {} if loss is None else {"loss": loss}
            )
            self.run.observe(**{name: value for name, value in watched.items() if value is not None})

    def _end_batch(self, validate: Callable[[Any], None], fetcher: Any) -> None:
        validate(fetcher)
        epoch_loop = self._trainer.fit_loop.epoch_loop
        if not epoch_loop._num_ready_batches_reached() and not fetcher.done:  # Otherwise the epoch's end is at hand.
            self._reach("batch", is_whole=not epoch_loop._should_accumulate())

    def _end_epoch(self, call_hooks: Callable[[], None]) -> None:
        call_hooks()
        fit_loop = self._trainer.fit_loop
        self._has_ended = True
        if not fit_loop.epoch_loop._num_ready_batches_reached() and fit_loop.done:
            # It was cut short, as by max_steps, and a longer job would go on from its last batch.
            self._reach("batch", is_whole=not fit_loop.epoch_loop._should_accumulate())
        else:
            self._place.feed.end_epoch()
            self._reach("epoch", is_whole=True)
        self._has_ended = False

    def _reach(self, moment: str, *, is_whole: bool) -> None:
        trainer = self._trainer
        self._must_wait = lightning_state.has_waiting_gradients(trainer, accumulates=not is_whole)
        is_whole = not self._must_wait if lightning_state.is_sharded(trainer) else is_whole
        asked = dict(self._names.asked)
        try:
            with seams.replaced(self, _moment=moment, _is_accumulating=not is_whole):
                if why := self._rehearse():
                    self._leave_to_lightning(why, asked)
                    return
                # A save of the weights alone would pass for this step's save on a signal or a timer, so those go first.
                if not (is_whole and all(asked.values())):
                    self._flush(trainer)
                if is_whole:
                    self._wanted |= {trainer.global_step} if self._names.asked else set()
                    self.run.end_step(trainer.global_step, _metrics(trainer))
                    self._flush(trainer)
        except UnsavableError as error:
            if trainer.world_size > 1:  # The other ranks hear of it only later, and would train on.
                raise
            self._leave_to_lightning(str(error), asked)

    def _rehearse(self) -> str | None:
        """At the first point at which a save could fall: what that save would refuse. All ranks get one answer."""
        trainer = self._trainer
        if self._has_rehearsed or self._must_wait or not self.is_used(trainer):
            return None
        self._has_rehearsed = True
        if lightning_logged.has_own_group(trainer):
            lightning_limits.tell(trainer, "After a resume, an epoch's mean over a sync_dist_group will not be exact.")
        with seams.replaced(self, _collected_at=None):
            return self.run.why_unsavable()  # type: ignore[no-any-return]

    def _leave_to_lightning(self, why: str, asked: dict[str, bool]) -> None:
        trainer = self._trainer
        lightning_limits.warn_left_to_lightning(trainer, why)
        self._close(None)
        trainer._signal_connector.register_signal_handlers()
        for path, weights_only in self._names.give_up(asked).items():
            trainer.save_checkpoint(path, weights_only)

    def _flush(self, trainer: Any) -> None:
        names = self._names
        if self._must_wait or not names.asked:
            return
        asked, names.asked, step = names.asked, {}, trainer.global_step
        if self._moment is None and names.with_files.issuperset(asked):
            return  # The files have it, and the run's checkpoints stay exact.
        if lightning_state.is_sharded(trainer):
            names.steps |= dict.fromkeys(asked.keys() & names.steps.keys(), step)
        # Saving a step again replaces it, and must not take the optimizers from a name that had them.
        is_taken = step in (self._whole_step, self._collected_at)
        if weights_only := all(asked.values()) and not is_taken and not lightning_state.engine_of(trainer):
            self._without_optimizers.add(step)
        else:
            self._whole_step = step
        self.run.wait()
        self._wanted = names.wanted_steps()
        with seams.replaced(self, _weights_only=weights_only):
            self.run.save(step, _metrics(trainer))

    def _collect(self) -> dict[str, Any]:
        trainer, epochs = self._trainer, self._trainer.fit_loop.epoch_progress
        progress = epochs.state_dict()
        # Lightning saves an epoch before it has counted it, and the hooks and the names go by that.
        with seams.replaced(epochs.current, completed=epochs.current.completed - self._has_ended):
            items = lightning_state.items_of(trainer, self._weights_only)
        if not self._weights_only:
            self._collected_at = trainer.global_step
            self._without_optimizers.discard(trainer.global_step)
            place = self._place.state(self._moment, has_ended=self._has_ended, is_accumulating=self._is_accumulating)
            items |= {**self.run.live, "place": place | {"files": sorted(self._names.with_files)}}
        if trainer.is_global_zero:
            items["names"] = self._names.stored(trainer)
            if self._has_ended and (loops := items["trainer"].get("loops")):
                _count_epoch(loops["fit_loop"], progress, is_whole=self._moment == "epoch")
        return items

    # Ending

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self.run:
            self._must_wait = False
            with lightning_state.without_waiting_gradients(trainer):
                self._flush(trainer)
                self.run.end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        must_requeue = self._must_requeue
        try:
            if isinstance(exception, Preempted):  # save_on_exception must not replace the save that was just made.
                self._names.give_up(self._names.asked)
            elif self.run:
                self._flush(trainer)
        finally:
            self._close(exception)
        if must_requeue:
            with seams.replaced(trainer, save_checkpoint=lambda *_: None):
                trainer._signal_connector._slurm_sigusr_handler_fn(self._requeue_signal(trainer), None)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        if patches := self._patches:
            try:
                with patches:
                    self._trainer._signal_connector.teardown()  # First, or it would put our handlers back.
                    self.run.close(error)
            finally:
                self._reset()


def _count_epoch(fit_loop: dict[str, Any], progress: dict[str, Any], *, is_whole: bool) -> None:
    """Have the stored loop stand before the next epoch, or still inside one that was cut short."""
    fit_loop["epoch_progress"] = progress
    if is_whole:  # Or Lightning itself would take the next epoch for done.
        batches = fit_loop["epoch_loop.batch_progress"]
        batches |= {"current": dict.fromkeys(batches["current"], 0), "is_last_batch": False}
    for counts in () if is_whole else progress.values():
        counts |= {name: counts[name] - 1 for name in ("processed", "completed")}


def _config(trainer: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    config = {"trainer": arguments}
    for name, holder in (("model", trainer.lightning_module), ("data", trainer.datamodule)):
        with suppress(Exception):  # No hyperparameter must stop the job, whatever its repr() does.
            config |= {name: as_plain(holder.hparams)} if holder is not None and holder.hparams else {}
    return config


def _metrics(trainer: Any) -> dict[str, Any]:
    logged = trainer.callback_metrics.items()  # On all ranks, since it may reduce them.
    return {
        name: each
        for name, each in logged
        if trainer.is_global_zero and type(each) is torch.Tensor and each.numel() == 1
    }
