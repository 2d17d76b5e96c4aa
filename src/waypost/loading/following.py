"""Following a live run from another process."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from datetime import timedelta
from typing import cast

from waypost.errors import CorruptError, NotFoundError
from waypost.loading.checkpoint import Checkpoint
from waypost.run.identity import Identity
from waypost.run.leases import Lease
from waypost.run.line import Link, Run
from waypost.run.names import Folder, check_step
from waypost.run.retiring import is_being_deleted
from waypost.run.stored import Stored
from waypost.storage.locations import Location, StorageOptions, open_store
from waypost.units import to_seconds

log = logging.getLogger("waypost")

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 2.0


def follow(
    location: Location,
    *,
    after: int | None = None,
    timeout: str | timedelta | float | None = None,
    storage_options: StorageOptions | None = None,
) -> Generator[Checkpoint, None, None]:
    """Yield the run's checkpoints above the step `after`, oldest first, and then each new one as it is committed.

    Needs no process group, and the run need not exist yet. It ends once nothing new has come for `timeout`, a duration
    or seconds; with None, never. A step that is saved again, as after a rollback, comes again. If the run is deleted,
    this raises `NotFoundError`, whether or not a new one has been started in its place.

    Retention spares the checkpoint that was yielded last, and the next eight, until this is closed or its process has
    been dead for two minutes. That takes the right to write to the run; without it, a read may raise `NotFoundError`.
    """
    first_step = 0 if after is None else check_step(after, name="after") + 1
    timeout_s, store = _seconds(timeout), open_store(location, storage_options)
    if (run := Run(store)).is_lone_checkpoint:
        raise ValueError(f"{store.url} is one checkpoint, not a run. Follow the folder above it.")
    following = _follow(_Watch(run), first_step, timeout_s)
    next(following)  # The lease begins now, and ends with the generator even if that is never asked for anything.
    return cast("Generator[Checkpoint, None, None]", following)


def _seconds(timeout: str | timedelta | float | None) -> float:
    if timeout is None:
        return math.inf
    if isinstance(timeout, int | float) and not isinstance(timeout, bool) and timeout >= 0:
        return timeout
    return to_seconds(cast("str", timeout), name="timeout")


class _Watch:
    """Looks at a location again and again, and notices when the run there is no longer the same."""

    def __init__(self, run: Run) -> None:
        self.store, self._identity, self._claimed = run.store, Identity.of_run(run), run.claimed[-1:]
        self._links: dict[int, Link] = {}

    def look(self, *, is_bound: bool) -> Run:
        """A follower that has had nothing of one run, and names none of its steps, may as well follow the next."""
        run, identity = Run(self.store, self._links), self._identity
        if identity is None or run.claimed[-1:] != self._claimed:
            identity = Identity.of_run(run) or identity
        if self._identity and not self._identity.is_at(self.store):
            if is_bound:
                raise NotFoundError(
                    f"The run that was being followed at {self.store.url} has been deleted or moved. "
                    "To follow a new run there, call follow() again."
                )
            self._identity, self._links = None, {}
            return self.look(is_bound=False)
        self._identity, self._claimed = identity, run.claimed[-1:]
        return run


def _follow(watch: _Watch, first_step: int, timeout_s: float) -> Generator[Checkpoint | None, None, None]:
    seen: set[Folder] = set()
    with closing(Lease(watch.store, first_step)) as lease:
        yield None
        since, pause, is_holding = time.monotonic(), _FIRST_PAUSE_S, False
        while True:
            # A new look each time, since a rollback may have taken the next ones off the line.
            run = watch.look(is_bound=bool(seen or first_step))
            if stored := _take(_unseen(run, first_step, seen), lease, seen):
                yield Checkpoint(stored)
                since, pause, is_holding = time.monotonic(), _FIRST_PAUSE_S, True
                continue
            if (left := since + timeout_s - time.monotonic()) <= 0:
                return
            if is_holding:
                lease.hold(None)
            time.sleep(min(pause, left))
            pause, is_holding = min(pause * 1.5, _LONGEST_PAUSE_S), False


def _unseen(run: Run, first_step: int, seen: set[Folder]) -> Iterator[Stored]:
    """Oldest first. Of a step that was saved again, only the last save counts."""
    saves: dict[int, list[Folder]] = {}
    for folder in run.line_folders():
        if folder.step >= first_step:
            saves.setdefault(folder.step, []).append(folder)
    for _, folders in sorted(saves.items()):
        last = next((each for each in folders if each in seen or Stored(run.store, each).exists()), None)
        if last and last not in seen:
            yield Stored(run.store, last)


def _take(candidates: Iterator[Stored], lease: Lease, seen: set[Folder]) -> Stored | None:
    for stored in candidates:
        lease.hold(stored.place)
        try:
            if is_being_deleted(stored):
                continue
        except NotFoundError:
            continue
        except CorruptError as error:
            log.warning("%s It is left out.", error)
            seen.add(stored.place)
            continue
        seen.add(stored.place)
        return stored
    return None
