"""Verifying checkpoints and sealed folders."""

from __future__ import annotations

import os
from contextlib import suppress

import msgspec

from waypost.errors import CorruptError, NotFoundError, StorageError
from waypost.loading.checkpoint import Checkpoint
from waypost.run import marks
from waypost.run.damage import Fault, find_faults
from waypost.run.names import SEAL_NAME
from waypost.run.stored import Stored
from waypost.storage.base import Store
from waypost.storage.locations import StorageOptions, open_store, split_location
from waypost.tools import integrity
from waypost.tools.progress import Meter, Progress
from waypost.tools.targets import Target, Where, held_all, resolve


class Verified(msgspec.Struct, frozen=True, kw_only=True):
    """One checkpoint or sealed folder. It is whole if it has no faults."""

    url: str
    bytes_read: int
    faults: list[Fault]


def verify(
    where: Where,
    *,
    quick: bool = False,
    storage_options: StorageOptions | None = None,
    progress: Progress | None = None,
) -> list[Verified]:
    """Read every byte of a checkpoint, of a run's line, or of a folder that has an `integrity.json`.

    Damage is returned, not raised. `quick` checks records, sizes and headers only. In a run that can be
    written, a damaged checkpoint is marked, so that retention stops counting it; a full pass clears the mark.
    """
    meter, results = Meter(progress), []
    if sealed := _sealed_folder(where, storage_options):
        with integrity.held_folder(sealed, storage_options):
            faults = integrity.check(sealed, meter, quick=quick)
        results.append(Verified(url=sealed.url, bytes_read=meter.done, faults=faults))
    try:
        target = resolve(where, storage_options)
    except NotFoundError:
        if sealed:
            return results
        raise
    with held_all(target) as (target, checkpoints):
        meter.total += sum(map(_size_of, checkpoints)) if progress and not quick else 0
        for stored in checkpoints:
            before = meter.done
            try:
                faults = find_faults(stored, quick=quick, on_read=meter.add)
            except NotFoundError:
                # A job that could not be asked to spare it has pruned it. Only the newest needed a verdict.
                if stored is checkpoints[-1] and not any(each.faults for each in results):
                    raise
                continue
            note_verdict(target, stored, faults, quick=quick)
            results.append(Verified(url=stored.url, bytes_read=meter.done - before, faults=faults))
    return results


def _sealed_folder(where: Where, options: StorageOptions | None) -> Store | None:
    if isinstance(where, Checkpoint):
        return None
    folder, name = split_location(where)
    if not name and "@" in folder:  # BUCKET@STEP
        return None
    store = open_store(where, options)
    return store if not os.path.isfile(store.url) and SEAL_NAME in store.list("").files else None


def _size_of(stored: Stored) -> int:
    with suppress(CorruptError, NotFoundError):
        return stored.summary().size_bytes
    return 0


def note_verdict(target: Target, stored: Stored, faults: list[Fault], *, quick: bool) -> None:
    # A folder that merely holds a downloaded checkpoint is the user's, and gets no files of ours.
    if target.run is None or stored.folder is None or (target.chosen and not target.run.claimed):
        return
    with suppress(StorageError):  # Whoever may only read a run may still verify it.
        if faults:
            marks.put(stored.run, stored.folder, marks.DAMAGED)
        elif not quick and marks.DAMAGED in marks.read_all(stored.run).get(stored.folder, ()):
            marks.remove(stored.run, stored.folder, marks.DAMAGED)
