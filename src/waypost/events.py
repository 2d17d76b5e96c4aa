"""The one stream of events from which the log, the recovery context, the supervisor and plugins learn of progress."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import msgspec

from waypost.units import format_bytes

log = logging.getLogger("waypost")


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    """What a load did, over all ranks. The tuples hold keys, unless they say otherwise."""

    step: int
    url: str
    """The checkpoint that was loaded."""
    saved_world_size: int
    world_size: int
    damaged: tuple[str, ...] = ()
    """What was wrong with each newer checkpoint that was passed over."""
    missing: tuple[str, ...] = ()
    """Wanted but not stored, and left as they were."""
    extra: tuple[str, ...] = ()
    """Stored, but wanted by no rank."""
    derived_rngs: tuple[str, ...] = ()
    """Random streams that were seeded anew, because the ranks changed."""
    from_first_rank: tuple[str, ...] = ()
    """Buffers that differed between the saving ranks, and took the first one's value."""
    reset: tuple[str, ...] = ()
    """`PerRank` values that kept their live value."""
    merged: tuple[str, ...] = ()
    """`PerRank` values that went through their merge function."""
    cast: tuple[str, ...] = ()
    bytes_read: int = 0
    seconds: float = 0.0


class Event(msgspec.Struct, kw_only=True):
    """`EventStream.emit` fills in whose it is."""

    run: str = ""
    rank: int = 0


class StepDone(Event):
    """The loop has made `step`, and nothing has been decided about it yet."""

    step: int


class SaveRequested(Event):
    """The script has called `save(step)`."""

    step: int


class StepSettled(Event):
    """Whatever followed from a `StepDone` or a `SaveRequested` has been started, and training goes on from `step`."""

    step: int


class Waiting(Event):
    """No step is to be expected for now: the job waits for a save, or its loop has ended."""


class WaitDone(Event):
    """The script has waited in the middle of a step, and that step goes on."""


class SaveDone(Event):
    step: int
    url: str
    epoch: int | None
    size_bytes: int
    stall_seconds: float
    write_seconds: float
    is_at_location: bool
    """False if only the local tier has it."""


class SnapshotDone(Event):
    """This rank's part of `step` will outlive its process."""

    step: int
    stall_seconds: float


class UploadDone(Event):
    step: int
    url: str
    size_bytes: int
    write_seconds: float


class SaveFailed(Event):
    """A save or an upload has failed in the background. A later call raises its error, unless that is forgiven."""

    step: int
    message: str


class RestoreBegan(Event):
    reason: Literal["resume", "rollback"]


class WeightsRead(Event):
    """The stored tensors are in the live ones, but objects have yet to be given their state."""


class LoadDone(Event):
    report: LoadReport
    is_resume: bool


class CheckpointAdopted(Event):
    """The job goes on from the checkpoint at `url`, or with None from an empty run."""

    url: str | None
    step: int | None
    epoch: int | None
    step_at_location: int | None


class StepsLost(Event):
    """The job goes on from `step`, though it had come to `reached`. Only the first rank says so."""

    step: int
    reached: int


class RolledBack(Event):
    from_step: int
    to_step: int
    cause: str
    skips: dict[str, tuple[int, int]]
    count: int
    limit: int


class RestoreDone(Event):
    """The whole state is back, or the run was empty."""

    step: int


class Stopping(Event):
    """`step` is at the location, and the job is about to exit."""

    step: int
    signal: str
    is_asked_for: bool
    """Whether the script named the signal in `stop_on`."""


class Rescued(Event):
    """The location has all that the local tier had for it."""


class TierCleared(Event):
    """The job has ended well, and has left the local tier."""


Listener: TypeAlias = Callable[[Event], None]
"""Is called at once, on whichever thread the event happens. It must not raise."""

_everywhere: list[Listener] = []


def subscribe(listener: Listener) -> None:
    """Listen to all the runs of this process."""
    _everywhere.append(listener)


class EventStream:
    """One rank's events about one run."""

    def __init__(self, run: str, rank: Callable[[], int]) -> None:
        self.run, self._rank = run, rank
        self.listeners: list[Listener] = [_write_log]

    def emit(self, event: Event) -> None:
        event.run, event.rank = self.run, self._rank()
        for listener in (*self.listeners, *_everywhere):
            listener(event)


def _write_log(event: Event) -> None:
    match None if event.rank else event:
        case SaveDone(step, url, _, size, stall, write) if log.isEnabledFor(logging.INFO):
            log.info(
                "Saved step %d to %s: %s, stalled %.3f s, written in %.3f s",
                step,
                url,
                format_bytes(size),
                stall,
                write,
            )
        case UploadDone(step, url, size, write):
            log.info("Uploaded step %d to %s: %s in %.3f s", step, url, format_bytes(size), write)
        case SnapshotDone(step, stall):
            log.debug("Took a snapshot of step %d in %.4f s", step, stall)
        case StepsLost(step, reached):
            count = f"{reached - step} steps are" if reached - step > 1 else "1 step is"
            log.warning("Going on from step %d, though the job had come to step %d: %s lost.", step, reached, count)
        case SaveFailed(_, message):
            log.warning("%s", message)  # In case the script ends without ever waiting.
        case LoadDone(report, is_resume):
            _log_load(report, "Resumed" if is_resume else "Loaded")
        case RolledBack(from_step, to_step, cause, skips, count, limit):
            skipped = ", ".join(f"samples {start}-{stop} of {name}" for name, (start, stop) in skips.items())
            log.warning(
                "At step %d, %s. Rolled back to step %d (%d of %d), skipping %s.",
                *(
                    from_step,
                    cause,
                    to_step,
                    count,
                    limit,
                    skipped or "nothing, as the state has no waypost.data.Batches",
                ),
            )
        case Stopping(step, signal):
            log.warning("Stopping on %s; step %d is saved.", signal, step)


def _log_load(report: LoadReport, verb: str) -> None:
    for damage in report.damaged:
        log.warning("Fell back to step %d, past a newer checkpoint: %s", report.step, damage)
    notes = [
        f"{len(keys)} {what}"
        for keys, what in (
            (report.derived_rngs, "random streams derived anew"),
            (report.from_first_rank, "buffers taken from the first rank"),
            (report.reset, "per-rank values reset"),
            (report.merged, "per-rank values merged"),
            (report.missing, "keys missing"),
            (report.extra, "keys unused"),
        )
        if keys
    ]
    if report.saved_world_size != report.world_size:
        notes.insert(0, f"from {report.saved_world_size} ranks to {report.world_size}")
    log.info(
        "%s step %d from %s: %s in %.3f s%s",
        *(verb, report.step, report.url, format_bytes(report.bytes_read), report.seconds),
        f" ({', '.join(notes)})" if notes else "",
    )
