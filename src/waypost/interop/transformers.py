"""A Transformers `Trainer` that saves into a Waypost run."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from waypost.api import load_from
from waypost.device import Accelerator
from waypost.errors import MismatchError
from waypost.interop import seams
from waypost.interop.framework_run import FrameworkRun, items_of
from waypost.loading.checkpoint import Checkpoint, checkpoints, stored_of
from waypost.loading.load import LoadOptions
from waypost.options import RunOptions, settled
from waypost.run.damage import verify
from waypost.state.findings import Globs
from waypost.state.markers import Trainable
from waypost.state.streams import global_streams
from waypost.storage.locations import Location, StorageOptions

with seams.importing("transformers"):
    import transformers
    from transformers.trainer import TRAINER_STATE_NAME
    from transformers.trainer_callback import ExportableState, TrainerState

__all__ = ["Trainer", "WaypostMixin"]

_SEAMS = {
    "_finalize_training": ("trial", "num_train_samples", "start_time"),
    "_get_output_dir": ("trial",),
    "_load_best_model": (),
    "_load_from_checkpoint": ("resume_from_checkpoint", "model"),
    "_load_optimizer_and_scheduler": ("checkpoint",),
    "_load_rng_state": ("checkpoint",),
    "_save_checkpoint": ("model", "trial"),
}
_Base: Any = object


class _Training:
    """What one call of `train()` knows about its checkpoints."""

    def __init__(self, run: FrameworkRun) -> None:
        self.run = run
        self.resumed: Checkpoint | None = None
        self.rngs: dict[str, Any] = {}
        self.best_step: int | None = None
        """Of the best checkpoint. The best evaluation may have come at a step that was not saved."""
        self.best: Checkpoint | None = None
        self.weights: Any = None


class WaypostMixin(_Base):
    """Put it before `Trainer`, or a subclass of it, among a class's bases.

    Checkpoints are then written in the background to the run at `location`, by default `output_dir`.
    `resume_from_checkpoint` takes True for the newest that is whole, a Waypost checkpoint's URL, or
    one of the `Trainer`'s own folders.
    """

    def __init__(
        self,
        *args: Any,
        location: Location | None = None,
        prefix_strategy: Callable[[int], str] | None = None,
        storage_options: StorageOptions | None = None,
        timeout: str | timedelta = "10m",
        **kwargs: Any,
    ) -> None:
        settled(RunOptions(client="framework", location=location))  # Before the Trainer creates output_dir.
        seams.check("transformers", "5.27", transformers.Trainer, _SEAMS)
        super().__init__(*args, **kwargs)
        self._waypost_location = location
        self._waypost_options = None, prefix_strategy, storage_options, timeout
        self._waypost = _Training(self._open_run(None))
        _check_setup(self)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if transformers.Trainer in order[: order.index(WaypostMixin)]:
            raise TypeError(
                f"WaypostMixin has no effect after the Trainer. Put it first in the bases of {cls.__name__}."
            )

    def _open_run(self, trial: Any) -> FrameworkRun:
        location = folder = self._get_output_dir(trial)
        if self._waypost_location is not None:
            location = os.fspath(self._waypost_location) + folder.removeprefix(self.args.output_dir)
        return FrameworkRun(location, *self._waypost_options)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        training = self._waypost = _Training(self._open_run(trial))
        # `train()` reads the trainer's state from a local folder, whatever else is overridden.
        with tempfile.TemporaryDirectory(prefix="waypost-") as folder:
            if resume_from_checkpoint and self._find_checkpoint(resume_from_checkpoint, folder):
                resume_from_checkpoint = folder
            if self.args.save_strategy != "no":
                training.run.refuse_to_bury("Call train(resume_from_checkpoint=True)")
            try:
                output = super().train(resume_from_checkpoint, trial, *args, **kwargs)
            except BaseException as error:
                training.run.release(error)
                raise
        training.run.release()
        return output

    def _find_checkpoint(self, wanted: Any, folder: str) -> bool:
        training, source = self._waypost, None if wanted is True else os.fspath(wanted)
        run = training.run
        if source and not run.ranks.from_first("resume()", partial(run.recognises, source), bool):
            return False

        def read(checkpoint: Checkpoint) -> Any:
            if "trainer_state" not in items_of(checkpoint):
                raise MismatchError(
                    f"{checkpoint.url} was not saved by a Transformers Trainer. To start from its weights, "
                    "use waypost.load."
                )
            # The Trainer acts on its state before there is an optimizer to load, and cannot fall back after that.
            files = stored_of(checkpoint).record().files[self.args.process_index :: self.args.world_size]
            verify(stored_of(checkpoint), only={file.path for file in files})
            return checkpoint.read("trainer_state", rank=0), checkpoint.read("best_step", rank=0)

        if (found := run.read_newest(read, path=source, to_resume=True)) is None:
            return False
        training.resumed, (fields, best_step) = found
        if best_step is not None:
            fields["best_model_checkpoint"] = None
            line = checkpoints(run.url, storage_options=run.storage_options) if run.holds(training.resumed) else []
            training.best = next((each for each in line if each.step == best_step), None)
            training.best_step = best_step if training.best else None
        TrainerState(**fields).save_to_json(os.path.join(folder, TRAINER_STATE_NAME))
        return True

    def _weights(self) -> Any:
        """For PEFT, as in the Trainer's own checkpoints, the adapters without the frozen base."""
        if self._waypost.weights is None:
            model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
            self._waypost.weights = Trainable(model) if getattr(model, "peft_config", None) else model
        return self._waypost.weights

    def _items(self) -> dict[str, Any]:
        items = {"optim": self.optimizer, "sched": self.lr_scheduler, "scaler": self.accelerator.scaler}
        return {"model": self._weights(), **{name: item for name, item in items.items() if item is not None}}

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.save_strategy != "no":
            self._waypost.run.warm({"model": self._weights()} if self.args.save_only_model else self._items())
        return super().training_step(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        training, state, step = self._waypost, self.state, self.state.global_step
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        self._name_best()
        if state.best_global_step == step:
            training.best_step = step
        items = {"model": self._weights()} if self.args.save_only_model else self._items()
        metrics = {}
        if self.is_world_process_zero():
            stateful = [
                cb for cb in (*self.callback_handler.callbacks, self.control) if isinstance(cb, ExportableState)
            ]
            state.stateful_callbacks = TrainerState(stateful_callbacks=stateful).stateful_callbacks
            items |= {"trainer_state": dict(vars(state)), "best_step": training.best_step}
            items["epoch"] = int(state.epoch or 0)
            logged = [entry for entry in state.log_history if entry.get("step") == step]
            metrics = {name: x for entry in logged for name, x in entry.items() if isinstance(x, float)}
        training.run.save(items, step, metrics, partial(_wanted, self.args.save_total_limit, training.best_step))

    def _name_best(self) -> Checkpoint | None:
        """Wait for the last save, and set `best_model_checkpoint`: a checkpoint has its URL once it is committed."""
        training = self._waypost
        if (last := training.run.wait()) and last.step == training.best_step:
            training.best = last
        if training.best:
            self.state.best_model_checkpoint = training.best.url
        return training.best

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self._waypost.resumed is None:  # Otherwise the weights come with the optimizer, in one load.
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        training = self._waypost
        if training.resumed is None:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        stored = items_of(training.resumed)
        items = {name: item for name, item in self._items().items() if name == "model" or name in stored}
        options = LoadOptions(allow_extra=Globs(stored - items.keys(), name="allow_extra"), to_resume=True)
        # The Trainer wants its RNGs back only after it has skipped through the data.
        streams = global_streams(Accelerator.find(may_start=False))
        before = {key: stream.get() for key, stream in streams.items()}
        load_from(training.resumed, items, options, training.run.ranks, training.run.storage_options)
        if "optim" in stored:
            training.rngs = {key: stream.get() for key, stream in streams.items()}
        for key, stream in streams.items():
            stream.set(before[key])
        self._name_best()

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._waypost.resumed is None:
            super()._load_rng_state(checkpoint)
        streams = global_streams(Accelerator.find(may_start=False))
        for key, state in self._waypost.rngs.items():
            streams[key].set(state)

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        if self._name_best() is None:
            return super()._finalize_training(trial, num_train_samples, start_time)
        # Its last tidying takes the best checkpoint for one of its own folders.
        with seams.replaced(self.args, save_total_limit=None):
            return super()._finalize_training(trial, num_train_samples, start_time)

    def _load_best_model(self) -> None:
        if (best := self._name_best()) is None:
            super()._load_best_model()
        else:
            load_from(best, {"model": self._weights()}, LoadOptions(), self._waypost.run.ranks, None)


class Trainer(WaypostMixin, transformers.Trainer):
    """`transformers.Trainer` with `WaypostMixin`."""


def _wanted(limit: int | None, best_step: int | None, steps: list[int]) -> list[int]:
    """`save_total_limit`: the newest and the best always stay, and count toward it."""
    if limit is None or limit <= 0:
        return steps
    return sorted(steps, key=lambda step: (step == best_step, step))[-limit:]


def _check_setup(trainer: Any) -> None:
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    unsupported = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP1": trainer.is_fsdp_enabled and getattr(plugin, "fsdp_version", 1) == 1,
        "XLA": trainer.args.device.type == "xla",
    }
    for name, is_used in unsupported.items():
        if is_used:
            raise ValueError(f"Waypost cannot save under {name}. Use one device, DDP or FSDP2.")
    if trainer.args.push_to_hub and trainer.args.hub_strategy != "end":
        raise ValueError(
            "The Hub takes only the Trainer's own checkpoint folders, which Waypost does not write. "
            'Set hub_strategy="end", which pushes the finished model.'
        )
