"""The stock Trainer's own `checkpoint-N` folders."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

STATE_NAME = "trainer_state.json"
_NAME = re.compile(r"checkpoint-([0-9]+)")
_LAST_WRITTEN = "_waypost-folder"  # The Trainer pushes nothing that begins with an underscore.


def step_of(folder: Path) -> int | None:
    return int(match[1]) if (match := _NAME.fullmatch(folder.name)) else None


def by_step(output_dir: str) -> dict[int, Path]:
    found = {step_of(path): path for path in Path(output_dir).glob("checkpoint-*") if path.is_dir()}
    return {step: path for step, path in found.items() if step is not None}


def newest(output_dir: str) -> Path | None:
    """Of those that were written to their end. The Trainer writes its state last."""
    whole = {step: path for step, path in by_step(output_dir).items() if _has_state(path)}
    return whole[max(whole)] if whole else None


def _has_state(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / STATE_NAME).read_bytes().rstrip().endswith(b"}")
    return False


def note_writing(folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.with_name(_LAST_WRITTEN).write_text(folder.name)


def is_of_a_job_with_waypost(folder: Path) -> bool:
    """Otherwise the stock Trainer has trained on to there alone. For the newest folder only."""
    with suppress(OSError):
        return folder.with_name(_LAST_WRITTEN).read_bytes() == folder.name.encode()
    return False
