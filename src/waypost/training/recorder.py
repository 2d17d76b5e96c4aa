"""The listener that turns a Checkpointer's events into its run's journal."""

from __future__ import annotations

import os
import secrets
import socket
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from waypost import events
from waypost.cluster.channel import Channel
from waypost.cluster.groups import Job, Ranks
from waypost.errors import CheckpointError, Preempted, SupersededError
from waypost.event_stream import EventStream
from waypost.format import sealed
from waypost.format.secrets import scrubbed
from waypost.host import has_exited, process_age_s
from waypost.journal import entries, files
from waypost.journal.accounts import when
from waypost.journal.causes import cause_of, is_echo, is_nobodys_fault
from waypost.journal.entries import Blame, Ending
from waypost.journal.journal import LOSSES, MOST_METRICS
from waypost.journal.keeper import PATIENCE_S, Keeper
from waypost.parallel import Task
from waypost.recovery import environment
from waypost.recovery.status import launch_name, own_status
from waypost.run.line import JOB_VARIABLE
from waypost.storage.base import Store

_LARGEST, _LONGEST_NAME = 1e300, 200
_MOST_NOTES = 4
_DYING_S = 0.2


def as_numbers(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    """Text is left out, since it could be anything. None stands for what is not finite."""
    return {
        name[:_LONGEST_NAME]: float(value) if abs(value) < _LARGEST else None
        for name, value in metrics.items()
        if isinstance(value, int | float)
    }


class Recorder:
    """On every rank. The first keeps the journal, from its first step on; the others only say why they fail."""

    def __init__(self, store: Store, ranks: Ranks, stream: EventStream, watched: Iterable[str]) -> None:
        """`watched` names the metrics of the job's `Keep` and guard."""
        self._store, self._ranks, self._stream = store, ranks, stream
        self._watched = list(dict.fromkeys(name[:_LONGEST_NAME] for name in watched))
        self._foremost, self._others = {*LOSSES, *self._watched}, set[str]()
        self._loading_since: float | None = None
        self._job: Job | None = None
        self._keeper: Keeper | None = None
        self._launch = ""
        self._clock = time.time() - time.monotonic()
        self._began, self._first_step = self._now(), 0
        self._saved: float | None = None
        self._local_step: int | None = None
        self._unsaved: int | None = None
        """The last step, if no save is known to have it."""
        self._stall_s = 0.0
        self._is_chosen = self._continues_the_run = self._has_begun = self._has_ended = False

    def _now(self) -> float:
        """A clock that nobody sets while the job runs."""
        return self._clock + time.monotonic()

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Stalled(seconds):
                self._stall_s += min(seconds, self._now() - self._began)
            case events.StepDone(step) | events.SaveRequested(step):
                if keeper := self._begin():
                    keeper.add(entries.Stepped(self._now(), step, self._take_stall(), self._local_step))
                self._has_ended, self._unsaved = False, step if isinstance(event, events.StepDone) else None
            case events.Observed(step, metrics):
                self.measured(step, as_numbers(metrics) if self._keeper else {})
            case events.LoopBegan():
                self._begin()
            case events.RestoreBegan(_, is_chosen):
                self._is_chosen, self._loading_since = is_chosen, self._now()
            case events.CheckpointAdopted(step=step, created=created):
                self._saved, self._unsaved = sealed.seconds_of(created) if created else None, None
                self._local_step = None if step == event.step_at_location else step
            case events.Started(step) | events.Resumed(step):
                self._continues_the_run = not self._is_chosen
                self._go_on_from(step, "resumed")
            case events.RolledBack(_, to_step, cause):
                self._go_on_from(to_step, "rolled back", scrubbed(cause))
            case events.LoopEnded():  # Another may follow, as for the next epoch.
                self._join()
                self._unsaved = None
            case events.Stopping(_, signal):
                self._end("preempted", signal)
            case events.Closed(error, is_abandoned):
                self._close(error, is_abandoned=is_abandoned)
            case _ if self._keeper:
                self._note(self._keeper, event)

    def keeps(self, metric: str) -> bool:
        """Whether the journal has room for it. Asking takes up the room."""
        if metric not in self._foremost and len(self._others) < MOST_METRICS:
            self._others.add(metric)
        return metric in self._foremost or metric in self._others

    def measured(self, step: int, values: dict[str, float | None]) -> None:
        """On any thread."""
        if self._keeper and (kept := {name: value for name, value in values.items() if self.keeps(name)}):
            self._keeper.add(entries.Measured(step, kept))

    def _note(self, keeper: Keeper, event: events.Event) -> None:
        match event:
            case events.SnapshotDone(step):
                self._local_step = step
                keeper.confirm()
            case events.SaveDone(step, _, _, size, stall, write, is_at_location):
                self._local_step = self._local_step if is_at_location else step
                self._unsaved = None if step == self._unsaved else self._unsaved
                costs = {"stall_seconds": stall} | (
                    {"write_seconds": write, "size_bytes": size} if is_at_location else {}
                )
                keeper.add(entries.Saved(step, costs))
                keeper.has_had_a_folder |= is_at_location
                keeper.confirm()
            case events.UploadDone(step, _, size, write):
                keeper.add(entries.Saved(step, {"write_seconds": write, "size_bytes": size}))
            case events.StragglerFound(step, rank, host, own, others, text):
                slow = entries.Straggler(
                    time=when(event.time),
                    step=step,
                    rank=rank,
                    host=host,
                    own_seconds=own,
                    others_seconds=others,
                    description=text,
                )
                keeper.add(entries.Noted(slow))
            case events.ReplicasDiffer(step, keys, ranks, hosts, text):
                odd = entries.Divergence(
                    time=when(event.time), step=step, keys=keys, ranks=ranks, hosts=hosts, description=text
                )
                keeper.add(entries.Noted(odd))

    def _take_stall(self) -> float:
        stall_s, self._stall_s = self._stall_s, 0.0
        return stall_s

    def _join(self) -> Job:
        if self._job is None:
            job = self._ranks.job()
            self._launch, self._job = _launch_of(job.channel), job
        return self._job

    def _begin(self) -> Keeper | None:
        if not self._has_begun and self._join().channel.rank == 0:
            keeper = Keeper(self._store, lambda failure: self._stream.emit(events.Failed(first_step, failure)))
            first_step = self._first_step
            for blame in status.blames(self._store.url) if (status := own_status()) else ():
                keeper.add(entries.Noted(blame))
            self._begin_span(keeper, self._start())
            keeper.add(entries.Watching(self._watched))
            self._keeper = keeper
        self._has_begun = True
        return self._keeper

    def _start(self) -> entries.Start:
        """Only under `waypost run` are the script's imports told from the rest of its set-up."""
        loading_since, status = self._loading_since or self._began, own_status()
        told = status and status.get("script_start", tuple[float, float])
        began, import_s = told or (self._now() - process_age_s(), 0.0)
        return entries.Start(import_s, max(0.0, loading_since - began - import_s), self._began - loading_since)

    def _begin_span(self, keeper: Keeper, start: entries.Start | None = None) -> None:
        assert self._job is not None
        span = entries.Span(
            writer=keeper.writer,
            launch=self._launch,
            process=keeper.process,
            ranks=self._job.channel.size,
            is_on_one_host=self._job.channel.is_on_one_machine,
            began=self._began,
            first_step=self._first_step,
            until=self._began,
            step=self._first_step,
            seen=self._began,
            start=start,
        )
        keeper.add(entries.Began(span, self._saved))
        if self._continues_the_run:
            keeper.confirm()

    def _go_on_from(self, step: int, ending: Ending, detail: str = "") -> None:
        self._end(ending, detail)
        self._began, self._first_step, self._stall_s, self._has_ended = self._now(), step, 0.0, False
        if self._keeper:
            self._begin_span(self._keeper)

    def _end(self, ending: Ending, detail: str = "") -> None:
        if self._keeper and not (self._has_ended and ending != "failed"):
            self._keeper.add(entries.Ended(self._now(), self._take_stall(), ending, detail))
        self._has_ended = True

    def _close(self, error: BaseException | None, *, is_abandoned: bool) -> None:
        if self._job:
            self._begin()  # Its loop may have had nothing left to do.
        is_asked_for = isinstance(error, Preempted | GeneratorExit) or (
            isinstance(error, SystemExit) and not error.code
        )
        # Nothing tells an unclosed Checkpointer of sys.exit(), or of its code.
        was_left = is_abandoned and error is None and self._unsaved is not None
        is_interrupt = was_left or isinstance(error, KeyboardInterrupt)
        failure = None if is_asked_for or is_interrupt else error
        self._end("failed" if failure else "interrupted" if is_interrupt else "finished")
        blame = self._blame(failure) if failure and self._job else None
        keeper, self._keeper = self._keeper, None
        if keeper:
            if blame:
                keeper.add(entries.Noted(blame))
            keeper.close(writes=not isinstance(error, SupersededError))
        elif blame and self._continues_the_run and blame.rank is not None and not environment.is_supervised():
            self._leave_note(blame)

    def _blame(self, error: BaseException) -> Blame:
        assert self._job is not None
        (channel, members), now, host = self._job, self._now(), socket.gethostname()
        if is_nobodys_fault(error):
            return Blame(launch=self._launch, time=now, certainty=entries.CONFESSED, cause=cause_of(error))
        if not is_echo(error):
            rank, cause = members[channel.rank], cause_of(error)
            return Blame(launch=self._launch, time=now, certainty=entries.CONFESSED, cause=cause, rank=rank, host=host)
        if not environment.is_supervised() and (dead := _dead_neighbour(channel)) is not None:
            cause = "died without a word, as from SIGKILL or a crash in native code"
            return Blame(
                launch=self._launch, time=now, certainty=entries.WITNESSED, cause=cause, rank=members[dead], host=host
            )
        return Blame(launch=self._launch, time=now, certainty=entries.ECHO, cause=f"lost a rank, and {cause_of(error)}")

    def _leave_note(self, blame: Blame) -> None:
        """Of thousands of ranks that fail alike, a few speak. The store or the location may never answer."""
        assert self._job is not None
        values = self._job.channel.values

        def leave() -> None:
            is_among_first = True
            with suppress(RuntimeError):
                is_among_first = values is None or values.add(f"{self._launch}/notes", 1) <= _MOST_NOTES
            with suppress(CheckpointError):
                if is_among_first:
                    files.leave_note(self._store, blame)

        Task("waypost-journal", leave, daemon=True).wait(PATIENCE_S)


def _launch_of(channel: Channel) -> str:
    if environment.is_supervised() and (job := os.environ.get(JOB_VARIABLE)):
        return launch_name(job, environment.restart_count())
    return channel.welcome.session if channel.welcome else secrets.token_hex(8)


def _dead_neighbour(channel: Channel) -> int | None:
    """A process's connections close a moment before it is seen to have ended."""
    neighbours, deadline = channel.welcome.neighbours if channel.welcome else {}, time.monotonic() + _DYING_S
    while len(neighbours) > 1 and time.monotonic() < deadline:
        if dead := [rank for rank, pid in neighbours.items() if has_exited(pid)]:
            return dead[0]
        time.sleep(0.01)
    return None
