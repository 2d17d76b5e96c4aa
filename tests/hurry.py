"""Bringing on at a chosen step what Waypost does by the clock."""

import glob
import math
import os
import signal

import pytest
import torch.distributed as dist

from waypost.saving.schedule import Budget


def ten_minutes_pass(*checkpointers):
    """The default timer rings at their next step."""
    for each in checkpointers:
        each.wait()
        each._core.schedule._saved_at -= 601


def snapshot_every_step(tier=None, patch=None):
    """With `tier`, in the tier that `waypost run` sets up unasked. Without `patch`, for the rest of the process."""
    patch = patch or pytest.MonkeyPatch()
    patch.setattr(Budget, "interval_s", -math.inf)
    if tier:
        for name, value in {"": "1", "_PATH": str(tier), "_INTERVAL": "auto"}.items():
            patch.setenv(f"WAYPOST_RECOVERY{name}", value)


def settle(*checkpointers):
    """Call on every rank. Their last snapshots are whole afterwards, so the next step can have one."""
    for each in checkpointers:
        each.wait()
    if dist.is_initialized():
        dist.barrier()


def snapshots_in(tier):
    notes = glob.glob(f"{tier}/**/snapshot_*.json", recursive=True)  # Path.rglob raises if a folder goes meanwhile.
    return sorted({int(note.split("/")[-2][5:13]) for note in notes})


def die():
    os.kill(os.getpid(), signal.SIGKILL)
