"""What can happen to a run. `on_event=` is given the events in `__all__`; the others are for Waypost's listeners."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

__all__ = [
    "AlarmRaised",
    "Event",
    "Failed",
    "Failure",
    "Observed",
    "ReplicasDiffer",
    "Resumed",
    "RolledBack",
    "SaveDone",
    "SaveFailed",
    "Started",
    "Stopping",
    "StragglerFound",
    "UploadDone",
]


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
    """Something that happened to the run at the URL `run`, as `rank` saw it at `time`, in seconds since 1970."""

    run: str = ""
    rank: int = 0
    time: float = 0.0


class Started(Event):
    """The job goes on without having resumed: the run has no checkpoint, or a trainer was not asked to."""

    step: int


class Resumed(Event):
    """The whole state is back at `step`. Whatever the job had done after that step is void."""

    step: int
    report: LoadReport
    total: int | None = None
    """The last step that `steps()` was asked for. If it is not above `step`, nothing is left to do."""


class NothingLeft(Event):
    """`steps(total)` was called on a state that stood at `step` already."""

    step: int
    total: int


class LoopBegan(Event):
    """`steps()` is about to hand out its first step."""


class LoopEnded(Event):
    """It has made and saved its last."""


class Observed(Event):
    """This rank's metrics of one step. Those on a GPU come once they have arrived, which may be steps later."""

    step: int
    metrics: dict[str, Any]


class Stalled(Event):
    """Training has stood still for Waypost, and goes on."""

    seconds: float


class Closed(Event):
    error: BaseException | None
    is_abandoned: bool = False
    """Whether the script never closed it. It may then be exiting with any code."""


class Failure(msgspec.Struct, frozen=True, kw_only=True):
    """One time that a job ended unasked. `rank` and `host` are None where nothing tells whose fault it was."""

    time: str
    """In ISO 8601."""
    step: int | None
    """The last that was finished; None if it came before training."""
    rank: int | None
    host: str | None
    cause: str
    steps_redone: int


class Failed(Event):
    """An earlier start of the job failed. This one, which went on from `step`, has read that in the run's journal."""

    step: int
    failure: Failure


class AlarmRaised(Event):
    """The guard is about to take its `action`."""

    step: int
    cause: str
    action: str
    is_of_replicas: bool = False


class ReplicasDiffer(Event):
    """At the save of `step`, parameters that DDP or HSDP should keep equal were not."""

    step: int
    keys: list[str]
    """The first hundred."""
    ranks: list[int]
    """Those in the minority; all that hold the parameter if there is no majority."""
    hosts: list[str]
    """Of each of `ranks`."""
    description: str


class StragglerFound(Event):
    """The other ranks keep waiting for `slow_rank`. The seconds are of one step, without its waits in collectives."""

    step: int
    slow_rank: int
    host: str
    own_seconds: float
    others_seconds: float
    description: str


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


class LoopLeft(Event):
    """The loop of `steps()` or of a framework is over, in whatever way."""


class WaitDone(Event):
    """The script has waited for a save, and goes on."""


class SaveDone(Event):
    """A checkpoint has been committed."""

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
    """A checkpoint that only the local tier had is now at the location."""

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
    is_chosen: bool = False
    """Whether the script has named the step. Until it saves, the run's later steps still stand."""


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
    created: str | None


class StepsLost(Event):
    """The job goes on from `step`, though it had come to `reached`. Only the first rank says so."""

    step: int
    reached: int


class RolledBack(Event):
    """The state is back at `to_step`. It is the run's `count`th rollback, of `limit`."""

    from_step: int
    to_step: int
    cause: str
    skips: dict[str, tuple[int, int]]
    count: int
    limit: int
    is_of_replicas: bool = False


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
