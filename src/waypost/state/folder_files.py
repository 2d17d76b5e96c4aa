"""A folder's small files, such as a tokenizer's, as values of a checkpoint."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from waypost.errors import CorruptError
from waypost.format.record import stays_inside

Files = dict[str, Any]
"""By relative path, as arrays of bytes, which a save copies without encoding them."""


def read_files(folder: Path) -> Files:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): np.fromfile(path, np.uint8) for path in paths}


def write_files(folder: Path, files: Mapping[str, Any]) -> None:
    for name, data in files.items():
        if not stays_inside(name):
            raise CorruptError(f"The checkpoint is malformed: the file {name[:200]!r} points outside its folder.")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.tobytes())


def written_by(write: Callable[[str], object]) -> Files:
    """What `write` puts into the empty folder that it is given."""
    with tempfile.TemporaryDirectory(prefix="waypost-") as folder:
        write(folder)
        return read_files(Path(folder))
