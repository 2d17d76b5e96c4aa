"""Attempts: how one writer at a time gets a run."""

from __future__ import annotations

import os
import secrets
from collections.abc import Sequence

from waypost.catalog.names import ATTEMPTS, attempt_key, attempt_number
from waypost.errors import CorruptError, NotFoundError, SupersededError
from waypost.format import sealed
from waypost.format.layout import Count
from waypost.format.record import Cut, Rollback
from waypost.storage.base import Store

JOB_VARIABLE = "WAYPOST_JOB"
"""Set by a launcher that restarts its job: 16 hex digits, with which the tokens of all that job's claims begin."""
_MOST_SINCE_A_RESTART = 64


class Attempt(sealed.Sealed, kw_only=True):
    attempt: Count
    token: str
    parent: Cut | None
    created: str
    reason: str
    """Why it began: "start", "resume", "retry" after a failed save, "rollback", or "append" for a lone save."""
    rollbacks: list[Rollback] = []
    """All of the run's, so far."""
    local_only: bool = False
    """When it began, the line had checkpoints only in a local tier, whose loss is no damage to the run."""


def claimed_numbers(store: Store) -> list[int]:
    numbers = map(attempt_number, store.list(ATTEMPTS).files)
    return sorted(number for number in numbers if number is not None)


def read_attempt(store: Store, number: int) -> Attempt | None:
    """The claim on `number`, or None if it is missing or damaged."""
    try:
        attempt = sealed.read(store, attempt_key(number), Attempt)
    except (NotFoundError, CorruptError):
        return None
    return attempt if attempt.attempt == number else None


def new_attempt(number: int, parent: Cut | None, reason: str, rollbacks: Sequence[Rollback] = ()) -> Attempt:
    return Attempt(
        **sealed.current(),
        attempt=number,
        token=(os.environ.get(JOB_VARIABLE, "") + secrets.token_hex(16))[:32],
        parent=parent,
        created=sealed.timestamp(),
        reason=reason,
        rollbacks=list(rollbacks),
    )


def superseded(store: Store, why: str) -> SupersededError:
    return SupersededError(
        f"Another job has taken over {store.url}: {why}. Nothing of its work was changed. "
        "Stop this job, or give it a location of its own."
    )


def claim(store: Store, attempt: Attempt) -> None:
    """Take the attempt's number, or raise `SupersededError`. Claiming it twice is harmless."""
    won = store.create(attempt_key(attempt.attempt), sealed.seal(attempt))
    # Read back, because some stores overwrite where they should refuse.
    if not won or read_attempt(store, attempt.attempt) != attempt:
        raise superseded(store, f"it claimed attempt {attempt.attempt} first")


def check_still_newest(store: Store, attempt: Attempt) -> None:
    """Raise `SupersededError` unless the run is still this attempt's."""
    newest = max(claimed_numbers(store), default=0)
    if newest > attempt.attempt:
        raise superseded(store, f"it claimed attempt {newest}, and this job is attempt {attempt.attempt}")
    stored = read_attempt(store, attempt.attempt)
    if stored is not None and stored.token != attempt.token:
        raise superseded(store, f"attempt {attempt.attempt} is now its own")


def check_job_still_newest(store: Store) -> None:
    """For a job that has been restarted: raise `SupersededError` if another took the run from its earlier self."""
    if not (job := os.environ.get(JOB_VARIABLE)):
        return
    numbers = claimed_numbers(store)
    for number in reversed(numbers[-_MOST_SINCE_A_RESTART:]):
        if (attempt := read_attempt(store, number)) and attempt.token.startswith(job):
            if number != numbers[-1]:
                raise superseded(store, f"it claimed attempt {numbers[-1]}, and this job was attempt {number}")
            return
