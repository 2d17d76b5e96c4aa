"""Deleting or thinning one checkpoint, unless a pin or a lease has come first."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from waypost.errors import CorruptError, MismatchError, NotFoundError, StorageError
from waypost.format import sealed
from waypost.format.record import Record
from waypost.run import leases, marks
from waypost.run.commit import delete_checkpoint
from waypost.run.line import Run
from waypost.run.names import Folder
from waypost.run.stored import Stored
from waypost.run.thinning import thin, thinned_record
from waypost.storage.base import Store

log = logging.getLogger("waypost")

NOT_THINNED = "not thinned"
ABANDONED_AFTER_SECONDS = 2.0
"""For how long a reader waits to see what becomes of a checkpoint that is marked as going."""

_under_way: dict[Folder, int] = {}
"""What this process is retiring, and on which thread."""


def is_being_deleted(stored: Stored) -> bool:
    """For whoever has just put a lease, a pin or a score on it. One that has gone raises `NotFoundError`.

    A prune that is killed leaves its `going.json` beside a checkpoint that is whole. A live one takes the record or
    withdraws that file within two requests, so this waits to see which, and otherwise takes it for abandoned.
    """
    deadline = time.monotonic() + ABANDONED_AFTER_SECONDS
    while True:
        is_going, thread = stored.is_going(), _under_way.get(stored.place)
        stored.summary()
        if not is_going:
            return False
        if thread == threading.get_ident() or time.monotonic() > deadline:
            return thread is not None
        time.sleep(0.05)


def is_lost(stored: Stored) -> bool:
    """Whether it has been deleted, or is being deleted by a prune that looked too early to see a new mark or lease."""
    try:
        return is_being_deleted(stored) if stored.is_going() else not stored.exists()
    except NotFoundError:
        return True
    except CorruptError:
        return False


def retire(store: Store, folder: Folder, seen: marks.Marks, *, keep_weights: bool) -> str | None:
    """Returns why it stays as it is after all. `seen` are the marks by which it was judged."""
    try:
        _under_way[folder] = threading.get_ident()
        return _retire(store, folder, seen, keep_weights=keep_weights)
    finally:
        _under_way.pop(folder, None)


def retire_given_up(store: Store, check: Callable[[], None]) -> None:
    """After the first commit of a run that has started anew. What is pinned, or is being read, stays."""
    if folders := Run(store).given_up():
        seen = marks.Marks(store)
        spared = leases.spared(seen.leases, folders, is_full=False)
        for folder in folders:
            if folder not in spared and not seen.has(folder, marks.PIN):
                check()
                retire(store, folder, seen, keep_weights=False)


def _retire(store: Store, folder: Folder, seen: marks.Marks, *, keep_weights: bool) -> str | None:
    stored = Stored(store, folder)
    if isinstance(record := _thinned_or_why_not(stored) if keep_weights else None, str):
        return record
    # Said before looking for leases, as a reader takes its lease before it looks for this. One must see the other.
    with suppress(StorageError):  # A full disk needs the deletion most.
        store.create(folder.going_key, sealed.seal(sealed.Sealed(**sealed.current())))
    looked, now = time.monotonic(), marks.Marks(store)
    if time.monotonic() - looked > ABANDONED_AFTER_SECONDS / 2:  # A reader may have stopped waiting for the outcome.
        now = marks.Marks(store)
    if why := _objection(folder, seen, now):
        store.delete(folder.going_key)
        return why
    if record:
        return _thin(stored, record)
    try:
        delete_checkpoint(store, folder)
    except (NotFoundError, CorruptError):  # Another was quicker, or its files are not known.
        store.delete(folder.going_key)
        store.remove_folder(folder.name)
        raise
    for kind in marks.scores_among(now.kinds.get(folder, ())):
        marks.remove(store, folder, kind)
    return None


def obstacle_to_thinning(stored: Stored) -> str | None:
    return found if isinstance(found := _thinned_or_why_not(stored), str) else None


def _thinned_or_why_not(stored: Stored) -> Record | str:
    try:
        return thinned_record(stored)
    except (MismatchError, CorruptError) as error:
        return f"{NOT_THINNED}, since {error}"


def _thin(stored: Stored, record: Record) -> str | None:
    why = None
    try:
        thin(stored, record)
    except StorageError as error:
        if stored.is_thinned():
            raise
        # A filesystem without rename fails here each time, which must not keep the others from being deleted.
        log.warning("Step %d stays whole for now, since its record could not be replaced: %s", record.step, error)
        why = "its record could not be replaced"
    stored.store.delete(stored.place.going_key)
    return why


def _objection(folder: Folder, seen: marks.Marks, now: marks.Marks) -> str | None:
    if now.has(folder, marks.PIN):
        return "pinned"
    if marks.scores_among(now.kinds.get(folder, set()) - seen.kinds.get(folder, set())):
        return "scored meanwhile"
    known = {lease.reader for lease in seen.leases}
    newcomers = [lease for lease in now.leases if lease.reader not in known]
    return (leases.spared(newcomers, [folder]) | leases.spared(now.leases, [])).get(folder)
