"""Whether another job is training in a run. Until that job saves, only the journal knows of it."""

from __future__ import annotations

import time

from waypost.errors import CheckpointError
from waypost.journal import files, spool
from waypost.journal.accounts import is_alive
from waypost.storage.base import Store

_LONGEST_STEP_S = 600.0
"""A job that has made no step for this long is taken for hung."""
_CLOCKS_APART_S = 2.0


def give_way_to_a_rival(store: Store, *, since: float, job: str | None, is_last: bool) -> None:
    """Raise if a job that began before this one, at `since`, is still training. `job` names this one's launches.

    A job on another machine counts only once it has shown life after `since`, because it may be the one whose death
    this job follows. A save with which this job ends cannot wait for that.
    """
    own = spool.this_process()
    for span in files.read(store).journal.spans:
        is_other = span.process != own and span.began < since and not (job and span.launch.startswith(job))
        is_seen = (own.space is not None and span.process.space == own.space) or span.seen > since + _CLOCKS_APART_S
        if is_other and is_alive(span) and time.time() - span.until < _LONGEST_STEP_S and (is_seen or is_last):
            error = CheckpointError(
                f"Process {span.process.pid} on {span.process.host} is training in this run, and a save that nobody "
                "asked for does not take a run over. End one of the two jobs, or call save() to take it over."
            )
            error.gave_way = True
            raise error
