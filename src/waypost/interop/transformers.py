"""A Transformers `Trainer` that saves into a Waypost run."""

from __future__ import annotations

import math
import os
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from waypost.api import load_from
from waypost.data import draws
from waypost.errors import MismatchError
from waypost.interop import seams
from waypost.interop.framework_run import FrameworkRun, Settings, own_part
from waypost.interop.transformers_data import Through
from waypost.interop.transformers_files import write_files
from waypost.interop.transformers_hub import runs_held_back
from waypost.interop.transformers_saves import SavingMixin, Training
from waypost.loading.checkpoint import Checkpoint, checkpoints, stored_of
from waypost.loading.load import LoadOptions
from waypost.run.damage import verify
from waypost.state.findings import Globs
from waypost.state.kinds import pretrained
from waypost.storage.locations import Location

with seams.importing("transformers"):
    import transformers
    from transformers import trainer as trainer_module
    from transformers.trainer import TRAINER_STATE_NAME
    from transformers.trainer_callback import TrainerState

__all__ = ["Trainer", "WaypostMixin"]

_SEAMS = {
    "_finalize_training": ("trial", "num_train_samples", "start_time"),
    "_get_output_dir": ("trial",),
    "_init_training_state": (),
    "_load_best_model": (),
    "_load_from_checkpoint": ("resume_from_checkpoint", "model"),
    "_load_optimizer_and_scheduler": ("checkpoint",),
    "_load_rng_state": ("checkpoint",),
    "_maybe_log_save_evaluate": ("tr_loss", "grad_norm"),
    "_prepare_for_training": (),
    "_push_from_checkpoint": ("checkpoint_folder",),
    "_run_epoch": ("model", "epoch", "train_dataloader", "steps_in_epoch", "num_update_steps_per_epoch"),
    "_save_checkpoint": ("model", "trial"),
    "get_batch_samples": ("epoch_iterator",),
    "set_initial_training_values": ("args", "dataloader"),
}
_READ_APART = ("trainer_state", "best_step", "asked_steps", "epoch", "place", "folder", pretrained.FILES_ITEM)
_OPTIONAL = ("optim", "sched", "scaler")


class WaypostMixin(SavingMixin):
    """Put it before `Trainer`, or a subclass of it, among a class's bases.

    Checkpoints are then written in the background to the run at `location`, by default `output_dir`. It also takes a
    Checkpointer's `every`, `keep`, `local`, `guard`, `stop_on`, `allow_missing`, `prefix_strategy`, `storage_options`
    and `timeout`.
    With `folders`, each of the Trainer's saves is also exported as `checkpoint-N` before `on_save` is called.
    `resume_from_checkpoint` takes True for the newest that is whole, a Waypost checkpoint's URL, or
    one of the `Trainer`'s own folders.
    """

    def __init__(self, *args: Any, location: Location | None = None, folders: bool = False, **kwargs: Any) -> None:
        seams.check("transformers", transformers.Trainer, _SEAMS)
        self._waypost_settings = Settings.take_from(kwargs)
        self._waypost_location, self._waypost_folders = location, folders
        self._waypost: Any = None
        super().__init__(*args, **kwargs)
        self._waypost_settings.check(self._location(None))
        _check_setup(self)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if transformers.Trainer in order[: order.index(WaypostMixin)]:
            raise TypeError(
                f"WaypostMixin has no effect after the Trainer. Put it first in the bases of {cls.__name__}."
            )

    def _location(self, trial: Any) -> str:
        folder: str = self._get_output_dir(trial)
        if self._waypost_location is None:
            return folder
        return os.fspath(self._waypost_location) + folder.removeprefix(self.args.output_dir)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        run = FrameworkRun(
            self._location(trial),
            self._waypost_settings,
            collect=self._collect,
            wanted=self._wanted,
            read_apart=_READ_APART + _OPTIONAL,
            saves_unasked=self.args.save_strategy != "no",
        )
        self._waypost = Training(run, trial, self.args.world_size)
        # `train()` reads the trainer's state from a local folder, whatever else is overridden. And a subclass's own
        # `_save_checkpoint` may stand before this class, so that is replaced on the object.
        with tempfile.TemporaryDirectory(prefix="waypost-") as folder, ExitStack() as patches:
            patches.enter_context(seams.replaced(self, _save_checkpoint=self._ask))
            patches.enter_context(runs_held_back(run.url))
            patches.callback(self._waypost.feed.loaders.let_go)
            self._waypost.feed.loaders.watch()
            for callback in self._sigterm_callbacks():  # It would save in the middle of a step.
                hooks = ("on_step_begin", "on_pre_optimizer_step", "on_step_end")
                patches.enter_context(seams.replaced(callback, **dict.fromkeys(hooks, lambda *_, **__: None)))
            try:
                source = self._find_checkpoint(resume_from_checkpoint, Path(folder))
                output = super().train(source, trial, *args, **kwargs)
            except BaseException as error:
                run.close(error)
                raise
        run.close()
        return output

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """What the stock Trainer would push. No run in or under `output_dir` goes with it."""
        with runs_held_back(self._location(None)):
            return super().push_to_hub(*args, **kwargs)

    def _find_checkpoint(self, wanted: Any, folder: Path) -> str | None:
        """The folder from which the Trainer is to resume, which is `folder` for a checkpoint of Waypost's."""
        training, run = self._waypost, self._waypost.run
        path = None if isinstance(wanted, bool | None) else os.fspath(wanted)
        # With nothing at the location, the local tier may still have the job's last steps.
        if wanted is True or run.must_resume or (self.args.save_strategy != "no" and not run.has_checkpoints()):
            training.found = run.read_newest(self._read)
        if training.found is None and path and run.ranks.from_first("resume()", partial(run.recognises, path), bool):
            training.found = run.read_newest(self._read, path=path)
        if training.found is None:
            return _newest_folder(self.args.output_dir) if wanted is True else path
        items = training.found.result
        fields, best_step = items["trainer_state"], items["best_step"]
        line = checkpoints(run.url, storage_options=run.storage_options) if training.found.is_ours else []
        training.asked_steps = items.get("asked_steps", [each.step for each in line])
        if best_step is not None:
            fields["best_model_checkpoint"] = None
            training.best = next((each for each in line if each.step == best_step), None)
            training.best_step = best_step if training.best or best_step == fields["global_step"] else None
        training.place = items.get("place")
        write_files(folder, items.get("folder", {}))
        TrainerState(**fields).save_to_json(str(folder / TRAINER_STATE_NAME))
        return str(folder)

    def _read(self, checkpoint: Checkpoint) -> dict[str, Any]:
        stored, rank, ranks = stored_of(checkpoint), self.args.process_index, self.args.world_size
        entries = stored.record().entries
        if "trainer_state" not in entries:
            raise MismatchError(
                f"{checkpoint.url} was not saved by a Transformers Trainer. For its weights, use waypost.load."
            )
        # The Trainer acts on its state before there is an optimizer to load, and cannot fall back after that.
        verify(stored, only={file.path for file in stored.record().files[rank::ranks]})
        names = entries.keys() & {"trainer_state", "best_step", "asked_steps", "folder"}
        items = {name: checkpoint.read(name, rank=0) for name in names}
        items["stored"] = entries.keys() & set(_OPTIONAL)
        if "folder" in entries:
            items["folder"] |= own_part(checkpoint, "folder", rank, ranks)[0]
        if "place" in entries:
            items["place"] = own_part(checkpoint, "place", rank, ranks)[0]
        return items

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any, **named: Any) -> tuple[Any, ...]:
        """After a change of the batch size, the steps so far no longer say how many are left."""
        epochs, per_epoch, *middle, max_steps = super().set_initial_training_values(args, dataloader, *more, **named)
        training, accumulation = self._waypost, args.gradient_accumulation_steps
        if training is None:
            return epochs, per_epoch, *middle, max_steps
        feed = training.feed
        if training.place:
            feed.load(training.place["data"], dataloader, training.found.checkpoint.world_size)
            if args.ignore_data_skip:
                feed.skip(0, accumulation)
            done, left = training.found.checkpoint.step, feed.updates_left(dataloader, accumulation)
            if args.max_steps < 0 and left is not None and not args.ignore_data_skip:
                max_steps += done + left - (feed.epoch + 1) * per_epoch
            elif left is not None:
                epochs = feed.epoch + 1 + math.ceil(max(0, max_steps - done - left) / per_epoch)
            if done >= max_steps:
                epochs = feed.epoch + bool(feed.updates)
        return epochs, per_epoch, *middle, max_steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        epoch, batches = super()._init_training_state(*args, **kwargs)
        training, accumulation = self._waypost, self.args.gradient_accumulation_steps
        feed, training.last_step = training.feed, self.state.global_step
        if training.place is None:  # From the start, or from a checkpoint that knows only its step.
            feed.epoch = epoch
            feed.skip(batches, accumulation)
        return feed.epoch, feed.updates * accumulation

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        training = self._waypost
        with (
            seams.replaced(trainer_module, deepspeed_load_checkpoint=lambda *_, **__: None)
            if training.found
            else ExitStack()
        ):
            prepared = super()._prepare_for_training(*args, **kwargs)
        if training.found is None:
            training.run.live.update(self._items())
            training.run.begin(None, "Call train(resume_from_checkpoint=True)")
        return prepared

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        base = seams.skipped(transformers.Trainer, "_load_from_checkpoint")  # The weights come with the optimizer.
        with base if self._waypost and self._waypost.found else ExitStack():
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        training, found, run = self._waypost, self._waypost.found, self._waypost.run
        if found is None:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        items, stored = self._items(), found.result["stored"]
        run.live.update({name: item for name, item in items.items() if name == "model" or name in stored})
        before = draws.take(_streams())
        if not found.is_ours:
            options = LoadOptions(
                allow_missing=Globs(self._waypost_settings.allow_missing, name="allow_missing"),
                allow_extra=Globs(_READ_APART + _OPTIONAL, name="allow_extra"),
                to_resume=True,
            )
            load_from(found.checkpoint, run.live, options, run.ranks, run.storage_options)
        run.begin(found, "Call train(resume_from_checkpoint=True)")
        run.live.update(items)
        # The Trainer wants its RNGs back only when it is about to train.
        training.rngs = draws.take(_streams()) if "optim" in stored else None
        draws.give(_streams(), before)
        self._name_best()
        with seams.skipped(transformers.Trainer, "_load_optimizer_and_scheduler"):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._waypost.found is None:
            super()._load_rng_state(checkpoint)
        draws.give(_streams(), self._waypost.rngs)

    def _run_epoch(self, **arguments: Any) -> None:
        training, accumulation = self._waypost, self.args.gradient_accumulation_steps
        feed, stored, loader, training.place = training.feed, training.place, arguments["train_dataloader"], None
        if stored and "loss" in stored:
            self._tr_loss += stored["loss"].to(self._tr_loss.device)
            self._globalstep_last_logged, self.current_flos = stored["logged_step"], stored["flos"]
        if not feed.updates:
            arguments["train_dataloader"] = Through(loader, feed)
        else:
            left = 0 if self.state.global_step >= self.state.max_steps else feed.batches_left(loader)
            if stored and left is not None:
                arguments["steps_in_epoch"] = feed.updates * accumulation + left
                arguments["num_update_steps_per_epoch"] = feed.updates + math.ceil(left / accumulation)
            training.take_up = partial(self._take_up, loader, arguments["epoch"])
            if self.state.global_step >= self.state.max_steps:
                self._give_rngs_back()
            elif left == 0:
                training.take_up()
        super()._run_epoch(**arguments)

    def _take_up(self, loader: Any, epoch: int) -> None:
        """Go on in the middle of the epoch, once the Trainer has made an iterator of its own, which may draw."""
        training = self._waypost
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)
        training.feed.batches = training.feed.open(loader)
        self._give_rngs_back()

    def _give_rngs_back(self) -> None:
        draws.give(_streams(), self._waypost.rngs)
        self._waypost.rngs = self._waypost.take_up = None

    def get_batch_samples(self, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        training = self._waypost
        if training and training.take_up:
            training.take_up()
        return super().get_batch_samples((training and training.feed.batches) or epoch_iterator, *args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().training_step(*args, **kwargs)
        if self._waypost and self._waypost_settings.guard:
            self._waypost.losses.append(loss.detach())
        return loss

    def _maybe_log_save_evaluate(self, tr_loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        """The Trainer calls this after each update, and once more at the end of each epoch."""
        training, step = self._waypost, self.state.global_step
        is_update, training.last_step = step > training.last_step, step
        if not is_update:
            if not self.control.should_training_stop:  # Otherwise the epoch may have been cut short.
                training.feed.end_epoch()
        else:
            training.feed.updates += 1
            if training.losses:
                norm = {} if grad_norm is None else {"grad_norm": grad_norm}
                training.run.observe(loss=torch.stack(training.losses).sum(), **norm)
                training.losses.clear()
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)
        if is_update:
            training.run.end_step(step, self._logged_metrics())
            for callback in self._sigterm_callbacks():
                callback.on_epoch_end(self.args, self.state, self.control)
            if self._sigterm_callbacks() and self.control.should_training_stop:
                with suppress(OSError):  # It has made that for its mark.
                    Path(self._get_output_dir(None), f"checkpoint-{step}").rmdir()

    def _sigterm_callbacks(self) -> list[Any]:
        """Those of `enable_jit_checkpoint`."""
        return [each for each in self.callback_handler.callbacks if getattr(each, "jit_manager", None)]


class Trainer(WaypostMixin, transformers.Trainer):
    """`transformers.Trainer` with `WaypostMixin`."""


def _streams() -> draws.Streams:
    return draws.shared_streams(on_devices=True)


def _newest_folder(output_dir: str) -> str | None:
    """Of the Trainer's own, from before the job moved to Waypost."""
    folders = [path.parent for path in Path(output_dir).glob(f"checkpoint-*/{TRAINER_STATE_NAME}")]
    steps = {int(number): path for path in folders if (number := path.name.partition("-")[2]).isdecimal()}
    return str(steps[max(steps)]) if steps else None


def _check_setup(trainer: Any) -> None:
    if trainer.args.device.type == "xla":
        raise ValueError("Waypost cannot save under XLA. Use one device, DDP, FSDP or DeepSpeed.")
