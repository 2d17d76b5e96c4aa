"""Checkpointing and failure recovery for PyTorch training."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from waypost import loader_workers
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
    from waypost import recovery as recovery
    from waypost import storage as storage
    from waypost import tools as tools
    from waypost.catalog.retention import Keep
    from waypost.engine.api import load, save
    from waypost.engine.checkpoint import Checkpoint, checkpoints
    from waypost.engine.pending import PendingSave
    from waypost.engine.report import LoadReport
    from waypost.recovery.tier.settings import Local
    from waypost.state.markers import PerRank, Piece, Trainable
    from waypost.training.checkpointer import Checkpointer
    from waypost.training.detector import OutlierDetector
    from waypost.training.guard import Guard
    from waypost.training.restoring import RestoreEvent

# Importing torch takes seconds, so a name's module is imported when the name is first used.
_HOMES = {
    "Checkpoint": "engine.checkpoint",
    "Checkpointer": "training.checkpointer",
    "Guard": "training.guard",
    "OutlierDetector": "training.detector",
    "RestoreEvent": "training.restoring",
    "Local": "recovery.tier.settings",
    "Keep": "catalog.retention",
    "LoadReport": "engine.report",
    "PendingSave": "engine.pending",
    "PerRank": "state.markers",
    "Piece": "state.markers",
    "Trainable": "state.markers",
    "checkpoints": "engine.checkpoint",
    "load": "engine.api",
    "save": "engine.api",
}
_PACKAGES = ("data", "recovery", "storage", "tools")

__all__ = [
    "AlreadyExistsError",
    "Checkpoint",
    "CheckpointError",
    "Checkpointer",
    "CorruptError",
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
    "load",
    "save",
]

loader_workers.set_up()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _PACKAGES:
            return importlib.import_module(f"waypost.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'waypost' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"waypost.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted([*__all__, *_PACKAGES])
