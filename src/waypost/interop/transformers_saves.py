"""What a Transformers `Trainer` saves, and which of its checkpoints it keeps."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from waypost.api import load_from
from waypost.data import draws
from waypost.interop import seams, transformers_hub
from waypost.interop.framework_run import FoundCheckpoint, FrameworkRun
from waypost.interop.transformers_data import TrainerBatches
from waypost.interop.transformers_files import processor_files, read_files, write_files
from waypost.loading.checkpoint import Checkpoint, checkpoints, stored_of
from waypost.loading.load import LoadOptions
from waypost.state.kinds import pretrained
from waypost.state.markers import Trainable, trained_names
from waypost.tools.exporting import export

with seams.importing("transformers"):
    import transformers
    from transformers.trainer import TRAINER_STATE_NAME
    from transformers.trainer_callback import ExportableState, TrainerState

_Base: Any = object


class Training:
    """What one call of `train()` knows about its checkpoints."""

    def __init__(self, run: FrameworkRun, trial: Any, ranks: int) -> None:
        self.run, self.trial = run, trial
        self.found: FoundCheckpoint | None = None
        self.feed = TrainerBatches(ranks)
        self.place: dict[str, Any] | None = None
        """What was stored of the place in the data and of the running sums, until the loop goes on from there."""
        self.take_up: Callable[[], None] | None = None
        """What is to be done before the next batch is fetched."""
        self.rngs: draws.Draws | None = None
        self.asked_steps: list[int] = []
        """Those that the Trainer has had saved, and which count toward its limit."""
        self.best_step: int | None = None
        """Of the best checkpoint. The best evaluation may have come at a step that was not saved."""
        self.best: Checkpoint | None = None
        self.weights: Any = None
        self.files: dict[str, Any] | None = None
        self.is_asked = False
        self.losses: list[torch.Tensor] = []
        self.last_step = 0


class SavingMixin(_Base):
    _waypost: Any

    def _weights(self) -> Any:
        """For PEFT, as in the Trainer's own checkpoints, the adapters without the frozen base."""
        if self._waypost.weights is None:
            model = self.model_wrapped
            if getattr(self.accelerator.unwrap_model(model, keep_torch_compile=False), "peft_config", None):
                kept = {id(parameter) for parameter in pretrained.exported_parameters(model)}
                model = Trainable(model)
                named = model.model.named_parameters(remove_duplicate=False)
                trained_names(model).update(name for name, parameter in named if id(parameter) in kept)
            self._waypost.weights = model
        return self._waypost.weights

    def _items(self) -> dict[str, Any]:
        optimizer = self.model_wrapped.optimizer if self.is_deepspeed_enabled else self.optimizer
        items = {"optim": optimizer, "sched": self.lr_scheduler, "scaler": self.accelerator.scaler}
        return {"model": self._weights(), **{name: item for name, item in items.items() if item is not None}}

    def _logged_metrics(self) -> dict[str, float]:
        step, history = self.state.global_step, self.state.log_history if self.is_world_process_zero() else []
        logged = [entry for entry in history[-8:] if entry.get("step") == step]
        return {name: value for entry in logged for name, value in entry.items() if isinstance(value, float)}

    def _ask(self, model: Any, trial: Any) -> None:
        """In place of `_save_checkpoint`."""
        training, step = self._waypost, self.state.global_step
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        self._name_best()
        if self.state.best_global_step == step:
            training.best_step = step
        training.asked_steps = [*self._wanted(training.asked_steps, coming=step), step]
        with seams.replaced(training, is_asked=True):
            training.run.save(step, self._logged_metrics())
        folder = Path(self._get_output_dir(trial), f"checkpoint-{step}")
        pushes = self.args.hub_strategy if self.args.push_to_hub else "end"
        if pushes in ("checkpoint", "all_checkpoints"):
            transformers_hub.push_checkpoint(self, trial, folder.with_name(f"checkpoint-{training.best_step}"))
        elif self._waypost_folders:
            self._write_folder(folder)
        if pushes == "every_save":
            transformers_hub.push_model(self)
        if self.args.enable_jit_checkpoint and self.control.should_training_stop:
            self._name_best()  # The save on SIGTERM, which the Trainer then marks as complete.

    def _wanted(self, steps: list[int], coming: int | None = None) -> list[int]:
        """`save_total_limit`: the newest and the best always stay, and count toward it."""
        training, limit = self._waypost, self.args.save_total_limit
        asked = sorted(set(training.asked_steps) - {coming}, key=lambda step: (step == training.best_step, step))
        return sorted(asked[-limit:] if limit and limit > 0 else asked)

    def _collect(self) -> dict[str, Any]:
        training, state = self._waypost, self.state
        if training.is_asked and self.args.save_only_model:
            items = {"model": self._weights()}
        else:
            sums = {"loss": self._tr_loss, "logged_step": self._globalstep_last_logged, "flos": self.current_flos}
            items = self._items() | {"place": {"data": training.feed.state(), **sums}}
        if (folder := self._files_of_subclasses()) is not None:
            items["folder"] = folder
        if self.is_world_process_zero():
            stateful = [
                cb for cb in (*self.callback_handler.callbacks, self.control) if isinstance(cb, ExportableState)
            ]
            state.stateful_callbacks = TrainerState(stateful_callbacks=stateful).stateful_callbacks
            training.files = processor_files(self) if training.files is None else training.files
            items |= {"trainer_state": dict(vars(state)), "best_step": training.best_step}
            items |= {"asked_steps": training.asked_steps, pretrained.FILES_ITEM: training.files}
            items["epoch"] = int(state.epoch or 0)
        return items

    def _files_of_subclasses(self) -> dict[str, Any] | None:
        """What their `_save_checkpoint` adds to the folder. Each rank has one of its own for that."""
        if type(self)._save_checkpoint is transformers.Trainer._save_checkpoint:
            return None
        training, real = self._waypost, Path(self.args.output_dir)
        with tempfile.TemporaryDirectory(prefix="waypost-") as scratch:
            output = Path(scratch, real.absolute().name)
            with seams.replaced(self.args, output_dir=str(output)):
                folder = Path(self._get_output_dir(training.trial), f"checkpoint-{self.state.global_step}")
                folder.mkdir(parents=True)
                with seams.skipped(transformers.Trainer, "_save_checkpoint"):
                    type(self)._save_checkpoint(self, self.model_wrapped, training.trial)
            files = read_files(folder)
            shutil.rmtree(folder)
            if training.is_asked:  # Such as a model card.
                write_files(real, read_files(output))
            return files

    def _write_folder(self, folder: Path) -> None:
        training = self._waypost
        saved = training.run.wait()
        if self.args.should_save:
            export(saved, folder, only="model", overwrite=True, storage_options=training.run.storage_options)
            self.state.save_to_json(str(folder / TRAINER_STATE_NAME))
            if "folder" in stored_of(saved).record().entries:
                write_files(folder, saved.read("folder", rank=0))
            for step in set(training.asked_steps) - set(self._wanted([])) - {saved.step}:
                shutil.rmtree(folder.with_name(f"checkpoint-{step}"), ignore_errors=True)

    def _name_best(self) -> Checkpoint | None:
        """Wait for the last save, and set `best_model_checkpoint`: a checkpoint has its URL once it is committed."""
        training, run = self._waypost, self._waypost.run
        last = run.wait()
        if training.best_step is not None and (training.best is None or training.best.step != training.best_step):
            line = (
                [last]
                if last and last.step == training.best_step
                else checkpoints(run.url, storage_options=run.storage_options)
            )
            training.best = next((each for each in line if each.step == training.best_step), training.best)
        if training.best:
            self.state.best_model_checkpoint = training.best.url
        best: Checkpoint | None = training.best
        return best

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        self._waypost.run.end()
        if self._name_best() is None:
            return super()._finalize_training(trial, num_train_samples, start_time)
        # Its last tidying takes the best checkpoint for one of its own folders.
        with seams.replaced(self.args, save_total_limit=None):
            return super()._finalize_training(trial, num_train_samples, start_time)

    def _load_best_model(self) -> None:
        if (best := self._name_best()) is None:
            super()._load_best_model()
        else:
            options = LoadOptions(weights_only=True)
            load_from(best, {"model": self._weights()}, options, self._waypost.run.ranks, None)
