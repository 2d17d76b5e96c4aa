"""What a Lightning `Trainer` needs to save into a Waypost run, whichever of Lightning's two packages it is from."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from waypost.convert import lightning_files
from waypost.errors import CorruptError, NotFoundError
from waypost.interop import lightning_state, seams
from waypost.interop.framework_run import FrameworkRun, Settings, own_part
from waypost.interop.lightning_saves import SavesMixin
from waypost.loading.checkpoint import Checkpoint, checkpoints, newest_first, stored_of
from waypost.storage.locations import Location, StorageOptions

_CONNECTOR_SEAMS = {
    "_parse_ckpt_path": ("state_fn", "ckpt_path", "model_provided", "model_connected"),
    "dump_checkpoint": ("weights_only",),
    "resume_start": ("checkpoint_path", "weights_only"),
}
_CALLBACK_SEAMS = {
    "_remove_checkpoint": ("trainer", "filepath"),
    "_save_checkpoint": ("trainer", "filepath"),
    "file_exists": ("filepath", "trainer"),
}
_FIT_SEAMS = {"_load_combined_loader_states": (), "on_advance_end": (), "on_iteration_done": ()}
_EPOCH_SEAMS = {"_should_accumulate": (), "on_advance_end": ("data_fetcher",), "on_run_start": ("data_fetcher",)}
_Base: Any = object


def read(
    location: Location, ckpt_path: str = "last", *, storage_options: StorageOptions | None = None
) -> dict[str, Any]:
    """The dict that Lightning's own file would hold, with whole tensors on the CPU. Needs no process group.

    `ckpt_path` is "last", "best", or a name such as a `ModelCheckpoint`'s `best_model_path`.
    """
    line = checkpoints(location, storage_options=storage_options)
    step = line[-1].step if line and ckpt_path == "last" else _step_named(os.fspath(ckpt_path), reversed(line))
    for checkpoint in line:
        if checkpoint.step == step:
            return lightning_files.from_items(checkpoint, optimizers=True)
    raise NotFoundError(f"{os.fspath(location)} has no checkpoint called {ckpt_path!r}.")


def as_file(
    location: Location, ckpt_path: str = "last", *, storage_options: StorageOptions | None = None
) -> io.BytesIO:
    """What `read` gives, as Lightning's file in memory, for `load_from_checkpoint`."""
    torch.save(read(location, ckpt_path, storage_options=storage_options), file := io.BytesIO())
    file.seek(0)
    return file


def _step_named(name: str, from_newest: Iterable[Checkpoint]) -> int | None:
    """By the names that the newest checkpoint knows: in full, or else by the file name alone."""
    for checkpoint in from_newest:
        with suppress(CorruptError):
            if not lightning_files.is_lightning(checkpoint):
                return None
            names: dict[str, int] = checkpoint.read("names", rank=0)
            alike = [step for each, step in names.items() if os.path.basename(each) == name]
            return names.get(name, names.get(os.path.realpath(name), max(alike, default=None)))
    return None


class TrainerMixin(_Base):
    _package: Any
    _connector_class: Any
    _saves_class: Any

    def __init__(self, *, location: Location, **kwargs: Any) -> None:
        pl, settings = self._package, Settings.take_from(kwargs)
        for owner, methods in (
            (self._connector_class.__bases__[1], _CONNECTOR_SEAMS),
            (pl.callbacks.ModelCheckpoint, _CALLBACK_SEAMS),
            (pl.loops._FitLoop, _FIT_SEAMS),
            (pl.loops._TrainingEpochLoop, _EPOCH_SEAMS),
        ):
            seams.check(pl.__name__.partition(".")[0], owner, methods)
        settings.check(location)
        self._waypost = self._saves_class(location, settings)
        super().__init__(**kwargs)
        _check_strategy(self.strategy, pl.strategies)
        self._checkpoint_connector = self._connector_class(self)
        self.callbacks.append(self._waypost)

    @property
    def checkpoint_callbacks(self) -> list[Any]:
        return [each for each in super().checkpoint_callbacks if each is not self._waypost]


def _check_strategy(strategy: Any, strategies: Any) -> None:
    supported = strategies.SingleDeviceStrategy | strategies.DDPStrategy | strategies.ModelParallelStrategy
    if not isinstance(strategy, supported | strategies.FSDPStrategy) or isinstance(
        strategy, strategies.SingleDeviceXLAStrategy | strategies.XLAStrategy
    ):
        raise ValueError(
            f"Waypost cannot save under {type(strategy).__name__}. Use one device, DDP, FSDPStrategy, "
            "DeepSpeedStrategy or ModelParallelStrategy."
        )


def _keep_default_folder(callback: Any, stored: dict[str, Any]) -> None:
    """Each start has a new logger's folder, and a `ModelCheckpoint` forgets its best ones when its folder changes."""
    folders = getattr(callback, "dirpath", None), stored.get("dirpath")
    if all(each and os.path.basename(each) == "checkpoints" for each in folders):
        callback.dirpath = stored["dirpath"]


class ConnectorMixin(_Base):
    def _parse_ckpt_path(self, state_fn: Any, ckpt_path: Any, model_provided: bool, model_connected: bool) -> Any:
        if ckpt_path == "last":
            return ckpt_path  # Looked for in resume_start, where the ranks can agree.
        return super()._parse_ckpt_path(state_fn, ckpt_path, model_provided, model_connected)

    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        trainer, found = self.trainer, None
        saves: SavesMixin = trainer._waypost
        run, fitting = saves.run, trainer.state.fn == "fit"
        is_first_call = fitting and saves in trainer.callbacks and not trainer.global_step and not saves.has_looked
        saves.has_looked = True
        # With nothing at the location, the local tier may still have the job's last steps.
        is_unasked = is_first_call and saves.is_used(trainer) and (run.must_resume or not run.has_checkpoints())
        if checkpoint_path == "last" or is_unasked:
            found = run.read_newest(partial(self._read, must_resume=fitting))
        if found is None and checkpoint_path == "last":
            checkpoint_path = super()._parse_ckpt_path(trainer.state.fn, "last", True, True)
        elif found is None and checkpoint_path and run:
            path = os.fspath(checkpoint_path)
            step, is_ours = run.ranks.from_first("resume()", partial(self._look_up, path), tuple[int | None, bool])
            if is_ours:
                found = run.read_newest(self._read, path=path if step is None else None, step=step)
        if found is None:
            super().resume_start(checkpoint_path, weights_only)
            return
        self._loaded_checkpoint, names, _ = found.result
        self._ckpt_path = found.checkpoint.url
        saves.found = found if fitting else None
        if fitting and found.is_ours:
            saves.names = {name: step for name, step in names.items() if name != "best"}
            saves.whole_step = found.checkpoint.step
            for callback in trainer.checkpoint_callbacks:
                _keep_default_folder(callback, self._loaded_checkpoint.get("callbacks", {}).get(callback.state_key, {}))

    def _look_up(self, path: str) -> tuple[int | None, bool]:
        run: FrameworkRun = self.trainer._waypost.run
        if os.path.isfile(path):
            return None, False
        step = _step_named(path, newest_first(run.url, run.storage_options))
        is_file_url = "://" in path and path.endswith(".ckpt")
        return step, step is not None or (not is_file_url and run.recognises(path))

    def _read(self, checkpoint: Checkpoint, *, must_resume: bool = False) -> tuple[dict[str, Any], Any, Any] | None:
        trainer, entries = self.trainer, stored_of(checkpoint).record().entries
        if must_resume and "optim" not in entries and "names" in entries:
            return None
        optimizers = "optim" in entries and trainer.state.fn == "fit"
        if not lightning_state.is_sharded(trainer):
            dumped = lightning_files.from_items(checkpoint, optimizers=optimizers)
        else:
            timeout = timedelta(seconds=trainer._waypost.run.ranks.timeout_s)
            wanted = trainer.optimizers if optimizers else []
            dumped = lightning_state.load_sharded(checkpoint, trainer, wanted, timeout)
        place = (
            own_part(checkpoint, "place", trainer.global_rank, trainer.world_size)[0] if "place" in entries else None
        )
        return dumped, checkpoint.read("names", rank=0), place
