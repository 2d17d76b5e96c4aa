"""Where a run's time went, and which failures it has met. No I/O, but for a look at whether a process lives."""

from __future__ import annotations

import bisect
import time
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec

from waypost.events import Failure
from waypost.host import has_exited, process_space
from waypost.journal.causes import without_commands
from waypost.journal.entries import CIRCUMSTANCE, Blame, Process, Span, Start

SILENCE_S = 90.0
"""A job that its journal has not heard of for this long is taken for dead."""
UNEXPLAINED = "ended without a word, as after SIGKILL or the loss of a node"


class RestartPhases(msgspec.Struct, frozen=True, kw_only=True):
    """The seconds of restarts, in the order in which they pass."""

    noticing: float = 0.0
    """From the last finished step until the failure was known."""
    relaunch: float = 0.0
    """Until the script began again."""
    imports: float = 0.0
    set_up: float = 0.0
    """The rest of the script, up to its resume."""
    load: float = 0.0
    first_step: float = 0.0
    """What that step took beyond a usual one."""

    def __add__(self, other: RestartPhases) -> RestartPhases:
        return RestartPhases(**{name: getattr(self, name) + getattr(other, name) for name in self.__struct_fields__})

    def by_name(self) -> dict[str, float]:
        names = {"set_up": "set-up", "first_step": "slow first step"}
        return {names.get(name, name): seconds for name, seconds in msgspec.structs.asdict(self).items()}


class Totals(msgspec.Struct, frozen=True, kw_only=True):
    spans: int = 0
    training_seconds: float = 0.0
    """On the steps that still stand."""
    stall_seconds: float = 0.0
    restart_seconds: float = 0.0
    redone_seconds: float = 0.0
    steps_redone: int = 0
    restarts: int = 0
    failures: int = 0
    preemptions: int = 0
    rollbacks: int = 0
    phases: RestartPhases = RestartPhases()
    """Of `restart_seconds`. In a journal from before there were phases, they add up to less."""


class Accounts(NamedTuple):
    totals: Totals
    failures: list[tuple[int, Failure]]
    """Oldest first, each with the index of the span that it ended or followed; -1 before the first."""
    idle: set[int]
    """The spans after which nobody was waiting for the job, since it had finished."""
    restarts: dict[int, RestartPhases]
    """By the index of the span that each followed."""


def is_gone(process: Process) -> bool:
    """False for one on another machine, of which nothing can be seen."""
    return process.space is not None and process.space == process_space() and has_exited(process.pid)


def is_alive(span: Span) -> bool:
    return span.ending is None and time.time() - span.seen < SILENCE_S and not is_gone(span.process)


def when(seconds: float) -> str:
    return datetime.fromtimestamp(min(max(seconds, 0.0), 1e11), UTC).isoformat(timespec="milliseconds")


def account(
    spans: Sequence[Span], blames: Sequence[Blame], earlier: Totals, *, first: int | None = None, safe_step: int = 0
) -> Accounts:
    """Of all spans, or the `first` so many. A failure with no sequel yet costs the steps after `safe_step`."""
    sums: Any = Counter(msgspec.structs.asdict(earlier))
    restarts: dict[int, RestartPhases] = {}
    blamed, strays = _assign(spans, blames)
    failures, idle = [each for each in strays if first is None or each[0] < first], set()
    for index, span in enumerate(spans[:first]):
        following = spans[index + 1] if index + 1 < len(spans) else None
        if blame := _blame_for(span, following, blamed.get(index)):
            step = max(span.step, blame.step or 0)
            redone = following.lost_steps if following else max(0, step - max(safe_step, span.local_step or 0))
            failures.append((index, _failure(blame, step, redone)))
        sums.update(
            spans=1,
            training_seconds=span.until - span.began - span.stall_s - span.warm_up_s - span.lost_s,
            restart_seconds=span.warm_up_s,
            stall_seconds=span.stall_s,
            redone_seconds=span.lost_s,
            steps_redone=span.lost_steps,
            preemptions=int(span.ending == "preempted"),
            rollbacks=int(span.ending == "rolled back"),
        )
        if span.ending == "finished" and not blame:
            idle.add(index)
        elif following:
            is_restart = following.writer != span.writer
            sums.update(restart_seconds=max(0.0, following.began - span.until), restarts=int(is_restart))
            restarts[index] = _phases(span, following, blame)
    sums.update(failures=len(failures))
    sums["phases"] = sum(restarts.values(), earlier.phases)
    return Accounts(Totals(**sums), sorted(failures, key=lambda each: (each[0], each[1].time)), idle, restarts)


def _phases(span: Span, following: Span, blame: Blame | None) -> RestartPhases:
    """They add up to the gap between the spans and the warm-up, even where the hosts' clocks disagree."""
    left = max(0.0, following.began - span.until)

    def take(seconds: float) -> float:
        nonlocal left
        taken = min(left, max(0.0, seconds))
        left -= taken
        return taken

    start = following.start or Start(load_s=left if following.writer == span.writer else 0.0)
    return RestartPhases(
        load=take(start.load_s),
        imports=take(start.import_s),
        set_up=take(start.set_up_s),
        noticing=take(blame.time - span.until if blame else 0.0),
        relaunch=left,
        first_step=following.warm_up_s,
    )


def _assign(spans: Sequence[Span], blames: Sequence[Blame]) -> tuple[dict[int, Blame], list[tuple[int, Failure]]]:
    """The best-founded blame for each span that has one, and the failures of launches that never came to train."""
    by_launch: dict[str, list[int]] = {}
    for index, span in enumerate(spans):
        by_launch.setdefault(span.launch, []).append(index)
    blamed: dict[int, Blame] = {}
    strays: dict[str, Blame] = {}
    for blame in sorted(blames, key=lambda each: (-each.certainty, each.time)):
        if indices := by_launch.get(blame.launch):
            blamed.setdefault(max((at for at in indices if spans[at].began <= blame.time), default=indices[0]), blame)
        elif blame.certainty > CIRCUMSTANCE:
            strays.setdefault(blame.launch, blame)
    starts = [span.began for span in spans]
    return blamed, [(bisect.bisect(starts, each.time) - 1, _failure(each, None, 0)) for each in strays.values()]


def _blame_for(span: Span, following: Span | None, blame: Blame | None) -> Blame | None:
    if blame and blame.certainty > CIRCUMSTANCE:
        return blame
    # One that outlived the start of the next is a second job on the run.
    may_live = following is None or span.seen > following.began
    if span.ending not in (None, "failed") or (may_live and is_alive(span)):
        return None
    return blame or Blame(
        launch=span.launch,
        time=span.seen,
        certainty=CIRCUMSTANCE,
        cause=UNEXPLAINED,
        rank=0 if span.ranks == 1 else None,
        host=span.process.host if span.is_on_one_host else None,
    )


def _failure(blame: Blame, step: int | None, redone: int) -> Failure:
    cause = without_commands(blame.cause)  # A stored journal may quote one.
    return Failure(time=when(blame.time), step=step, rank=blame.rank, host=blame.host, cause=cause, steps_redone=redone)
