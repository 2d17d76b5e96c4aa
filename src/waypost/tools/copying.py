"""Copying checkpoints from one run to another, byte for byte."""

from __future__ import annotations

import re
from contextlib import closing, suppress
from typing import Literal

import msgspec

from waypost.errors import AlreadyExistsError, CorruptError, NotFoundError, StorageError
from waypost.format import sealed
from waypost.format.record import File
from waypost.journal import files as journal
from waypost.parallel import each, read_ahead
from waypost.run import marks
from waypost.run.commit import Announcement, announce, commit, create, delete_remains
from waypost.run.damage import check_shards, find_faults
from waypost.run.line import Run, read_attempt
from waypost.run.names import Folder, attempt_key
from waypost.run.steps import AT_STEP
from waypost.run.stored import Stored
from waypost.storage.base import Store
from waypost.storage.locations import Location, StorageOptions, open_store, split_location
from waypost.tools.progress import Meter, Progress
from waypost.tools.targets import Target, Where, held_all, options_for_dest, resolve

_FILES_AT_ONCE = 4


class Copied(msgspec.Struct, frozen=True, kw_only=True):
    step: int
    source: str
    url: str
    outcome: Literal["copied", "present", "damaged"]
    """Copied now, there already, or damaged in the source."""
    bytes_written: int = 0
    problem: str | None = None


def copy(
    source: Where,
    dest: Location,
    *,
    storage_options: StorageOptions | None = None,
    dest_storage_options: StorageOptions | None = None,
    progress: Progress | None = None,
) -> list[Copied]:
    """Copy a checkpoint, or a run's line and journal, with pins, scores and rules, into a new run or an earlier copy.

    Each file is read back and verified before the record is written, so a copy that is cut short shows
    only whole checkpoints. Running it again copies what is still lacking.

    A live job spares the checkpoints until they are copied. Where the source cannot be written, it may delete
    some first. The others are then copied, and this raises `NotFoundError`.
    """
    target = resolve(source, storage_options)
    store = open_store(dest, options_for_dest(source, dest, storage_options, dest_storage_options))
    _check_dest(target, Run(store))
    with held_all(target) as (target, checkpoints):
        results = _copy(target, checkpoints, store, progress)
    if target.run and not target.chosen:
        journal.copy(target.run.store, store)
    if missed := sorted({each.place.step for each in checkpoints} - {each.step for each in results}):
        raise NotFoundError(
            f"The copy is incomplete. It lacks step {', '.join(map(str, missed))}, which retention took from "
            f"{target.url} meanwhile. Copy again, with the right to write to the source: its job then spares them."
        )
    return results


def _copy(target: Target, checkpoints: list[Stored], store: Store, progress: Progress | None) -> list[Copied]:
    """Those that retention takes from the source meanwhile have no result."""
    marked = marks.Marks(target.run.store) if target.run else None
    pins = marked.kinds if marked else {}
    meter = Meter(progress)
    for stored in checkpoints if progress else ():
        with suppress(CorruptError, NotFoundError):
            meter.total += stored.summary().size_bytes
    # Claims first, as in a save: until its checkpoints arrive, the copy must not pass for a run that never had any.
    _copy_claims(target, store)
    # Ahead of the checkpoints, so that a prune of an unfinished copy knows its best too.
    for key in marked.rules if marked else ():
        create(store, key, sealed.fetch(checkpoints[0].run, key), is_copy=True)
    results = []
    for stored in checkpoints:
        folder = stored.place
        result = Copied(step=folder.step, source=stored.url, url=Stored(store, folder).url, outcome="present")
        try:
            if (written := _copy_checkpoint(stored, Stored(store, folder), meter)) is not None:
                result = msgspec.structs.replace(result, outcome="copied", bytes_written=written)
            if marks.PIN in pins.get(folder, ()):
                marks.put(store, folder, marks.PIN)
            for key in map(folder.mark_key, marks.scores_among(pins.get(folder, ()))):
                create(store, key, sealed.fetch(stored.run, key), is_copy=True)
        except (CorruptError, NotFoundError) as error:
            if not Stored(store, folder).exists():
                delete_remains(store, folder)
            if stored.has_changed():
                continue
            result = msgspec.structs.replace(result, outcome="damaged", problem=str(error))
        results.append(result)
    return results


def _tokens(run: Run) -> dict[int, str]:
    """The token of each attempt, from its claim or from one of its records."""
    claims = each(lambda number: read_attempt(run.store, number), run.claimed, threads=run.store.hints.parallel)
    tokens = {claim.attempt: claim.token for claim in claims if claim}
    for folder in run.folders:
        if folder.attempt not in tokens:
            with suppress(CorruptError, NotFoundError):
                tokens[folder.attempt] = Stored(run.store, folder).summary().token
    return tokens


def _check_dest(target: Target, dest: Run) -> None:
    url = dest.store.url
    if dest.is_lone_checkpoint or Folder.parse(split_location(url)[1]):
        raise ValueError(f"{url} is the name of one checkpoint. Copy into a run, which is the folder above it.")
    if re.search(f"{AT_STEP}$", url) and not dest.folders:
        raise ValueError(f"{url} names a step, but a copy keeps its own. Give only the run.")
    if target.run and target.run.store.url == url:
        raise ValueError(f"{url} is the source itself. Give another location to copy to.")
    if not (theirs := _tokens(dest)):
        return
    ours = _tokens(target.run) if target.run else {}
    if target.chosen:
        summary = target.chosen.summary()
        ours[summary.attempt] = summary.token
    if strange := [number for number, token in theirs.items() if ours.get(number) != token]:
        raise AlreadyExistsError(
            f"{url} has a history of its own: its attempt {min(strange)} is not one of {target.url}. "
            "Nothing was copied, since the one would bury the other. Copy to a new location."
        )


def _copy_claims(target: Target, dest: Store) -> None:
    if (run := target.run) is None:
        return
    last = target.chosen.place.attempt if target.chosen else run.next_attempt
    for number in run.claimed:
        if number <= last and read_attempt(dest, number) is None and read_attempt(run.store, number):
            create(dest, attempt_key(number), sealed.fetch(run.store, attempt_key(number)), is_copy=True)


def _copy_checkpoint(source: Stored, dest: Stored, meter: Meter) -> int | None:
    """The bytes written; None if it was there already."""
    data, store, folder = source.fetch(), dest.store, dest.folder
    record = source.record(data)
    assert folder is not None
    with suppress(NotFoundError):
        if dest.fetch() != data:
            with suppress(CorruptError):
                if (theirs := dest.summary()).token == record.token and (theirs.is_thinned or record.is_thinned):
                    meter.add(record.size_bytes)
                    return None  # Each run is thinned by its own policy.
                raise AlreadyExistsError(f"{dest.url} is another checkpoint than {source.url}. Copy to a new location.")
        elif not _is_marked(store, folder) and not find_faults(dest, quick=True):
            commit(store, folder, data, is_copy=True)  # A copy that was killed may not have synced it.
            meter.add(record.size_bytes)
            return None
    keys = [dest.place_of(file)[1] for file in record.files]
    if stray := next((key for key in keys if not folder.owns(key)), None):
        raise CorruptError.of_file(source.record_url, f"is malformed: {stray} is not a file of this checkpoint")
    dest.record(data)  # Its shards are checked against this, before it is stored.
    announce(store, Announcement(folder, record.token, keys, source.config(record), record.requires), is_copy=True)
    threads = min(_FILES_AT_ONCE, max(store.hints.parallel, source.store.hints.parallel))
    written = each(lambda file: _copy_shard(source, dest, file, meter), record.files, threads=threads)
    commit(store, folder, data, is_copy=True)
    marks.remove(store, folder, marks.DAMAGED)
    if faults := find_faults(dest, quick=True):
        store.delete(folder.record_key)
        raise StorageError(f"{faults[0]} Another program changed it. Copy again.", is_outage=False)
    return sum(written)


def _is_marked(store: Store, folder: Folder) -> bool:
    return marks.DAMAGED in marks.read_all(store).get(folder, ())


def _copy_shard(source: Stored, dest: Stored, file: File, meter: Meter) -> int:
    if not check_shards(dest, [file])[0]:
        meter.add(file.size)
        return 0
    store, key = dest.place_of(file)
    with closing(read_ahead(source.shard(file).chunks())) as chunks:
        store.write(key, meter.counting(chunks), file.size)
    if fault := check_shards(dest, [file])[0]:
        raise StorageError(
            f"{fault} The source is whole, and this copy was not committed. Check the destination.", is_outage=False
        )
    return file.size
