"""A Lightning `Trainer` whose `ModelCheckpoint`s save into a Waypost run."""

from __future__ import annotations

import importlib
import sys
from importlib.util import find_spec
from typing import Any

from waypost.interop import seams
from waypost.interop.lightning_loads import as_file, read
from waypost.interop.lightning_trainer import TrainerMixin

# Lightning comes as two packages, whose classes do not mix. The script has imported its own, or has only one.
_IS_OLDER = "lightning.pytorch" not in sys.modules and (
    "pytorch_lightning" in sys.modules or (find_spec("pytorch_lightning") and not find_spec("lightning"))
)
_NAME = "pytorch_lightning" if _IS_OLDER else "lightning.pytorch"

with seams.importing(_NAME.partition(".")[0]):
    _stock: Any = importlib.import_module(f"{_NAME}.trainer.trainer")

__all__ = ["Trainer", "as_file", "read"]


class Trainer(TrainerMixin, _stock.Trainer):
    """Lightning's `Trainer`, with its checkpoints in the run at `location`.

    What a `ModelCheckpoint` saves is written in the background, and its file paths become the names of
    checkpoints in the run. `ckpt_path` takes "last", "best", such a name, a Waypost checkpoint's URL, or a
    Lightning file.
    """

    _package_name = _NAME
