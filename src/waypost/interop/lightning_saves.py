"""The callback through which a Lightning `Trainer` saves, and goes on in the middle of an epoch."""

from __future__ import annotations

import dataclasses
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from waypost.events import Event, Stopping
from waypost.interop import lightning_state, seams
from waypost.interop.framework_run import FoundCheckpoint, FrameworkRun, Settings
from waypost.interop.lightning_data import LightningLoaders
from waypost.loading.checkpoint import stored_of
from waypost.storage.locations import Location

_READ_APART = ("model", "optim", "trainer", "names", "epoch", "place", "wrapper")


class _Wrapper:
    """Has no state of its own, but a save looks behind it: for DDP's buckets, and each rank's running metrics."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class SavesMixin:
    """The last callback. What the `ModelCheckpoint`s have asked for, it saves once the batch or the epoch is over.

    Lightning's own saves are made from inside its hooks, and a resume from them leaves out whatever was still to come,
    such as a validation or a scheduler's step.
    """

    def __init__(self, location: Location, settings: Settings) -> None:
        self._location, self._settings = location, settings
        self.names: dict[str, int] = {}
        self.whole_step: int | None = None
        """The newest step that was saved with its optimizers."""
        self._reset()

    def _reset(self) -> None:
        self.run: Any = None
        self.found: FoundCheckpoint | None = None
        self._trainer: Any = None
        self._patches: ExitStack | None = None
        self._feed = LightningLoaders()
        self._asked: dict[str, bool] = {}
        """By name, whether only the weights are wanted."""
        self._must_wait = False
        """A sharded trainer is in the middle of an update, so what is asked for is saved once that is made."""
        self._weights_only = self._is_accumulating = self._must_requeue = self.has_looked = False
        self._moment: str | None = None
        """"batch" or "epoch" while one has just ended."""

    def __getstate__(self) -> dict[str, Any]:
        """Launchers that spawn their ranks pickle the trainer."""
        return {name: vars(self)[name] for name in ("_location", "_settings", "names", "whole_step")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # The module's own callbacks have been added since.
        trainer.callbacks = [*(each for each in trainer.callbacks if each is not self), self]
        self._close(None)
        settings, requeue = self._settings, self._requeue_signal(trainer) if stage == "fit" else None
        if requeue and settings.stop_on is None:
            settings = dataclasses.replace(settings, stop_on=(signal.SIGTERM, requeue))
        self._trainer, self._patches = trainer, ExitStack()
        self.run = FrameworkRun(
            self._location,
            settings,
            collect=self._collect,
            wanted=lambda steps: self._named_steps,
            read_apart=_READ_APART,
            saves_unasked=stage == "fit" and self.is_used(trainer),
        )
        self._handler = signal.getsignal(signal.SIGTERM)
        if stage == "fit":
            self.run.listen(partial(self._hear, requeue))
            self._patch(trainer, self._patches)

    @staticmethod
    def _requeue_signal(trainer: Any) -> signal.Signals | None:
        environment = trainer._accelerator_connector.cluster_environment
        return signal.Signals(environment.requeue_signal) if getattr(environment, "auto_requeue", False) else None

    def _hear(self, requeue: signal.Signals | None, event: Event) -> None:
        self._must_requeue |= isinstance(event, Stopping) and requeue is not None and event.signal == requeue.name

    def is_used(self, trainer: Any) -> bool:
        """The tuner takes the callbacks away for its trials."""
        return bool(trainer.checkpoint_callbacks) and not trainer.fast_dev_run and not _is_tuning(trainer)

    def _patch(self, trainer: Any, patches: ExitStack) -> None:
        def after(owner: Any, name: str, more: Callable[..., None]) -> None:
            call = getattr(owner, name)

            def both(*arguments: Any) -> None:
                call(*arguments)
                if self in trainer.callbacks:
                    more(*arguments)

            patches.enter_context(seams.replaced(owner, **{name: both}))

        fit_loop = trainer.fit_loop
        after(
            fit_loop,
            "_load_combined_loader_states",
            lambda: self._feed.follow(fit_loop._combined_loader, trainer.world_size),
        )
        after(fit_loop, "on_advance_end", partial(self._reach, "epoch"))
        after(fit_loop.epoch_loop, "on_advance_end", self._end_batch)
        after(fit_loop.epoch_loop, "on_run_start", self._go_on_in_epoch)
        patches.callback(self._feed.let_go)
        self._feed.watch()
        for each in trainer.callbacks:
            if isinstance(each, trainer._package.callbacks.ModelCheckpoint):
                patch = seams.replaced(
                    each,
                    _save_checkpoint=partial(self._ask, each._save_checkpoint),
                    _remove_checkpoint=partial(self._forget, each._remove_checkpoint),
                    file_exists=partial(self._exists, each.file_exists),
                    save_last=bool(each.save_last),  # A second name costs nothing, so "link" needs no link.
                )
                patches.enter_context(patch)

    def _ask(self, original: Callable[..., None], trainer: Any, filepath: str) -> None:
        def note(filepath: str, weights_only: bool | None = None) -> None:
            self.names[os.fspath(filepath)] = trainer.global_step
            self._asked[os.fspath(filepath)] = bool(weights_only)

        with seams.replaced(trainer, save_checkpoint=note):
            original(trainer, filepath)

    def _forget(self, original: Callable[..., None], trainer: Any, filepath: str) -> None:
        if self.names.pop(os.fspath(filepath), None) is None:
            original(trainer, filepath)  # A file from before the job moved to Waypost.

    def _exists(self, original: Callable[..., bool], filepath: str, trainer: Any) -> bool:
        return os.fspath(filepath) in self.names or original(filepath, trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        run, found, fit_loop = self.run, self.found, trainer.fit_loop
        self._named_steps = set(self.names.values())
        if run.stops_on(signal.SIGTERM):  # Lightning's handler would end the job without a save.
            signal.signal(signal.SIGTERM, self._handler)
        if not self._feed.is_following:  # It is left from an earlier fit.
            self._feed.follow(fit_loop._combined_loader, trainer.world_size)
        place = found.result[2] if found else None
        wrapper = {} if lightning_state.is_sharded(trainer) else {"wrapper": _Wrapper(trainer.strategy.model)}
        run.live.update(wrapper if found and "wrapper" in stored_of(found.checkpoint).record().entries else {})
        if found is None and trainer.ckpt_path is None and trainer.global_step:  # A second fit of this trainer.
            run.go_on()
        else:
            run.begin(found, 'Call fit(..., ckpt_path="last")')
        run.live.update(wrapper)
        if lightning_state.is_sharded(trainer) or trainer.is_global_zero:
            run.warm({"model": pl_module, "optim": list(trainer.optimizers)})
        if place:  # A scheduler or a callback may watch a metric that is not logged again in this epoch.
            trainer.callback_metrics.update({n: each.to(pl_module.device) for n, each in place["logged"].items()})
            for name, gradient in place["gradients"].items() if wrapper else ():
                parameter = pl_module.get_parameter(name)
                parameter.grad = gradient.to(parameter.device)
        if place and place["moment"]:
            batches = fit_loop.epoch_loop.batch_progress.current.completed if place["moment"] == "batch" else None
            for loader in fit_loop._combined_loader.flattened:
                for sampler in (
                    getattr(loader, "sampler", None),
                    getattr(getattr(loader, "batch_sampler", None), "sampler", None),
                ):
                    getattr(sampler, "set_epoch", int)(trainer.current_epoch)
            keeps_loaders = not trainer.reload_dataloaders_every_n_epochs
            self._feed.go_on(place["data"], fit_loop._data_fetcher, batches, keeps_loaders=keeps_loaders)
            if place["moment"] == "epoch":
                _forget_restart(fit_loop)

    def _go_on_in_epoch(self, fetcher: Any) -> None:
        found, self.found = self.found, None
        if found and found.result[2] and found.result[2]["moment"]:
            _forget_restart(self._trainer.fit_loop)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        if guard := self._settings.guard:
            loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
            watched = {name: trainer.callback_metrics.get(name) for name in guard.metrics} | (
                {} if loss is None else {"loss": loss}
            )
            self.run.observe(**{name: value for name, value in watched.items() if value is not None})

    def _end_batch(self, fetcher: Any) -> None:
        epoch_loop = self._trainer.fit_loop.epoch_loop
        if not epoch_loop._num_ready_batches_reached() and not fetcher.done:  # Otherwise the epoch's end is at hand.
            self._reach("batch", is_whole=not epoch_loop._should_accumulate())

    def _reach(self, moment: str, *, is_whole: bool = True) -> None:
        trainer = self._trainer
        if moment == "epoch" and not trainer.fit_loop.epoch_loop._num_ready_batches_reached() and trainer.fit_loop.done:
            return  # It was cut short by max_steps, and a longer job would go on from its last batch.
        if moment == "epoch":
            self._feed.end_epoch()
        self._must_wait = lightning_state.has_waiting_gradients(trainer, accumulates=not is_whole)
        is_whole = not self._must_wait if lightning_state.is_sharded(trainer) else is_whole
        with seams.replaced(self, _moment=moment, _is_accumulating=not is_whole):
            self._flush(trainer)
            if is_whole:
                self.run.end_step(trainer.global_step, _metrics(trainer))

    def _flush(self, trainer: Any) -> None:
        if self._must_wait or not self._asked:
            return
        asked, self._asked, step = self._asked, {}, trainer.global_step
        if lightning_state.is_sharded(trainer):
            self.names |= dict.fromkeys(asked.keys() & self.names.keys(), step)
        # Saving a step again replaces it, and must not take the optimizers from a name that had them.
        weights_only = all(asked.values()) and step != self.whole_step and not lightning_state.engine_of(trainer)
        if not weights_only:
            self.whole_step = step
        self.run.wait()
        self._named_steps = set(self.names.values())
        with seams.replaced(self, _weights_only=weights_only):
            self.run.save(step, _metrics(trainer))

    def _place(self) -> dict[str, Any]:
        """What this rank needs to go on, beyond Lightning's own checkpoint."""
        trainer, gradients = self._trainer, {}
        if self._is_accumulating and not lightning_state.is_sharded(trainer):
            gradients = {n: p.grad for n, p in trainer.lightning_module.named_parameters() if p.grad is not None}
        logged = {name: each for name, each in trainer.callback_metrics.items() if type(each) is torch.Tensor}
        return {"moment": self._moment, "data": self._feed.state(), "logged": logged, "gradients": gradients}

    def _collect(self) -> dict[str, Any]:
        trainer = self._trainer
        items = lightning_state.items_of(trainer, self._weights_only)
        if not self._weights_only:
            items |= {**self.run.live, "place": self._place()}
        if trainer.is_global_zero:
            best = next(iter(trainer.checkpoint_callbacks), None)
            best_step = self.names.get(getattr(best, "best_model_path", ""))
            items["names"] = self.names | ({} if best_step is None else {"best": best_step})
            if self._moment == "epoch":  # Or Lightning itself would take the next epoch for done.
                progress = items["trainer"]["loops"]["fit_loop"]["epoch_loop.batch_progress"]
                progress |= {"current": dict.fromkeys(progress["current"], 0), "is_last_batch": False}
        return items

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._must_wait = False
        with lightning_state.without_waiting_gradients(trainer):
            self._flush(trainer)
            self.run.end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        must_requeue = self._must_requeue
        try:
            if self.run:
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


def _is_tuning(trainer: Any) -> bool:
    return any(getattr(each, "_early_exit", False) for each in trainer.callbacks)


def _forget_restart(fit_loop: Any) -> None:
    """Nothing was left half done, so Lightning has nothing to make up for or to skip."""
    for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
        loop.on_iteration_done()


def _metrics(trainer: Any) -> dict[str, Any]:
    logged = trainer.callback_metrics.items()  # On all ranks, since it may reduce them.
    return {
        name: each
        for name, each in logged
        if trainer.is_global_zero and type(each) is torch.Tensor and each.numel() == 1
    }
