"""A Transformers trainer's loop: where it stands between two updates, and taking it up there."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from waypost.interop import seams
from waypost.interop.transformers_data import Through, TrainerBatches
from waypost.interop.transformers_resumes import Resume
from waypost.interop.transformers_saves import Saves
from waypost.interop.transformers_state import SUMS
from waypost.recovery.status import reached_before


class LoopHooks:
    def __init__(self, saves: Saves, resume: Resume, after_first_update: Callable[[], bool]) -> None:
        """`after_first_update` returns whether Waypost goes on saving."""
        self._saves, self._resume, self._trainer, self._run = saves, resume, saves.trainer, saves.run
        self._after_first_update: Callable[[], bool] | None = after_first_update
        self.feed = TrainerBatches(self._trainer.args.world_size)
        self.has_run = self._has_begun = False
        self._take_up: Callable[[], None] | None = None
        """What is to be done before the next batch is fetched."""
        self._losses: list[torch.Tensor] = []
        self._last_step, self._began = 0, time.monotonic()
        self._to_log: dict[str, float | None] = {}
        """What the log at the epoch's end gets from the last update."""
        self._is_at_the_end = self._is_over = self._knows_its_place = False
        self._planned = 0, 0
        """The updates of an epoch, and by how many steps changes of that number have moved the last step."""

    def hooks(self) -> dict[str, Callable[..., Any]]:
        return {
            "set_initial_training_values": self._plan,
            "_init_training_state": self._init_state,
            "_evaluate": self._evaluate,
            "_run_epoch": self._run_epoch,
            "get_batch_samples": self._get_batch_samples,
            "_maybe_log_save_evaluate": self._after_update,
            "_finalize_training": self._finalize,
            **({"training_step": self._training_step} if self._saves.options.settings.guard else {}),
        }

    def hooks_of_callbacks(self) -> dict[str, Callable[..., Any]]:
        return {"on_train_begin": self._on_train_begin, "on_epoch_begin": self._on_epoch_begin}

    @property
    def _stored(self) -> dict[str, Any]:
        """What `place` gave for the checkpoint that is resumed."""
        return self._resume.found.result.get("place", {}) if self._resume.found else {}

    def place(self) -> dict[str, Any]:
        trainer = self._trainer
        sums = {key: getattr(trainer, name) for key, name in SUMS.items() if hasattr(trainer, name)}
        return {
            "data": self.feed.state(),
            **sums,
            "seconds": self._stored.get("seconds", 0.0) + time.monotonic() - self._began,
            "to_log": self._to_log,
            "plan": self._planned,
            "is_at_the_end": self._is_at_the_end,
        }

    def sigterm_callbacks(self) -> list[Any]:
        """Those of `enable_jit_checkpoint`."""
        return [each for each in self._trainer.callback_handler.callbacks if getattr(each, "jit_manager", None)]

    def _control(self, flag: str) -> bool:
        """As it stood at the save."""
        assert self._resume.found is not None
        callbacks = self._resume.found.result["trainer_state"]["stateful_callbacks"]
        return bool(callbacks.get("TrainerControl", {}).get("args", {}).get(flag))

    def _has_stopped_for_good(self) -> bool:
        """A callback may also stop a job so that a later one goes on, as at a time limit. A restart is no later job."""
        assert self._resume.found is not None
        if not self._control("should_training_stop") or self.sigterm_callbacks():
            return False
        states = self._resume.found.result["trainer_state"]["stateful_callbacks"]
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(state := states.get(type(callback).__name__), dict):
                count = state.get("attributes", {}).get("early_stopping_patience_counter", 0)
                if count and count >= getattr(callback, "early_stopping_patience", math.inf):
                    return True
        return reached_before(self._run.url) > 0

    def _plan(self, stock: Callable[..., Any], args: Any, dataloader: Any, *more: Any, **named: Any) -> tuple[Any, ...]:
        """After a change of the batch size, the steps so far no longer say how many are left."""
        epochs, per_epoch, *middle, max_steps = stock(args, dataloader, *more, **named)
        feed, found, accumulation, shift = self.feed, self._resume.found, args.gradient_accumulation_steps, 0
        if found and self._stored:
            feed.load(self._stored["data"], dataloader, found.checkpoint.world_size)
            if args.ignore_data_skip:
                feed.skip(0, accumulation)
            self._knows_its_place = feed.fits(dataloader)
        if found and self._knows_its_place:
            done, left = found.checkpoint.step, feed.updates_left(dataloader, accumulation)
            if args.max_steps < 0 and left is not None and not args.ignore_data_skip:
                was_per_epoch, shift = self._stored.get("plan", (None, 0))
                if was_per_epoch != per_epoch:  # A callback that cuts an epoch short does not change the schedule.
                    shift = done + left - (feed.epoch + 1) * per_epoch
                max_steps += shift
            elif left is not None:
                epochs = feed.epoch + 1 + math.ceil(max(0, max_steps - done - left) / per_epoch)
            self._is_over = done >= max_steps or self._has_stopped_for_good()
            if self._is_over:
                epochs = feed.epoch + bool(feed.updates and not self._stored.get("is_at_the_end"))
        self._planned = per_epoch, shift
        return epochs, per_epoch, *middle, max_steps

    def _init_state(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[int, int]:
        epoch, batches = stock(*args, **kwargs)
        feed, accumulation = self.feed, self._trainer.args.gradient_accumulation_steps
        self._last_step = self._trainer.state.global_step
        if not self._knows_its_place:  # From the start, or from a checkpoint that knows only its step.
            feed.epoch = epoch
            feed.skip(batches, accumulation)
        return feed.epoch, feed.updates * accumulation

    def _evaluate(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The evaluation of `eval_on_start` was made at the first start."""
        return None if self._stored and not self._has_begun else stock(*args, **kwargs)

    def _on_train_begin(self, stock: Callable[..., Any], *args: Any) -> Any:
        control = stock(*args)
        self._saves.extras.begin()
        return control

    def _on_epoch_begin(self, stock: Callable[..., Any], *args: Any) -> Any:
        """In the middle of an epoch the callbacks hear of its beginning a second time, and what was stored wins."""
        if not (self._has_begun or self.feed.updates):
            self._begin()
            self._resume.give_rngs_back()
        return stock(*args)

    def _begin(self) -> None:
        """The Trainer has set its sums to zero, and told its callbacks that training begins."""
        trainer, stored, found = self._trainer, self._stored, self._resume.found
        self._has_begun, self._began = True, time.monotonic()
        if found and stored:
            sizes = found.checkpoint.world_size, found.result["trainer_state"]["train_batch_size"]
            self._resume.load_extras(is_resized=sizes != (trainer.args.world_size, trainer._train_batch_size))
            self._to_log = stored.get("to_log", {})
            if "loss" in stored:
                trainer._tr_loss += stored["loss"].to(trainer._tr_loss.device)
            vars(trainer).update({SUMS[key]: stored[key] for key in stored.keys() & SUMS.keys() - {"loss"}})

    def _run_epoch(self, stock: Callable[..., None], **arguments: Any) -> None:
        trainer, feed, loader = self._trainer, self.feed, arguments["train_dataloader"]
        accumulation, is_taken_up = trainer.args.gradient_accumulation_steps, bool(self._stored) and not self._has_begun
        if not self._has_begun:
            self._begin()
        self.has_run, self._is_at_the_end = True, False
        if not feed.updates:
            arguments["train_dataloader"] = Through(loader, feed)
        else:
            is_over = self._is_over or trainer.state.global_step >= trainer.state.max_steps
            left = 0 if is_over or (is_taken_up and self._control("should_epoch_stop")) else feed.batches_left(loader)
            if is_taken_up and left is not None:
                arguments["steps_in_epoch"] = feed.updates * accumulation + left
                arguments["num_update_steps_per_epoch"] = feed.updates + math.ceil(left / accumulation)
            self._take_up = partial(self._go_on_in, loader, arguments["epoch"])
            if is_over:
                trainer.control.should_training_stop, self._take_up = True, None
                self._resume.give_rngs_back()
            elif left == 0:
                self._take_up()
        stock(**arguments)

    def _go_on_in(self, loader: Any, epoch: int) -> None:
        """In the middle of the epoch, once the Trainer has made an iterator of its own, which may draw."""
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)
        self.feed.batches, self._take_up = self.feed.open(loader), None
        self._resume.give_rngs_back()

    def _get_batch_samples(self, stock: Callable[..., Any], epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        if self._take_up:
            self._take_up()
        return stock(self.feed.batches or epoch_iterator, *args, **kwargs)

    def _training_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = stock(*args, **kwargs)
        self._losses.append(loss.detach())
        return loss

    def _after_update(
        self, stock: Callable[..., None], tr_loss: Any, grad_norm: Any, *args: Any, **kwargs: Any
    ) -> None:
        """The Trainer calls this after each update, and once more at the end of each epoch."""
        trainer, step = self._trainer, self._trainer.state.global_step
        is_update, self._last_step = step > self._last_step, step
        if not is_update:
            self._is_at_the_end = True
            if not trainer.control.should_training_stop:  # Otherwise the epoch may have been cut short.
                self.feed.end_epoch()
            if grad_norm is None and kwargs.get("learning_rate") is None and self._to_log:
                grad_norm, kwargs["learning_rate"] = self._to_log["grad_norm"], self._to_log["learning_rate"]
            return stock(tr_loss, grad_norm, *args, **kwargs)
        self.feed.updates += 1
        if trainer.args.logging_strategy == "epoch":
            norm = None if grad_norm is None else float(grad_norm)
            self._to_log = {"grad_norm": norm, "learning_rate": kwargs.get("learning_rate")}
        check, self._after_first_update = self._after_first_update, None
        if check and not check():
            return stock(tr_loss, grad_norm, *args, **kwargs)
        if self._losses:
            self._run.observe(
                loss=torch.stack(self._losses).sum(), **{} if grad_norm is None else {"grad_norm": grad_norm}
            )
            self._losses.clear()
        stock(tr_loss, grad_norm, *args, **kwargs)
        return self._end_step(step)

    def _end_step(self, step: int) -> None:
        trainer, saves = self._trainer, self._saves
        # Training cannot go on exactly from weights alone, so a whole checkpoint follows each such save.
        is_due = (
            saves.is_weights_only and saves.asked_steps[-1:] == [step - 1] and saves.options.settings.every is not None
        )
        self._run.end_step(step, saves.logged_metrics(), is_due=is_due)
        for callback in (callbacks := self.sigterm_callbacks()):
            callback.on_epoch_end(trainer.args, trainer.state, trainer.control)
        if callbacks and trainer.control.should_training_stop:
            with suppress(OSError):  # It has made that for its mark.
                Path(saves.output_dir, f"checkpoint-{step}").rmdir()

    def _finalize(self, stock: Callable[..., Any], trial: Any, num_train_samples: int, start_time: float) -> Any:
        if not self._has_begun:  # The job was over when it was saved.
            self._begin()
        self._resume.give_rngs_back()
        self._run.end()
        start_time -= self._stored.get("seconds", 0.0)
        if self._saves.name_best() is None:
            return stock(trial, num_train_samples, start_time)
        # Its last tidying takes the best checkpoint for one of its own folders.
        with seams.replaced(self._trainer.args, save_total_limit=None):
            return stock(trial, num_train_samples, start_time)
