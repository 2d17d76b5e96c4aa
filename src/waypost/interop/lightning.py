"""A Lightning `Trainer` whose `ModelCheckpoint`s save into a Waypost run."""

from __future__ import annotations

import importlib
import sys
from importlib.util import find_spec
from typing import Any

from waypost.interop import seams
from waypost.interop.lightning_saves import SavesMixin
from waypost.interop.lightning_trainer import ConnectorMixin, TrainerMixin, as_file, read

# Lightning comes as two packages, whose classes do not mix. The script has imported its own, or has only one.
_IS_OLDER = "lightning.pytorch" not in sys.modules and (
    "pytorch_lightning" in sys.modules or (find_spec("pytorch_lightning") and not find_spec("lightning"))
)
_NAME = "pytorch_lightning" if _IS_OLDER else "lightning.pytorch"

with seams.importing(_NAME.partition(".")[0]):
    _pl: Any = importlib.import_module(_NAME)
    _connectors: Any = importlib.import_module(f"{_NAME}.trainer.connectors.checkpoint_connector")

__all__ = ["Trainer", "as_file", "read"]


class _Saves(SavesMixin, _pl.callbacks.Checkpoint):
    pass


class _Connector(ConnectorMixin, _connectors._CheckpointConnector):
    pass


class Trainer(TrainerMixin, _pl.Trainer):
    """Lightning's `Trainer`, with its checkpoints in the run at `location`.

    What a `ModelCheckpoint` saves is written in the background, and its file paths become the names of
    checkpoints in the run. `ckpt_path` takes "last", "best", such a name, a Waypost checkpoint's URL, or a
    Lightning file. It also takes a Checkpointer's `every`, `keep`, `local`, `guard`, `stop_on`, `allow_missing`,
    `prefix_strategy`, `storage_options` and `timeout`. `keep` keeps checkpoints besides those that a
    `ModelCheckpoint` wants.
    """

    _package, _connector_class, _saves_class = _pl, _Connector, _Saves
