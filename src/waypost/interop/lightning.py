"""A Lightning `Trainer` whose `ModelCheckpoint`s save into a Waypost run."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from waypost.errors import CorruptError, NotFoundError
from waypost.interop import lightning_state, seams
from waypost.interop.framework_run import FrameworkRun, items_of
from waypost.loading.checkpoint import Checkpoint, checkpoints
from waypost.run.retention import Keep
from waypost.storage.locations import Location, StorageOptions

with seams.importing("lightning"):
    import lightning.pytorch as pl
    from lightning.pytorch import callbacks, strategies
    from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

__all__ = ["Trainer", "read"]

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


class Trainer(pl.Trainer):
    """Lightning's `Trainer`, with its checkpoints in the run at `location`. Other arguments are Lightning's.

    What a `ModelCheckpoint` saves is written in the background, and its file paths become the names of
    checkpoints in the run. `ckpt_path` takes "last", "best", such a name, a Waypost checkpoint's URL, or a
    Lightning file. `keep` keeps checkpoints besides those that a `ModelCheckpoint` wants.
    """

    def __init__(
        self,
        *,
        location: Location,
        keep: Keep | None = None,
        prefix_strategy: Callable[[int], str] | None = None,
        storage_options: StorageOptions | None = None,
        timeout: str | timedelta = "10m",
        **kwargs: Any,
    ) -> None:
        seams.check("lightning", "2.6", _CheckpointConnector, _CONNECTOR_SEAMS)
        seams.check("lightning", "2.6", callbacks.ModelCheckpoint, _CALLBACK_SEAMS)
        self._waypost = _Saves(FrameworkRun(location, keep, prefix_strategy, storage_options, timeout))
        super().__init__(**kwargs)
        _check_strategy(self.strategy)
        self._checkpoint_connector = _Connector(self)
        self.callbacks.append(self._waypost)

    @property
    def checkpoint_callbacks(self) -> list[Any]:
        return [each for each in super().checkpoint_callbacks if each is not self._waypost]


def read(
    location: Location, ckpt_path: str = "last", *, storage_options: StorageOptions | None = None
) -> dict[str, Any]:
    """The dict that Lightning's own file would hold, with whole tensors on the CPU. Needs no process group.

    `ckpt_path` is "last", or a name such as a `ModelCheckpoint`'s `best_model_path`.
    """
    line = checkpoints(location, storage_options=storage_options)
    step = line[-1].step if line and ckpt_path == "last" else _step_named(ckpt_path, line)
    for checkpoint in line:
        if checkpoint.step == step:
            return lightning_state.from_items(checkpoint, optimizers=True)
    raise NotFoundError(f"{os.fspath(location)} has no checkpoint called {ckpt_path!r}.")


def _step_named(name: str, line: list[Checkpoint]) -> int | None:
    """By the names that the newest checkpoint knows: in full, or else by the file name alone."""
    for checkpoint in reversed(line):
        with suppress(CorruptError):
            names: dict[str, int] = checkpoint.read("names", rank=0) if "names" in items_of(checkpoint) else {}
            alike = [step for each, step in names.items() if os.path.basename(each) == name]
            return names.get(name, names.get(os.path.realpath(name), max(alike, default=None)))
    return None


def _check_strategy(strategy: Any) -> None:
    supported = strategies.SingleDeviceStrategy | strategies.DDPStrategy | strategies.ModelParallelStrategy
    if not isinstance(strategy, supported) or isinstance(
        strategy, strategies.DeepSpeedStrategy | strategies.SingleDeviceXLAStrategy | strategies.XLAStrategy
    ):
        raise ValueError(
            f"Waypost cannot save under {type(strategy).__name__}. Use one device, DDP, or ModelParallelStrategy, "
            "which shards with FSDP2 and tensor parallelism."
        )


def _is_sharded(trainer: Any) -> bool:
    return isinstance(trainer.strategy, strategies.ModelParallelStrategy)


class _Saves(callbacks.Checkpoint):
    """The last callback. What the `ModelCheckpoint`s asked for in one hook, it saves as one checkpoint."""

    def __init__(self, run: FrameworkRun) -> None:
        self.run = run
        self.names: dict[str, int] = {}
        self.whole_step: int | None = None
        """The newest step that was saved with its optimizers."""
        self._asked: list[bool] = []
        self._patches: ExitStack | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # The module's own callbacks have been added since.
        trainer.callbacks = [*(each for each in trainer.callbacks if each is not self), self]
        if stage != "fit":
            return
        self._patches = ExitStack()
        for each in trainer.callbacks:
            if isinstance(each, callbacks.ModelCheckpoint):
                patch = seams.replaced(
                    each,
                    _save_checkpoint=partial(self._ask, each._save_checkpoint),
                    _remove_checkpoint=partial(self._forget, each._remove_checkpoint),
                    file_exists=partial(self._exists, each.file_exists),
                    save_last=bool(each.save_last),  # A second name costs nothing, so "link" needs no link.
                )
                self._patches.enter_context(patch)

    def _ask(self, original: Callable[..., None], trainer: Any, filepath: str) -> None:
        def note(filepath: str, weights_only: bool | None = None) -> None:
            self.names[os.fspath(filepath)] = trainer.global_step
            self._asked.append(bool(weights_only))

        with seams.replaced(trainer, save_checkpoint=note):
            original(trainer, filepath)

    def _forget(self, original: Callable[..., None], trainer: Any, filepath: str) -> None:
        if self.names.pop(os.fspath(filepath), None) is None:
            original(trainer, filepath)  # A file from before the job moved to Waypost.

    def _exists(self, original: Callable[..., bool], filepath: str, trainer: Any) -> bool:
        return os.fspath(filepath) in self.names or original(filepath, trainer)

    def _is_used(self, trainer: Any) -> bool:
        return bool(trainer.checkpoint_callbacks) and not trainer.fast_dev_run

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._is_used(trainer):
            self.run.refuse_to_bury('Call fit(..., ckpt_path="last")')
            if _is_sharded(trainer) or trainer.is_global_zero:
                self.run.warm({"model": pl_module, "optim": list(trainer.optimizers)})

    def _flush(self, trainer: Any, *_: Any, **__: Any) -> None:
        asked, self._asked = self._asked, []
        if not asked:
            return
        step = trainer.global_step
        # Saving a step again replaces it, and must not take the optimizers from a name that had them.
        weights_only = all(asked) and step != self.whole_step
        if not weights_only:
            self.whole_step = step
        items = _sharded_items(trainer, weights_only) if _is_sharded(trainer) else _whole_items(trainer, weights_only)
        if trainer.is_global_zero:
            items["names"] = self.names
        metrics = {
            name: value
            for name, value in trainer.callback_metrics.items()
            if trainer.is_global_zero and type(value) is torch.Tensor and value.numel() == 1
        }
        named = {*self.names.values()}
        self.run.save(items, step, metrics, lambda steps: named)

    on_train_batch_end = on_train_epoch_end = on_validation_end = _flush

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._flush(trainer)
        self.run.wait()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        try:
            self._flush(trainer)
        finally:
            self._close(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        patches, self._patches = self._patches, None
        if patches:
            with patches:
                self.run.release(error)


def _whole_items(trainer: Any, weights_only: bool) -> dict[str, Any]:
    """As in Lightning's file, the first rank's state stands for all."""
    dumped = trainer._checkpoint_connector.dump_checkpoint(weights_only)
    return lightning_state.to_items(dumped) if trainer.is_global_zero else {}


def _sharded_items(trainer: Any, weights_only: bool) -> dict[str, Any]:
    """The live model and optimizers. The strategy's own state dicts are copies, and may take a dummy step."""
    module = trainer.lightning_module
    before = module.state_dict(keep_vars=True)
    with seams.replaced(trainer.strategy, lightning_module_state_dict=before.copy, optimizer_state=lambda each: each):
        items = lightning_state.to_items(trainer._checkpoint_connector.dump_checkpoint(weights_only))
    after = items["model"]
    if after.keys() == before.keys() and all(after[name] is before[name] for name in before):
        items["model"] = module  # No on_save_checkpoint hook has changed it.
    return items if trainer.is_global_zero else {name: items[name] for name in ("model", "optim") if name in items}


class _Connector(_CheckpointConnector):
    def _parse_ckpt_path(self, state_fn: Any, ckpt_path: Any, model_provided: bool, model_connected: bool) -> Any:
        if ckpt_path == "last":
            return ckpt_path  # Looked for in resume_start, where the ranks can agree.
        return super()._parse_ckpt_path(state_fn, ckpt_path, model_provided, model_connected)

    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        trainer, found = self.trainer, None
        saves: _Saves = trainer._waypost
        fitting = trainer.state.fn == "fit"
        if checkpoint_path == "last":
            found = saves.run.read_newest(partial(self._read, must_resume=fitting), to_resume=fitting)
            if found is None:
                checkpoint_path = super()._parse_ckpt_path(trainer.state.fn, "last", True, True)
        elif checkpoint_path:
            saves.run.wait()
            path = os.fspath(checkpoint_path)
            step, is_ours = saves.run.ranks.from_first(
                "resume()", partial(self._look_up, path), tuple[int | None, bool]
            )
            if is_ours:
                source = path if step is None else None
                found = saves.run.read_newest(self._read, path=source, step=step, to_resume=fitting)
        if found is None:
            super().resume_start(checkpoint_path, weights_only)
            return
        checkpoint, (self._loaded_checkpoint, names) = found
        self._ckpt_path = checkpoint.url
        if fitting and saves.run.holds(checkpoint):
            saves.names = names
            saves.whole_step = checkpoint.step

    def _look_up(self, path: str) -> tuple[int | None, bool]:
        run: FrameworkRun = self.trainer._waypost.run
        if os.path.isfile(path):
            return None, False
        step = _step_named(path, checkpoints(run.url, storage_options=run.storage_options))
        is_file_url = "://" in path and path.endswith(callbacks.ModelCheckpoint.FILE_EXTENSION)
        return step, step is not None or (not is_file_url and run.recognises(path))

    def _read(self, checkpoint: Checkpoint, *, must_resume: bool = False) -> tuple[dict[str, Any], Any] | None:
        trainer = self.trainer
        has_optimizers = "optim" in items_of(checkpoint)
        if must_resume and not has_optimizers and "names" in items_of(checkpoint):
            return None
        optimizers = has_optimizers and trainer.state.fn == "fit"
        if not _is_sharded(trainer):
            dumped = lightning_state.from_items(checkpoint, optimizers=optimizers)
        else:
            timeout = timedelta(seconds=trainer._waypost.run.ranks.timeout_s)
            wanted = trainer.optimizers if optimizers else []
            dumped = lightning_state.load_sharded(checkpoint, trainer.lightning_module, wanted, timeout)
        return dumped, checkpoint.read("names", rank=0)
