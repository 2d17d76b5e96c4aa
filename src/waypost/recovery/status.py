"""The word of its progress that a trainer leaves for its supervisor, and that outlives both."""

from __future__ import annotations

import enum
import functools
import os
import struct
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from waypost.events import (
    CheckpointAdopted,
    Closed,
    Event,
    LoopBegan,
    LoopLeft,
    Rescued,
    RestoreBegan,
    RestoreDone,
    SaveDone,
    SaveRequested,
    SnapshotDone,
    StepDone,
    StepSettled,
    Stopping,
    TierCleared,
    UploadDone,
    WaitDone,
    Waiting,
)
from waypost.journal.entries import Blame
from waypost.parallel import Task
from waypost.recovery import environment
from waypost.recovery.mailbox import Mailbox

T = TypeVar("T")

_LAYOUT = struct.Struct("qqq")
_STALL_S = 0.5
_updating = threading.Lock()
_listeners: weakref.WeakSet[StatusListener] = weakref.WeakSet()


class Phase(enum.IntEnum):
    UNTIMED = 0
    """Starting up, resuming, waiting for a save, or past the last step."""
    FIRST_STEP = 1
    STEPPING = 2


class Heartbeat(NamedTuple):
    beats: int
    phase: int
    step: int | None
    """The last one that this trainer completed or resumed."""


class Raised(msgspec.Struct):
    """The exception that ended a trainer."""

    kind: str
    text: str
    traceback: str
    is_echo: bool
    """Whether it only says that another rank has gone."""
    is_outage: bool = False
    is_superseded: bool = False
    for_journal: str = ""
    """The cause, without secrets."""
    is_nobodys_fault: bool = False
    is_of_hardware: bool = False


class Incident(msgspec.Struct):
    """What the supervisors know of one failure."""

    blame: Blame
    runs: dict[str, int | None]
    """Those that the job had opened, with the steps that it had come to. If none, it concerns whichever it opens."""

    def blame_in(self, run: str) -> Blame | None:
        if self.runs and run not in self.runs:
            return None
        return msgspec.structs.replace(self.blame, step=self.runs.get(run))


class Progress(msgspec.Struct, frozen=True):
    """The newest steps of a run that has a local tier beside its location."""

    local: int | None = None
    stored: int | None = None
    is_rescued: bool = False
    tier: str = ""
    needs_script: bool = False
    """Whether only the script can reach the location."""

    @property
    def is_ahead(self) -> bool:
        return self.local is not None and (self.stored is None or self.local > self.stored)


class TrainerStatus(Mailbox):
    def __init__(self, address: str) -> None:
        super().__init__(address)
        self._memory = self.map("heartbeat", _LAYOUT.size)
        self._stepped: dict[str, int | None] = {}
        """By run: its last step once it is closed, and until then None."""
        self._answering = Task("waypost-stall", self._answer_in_stalls, daemon=True)

    def answer_in_stalls(self) -> None:
        """From now on, in a trainer."""
        self._answering.start()

    def name_run(self, run: str, *, closed_at: int | None = None) -> None:
        """Say that the heartbeat counts the steps of `run`, or at which step it has ceased to."""
        if self._stepped.get(run, -1) != closed_at:
            self.answer_in_stalls()
            self._stepped[run] = closed_at
            with suppress(OSError):
                self.put("stepped", self._stepped)

    def _answer_in_stalls(self) -> None:
        """A rank that holds up the others has entered fewer collectives than they have."""
        from waypost.cluster.groups import collectives_entered

        while True:
            before = self.heartbeat()
            time.sleep(_STALL_S)
            if self.heartbeat() == before and before.phase != Phase.UNTIMED:
                with suppress(OSError):
                    self.put("collectives", (time.monotonic(), collectives_entered()))

    def collectives(self, *, however_old: bool = False) -> dict[str, int] | None:
        """For a trainer that stands still: how many it has entered in each group. None if it does not answer."""
        answer = self.get("collectives", tuple[float, dict[str, int]])
        return answer[1] if answer and (however_old or time.monotonic() - answer[0] < 4 * _STALL_S) else None

    def reached(self) -> dict[str, int]:
        """The last step of each run that has made one, but for runs that are open side by side."""
        runs = self.get("stepped", dict[str, int | None]) or {}
        if len(open_runs := [run for run, step in runs.items() if step is None]) == 1:
            runs[open_runs[0]] = self.heartbeat().step
        return {run: step for run, step in runs.items() if step}

    def beat(self, phase: Phase, step: int | None = None) -> None:
        """Only a write to memory."""
        beats, _, last = _LAYOUT.unpack(self._memory)
        # Not pack_into, which zeroes the fields first, in sight of the supervisor.
        self._memory[:] = _LAYOUT.pack(beats + 1, phase, last if step is None else step + 1)

    def heartbeat(self) -> Heartbeat:
        beats, phase, step = _LAYOUT.unpack(self._memory)
        return Heartbeat(beats, phase, step - 1 if step else None)

    def wipe(self) -> None:
        """Forget what the last trainer did. What is known about the job stays."""
        self.beat(Phase.UNTIMED, -1)
        self.clear_stream()
        for name in ("raised", "stops_by_default", "stepped", "collectives", "loss", "is_final", "stale_import"):
            self.delete(name)

    def runs(self) -> dict[str, Progress]:
        return self.get("runs", dict[str, Progress]) or {}

    def opened(self) -> dict[str, bool]:
        """The unfinished runs of which it has been the first rank, and whether only the script can reach each."""
        return self.get("opened", dict[str, bool]) or {}

    def blames(self, run: str) -> list[Blame]:
        return list(filter(None, (each.blame_in(run) for each in self.get("incidents", list[Incident]) or ())))


def own_status() -> TrainerStatus | None:
    """This process's, if it has a supervisor."""
    address = os.environ.get(environment.STATUS)
    return _open(address) if address else None


def note_use() -> None:
    """Tell the supervisor that the script uses Waypost, so that a restart may lose less than all."""
    if status := own_status():
        status.put("uses_waypost", True)


def reached_before(run: str) -> int:
    """The step that the trainers before this one had come to in `run`, as far as their supervisors know."""
    status = own_status()
    return ((status and status.get("reached", dict[str, int])) or {}).get(run, 0)


def launch_name(job: str, generation: int) -> str:
    """What the journal calls one generation of a job's trainers."""
    return f"{job}-{generation}"


@functools.cache
def _open(address: str) -> TrainerStatus | None:
    try:
        return TrainerStatus(address)
    except (OSError, ValueError):  # A program that a trainer started may outlive the job.
        return None


class StatusListener:
    """Tells the supervisor of one Checkpointer's progress. None of it fails a save."""

    def __init__(self, status: TrainerStatus, tier: str | None, needs_script: bool) -> None:
        """`tier` is the folder of the local tier beside its location, if it has one."""
        self._status, self._tier, self._needs_script = status, tier, needs_script
        self._progress = Progress()
        self._phase, self._is_named = Phase.FIRST_STEP, False
        self._is_looping = self._is_told_of_steps = False
        self._step = 0
        _listeners.add(self)

    def optimizer_stepped(self) -> None:
        """A loop that only calls `save()` has no other sign of life between two saves."""
        if self._is_looping and not self._is_told_of_steps:
            self._status.beat(self._phase)

    def _go_on(self) -> None:
        """A wait has ended. A step is expected if this Checkpointer, or another that counts steps, is in its loop."""
        phases = [each._phase for each in _listeners if each._is_looping and (each is self or each._is_told_of_steps)]
        self._status.beat(max(phases, default=Phase.UNTIMED))

    def __call__(self, event: Event) -> None:
        match event:
            case StepDone(step):
                self._phase, self._is_looping, self._is_told_of_steps = Phase.STEPPING, True, True
                self._step = step
                self._status.name_run(event.run)
                self._name_as_opened(event)
                self._status.beat(self._phase, step)
            case LoopBegan() | LoopLeft():
                self._is_looping = isinstance(event, LoopBegan)
                self._go_on()
            case WaitDone() | SaveRequested() | StepSettled():
                self._go_on()
            case Waiting() | RestoreBegan():
                self._status.beat(Phase.UNTIMED)
            case RestoreDone(step):
                self._name_as_opened(event)
                self._phase, self._is_looping, self._step = Phase.FIRST_STEP, True, step
                self._status.answer_in_stalls()
                self._status.beat(self._phase, step)
            case SaveDone(step, is_at_location=True):
                self._note(event.run, local=max(step, self._progress.local or 0), stored=step)
            case SnapshotDone(step):
                if self._progress.is_ahead:  # Then the supervisor need not be told of each.
                    self._progress = msgspec.structs.replace(self._progress, local=step)
                else:
                    self._note(event.run, local=step)
            case SaveDone(step):
                self._note(event.run, local=step)
            case UploadDone(step):
                self._note(event.run, stored=step)
            case CheckpointAdopted():
                self._note(event.run, local=event.step, stored=event.step_at_location)
            case Rescued():
                self._note(event.run, is_rescued=True)
            case TierCleared() if not environment.is_rescue():
                with _updating, suppress(OSError):
                    self._status.put(
                        "runs", {run: each for run, each in self._status.runs().items() if run != event.run}
                    )
            case Stopping(is_asked_for=False):  # So an elastic job may go on.
                with suppress(OSError):
                    self._status.put("stops_by_default", True)
            case Closed(error, is_abandoned):
                self._is_looping = False
                self._go_on()
                if self._is_told_of_steps:
                    self._status.name_run(event.run, closed_at=self._step)
                if error is None and not is_abandoned:  # What befalls the script from here on costs this run nothing.
                    with _updating:
                        opened = self._status.opened()
                        self._status.put("opened", {run: each for run, each in opened.items() if run != event.run})

    def _name_as_opened(self, event: Event) -> None:
        if not self._is_named:
            self._is_named = True
            with _updating, suppress(OSError):
                self._status.put("trainer", os.getpid())
                if event.rank == 0:
                    self._status.put("opened", self._status.opened() | {event.run: self._needs_script})

    def _note(self, run: str, **changes: Any) -> None:
        if self._tier:
            with _updating, suppress(OSError):
                changes |= {"tier": self._tier, "needs_script": self._needs_script}
                self._progress = msgspec.structs.replace(self._progress, **changes)
                self._status.put("runs", self._status.runs() | {run: self._progress})


def replace_json(path: Path, value: object) -> None:
    replace_file(path, msgspec.json.encode(value))


def replace_file(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    temporary.touch(0o600)
    temporary.write_bytes(data)
    temporary.replace(path)


def read_json(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, ValueError):
        return None
