"""What a Transformers `Trainer` saves, and which of its checkpoints it keeps."""

from __future__ import annotations

import copy
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from waypost.api import load_from
from waypost.interop import seams, transformers_folders, transformers_hub
from waypost.interop.framework_run import FrameworkRun, Settings
from waypost.interop.transformers_state import TrainerExtras
from waypost.loading.checkpoint import Checkpoint, newest_first
from waypost.loading.load import LoadOptions
from waypost.state.folder_files import read_files, write_files
from waypost.state.kinds import pretrained, processors
from waypost.state.markers import Trainable, trained_names
from waypost.storage.locations import Location

with seams.importing("transformers"):
    from transformers.trainer import Trainer
    from transformers.trainer_callback import ExportableState, TrainerState


class TransformersOptions(NamedTuple):
    location: Location | None
    settings: Settings
    folders: bool
    is_adopted: bool = False

    def location_of(self, trainer: Any, trial: Any) -> str:
        folder: str = trainer._get_output_dir(trial)
        if self.location is None:
            return folder
        return os.fspath(self.location) + folder.removeprefix(trainer.args.output_dir)


def _nothing(*_: Any, **__: Any) -> None:
    pass


class Saves:
    run: FrameworkRun
    place: Callable[[], dict[str, Any]]
    """Gives what is stored of the loop."""

    def __init__(self, trainer: Any, options: TransformersOptions, trial: Any) -> None:
        self.trainer, self.options, self.trial, self.extras = trainer, options, trial, TrainerExtras(trainer)
        args, self._stock_save = trainer.args, trainer._save_checkpoint
        # Whoever downloads a checkpoint from the Hub resumes with the stock Trainer.
        pushes_folders = args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints")
        self.writes_folders = options.folders or pushes_folders
        self.asked_steps: list[int] = []
        """Those that the Trainer has had saved, and which count toward its limit."""
        self.best_step: int | None = None
        """Of the best checkpoint. The best evaluation may have come at a step that was not saved."""
        self.best: Checkpoint | None = None
        self.is_weights_only = args.save_only_model and not self.writes_folders
        """Of the saves that the Trainer asks for."""
        self._weights: Any = None
        self._is_asked = False

    def hooks(self) -> dict[str, Callable[..., Any]]:
        return {"_load_best_model": self._load_best_model}

    @property
    def output_dir(self) -> str:
        return str(self.trainer._get_output_dir(self.trial))

    def _folder(self, step: int | None) -> Path:
        return Path(self.output_dir, f"checkpoint-{step}")

    def weights(self) -> Any:
        """For PEFT, as in the Trainer's own checkpoints, the adapters without the frozen base."""
        if self._weights is None:
            model = self.trainer.model_wrapped
            if getattr(self.trainer.accelerator.unwrap_model(model, keep_torch_compile=False), "peft_config", None):
                kept = {id(parameter) for parameter in pretrained.exported_parameters(model)}
                model = Trainable(model)
                named = model.model.named_parameters(remove_duplicate=False)
                trained_names(model).update(name for name, parameter in named if id(parameter) in kept)
            self._weights = model
        return self._weights

    def live_items(self) -> dict[str, Any]:
        trainer = self.trainer
        optimizer = trainer.model_wrapped.optimizer if trainer.is_deepspeed_enabled else trainer.optimizer
        items = {"optim": optimizer, "sched": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
        items |= {"trained_beside": self.extras.trained() or None}
        return {"model": self.weights(), **{name: item for name, item in items.items() if item is not None}}

    def logged_metrics(self) -> dict[str, float]:
        state = self.trainer.state
        history = state.log_history if self.trainer.is_world_process_zero() else []
        logged = [entry for entry in history[-8:] if entry.get("step") == state.global_step]
        return {name: value for entry in logged for name, value in entry.items() if isinstance(value, float)}

    def save(self, stock: Callable[..., Any], model: Any, trial: Any) -> None:
        """In place of `_save_checkpoint`."""
        trainer, args, step = self.trainer, self.trainer.args, self.trainer.state.global_step
        if self.writes_folders:  # First, so that a resume from the run never finds this step's folder half written.
            if args.should_save:
                transformers_folders.note_writing(self._folder(step))
            stock(model, trial)
        elif trainer.hp_search_backend is None and trial is None:
            trainer.store_flos()
        self.name_best()
        if trainer.state.best_global_step == step:
            self.best_step = step
        self.asked_steps = [*self._within_limit(coming=step), step]
        with seams.replaced(self, _is_asked=True):
            self.run.save(step, self.logged_metrics())
        if args.push_to_hub and args.hub_strategy == "every_save" and not self.writes_folders:
            transformers_hub.push_model(trainer)
        if args.enable_jit_checkpoint and trainer.control.should_training_stop:
            self.name_best()  # The save on SIGTERM, which the Trainer then marks as complete.

    def _within_limit(self, coming: int | None = None) -> list[int]:
        """`save_total_limit`: the newest and the best always stay, and count toward it."""
        limit = self.trainer.args.save_total_limit
        asked = sorted(set(self.asked_steps) - {coming}, key=lambda step: (step == self.best_step, step))
        return sorted(asked[-limit:] if limit and limit > 0 else asked)

    def wanted(self, steps: list[int]) -> list[int]:
        args, options = self.trainer.args, self.options
        if self.writes_folders and (args.save_only_model or (options.is_adopted and options.location is None)):
            return []  # The Trainer's folders lie beside the run, and copies would take more room than it has had.
        is_over = self.trainer.state.global_step >= self.trainer.state.max_steps
        whole = [step for step in steps if step not in self.asked_steps] if self.is_weights_only and not is_over else []
        return self._within_limit() + whole[-1:]

    def collect(self) -> dict[str, Any]:
        trainer, state = self.trainer, self.trainer.state
        if self._is_asked and self.is_weights_only:
            items = {"model": self.weights()}
        else:
            items = self.live_items() | {"place": self.place(), **self.extras.items()}
        stateful = [
            cb for cb in (*trainer.callback_handler.callbacks, trainer.control) if isinstance(cb, ExportableState)
        ]
        callbacks = TrainerState(stateful_callbacks=stateful).stateful_callbacks
        if files := self._stock_files(copy.deepcopy(callbacks)):
            items["folder"] = files
        if trainer.is_world_process_zero():
            processor = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
            if hasattr(processor, "save_pretrained"):  # `save_model` would write its files.
                pretrained.attach(trainer.model_wrapped, processors.files_of(processor))
            items |= {"trainer_state": vars(state) | {"stateful_callbacks": callbacks}, "best_step": self.best_step}
            items |= {"asked_steps": self.asked_steps, "epoch": int(state.epoch or 0)}
        return items

    def _stock_files(self, callbacks: dict[str, Any]) -> dict[str, Any]:
        """What the Trainer's own save, or a subclass's, writes besides what is stored as items.

        Each rank has a scratch folder for that. The ranks do not meet, since some may decline a snapshot.
        """
        trainer, real = self.trainer, Path(self.trainer.args.output_dir)
        with tempfile.TemporaryDirectory(prefix="waypost-") as scratch:
            output = Path(scratch, real.absolute().name)
            with (
                seams.replaced(trainer.args, output_dir=str(output), push_to_hub=False, save_total_limit=None),
                seams.replaced(
                    trainer.state, stateful_callbacks=callbacks, best_global_step=None, save_to_json=_nothing
                ),
                seams.replaced(trainer, save_model=_nothing, store_flos=_nothing),
                seams.skipped(Trainer, "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state"),
            ):
                (folder := self._folder(trainer.state.global_step)).mkdir(parents=True)
                self._stock_save(trainer.model_wrapped, self.trial)
            files = read_files(folder)
            if self._is_asked and not self.writes_folders:  # Such as a model card.
                shutil.rmtree(folder)
                write_files(real, read_files(output))
            return files

    def name_best(self) -> Checkpoint | None:
        """Wait for the last save, and set `best_model_checkpoint`: a checkpoint has its URL once it is committed.

        Returns None unless the best model is in a checkpoint of Waypost's only.
        """
        last, state = self.run.wait(), self.trainer.state
        if self.best_step is None:
            return None
        if self.writes_folders and (folder := self._folder(self.best_step)).is_dir():
            state.best_model_checkpoint = str(folder)
            return None
        if self.best is None or self.best.step != self.best_step:
            is_last = last is not None and last.step == self.best_step
            self.best = last if is_last else self.find_best(self.run.url) or self.best
        if self.best:
            state.best_model_checkpoint = self.best.url
        return self.best

    def find_best(self, location: Location) -> Checkpoint | None:
        if self.best_step is None:
            return None
        return next(newest_first(location, self.run.storage_options, self.best_step), None)

    def _load_best_model(self, stock: Callable[[], None]) -> None:
        if (best := self.name_best()) is None:
            stock()
        else:
            load_from(best, {"model": self.weights()}, LoadOptions(weights_only=True), self.run.ranks, None)
