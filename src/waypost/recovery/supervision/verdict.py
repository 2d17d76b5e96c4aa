"""What follows a generation of trainers. Pure decisions, which the first supervisor takes for all."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from waypost.recovery.supervision.node import Settings, signal_name

PREEMPTED = 75
HUNG = 124
_MOST_REPEATS = 3
_LONGEST_DELAY_S = 30.0

# In order of blame: an echo only says that another rank has gone, and a hang may be a wait for one that is stopped.
Kind = Literal["failed", "stopped", "hung", "echo"]
_BLAME: tuple[Kind, ...] = ("failed", "stopped", "hung", "echo")


class Failure(msgspec.Struct, kw_only=True):
    kind: Kind
    cause: str
    """As in "raised ValueError"."""
    exit_code: int
    text: str = ""
    traceback: str = ""
    order: int = 0
    """1 for the first rank to make a failure known."""


class History(msgspec.Struct, kw_only=True):
    generation: int = 0
    failures: int = 0
    """Of trainers. torchrun counts those of supervisors and nodes."""
    furthest: int = -1
    stalls: int = 0
    """Failures since the job last got further than before."""
    last: tuple[int | None, str] | None = None
    repeats: int = 0
    """Of the step and cause `last`."""
    rescue: str | None = None
    """The run that the local tier may be ahead of."""
    doom: tuple[int, str] | None = None
    """The exit code and the reason, once the job has been given up."""


class Report(msgspec.Struct, kw_only=True):
    rank: int
    host: str
    node: int = 0
    step: int | None = None
    failure: Failure | None = None
    preempted: bool = False
    stop_signal: int | None = None
    """A signal that told this node or its trainer to end."""
    obeyed: bool = False
    """Whether that signal cut the trainer short."""
    rescue: str | None = None
    cold_restarts: int = 0
    history: History | None = None
    """What a new supervisor found on its slate."""


class Order(msgspec.Struct, kw_only=True):
    action: Literal["train", "rescue", "regroup", "end"]
    history: History
    message: str = ""
    delay_s: float = 0.0
    port: int = 0
    exit_code: int = 0
    is_clean: bool = False
    """Whether every node has finished, unsignalled, so that torchrun can end in its own way."""


def opening(reports: Sequence[Report], settings: Settings) -> Order:
    """For supervisors that have just met: at the start, or after torchrun has replaced them."""
    earlier = [report.history for report in reports if report.history]
    history = max(earlier, key=lambda each: each.generation, default=History())
    if blamed := _blame(reports):
        return _end(history, 1, f"{_tell(blamed)}\n{_failure_of(blamed).traceback}".rstrip())
    if not earlier:
        return Order(action="train", history=history)
    history = replace(history, generation=history.generation + 1, rescue=_rescue(history, reports))
    if history.doom:
        return _end(history, history.doom[0], f"The last copy was cut short. {history.doom[1]}")
    if history.failures + max(report.cold_restarts for report in reports) > settings.max_restarts:
        return _give_up(history, 1, "a supervisor or a node was lost.", _spent(settings), "")
    ranks = f"{len(reports)} rank{'s' * (len(reports) > 1)}"
    return Order(action="train", history=history, message=f"starting again with new supervisors, on {ranks}.")


def following(reports: Sequence[Report], history: History, settings: Settings) -> Order:
    """After all trainers have ended."""
    blamed = _blame(reports)
    if history.doom:
        return _after_rescue(reports, blamed, history)
    history = replace(history, generation=history.generation + 1, rescue=_rescue(history, reports))
    if ended := _ended_on_request(reports, blamed, history, settings):
        return ended
    if blamed is None:
        return Order(action="end", history=history, is_clean=not any(report.stop_signal for report in reports))
    failure, step = _failure_of(blamed), -1 if blamed.step is None else blamed.step
    repeats = history.repeats + 1 if history.last == (blamed.step, failure.cause) else 1
    history = replace(
        history,
        failures=history.failures + 1,
        furthest=max(history.furthest, step),
        stalls=history.stalls + 1 if step <= history.furthest and history.failures else 0,
        last=(blamed.step, failure.cause),
        repeats=repeats,
    )
    told, details = _tell(blamed), failure.traceback if repeats == 1 else ""
    used = history.failures + max(report.cold_restarts for report in reports)
    if repeats >= _MOST_REPEATS:
        return _give_up(history, failure.exit_code, told, f"That is {repeats} times at the same step", details)
    if used > settings.max_restarts:
        return _give_up(history, failure.exit_code, told, _spent(settings), details)
    delay_s = min(_LONGEST_DELAY_S, 2.0 ** min(history.stalls - 1, 10)) if history.stalls else 0.0
    restart = f"Restart {used} of {settings.max_restarts}" + (f", in {delay_s:g} s." if delay_s else ".")
    return Order(action="train", history=history, delay_s=delay_s, message=f"{told} {restart}\n{details}".rstrip())


def _ended_on_request(
    reports: Sequence[Report], blamed: Report | None, history: History, settings: Settings
) -> Order | None:
    preempted = any(report.preempted for report in reports)
    signalled = [report for report in reports if report.stop_signal]
    obeyed = any(report.obeyed for report in reports)
    if not (preempted or (signalled and (blamed or obeyed))):
        return None
    if blamed and _failure_of(blamed).kind == "failed":
        failure = _failure_of(blamed)
        told = f"{_tell(blamed)} The job was being stopped, so that is not retried.\n{failure.traceback}"
        return _end(history, failure.exit_code, told.rstrip())
    if preempted:
        return _end(history, PREEMPTED, f"the job was preempted, and ends with code {PREEMPTED}.")
    number = signalled[0].stop_signal or signal.SIGTERM
    staying = {report.node for report in reports} - {report.node for report in signalled}
    if number == signal.SIGTERM and len(staying) >= settings.min_nodes:
        return Order(action="regroup", history=history, message=f"{signalled[0].host} is leaving the job.")
    return _end(history, 128 + number, f"the job was stopped by {signal_name(number)}.")


def _give_up(history: History, exit_code: int, told: str, why: str, details: str) -> Order:
    message = f"{told} {why}, so the job ends.\n{details}".rstrip()
    if history.rescue is None:
        return _end(history, exit_code, message)
    history = replace(history, doom=(exit_code, f"The job has failed: {told}"))
    return Order(action="rescue", history=history, message=message)


def _after_rescue(reports: Sequence[Report], blamed: Report | None, history: History) -> Order:
    assert history.doom is not None
    if blamed or any(report.obeyed for report in reports):
        why = _tell(blamed) if blamed else "it was interrupted."
        copy = f"the newest local checkpoint may not have reached {history.rescue}, and stays on the nodes: {why}"
    else:
        copy = f"{history.rescue} is up to date with the local tier."
    return _end(history, history.doom[0], f"{copy} {history.doom[1]}")


def _end(history: History, exit_code: int, message: str) -> Order:
    return Order(action="end", history=history, exit_code=exit_code, message=message)


def _spent(settings: Settings) -> str:
    return f"No restart is left (--max-restarts={settings.max_restarts})"


def _rescue(history: History, reports: Sequence[Report]) -> str | None:
    return next((report.rescue for report in reports if report.rescue), history.rescue)


def _failure_of(report: Report) -> Failure:
    assert report.failure is not None
    return report.failure


def _blame(reports: Sequence[Report]) -> Report | None:
    def weight(report: Report) -> tuple[int, int, int]:
        failure = _failure_of(report)
        behind = (report.step or 0) if failure.kind == "hung" else 0
        return _BLAME.index(failure.kind), behind, failure.order

    return min((report for report in reports if report.failure), key=weight, default=None)


def _tell(report: Report) -> str:
    failure = _failure_of(report)
    when = "" if report.step is None else f" after step {report.step}"
    text = f": {failure.text.rstrip('.')}" if failure.text else ""
    return f"rank {report.rank} on {report.host} {failure.cause}{when}{text}."
