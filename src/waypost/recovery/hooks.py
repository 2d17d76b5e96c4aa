"""What the Checkpointer tells the recovery context and the supervisor. None of it fails a save."""

from __future__ import annotations

import functools
import os
import threading
from contextlib import suppress
from typing import Any

import msgspec

from waypost.recovery import environment
from waypost.recovery.context import Latest, facts, forget, remember
from waypost.recovery.environment import node_name as node_name
from waypost.recovery.status import Phase, Progress, TrainerStatus

_noting = threading.Lock()


@functools.cache
def _open(folder: str) -> TrainerStatus | None:
    try:
        return TrainerStatus(folder)
    except OSError:  # A program that a trainer started may outlive the job.
        return None


def _status() -> TrainerStatus | None:
    folder = os.environ.get(environment.STATUS)
    return _open(folder) if folder else None


def _beat(phase: Phase, step: int | None = None) -> None:
    if status := _status():
        status.beat(phase, step)


def tier_in_use(tier: tuple[str, float | None] | None) -> None:
    """Its folder and interval."""
    facts.tier = tier


def restoring() -> None:
    """A resume or a rollback begins."""
    facts.need_reset = facts.need_sync = True
    _beat(Phase.UNTIMED)


def weights_read() -> None:
    """The stored tensors are in the live ones."""
    facts.need_sync = False


def restored(step: int) -> None:
    """The whole state is back, or the run was empty."""
    facts.need_reset = facts.need_sync = False
    _beat(Phase.FIRST_STEP, step)


def checkpoint_known(url: str, step: int, epoch: int | None, run: str) -> None:
    """After each commit, and in each resume before `restored`. Any thread may call this."""
    facts.latest = Latest(url, step, epoch, run)
    # A full folder or a bad variable is reported by the tier, where it matters.
    with suppress(OSError, ValueError):
        remember()


def step_done(step: int) -> None:
    """Starts the clock of `--hang-timeout` anew."""
    _beat(Phase.STEPPING, step)


def pause() -> None:
    """Stops that clock until the next step is done: for waiting on a save, and at the end of the loop."""
    _beat(Phase.UNTIMED)


def note_progress(run: str, **steps: Any) -> None:
    """Tell the supervisor how far the tier and the location of `run` have come. Any thread may call this."""
    if status := _status():
        with _noting, suppress(OSError):
            runs = _runs(status)
            status.put("runs", runs | {run: msgspec.structs.replace(runs.get(run, Progress()), **steps)})


def _runs(status: TrainerStatus) -> dict[str, Progress]:
    return status.get("runs", dict[str, Progress]) or {}


def stops_by_default() -> None:
    """The script has not asked for the stop that it is about to make, so an elastic job may go on."""
    if status := _status():
        with suppress(OSError):
            status.put("stops_by_default", True)


def is_rescue() -> bool:
    """Whether this trainer was started only to copy the newest local checkpoints to their runs."""
    return os.environ.get(environment.RESCUE) == "1"


def is_all_rescued() -> bool:
    status = _status()
    return status is None or all(progress.is_rescued for progress in _runs(status).values())


def job_done(run: str) -> None:
    """The job has ended well, so the context's notes leave the tier's folder, and there is nothing to rescue."""
    with suppress(OSError):
        forget()
        if not is_rescue() and (status := _status()):
            with _noting:
                status.put("runs", {name: each for name, each in _runs(status).items() if name != run})
