"""What went wrong with one request, and how long to keep trying."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from waypost.errors import NotFoundError, StorageError
from waypost.storage import forks

T = TypeVar("T")

DEFAULT_RETRY_SECONDS = 180.0
FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 10.0
_WARN_AT_TRY = 3

log = logging.getLogger("waypost.storage")
# Not the global generator: training owns that one, and ranks that seed it alike would retry in step.
_jitter = random.SystemRandom()


class RequestFault(Exception):
    """A failed request, in words that hold no secret. With `tries` None, it is retried until the deadline."""

    def __init__(self, reason: str, remedy: str = "", *, tries: int | None = 1) -> None:
        super().__init__(reason)
        self.reason = reason
        self.remedy = remedy
        self.tries = tries
        self.is_outage = tries is None


class Missing(RequestFault):
    """The bucket is there, and says that the file is not."""


class Exists(RequestFault):
    """A create-only write was turned down because of another write."""


class Unsupported(RequestFault):
    """The server does not implement what the request needs."""


def passing(reason: str, remedy: str = "Check the network and the service's status") -> RequestFault:
    return RequestFault(reason, f'{remedy}. To wait longer, raise storage_options["retry_for"].', tries=None)


def retrying(action: str, url: str, seconds: float, request: Callable[[], T]) -> T:
    """Repeat `request` until it succeeds, its fault is a lasting one, or it has failed for `seconds`."""
    tries, first_failure, pause = 0, 0.0, FIRST_PAUSE_SECONDS
    while True:
        try:
            return request()
        except RequestFault as caught:
            # What follows is outside this block, as a client's own exception may quote credentials
            # and must not become the context of ours.
            reason, remedy, limit, is_outage = caught.reason, caught.remedy, caught.tries, caught.is_outage
            missing = type(caught) is Missing
        if missing:
            raise NotFoundError(f"{url} does not exist.")
        tries += 1
        now = time.monotonic()
        first_failure = now if tries == 1 else first_failure
        left = first_failure + seconds - now
        if left <= 0 or (limit is not None and tries >= limit):
            effort = f" ({tries} tries in {now - first_failure:.1f} s)" if tries > 2 else ""
            raise StorageError(f"Could not {action} {url}: {reason}{effort}. {remedy}".rstrip(), is_outage=is_outage)
        level = logging.WARNING if tries == _WARN_AT_TRY else logging.DEBUG
        log.log(level, "Could not %s %s: %s. Trying again.", action, url, reason)
        time.sleep(min(left, _jitter.uniform(pause / 2, pause)))
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


def refuse_after_fork() -> None:
    """Call before each request to a Rust client, and before taking any lock on the way there."""
    if not forks.may_start_runtime():
        raise RequestFault(
            "this process was forked from one that had already used object storage, and a request would hang",
            'Start it with "spawn" or "forkserver" (for a DataLoader, multiprocessing_context="spawn").',
        )
