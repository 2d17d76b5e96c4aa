"""What the Checkpointer tells the recovery context and the supervisor. None of it fails a save."""

from __future__ import annotations

import functools
import os
from contextlib import suppress

from waypost.recovery import environment
from waypost.recovery.context import Latest, facts, forget, remember
from waypost.recovery.environment import local_settings as local_settings
from waypost.recovery.environment import node_name as node_name
from waypost.recovery.slate import Phase, Slate


@functools.cache
def _open(folder: str) -> Slate | None:
    try:
        return Slate(folder)
    except OSError:  # A program that a trainer started may outlive the job.
        return None


def _slate() -> Slate | None:
    folder = os.environ.get(environment.SLATE)
    return _open(folder) if folder else None


def _beat(phase: Phase, step: int | None = None) -> None:
    if slate := _slate():
        slate.beat(phase, step)


def tier_in_use(path: str, interval_s: float | None) -> None:
    """Arguments have overridden the environment."""
    facts.tier = path, interval_s


def restoring() -> None:
    """A resume or a rollback begins."""
    facts.need_reset = facts.need_sync = True
    _beat(Phase.UNTIMED)


def weights_read() -> None:
    """The stored tensors are in the live ones."""
    facts.need_sync = False


def restored() -> None:
    """The whole state is back, or the run was empty."""
    facts.need_reset = facts.need_sync = False
    _beat(Phase.FIRST_STEP, facts.latest.step if facts.latest else 0)


def checkpoint_known(url: str, step: int, epoch: int | None) -> None:
    """After each commit, and in each resume before `restored`. Any thread may call this."""
    facts.latest = Latest(url, step, epoch)
    # A full folder or a bad variable is reported by the tier, where it matters.
    with suppress(OSError, ValueError):
        remember()


def step_done(step: int) -> None:
    """Starts the clock of `--hang-timeout` anew."""
    _beat(Phase.STEPPING, step)


def pause() -> None:
    """Stops that clock until the next step is done: for waiting on a save, and at the end of the loop."""
    _beat(Phase.UNTIMED)


def may_rescue(location: str, local_path: str) -> None:
    """Checkpoints under `local_path` can be newer than those at `location`."""
    facts.location = location
    if slate := _slate():
        with suppress(OSError):
            slate.put("rescue", location)


def is_rescue() -> bool:
    """Whether this trainer was started only to copy the newest local checkpoint to the run."""
    return os.environ.get(environment.RESCUE) == "1"


def job_done() -> None:
    """The job has ended well, so the context's notes leave the tier's folder."""
    with suppress(OSError):
        forget()
