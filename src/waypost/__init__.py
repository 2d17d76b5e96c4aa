"""Checkpointing and failure recovery for PyTorch training."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from waypost import escapes, loader_workers, plugins
from waypost.errors import (
    AlreadyExistsError,
    CheckpointError,
    CorruptError,
    MismatchError,
    NotFoundError,
    Preempted,
    RankError,
    SpikeError,
    StorageError,
    SupersededError,
)

if TYPE_CHECKING:
    from waypost import data as data
    from waypost import events as events
    from waypost import recovery as recovery
    from waypost import storage as storage
    from waypost import tools as tools
    from waypost.api import load, save
    from waypost.events import Event, LoadReport
    from waypost.loading.checkpoint import Checkpoint, checkpoints
    from waypost.loading.following import follow
    from waypost.recovery.tier.settings import Local
    from waypost.run.retention import Keep
    from waypost.saving.pending import PendingSave
    from waypost.state.markers import PerRank, Piece, Trainable
    from waypost.training.checkpointer import Checkpointer
    from waypost.training.fork import Fork
    from waypost.training.guard import Guard, OutlierDetector
    from waypost.training.restoring import RestoreEvent

# Importing torch takes seconds, so a name's module is imported when the name is first used.
_HOMES = {
    "Checkpoint": "loading.checkpoint",
    "Checkpointer": "training.checkpointer",
    "Event": "events",
    "Fork": "training.fork",
    "Guard": "training.guard",
    "OutlierDetector": "training.guard",
    "RestoreEvent": "training.restoring",
    "Local": "recovery.tier.settings",
    "Keep": "run.retention",
    "LoadReport": "events",
    "PendingSave": "saving.pending",
    "PerRank": "state.markers",
    "Piece": "state.markers",
    "Trainable": "state.markers",
    "checkpoints": "loading.checkpoint",
    "follow": "loading.following",
    "load": "api",
    "save": "api",
}
_PACKAGES = ("data", "events", "recovery", "storage", "tools")

__all__ = [
    "AlreadyExistsError",
    "Checkpoint",
    "CheckpointError",
    "Checkpointer",
    "CorruptError",
    "Event",
    "Fork",
    "Guard",
    "Keep",
    "LoadReport",
    "Local",
    "MismatchError",
    "NotFoundError",
    "OutlierDetector",
    "PendingSave",
    "PerRank",
    "Piece",
    "Preempted",
    "RankError",
    "RestoreEvent",
    "SpikeError",
    "StorageError",
    "SupersededError",
    "Trainable",
    "checkpoints",
    "follow",
    "load",
    "save",
]

escapes.filter_the_log()
loader_workers.set_up()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _PACKAGES:
            return importlib.import_module(f"waypost.{name}")
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("waypost")
        if name not in _HOMES:
            raise AttributeError(f"module 'waypost' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"waypost.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted([*__all__, *_PACKAGES])


plugins.install()
