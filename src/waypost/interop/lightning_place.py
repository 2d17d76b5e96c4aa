"""Where a Lightning job stands beyond Lightning's own checkpoint, and how a resumed job gets back there.

A save falls after a batch or an epoch, with nothing left half done. So Lightning's own logic for restarts, which
guesses what was left, is switched off, and the loops are put where the unbroken run had them.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from waypost.data.torch_loaders import is_called
from waypost.interop import (
    lightning_callbacks,
    lightning_limits,
    lightning_logged,
    lightning_pruning,
    lightning_state,
    seams,
)
from waypost.interop.lightning_builds import BuildMoment, Builds, noted
from waypost.interop.lightning_data import LightningLoaders
from waypost.loading.checkpoint import Checkpoint

_CHANGE_NO_STATE = ("Callback", "LearningRateMonitor", "GradientAccumulationScheduler", "ModelHooks")
"""The classes of Lightning's whose `on_train_epoch_start` leaves alone what a checkpoint holds."""


class FitPlace:
    """Of one call of `fit`."""

    def __init__(self, trainer: Any, is_trial: Callable[[], bool], begin: Callable[[], None]) -> None:
        """`is_trial` says that a finder is running the loop. `begin` starts the run, or resumes what Waypost loads."""
        self._trainer, self._is_trial, self._begin = trainer, is_trial, begin
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self.feed = LightningLoaders(trainer.fit_loop)
        self._builds = {
            "train": Builds(trainer, self._fit_loop, "_last_train_dl_reload_epoch"),
            "val": Builds(trainer, self._epoch_loop.val_loop, "_last_val_dl_reload_epoch"),
        }
        self._top: BuildMoment | None = None
        """When the hooks at this epoch's top ran."""
        self._first_switches: dict[str, bool] = {}
        self._stored: dict[str, Any] = {}
        """What was loaded, until the loop goes on from it."""
        self._checkpoint: Checkpoint | None = None
        self._done: set[str] = set()
        """The parts of the resumed epoch's start that the loops must not go through."""

    def watch(self, patches: ExitStack) -> None:
        trainer, fit_loop, epoch_loop = self._trainer, self._fit_loop, self._epoch_loop
        wrap = partial(around, patches, self._is_trial)
        patches.callback(self.feed.let_go)
        self.feed.watch()
        for builds in self._builds.values():
            builds.watch(patches, self._is_trial)
        wrap(fit_loop, "_load_combined_loader_states", self._follow)
        wrap(fit_loop, "run", self._run)
        wrap(fit_loop, "on_run_start", self._start)
        wrap(fit_loop, "on_advance_start", self._start_epoch)
        wrap(epoch_loop, "reset", lambda reset: None if self._is_done("reset") else reset())
        wrap(epoch_loop, "on_run_start", self._open_epoch)
        wrap(trainer, "_run_sanity_check", self._unless_resuming)
        for kind, method in lightning_callbacks.FINDERS.items():
            for finder in lightning_callbacks.of_kind(trainer, kind):
                wrap(finder, method, self._unless_resuming)

    def state(self, moment: str | None, *, has_ended: bool, is_accumulating: bool) -> dict[str, Any]:
        """What this rank needs to go on. `has_ended`: the epoch was cut short, and its last hooks have run."""
        trainer, gradients = self._trainer, {}
        if is_accumulating and not lightning_state.is_sharded(trainer):
            gradients = {n: p.grad for n, p in trainer.lightning_module.named_parameters() if p.grad is not None}
        return {
            "moment": moment,
            "has_ended": has_ended,
            "data": self.feed.state(),
            "builds": {name: each.state() for name, each in self._builds.items()},
            "top": self._top and self._top._asdict(),
            "gradients": gradients,
            "should_stop": bool(trainer.should_stop),
            "has_validated": self._epoch_loop.val_loop._has_run,
            "switches": {key: on for key, on in self._switches().items() if on != self._first_switches.get(key, on)},
            "callbacks": lightning_callbacks.state(trainer),
            "found": lightning_callbacks.found(trainer),
            "pruning": lightning_pruning.state(trainer),
            **lightning_logged.state(trainer),
        }

    def _switches(self) -> dict[str, bool]:
        found = lightning_state.switches(self._trainer.lightning_module)
        return {key: getattr(owner, name) for key, owner, name in found}

    def take(self, checkpoint: Checkpoint, stored: dict[str, Any], *, is_restart: bool) -> None:
        """Before Lightning loads its own part. `is_restart` says that the script has not chosen to train on."""
        trainer, self._checkpoint, self._stored = self._trainer, checkpoint, stored | {"is_restart": is_restart}
        if "found" in stored:
            lightning_callbacks.put_found(trainer, stored["found"])
        if stored["moment"]:
            self.feed.is_muted = True
            for name, each in stored.get("builds", {}).items():
                self._builds[name].hold(each)
        else:
            lightning_limits.tell(
                trainer, f"{checkpoint.url} was not saved between two steps, so the resume is not exact."
            )

    def _is_done(self, part: str) -> bool:
        is_done = part in self._done
        self._done.discard(part)
        return is_done

    def _unless_resuming(self, call: Callable[..., None], *arguments: Any, **named: Any) -> None:
        if not self._stored:
            call(*arguments, **named)

    def _follow(self, load_states: Callable[[], None]) -> None:
        if not self._stored.get("moment"):
            load_states()
        self.feed.follow(self._fit_loop._combined_loader, self._trainer.world_size)

    def _run(self, run: Callable[[], None]) -> None:
        trainer, fit_loop, stored = self._trainer, self._fit_loop, self._stored
        if not stored.get("moment"):
            run()
            return
        fit_loop._combined_loader_states_to_load = []
        for loop in (fit_loop, self._epoch_loop, self._epoch_loop.val_loop):
            loop.on_iteration_done()
        fit_loop.setup_data()
        if "builds" in stored:
            trainer.validating = True
            self._epoch_loop.val_loop.setup_data()
            trainer.training = True
        trainer.should_stop |= stored.get("should_stop", False) and self._stays_stopped()
        if not (fit_loop.max_batches and fit_loop.done):
            run()
            return
        fit_loop.on_run_start()  # Lightning would return at once, and leave out what its callbacks do at the end.
        if stored["moment"] == "batch" and stored.get("has_ended"):
            fit_loop.epoch_progress.increment_processed()
            fit_loop.epoch_progress.increment_completed()
        elif stored["moment"] == "batch":
            fit_loop.on_advance_end()
        fit_loop.on_run_end()

    def _stays_stopped(self) -> bool:
        """A script that stops itself before its time is up, and is launched again, means to train on."""
        stoppers = self._trainer.early_stopping_callbacks
        has_converged = any(each.stopping_reason.value for each in stoppers)
        return bool(self._stored["is_restart"] or has_converged or not self._fit_loop._can_stop_early)

    def _start(self, call_hooks: Callable[[], None]) -> None:
        trainer, stored = self._trainer, self._stored
        call_hooks()
        if not self.feed.is_following:  # It is left from an earlier fit.
            self.feed.follow(self._fit_loop._combined_loader, trainer.world_size)
        self._first_switches = self._switches()
        if not stored:
            self._begin()
            return
        if stored["moment"]:
            self.feed.load(stored["data"], self._batches(), keeps_loaders=not trainer.reload_dataloaders_every_n_epochs)
        if stored["moment"] == "batch":
            self._enter_epoch()
        elif stored["moment"] == "epoch":  # A finder in the next epoch's hooks would find the last pass at its end.
            self._fit_loop._data_fetcher.done = True
        lightning_pruning.put(trainer, stored.get("pruning", {}))
        self._begin()
        for key, owner, name in lightning_state.switches(trainer.lightning_module):
            if key in stored.get("switches", ()):
                setattr(owner, name, stored["switches"][key])
        lightning_callbacks.put(trainer, stored.get("callbacks", {}))
        lightning_logged.put(trainer, stored)
        for name, gradient in () if lightning_state.is_sharded(trainer) else stored["gradients"].items():
            parameter = trainer.lightning_module.get_parameter(name)
            parameter.grad = gradient.to(parameter.device)
        self._epoch_loop.val_loop._has_run = stored.get("has_validated", False)
        self._stored = {}
        for builds in self._builds.values():
            builds.release()

    def _batches(self) -> int | None:
        """Those of the resumed epoch that are done."""
        return self._epoch_loop.batch_progress.current.ready if self._stored["moment"] == "batch" else None

    def _enter_epoch(self) -> None:
        trainer, fit_loop = self._trainer, self._fit_loop
        loaders, batches = fit_loop._combined_loader.flattened, self._batches()
        assert batches is not None
        for loader in loaders:
            trainer._lightning("loops.fit_loop._set_sampler_epoch")(loader, trainer.current_epoch)
        # Only in the first epoch does Lightning start the workers before it calls the hooks.
        steps: list[Callable[[], None]] = [self._run_top_again, partial(self.feed.take_up, batches)]
        is_early = trainer.current_epoch == 0 and any(getattr(each, "num_workers", 0) for each in loaders)
        for step in steps[:1] if fit_loop.done else reversed(steps) if is_early else steps:
            step()
        self._done = {"top", "reset", "open"}

    def _run_top_again(self) -> None:
        """The hooks at an epoch's top set up things that are in no checkpoint. Where they change one, it wins."""
        trainer, fit_loop, top = self._trainer, self._fit_loop, self._stored.get("top")
        self._top = BuildMoment(**top) if top else BuildMoment(trainer.current_epoch, trainer.global_step, {})
        options = [(each, [dict(group) for group in each.param_groups]) for each in trainer.optimizers]
        with ExitStack() as stack:
            stack.callback(fit_loop.epoch_progress.load_state_dict, fit_loop.epoch_progress.state_dict())
            stack.enter_context(self._top.again(trainer))
            for logger in trainer.loggers:
                stack.enter_context(seams.replaced(logger, log_metrics=lambda *_, **__: None))
            try:
                type(fit_loop).on_advance_start(fit_loop)
            except Exception as error:  # Lightning itself would not have called them.
                text = (
                    f"on_train_epoch_start raised {error!r} when it was called again, so the resume may not be exact."
                )
                lightning_limits.tell(trainer, text)
        if any(map(_may_change_state, [trainer.lightning_module, *trainer.callbacks])):
            lightning_pruning.undo(trainer)
            trainer._checkpoint_connector.load_again(self._checkpoint)
            for optimizer, groups in options:  # A script may set another rate in on_train_start.
                for group, before in zip(optimizer.param_groups, groups, strict=False):
                    group.update({name: each for name, each in before.items() if name != "params"})

    def _start_epoch(self, call_hooks: Callable[[], None]) -> None:
        if not self._is_done("top"):
            self._fit_loop.setup_data()  # First, since a build has a note of its own.
            self._top = noted(self._trainer, call_hooks)[1]

    def _open_epoch(self, open_pass: Callable[[Any], None], fetcher: Any) -> None:
        with seams.replaced(self._fit_loop, **({"_resuming_from_checkpoint": True} if self._is_done("open") else {})):
            open_pass(fetcher)


def around(
    patches: ExitStack, is_trial: Callable[[], bool], owner: Any, name: str, wrapper: Callable[..., Any]
) -> None:
    """Have `wrapper` called in place of a method, with that method first; except in a finder's trials."""
    method = getattr(owner, name)

    def either(*arguments: Any, **named: Any) -> Any:
        return method(*arguments, **named) if is_trial() else wrapper(method, *arguments, **named)

    patches.enter_context(seams.replaced(owner, **{name: either}))


def _may_change_state(owner: Any) -> bool:
    hook = owner.on_train_epoch_start
    is_lightnings = str(getattr(hook, "__module__", "")).startswith(("lightning.", "pytorch_lightning."))
    is_harmless = getattr(hook, "__qualname__", "").partition(".")[0] in _CHANGE_NO_STATE
    return not (is_lightnings and (is_harmless or is_called(owner, "ProgressBar")))
