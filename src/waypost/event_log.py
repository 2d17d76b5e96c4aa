"""The log's lines for events. The first rank writes them."""

from __future__ import annotations

import logging
import sys
from contextlib import suppress

from waypost.escapes import as_one_entry
from waypost.events import (
    AlarmRaised,
    Event,
    LoadDone,
    LoadReport,
    NothingLeft,
    ReplicasDiffer,
    Resumed,
    RolledBack,
    SaveDone,
    SaveFailed,
    SnapshotDone,
    StepsLost,
    Stopping,
    StragglerFound,
    UploadDone,
)
from waypost.units import format_bytes

log = logging.getLogger("waypost")


def write_log(event: Event) -> None:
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
            for damage in report.damaged:
                log.warning("Fell back to step %d, past a newer checkpoint: %s", report.step, damage)
            if not is_resume:
                log.info("Loaded %s", _of_load(report))
        case Resumed(step, report, total) if total is not None and total <= step:
            _announce(f"Resumed {_of_load(report)}. {_nothing_left(step, total)}", is_warning=total < step)
        case Resumed(_, report):
            _announce(f"Resumed {_of_load(report)}")
        case NothingLeft(step, total):
            _announce(_nothing_left(step, total), is_warning=total < step)
        case AlarmRaised(step, cause, "warn", is_of_replicas=False):
            log.warning("At step %d, %s.", step, cause)
        case ReplicasDiffer(step, description=text) | StragglerFound(step, description=text):
            log.warning("At step %d, %s.", step, text)
        case RolledBack(from_step, to_step, cause, skips, count, limit, is_of_replicas):
            skipped = ", ".join(
                f"batches {start}-{stop}" if name.startswith("__waypost__") else f"samples {start}-{stop} of {name}"
                for name, (start, stop) in skips.items()
            )
            nothing = "nothing" if is_of_replicas else "nothing, as the state has no waypost.data.Batches"
            log.warning(
                "At step %d, %s. Rolled back to step %d (%d of %d), skipping %s.",
                *(from_step, cause, to_step, count, limit, skipped or nothing),
            )
        case Stopping(step, signal):
            log.warning("Stopping on %s; step %d is saved.", signal, step)


def _announce(text: str, *, is_warning: bool = False) -> None:
    """Python shows only warnings to a script that has not set up logging, and this is to be seen too."""
    if log.hasHandlers() or log.level or log.disabled or logging.root.manager.disable >= logging.INFO:
        log.log(logging.WARNING if is_warning else logging.INFO, "%s", text)
    else:
        with suppress(OSError, ValueError):
            print(f"waypost: {as_one_entry(text)}", file=sys.stderr, flush=True)


def _nothing_left(step: int, total: int) -> str:
    """It speaks of this loop alone, since a script may have one for each epoch."""
    if total < step:
        return f"The run is already at step {step}, so nothing is trained in steps({total})."
    return f"All {total} steps are done, so steps({total}) has nothing left to do."


def _of_load(report: LoadReport) -> str:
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
        notes.insert(
            0, f"from {report.saved_world_size} rank{'s' * (report.saved_world_size > 1)} to {report.world_size}"
        )
    cost = f"{format_bytes(report.bytes_read)} in {report.seconds:.3f} s"
    return f"step {report.step} from {report.url}: {cost}" + (f" ({', '.join(notes)})" if notes else "")
