"""Where Waypost leaves a Lightning job's saves to Lightning, and what it cannot resume exactly."""

from __future__ import annotations

import logging
import warnings
from typing import Any

from waypost.data.torch_loaders import is_called
from waypost.storage.locations import Location, open_store

log = logging.getLogger("waypost")
_KNOWN = ("SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy")


def why_not_taken_over(trainer: Any, default_location: Location | None) -> str | None:
    strategy, package = trainer.strategy, trainer._package_name
    name, io = type(strategy).__name__, strategy._checkpoint_io
    is_xla = is_called(strategy, "XLAStrategy") or is_called(strategy, "SingleDeviceXLAStrategy")
    if is_xla or not any(is_called(strategy, each) for each in _KNOWN):
        return f"Waypost cannot save under {name}"
    if not strategy.save_checkpoint.__module__.startswith(f"{package}."):
        return f"{name} has a save_checkpoint() of its own"
    if type(io) is trainer._lightning("plugins.AsyncCheckpointIO"):
        io = io.checkpoint_io
    if io is not None and type(io) is not trainer._lightning("plugins.TorchCheckpointIO"):
        return f"The CheckpointIO plugin {type(io).__name__} decides what is stored"
    try:
        if default_location:
            open_store(default_location, None)
    except (ValueError, ImportError):
        return f"Waypost has no storage for {trainer.default_root_dir}, and was given no other location"
    return None


def warn_left_to_lightning(trainer: Any, why: str) -> None:
    if trainer.is_global_zero:
        warnings.warn(
            f"{why.rstrip('.')}. So Lightning saves and loads its own files, as it does without Waypost. There are no "
            "timed saves, no snapshots and no save on SIGTERM, and a resume is not exact.",
            stacklevel=3,
        )


def is_tuning(trainer: Any) -> bool:
    """Whether this call of `fit` is the `Tuner`'s."""
    return any(getattr(each, "_early_exit", False) for each in trainer.callbacks)


def tell_what_is_inexact(trainer: Any, *, writes_files: bool) -> None:
    """As the table in docs/frameworks.md has it."""
    found = []
    if not writes_files and any(getattr(each, "save_on_exception", False) for each in trainer.checkpoint_callbacks):
        found.append("save_on_exception saves in the middle of a step")
    if trainer._val_check_time_interval is not None:
        found.append("val_check_interval goes by a clock that starts again")
    if any(is_called(each, "ThroughputMonitor") for each in trainer.callbacks):
        found.append("ThroughputMonitor counts from zero again")
    if found:
        tell(trainer, f"A resume of this job will not be exact: {'; '.join(found)}.")


def tell(trainer: Any, text: str) -> None:
    if trainer.is_global_zero:
        log.warning("%s", text)
