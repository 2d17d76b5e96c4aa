"""The files that a Trainer's checkpoint folder would hold besides the weights, as values of a checkpoint."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from waypost.errors import CorruptError
from waypost.format.record import stays_inside


def read_files(folder: Path) -> dict[str, Any]:
    """As arrays, which a save copies without encoding them."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): np.fromfile(path, np.uint8) for path in paths}


def write_files(folder: Path, files: Mapping[str, Any]) -> None:
    for name, data in files.items():
        if not stays_inside(name):
            raise CorruptError(f"The checkpoint is malformed: the file {name[:200]!r} points outside its folder.")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.tobytes())


def processor_files(trainer: Any) -> dict[str, Any]:
    """Those of the tokenizer or processor that `save_model` would write."""
    processor = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    with tempfile.TemporaryDirectory(prefix="waypost-") as folder:
        if hasattr(processor, "save_pretrained"):
            processor.save_pretrained(folder)  # type: ignore[union-attr]
        return read_files(Path(folder))
