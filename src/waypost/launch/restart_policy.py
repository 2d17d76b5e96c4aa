"""What follows a generation of trainers. Pure decisions, which the first supervisor takes for all."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from operator import itemgetter

from msgspec.structs import replace

from waypost.journal.entries import Blame
from waypost.launch.blame import behind, blame_for_end, blame_for_loss, failure_of, find_blamed, is_at_fault, tell
from waypost.launch.node import LaunchSettings
from waypost.launch.processes import signal_name
from waypost.launch.replacing import unseating, with_fault
from waypost.launch.reports import PREEMPTED, Directive, Ending, History, Report
from waypost.recovery.status import Incident, Progress, launch_name

NOTHING_TO_WATCH = "--hang-timeout has nothing to watch, since the script has no Checkpointer to tell of its steps."
_NO_ROOM = re.compile(r"No space left|shared memory|SIGBUS|Bus error|allocate memory|raised MemoryError")
_CANNOT_RESUME = (
    "The script does not use Waypost, and without a Checkpointer a restart would train it again from its start. "
    "--max-restarts has not asked for that"
)
_MOST_REPEATS, _MOST_INCIDENTS = 3, 32
_LONGEST_DELAY_S = 30.0
# A location that has never answered is more likely wrong than down.
_LONGEST_OUTAGE_S, _LONGEST_FIRST_OUTAGE_S = 6 * 3600.0, 300.0


def opening(reports: Sequence[Report], settings: LaunchSettings) -> Directive:
    """For supervisors that have just met: at the start, or after torchrun has replaced them."""
    earlier = [report.history for report in reports if report.history]
    history = max(earlier, key=lambda each: each.generation, default=History())
    if blamed := find_blamed(reports):
        return _end(history, 1, f"{tell(blamed, reports)}\n{failure_of(blamed).traceback}".rstrip())
    if not earlier:
        return Directive(action="train", history=history)
    if history.ending and history.ending.action == "end":
        return _end(history, history.ending.exit_code, f"The last copy was cut short. {history.ending.message}")
    if history.ending is None:
        history = _next(_with_incident(history, reports, blame_for_loss(reports)), reports)
    history = replace(history, runs=_runs(reports) or history.runs, ending=None)
    if not (history.uses_waypost or settings.restarts_any_script):
        return _give_up(history, 1, "a supervisor or a node was lost.", _CANNOT_RESUME, "")
    for report in reports:
        if (loss := report.loss) and not loss.doubt:  # The node has seen that in itself.
            history = with_fault(history, report, loss.cause, used_a_restart=False)
            if order := unseating(report, reports, history, settings, is_of_hardware=loss.is_of_hardware):
                return order
            break
    if history.failures + max(report.cold_restarts for report in reports) > settings.max_restarts:
        return _give_up(history, 1, "a supervisor or a node was lost.", _spent(settings), "")
    ranks = f"{len(reports)} rank{'s' * (len(reports) > 1)}"
    return Directive(action="train", history=history, message=f"starting again with new supervisors, on {ranks}.")


def repeating(order: Directive, reports: Sequence[Report]) -> Directive | None:
    """The same order again, if a trainer has found that it cannot use the imports that were made for it."""
    if not any(report.is_stale for report in reports) or any(report.obeyed for report in reports):
        return None
    message = "the script's imports meet other conditions than at its first start, so it starts again without them."
    return replace(order, message=message, delay_s=0.0)


def following(reports: Sequence[Report], history: History, settings: LaunchSettings) -> Directive:
    """After all trainers have ended."""
    blamed = find_blamed(reports)
    if history.ending:
        return _after_rescue(reports, blamed, history)
    history = _with_incident(history, reports, blame_for_end(reports, blamed))
    has_resumed = history.has_resumed or any(report.step is not None for report in reports)
    history = replace(_next(history, reports), runs=_runs(reports), has_resumed=has_resumed)
    if superseded := next((each for each in reports if each.failure and each.failure.is_superseded), None):
        return _end(history, 1, f"{tell(superseded, reports)} This job ends, since a restart would take the run back.")
    if ended := _ended_on_request(reports, blamed, history, settings):
        return ended
    if blamed is None:
        return Directive(action="end", history=history, is_clean=not any(report.stop_signal for report in reports))
    failure, step = failure_of(blamed), -1 if blamed.step is None else blamed.step
    if failure.kind == "hung" and blamed in behind(reports):
        failure.text = "the other ranks are waiting for it; see its stacks"
    if any(report.is_final for report in reports):
        is_its_verdict = failure.exit_code == 1 and not failure.traceback
        return _end(
            history,
            failure.exit_code,
            "" if is_its_verdict else f"{tell(blamed, reports)}\n{failure.traceback}".rstrip(),
        )
    if failure.is_outage:
        return _await_location(blamed, reports, history, settings)
    repeats = history.repeats + 1 if history.last == (blamed.step, failure.cause) else 1
    history = replace(
        history,
        failures=history.failures + 1,
        furthest=max(history.furthest, step),
        stalls=history.stalls + 1 if step <= history.furthest and history.failures else 0,
        last=(blamed.step, failure.cause),
        repeats=repeats,
        outage=None,
    )
    told, details = tell(blamed, reports), failure.traceback if repeats == 1 else ""
    used = history.failures + max(report.cold_restarts for report in reports)
    if not (history.uses_waypost or settings.restarts_any_script):
        return _give_up(history, failure.exit_code, told, _CANNOT_RESUME, details)
    # Another node would have no more memory, and fewer nodes would have less.
    if is_at_fault(blamed, reports) and not _lacked_room(blamed) and "OutOfMemory" not in failure.cause:
        history = with_fault(history, blamed, failure.cause, used_a_restart=True)
        if order := unseating(blamed, reports, history, settings, is_of_hardware=failure.is_of_hardware):
            return replace(order, message=f"{told} {order.message}\n{details}".rstrip())
    # A snapshot may hold the cause, which the checkpoint before it need not.
    is_last_chance = repeats >= _MOST_REPEATS or (repeats > 1 and used == settings.max_restarts)
    may_fall_back = step > history.fell_back_at and any(each.is_ahead for each in history.runs.values())
    falls_back = is_last_chance and may_fall_back and used <= settings.max_restarts
    if repeats >= _MOST_REPEATS and not falls_back:
        return _give_up(history, failure.exit_code, told, f"That is {repeats} times at the same step", details)
    if used > settings.max_restarts:
        return _give_up(history, failure.exit_code, told, _spent(settings), details)
    delay_s = _delay_s(history.stalls - 1, settings) if history.stalls else 0.0
    restart = f"Restart {used} of {settings.max_restarts}" + (f", in {delay_s:g} s." if delay_s else ".")
    if falls_back:
        history = replace(history, fell_back_at=history.furthest)
        restart += " The failure repeats from the local tier, so the job goes back to its location's checkpoint."
    elif history.is_short_of_memory and history.runs and any(map(_lacked_room, reports)):
        restart += " The node has run out of memory, so the job takes no snapshots that it has not asked for."
    message = f"{told} {restart}{_repeats_on_host(history, reports)}\n{details}".rstrip()
    return Directive(action="train", history=history, delay_s=delay_s, message=message, falls_back=falls_back)


def _delay_s(doublings: int, settings: LaunchSettings) -> float:
    return settings.wait_scale * min(_LONGEST_DELAY_S, 2.0 ** min(doublings, 10))


def _lacked_room(report: Report) -> bool:
    """Whether the snapshots may have taken what the job needed, of the node's memory or of /dev/shm."""
    failure = report.failure
    is_the_jobs = failure is not None and failure.cause != "raised StorageError"
    said = f"{failure.cause} {failure.text}" if failure and is_the_jobs else ""
    return report.has_met_the_oom_killer or _NO_ROOM.search(said) is not None


def _reached(reports: Sequence[Report]) -> dict[str, int]:
    return dict(sorted((pair for report in reports for pair in report.reached.items()), key=itemgetter(1)))


def _next(history: History, reports: Sequence[Report]) -> History:
    return replace(
        history,
        generation=history.generation + 1,
        reached=history.reached | _reached(reports),
        uses_waypost=history.uses_waypost or any(report.uses_waypost for report in reports),
        is_short_of_memory=history.is_short_of_memory or any(map(_lacked_room, reports)),
    )


def _with_incident(history: History, reports: Sequence[Report], blame: Blame | None) -> History:
    if blame is None:
        return history
    reached = _reached(reports)
    runs = {run: reached.get(run) for run in [run for report in reports for run in report.opened] or reached}
    incident = Incident(replace(blame, launch=launch_name(history.job, history.generation)), runs)
    return replace(history, incidents=[*history.incidents, incident][-_MOST_INCIDENTS:])


def _repeats_on_host(history: History, reports: Sequence[Report]) -> str:
    hosts = [each.blame.host for each in history.incidents]
    if hosts[-1] is None or (count := hosts.count(hosts[-1])) < 2 or len({report.host for report in reports}) < 2:
        return ""
    return f" {hosts[-1]} has had {count} of the last {len(hosts)} failures."


def _await_location(blamed: Report, reports: Sequence[Report], history: History, settings: LaunchSettings) -> Directive:
    """No fault of the job's, so it uses up no restart."""
    told = tell(blamed, reports)
    since_s, starts = (
        history.outage if history.outage and (blamed.step or 0) <= history.furthest else (blamed.time_s, 0)
    )
    limit_s = _LONGEST_OUTAGE_S if history.has_resumed else _LONGEST_FIRST_OUTAGE_S
    history = replace(history, outage=(since_s, starts + 1), furthest=max(history.furthest, blamed.step or 0))
    if blamed.time_s - since_s > limit_s:
        return _give_up(history, 1, told, f"That has lasted for {limit_s / 60:g} minutes", "")
    delay_s = _delay_s(starts, settings)
    message = f"{told} Waiting for the storage, which uses up no restart; the next try is in {delay_s:g} s."
    return Directive(action="train", history=history, delay_s=delay_s, message=message)


def _ended_on_request(
    reports: Sequence[Report], blamed: Report | None, history: History, settings: LaunchSettings
) -> Directive | None:
    preempted = any(report.preempted for report in reports)
    signalled = [report for report in reports if report.stop_signal]
    obeyed = any(report.obeyed for report in reports)
    if not (preempted or (signalled and (blamed or obeyed))):
        return None
    staying = {report.node for report in reports} - {report.node for report in signalled}
    number = (signalled[0].stop_signal if signalled else None) or signal.SIGTERM
    # A script that names its signals asks for the whole job to stop.
    is_asked = any(report.preempted and not report.stops_by_default for report in reports)
    is_enough = staying and len(staying) + max(report.spares or 0 for report in reports) >= settings.min_nodes
    if signalled and number == signal.SIGTERM and is_enough and not is_asked:
        ending = Ending("regroup", PREEMPTED if preempted else 128 + number, f"{signalled[0].host} is leaving the job.")
    elif blamed and (failure := failure_of(blamed)).kind == "failed":
        told = f"{tell(blamed, reports)} The job was being stopped, so that is not retried.\n{failure.traceback}"
        ending = Ending("end", failure.exit_code, told.rstrip())
    elif preempted:
        ending = Ending("end", PREEMPTED, f"the job was preempted, and ends with code {PREEMPTED}.")
    else:
        ending = Ending("end", 128 + number, f"the job was stopped by {signal_name(number)}.")
    # Otherwise each launcher copies what its node holds, as it ends.
    if any(each.is_ahead and (each.needs_script or ending.action == "regroup") for each in history.runs.values()):
        message = "copying the newest local checkpoint to its run first. Another signal ends that."
        return Directive(action="rescue", history=replace(history, ending=ending), message=message)
    return Directive(action=ending.action, history=history, exit_code=ending.exit_code, message=ending.message)


def _give_up(history: History, exit_code: int, told: str, why: str, details: str) -> Directive:
    message = f"{told} {why}, so the job ends.\n{details}".rstrip()
    if not any(progress.needs_script for progress in history.runs.values()):
        return _end(history, exit_code, message)
    history = replace(history, ending=Ending("end", exit_code, f"The job has failed: {told}"))
    return Directive(action="rescue", history=history, message=message)


def _after_rescue(reports: Sequence[Report], blamed: Report | None, history: History) -> Directive:
    assert history.ending is not None
    runs, told = _runs(reports) or history.runs, []
    for run, progress in runs.items():
        if progress.is_rescued and progress.stored is not None:
            told.append(f"{run} is up to date with the local tier, at step {progress.stored}.")
        elif progress.is_rescued:
            told.append(f"{run} has no checkpoint, and the local tier had none for it.")
        else:
            is_cut = any(report.obeyed for report in reports)
            why = (
                tell(blamed, reports)
                if blamed
                else "it was interrupted."
                if is_cut
                else "the script did not resume it."
            )
            told.append(f"the newest local checkpoint may not have reached {run}, and stays on the nodes: {why}")
    action, exit_code, message = history.ending.action, history.ending.exit_code, history.ending.message
    history = replace(
        _next(history, reports), runs={run: replace(each, is_rescued=False) for run, each in runs.items()}
    )
    return Directive(action=action, history=history, exit_code=exit_code, message=" ".join([*told, message]))


def _end(history: History, exit_code: int, message: str) -> Directive:
    return Directive(action="end", history=history, exit_code=exit_code, message=message)


def _spent(settings: LaunchSettings) -> str:
    return f"No restart is left (--max-restarts={settings.max_restarts})"


def _runs(reports: Sequence[Report]) -> dict[str, Progress]:
    """Ranks are killed at different moments, so one that knows of a checkpoint to copy counts."""
    found = [pair for report in reports for pair in report.runs.items()]
    return dict(sorted(found, key=lambda pair: (pair[1].is_rescued, pair[1].is_ahead)))
