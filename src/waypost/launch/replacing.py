"""When a node gives up its seat. Pure decisions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from waypost.launch.node import LaunchSettings
from waypost.launch.reports import DRAINED, Directive, Ending, History, NodeFault, Report

_REPEATS, _WITHIN_S, _MOST_FAULTS = 2, 24 * 3600.0, 64


def with_fault(history: History, report: Report, cause: str, *, used_a_restart: bool) -> History:
    """The failure is the own of that report's node."""
    recent = [each for each in history.faults if report.time_s - each.time_s < _WITHIN_S]
    fault = NodeFault(report.node_name, cause, report.time_s, used_a_restart)
    return replace(history, faults=[*recent, fault][-_MOST_FAULTS:])


def unseating(
    report: Report, reports: Sequence[Report], history: History, settings: LaunchSettings, *, is_of_hardware: bool
) -> Directive | None:
    """If the node of the last fault is to leave. Its failures then no longer count against the job."""
    own = [each for each in history.faults if each.node_name == report.node_name]
    # A cause that also strikes other nodes, such as the one that had this seat before, is more likely the job's.
    alike = Counter(each.node_name for each in history.faults if each.cause == own[-1].cause and each not in own)
    if report.spares is None or not (is_of_hardware or len(own) >= _REPEATS + max(alike.values(), default=0)):
        return None
    if any(each.spares for each in reports):
        sequel = "a spare takes its place"
    elif len({each.node for each in reports}) > settings.min_nodes:
        sequel = "the job goes on without it"
    else:
        return None
    why = "has a hardware fault" if is_of_hardware else f"has had {len(own)} failures"
    ending = Ending("regroup", DRAINED, f"{report.host} {why}, so it gives up its seat, and {sequel}.", report.node)
    failures = history.failures - sum(each.used_a_restart for each in own)
    history = replace(history, failures=failures, stalls=0, last=None, repeats=0, ending=ending)
    is_only_here = any(each.is_ahead for each in history.runs.values()) and not report.has_replicas
    if is_only_here:
        message = (
            f"{report.host} {why}, and no node has replicas of its snapshots. Copying the newest to its run first."
        )
        return Directive(action="rescue", history=history, message=message)
    return Directive(action="regroup", history=history, exit_code=DRAINED, message=ending.message)
