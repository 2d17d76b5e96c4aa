"""Whose fault a failure is, by the supervisors' reports. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from waypost.journal.entries import CIRCUMSTANCE, SUPERVISED, Blame
from waypost.launch.processes import signal_name
from waypost.launch.reports import Report, TrainerFailure

_MOST_NAMED = 8
# In order of blame. Each is a kind of failure, and whether the others were waiting for that rank.
_SUSPECTS = [
    *(("failed", False), ("stopped", False), ("waited", True), ("hung", True)),
    *(("waited", False), ("hung", False), ("echo", False)),
]


def blame_for_end(reports: Sequence[Report], blamed: Report | None) -> Blame | None:
    number = next((report.stop_signal for report in reports if report.stop_signal), None)
    if blamed is None or (number and failure_of(blamed).kind != "failed"):
        if number is None:
            return None
        cause = f"was stopped by {signal_name(number)}, with no last save"
        return Blame(launch="", time=reports[0].time_s, certainty=CIRCUMSTANCE, cause=cause)
    failure = failure_of(blamed)
    blame = Blame(launch="", time=blamed.time_s, certainty=SUPERVISED, cause=failure.for_journal or failure.cause)
    return replace(blame, rank=blamed.rank, host=blamed.host) if is_at_fault(blamed, reports) else blame


def blame_for_loss(reports: Sequence[Report]) -> Blame:
    losses = [report.loss for report in reports if report.loss]
    if loss := min(losses, key=lambda each: (each.doubt, each.time_s), default=None):
        return Blame(
            launch="", time=loss.time_s, certainty=SUPERVISED, cause=loss.cause, rank=loss.rank, host=loss.host
        )
    cause = "was started anew by torchrun, as when a node joins or leaves"
    return Blame(launch="", time=reports[0].time_s, certainty=CIRCUMSTANCE, cause=cause)


def failure_of(report: Report) -> TrainerFailure:
    assert report.failure is not None
    return report.failure


def behind(reports: Sequence[Report]) -> list[Report]:
    """Of trainers that all stand still, those that the others are waiting for. Empty if nothing tells them apart."""
    most: dict[str, int] = {}
    for group, count in (pair for report in reports for pair in (report.collectives or {}).items()):
        most[group] = max(count, most.get(group, 0))
    furthest = max(report.step or 0 for report in reports)
    signs: list[Callable[[Report], bool]] = [
        lambda report: report.is_stopped,
        lambda report: any(count < most[group] for group, count in (report.collectives or {}).items()),
        lambda report: (report.step or 0) < furthest,
        lambda report: report.collectives is None,
    ]
    return next((found for sign in signs if 0 < len(found := list(filter(sign, reports))) < len(reports)), [])


def tell_of_stall(reports: Sequence[Report]) -> str:
    last = min((report.step for report in reports if report.step is not None), default=0)
    named = [f"rank {report.rank} on {report.host}" for report in behind(reports)]
    more = f" and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
    who = f": {', '.join(named[:_MOST_NAMED])}{more} {'is' if len(named) == 1 else 'are'} behind" if named else ""
    return (
        f"the job seems to hang after step {last}{who}. See the stacks above. "
        "It is left running; with --hang-timeout it would be restarted."
    )


def find_blamed(reports: Sequence[Report]) -> Report | None:
    """The failure that best explains the others."""
    late = {report.rank for report in behind(reports)}

    def weight(report: Report) -> tuple[int, int]:
        failure = failure_of(report)
        was_awaited = failure.kind in ("waited", "hung") and report.rank in late
        return _SUSPECTS.index((failure.kind, was_awaited)), failure.order

    return min((report for report in reports if report.failure), key=weight, default=None)


def is_at_fault(blamed: Report, reports: Sequence[Report]) -> bool:
    """Whether the failure is that rank's own, and not only the first that was heard of."""
    failure = failure_of(blamed)
    is_one_of_many = failure.kind in ("waited", "hung") and len(reports) > 1 and blamed not in behind(reports)
    return not (failure.kind == "echo" or failure.is_nobodys_fault or is_one_of_many)


def tell(report: Report, reports: Sequence[Report]) -> str:
    """The step is the furthest that any rank had finished, as in the journal."""
    failure, steps = failure_of(report), [each.step for each in reports if each.step is not None]
    when = f" after step {max(steps)}" if steps else ""
    text = f": {failure.text.rstrip('.')}" if failure.text else ""
    return f"rank {report.rank} on {report.host} {failure.cause}{when}{text}."
