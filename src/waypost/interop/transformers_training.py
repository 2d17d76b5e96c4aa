"""One call of a Transformers trainer's `train()`: opening its run, hooking into the trainer, and standing aside."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from waypost.errors import UnsavableError
from waypost.interop import adopting, seams, transformers_folders
from waypost.interop.framework_run import FrameworkRun, place_call
from waypost.interop.transformers_hub import runs_held_back
from waypost.interop.transformers_loop import LoopHooks
from waypost.interop.transformers_resumes import READ_APART, Resume
from waypost.interop.transformers_saves import Saves, TransformersOptions

with seams.importing("transformers"):
    from transformers.trainer import Trainer
    from transformers.utils import is_sagemaker_mp_enabled

log = logging.getLogger("waypost")

_SEAMS = {
    "_evaluate": ("trial",),
    "_finalize_training": ("trial", "num_train_samples", "start_time"),
    "_get_output_dir": ("trial",),
    "_init_training_state": (),
    "_inner_training_loop": ("batch_size", "args", "resume_from_checkpoint"),
    "_load_best_model": (),
    "_load_from_checkpoint": ("resume_from_checkpoint", "model"),
    "_load_optimizer_and_scheduler": ("checkpoint",),
    "_load_rng_state": ("checkpoint",),
    "_maybe_log_save_evaluate": ("tr_loss", "grad_norm"),
    "_prepare_for_training": (),
    "_push_from_checkpoint": ("checkpoint_folder",),
    "_run_epoch": ("model", "epoch", "train_dataloader", "steps_in_epoch", "num_update_steps_per_epoch"),
    "_save_checkpoint": ("model", "trial"),
    "_save_optimizer_and_scheduler": ("output_dir",),
    "_save_rng_state": ("output_dir",),
    "_save_scaler": ("output_dir",),
    "get_batch_samples": ("epoch_iterator",),
    "set_initial_training_values": ("args", "dataloader"),
}
_OF_ONE_START = ("resume_from_checkpoint", "local_rank", "logging_dir", "run_name")


def check_seams() -> None:
    seams.check("transformers", Trainer, _SEAMS)


class Training:
    _resume: Resume

    def __init__(self, trainer: Any, options: TransformersOptions, trial: Any) -> None:
        self._trainer, self._options, self._trial = trainer, options, trial
        self._hooks, self._run = ExitStack(), list[FrameworkRun]()
        """The hooks and the run are there for as long as Waypost saves."""
        self._loaders = ExitStack()
        """The pass over the loader that is under way outlasts standing aside."""
        self._tries = 0

    def train(self, stock: Callable[..., Any], wanted: Any, *args: Any, **kwargs: Any) -> Any:
        """`stock` is the method that this stands in for, and `wanted` its `resume_from_checkpoint`."""
        trainer, options = self._trainer, self._options
        self._wanted = wanted if isinstance(wanted, bool | None) else os.fspath(wanted)
        if why := _why_stock(trainer):
            self._warn(why)
            newest = transformers_folders.newest(trainer._get_output_dir(self._trial))
            return stock((newest and str(newest)) if wanted is True else wanted, self._trial, *args, **kwargs)
        if (inexact := _why_inexact(trainer.args)) and trainer.args.process_index == 0:
            log.warning("A resume of this job will not be exact, with or without Waypost: %s.", "; ".join(inexact))
        self._location, ended = place_call(
            options.location_of(trainer, self._trial),
            options.settings,
            asks_to_resume=bool(wanted),
            folder=os.path.abspath(trainer.args.output_dir) if options.is_adopted else "",
        )
        # `train()` reads the trainer's state from a local folder, whatever else is overridden.
        with (
            tempfile.TemporaryDirectory(prefix="waypost-") as self._scratch,
            runs_held_back(os.fspath(self._location)),
            seams.wrapped(trainer, _inner_training_loop=self._try_batch_size),
            self._loaders,
        ):
            try:
                output = stock(self._open(), self._trial, *args, **kwargs)
            except BaseException as error:
                self._close(error)
                raise
            self._close()
        ended()
        return output

    def _open(self, *, is_again: bool = False) -> str | None:
        """Returns the folder from which the trainer is to resume."""
        trainer, options = self._trainer, self._options
        had_resumed = is_again and self._resume.found is not None
        saves = self._saves = Saves(trainer, options, self._trial)
        run = saves.run = FrameworkRun(
            self._location,
            options.settings,
            collect=saves.collect,
            wanted=saves.wanted,
            read_apart=READ_APART,
            saves_unasked=trainer.args.save_strategy != "no",
            arguments=_arguments(trainer),
            is_adopted=options.is_adopted,
        )
        self._run.append(run)
        if options.is_adopted and not is_again:
            adopting.announce(trainer, run.url)
        resume = self._resume = Resume(saves, Path(tempfile.mkdtemp(dir=self._scratch)))
        loop = self._loop = LoopHooks(saves, resume, self._after_first_update)
        saves.place = loop.place
        hooks = {**saves.hooks(), **resume.hooks(), **loop.hooks()}
        hooks |= {"_prepare_for_training": self._prepare, "_save_checkpoint": self._save}
        self._hooks.enter_context(seams.wrapped(trainer, **hooks))
        self._hooks.enter_context(seams.wrapped(trainer.callback_handler, **loop.hooks_of_callbacks()))
        self._loaders.callback(loop.feed.loaders.let_go)
        loop.feed.loaders.watch()
        for callback in loop.sigterm_callbacks():  # It would save in the middle of a step.
            names = ("on_step_begin", "on_pre_optimizer_step", "on_step_end")
            self._hooks.enter_context(seams.replaced(callback, **dict.fromkeys(names, lambda *_, **__: None)))
        self._has_begun = False
        # A search's trial may have other values than the one of its number had before a restart.
        starts_over = (is_again and not had_resumed) or self._trial is not None
        return resume.find(self._wanted, starts_over=starts_over, must_resume=had_resumed)

    def _close(self, error: BaseException | None = None) -> None:
        try:
            self._hooks.close()
        finally:
            while self._run:
                self._run.pop().close(error)

    def _give_up_the_run(self) -> None:
        for run in self._run:
            run.end()
        self._close()

    def _try_batch_size(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`auto_find_batch_size` calls the loop again after it has run out of memory, and starts from the top."""
        self._tries += 1
        if self._tries > 1 and self._run:
            self._give_up_the_run()
            self._loaders.close()
            kwargs["resume_from_checkpoint"] = self._open(is_again=True)
        return stock(*args, **kwargs)

    def _prepare(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._resume.without_deepspeeds_load():
            prepared = stock(*args, **kwargs)
        self._has_begun = True
        if self._trial is not None:
            self._saves.run.record(_arguments(self._trainer))
        if self._resume.found is None:
            try:
                self._resume.start()
            except UnsavableError as error:
                self._stand_aside(str(error))
        return prepared

    def _after_first_update(self) -> bool:
        """Returns whether Waypost goes on saving."""
        is_in_doubt = self._resume.found is None and self._trainer.args.save_strategy != "no"
        if is_in_doubt and (why := self._saves.run.why_unsavable()):
            self._stand_aside(why)
        return bool(self._run)

    def _save(self, stock: Callable[..., Any], model: Any, trial: Any) -> None:
        if self._has_begun and self._loop.has_run:
            self._saves.save(stock, model, trial)
        else:
            self._stand_aside(f"{type(self._trainer).__name__} has a training loop of its own.")
            stock(model, trial)

    def _stand_aside(self, why: str) -> None:
        self._warn(why)
        with suppress(UnsavableError):
            self._give_up_the_run()

    def _warn(self, why: str) -> None:
        if self._trainer.args.process_index == 0:
            log.warning(
                "The Trainer saves its own checkpoint-N folders in %s, as it does without Waypost. So this job has no "
                "timed saves, no snapshots and no save on a signal, and resumes only if the script asks. %s",
                *(self._trainer.args.output_dir, why),
            )


def _why_stock(trainer: Any) -> str | None:
    if trainer.args.device.type == "xla":
        return "Waypost cannot save under XLA."
    return "Waypost cannot save under SageMaker's model parallelism." if is_sagemaker_mp_enabled() else None


def _why_inexact(args: Any) -> list[str]:
    optimizer = getattr(args.optim, "value", args.optim)
    reasons = {
        "ignore_data_skip begins the epoch anew": args.ignore_data_skip,
        "with dataloader_in_order=False, timing decides the order of the batches": args.dataloader_num_workers
        and not getattr(args, "dataloader_in_order", True),
        f"{optimizer} keeps its state where the Trainer cannot save it": optimizer.endswith(("_layerwise", "adalomo")),
    }
    return [reason for reason, holds in reasons.items() if holds and args.save_strategy != "no"]


def _arguments(trainer: Any) -> dict[str, Any]:
    return {name: value for name, value in trainer.args.to_dict().items() if name not in _OF_ONE_START}
