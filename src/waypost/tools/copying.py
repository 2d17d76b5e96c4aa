"""Copying checkpoints from one run to another, byte for byte."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Literal

import msgspec

from waypost.errors import AlreadyExistsError, CorruptError, NotFoundError, StorageError
from waypost.format import sealed
from waypost.format.record import CONFIG_NAME, Record
from waypost.parallel import each
from waypost.run import marks
from waypost.run.commit import Intent, delete_remains
from waypost.run.line import Run, read_attempt
from waypost.run.names import Folder, attempt_key
from waypost.run.stored import Stored
from waypost.storage.base import Store
from waypost.storage.locations import Location, StorageOptions, open_store, split_location
from waypost.tools.progress import Meter, Progress
from waypost.tools.shards import Shard, check_checkpoint, check_shards, shards_of
from waypost.tools.targets import Target, Where, folder_of, key_in, options_for_dest, resolve

_FILES_AT_ONCE = 4


class Copied(msgspec.Struct, frozen=True, kw_only=True):
    step: int
    source: str
    url: str
    outcome: Literal["copied", "present", "deleted", "damaged"]
    """Copied now, there already, deleted from the source meanwhile, or damaged in the source."""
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
    """Copy a checkpoint, or a run's line, with its pins into the run `dest`: a new one, or an earlier copy.

    Each file is read back and verified before the record is written, so a copy that is cut short shows
    only whole checkpoints. Running it again copies what is still lacking.
    """
    target = resolve(source, storage_options)
    store = open_store(dest, options_for_dest(source, dest, storage_options, dest_storage_options))
    checkpoints = target.checkpoints()
    _check_dest(target, Run(store))
    pins = marks.read_all(target.run.store) if target.run else {}
    meter = Meter(progress)
    for stored in checkpoints if progress else ():
        with suppress(CorruptError, NotFoundError):
            meter.total += stored.summary().size_bytes
    # Claims first, as in a save: until its checkpoints arrive, the copy must not pass for a run that never had any.
    _copy_claims(target, store)
    results = []
    for stored in checkpoints:
        folder = folder_of(stored)
        result = Copied(step=folder.step, source=stored.url, url=Stored(store, folder).url, outcome="present")
        try:
            if (written := _copy_checkpoint(stored, Stored(store, folder), meter)) is not None:
                result = msgspec.structs.replace(result, outcome="copied", bytes_written=written)
            if marks.PIN in pins.get(folder, ()):
                marks.put(store, folder, marks.PIN)
        except (CorruptError, NotFoundError) as error:
            if not Stored(store, folder).exists():
                delete_remains(store, folder)
            if stored.exists():
                result = msgspec.structs.replace(result, outcome="damaged", problem=str(error))
            elif target.chosen:
                raise stored.explain(CorruptError()) from None
            else:
                result = msgspec.structs.replace(result, outcome="deleted")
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
    if "@" in url and url.rpartition("@")[2].isdecimal() and not dest.folders:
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
    last = folder_of(target.chosen).attempt if target.chosen else run.next_attempt
    for number in run.claimed:
        if number <= last and read_attempt(dest, number) is None and read_attempt(run.store, number):
            _put(dest, attempt_key(number), sealed.fetch(run.store, attempt_key(number)))


def _put(store: Store, key: str, data: bytes) -> None:
    """Write a small file of ours, over what a killed copy may have left of it, and read it back."""
    if not store.create(key, data):
        store.write(key, [memoryview(data)], len(data))
    if store.read(key, len(data) + 1) != data:
        raise StorageError(
            f"{store.url}/{key} does not read back as it was written. Check the destination.", is_outage=False
        )


def _copy_checkpoint(source: Stored, dest: Stored, meter: Meter) -> int | None:
    """The bytes written; None if it was there already."""
    data, store, folder = source.fetch(), dest.store, dest.folder
    record = source.record(data)
    assert folder is not None
    with suppress(NotFoundError):
        if dest.fetch() != data:
            with suppress(CorruptError):
                dest.summary()
                raise AlreadyExistsError(f"{dest.url} is another checkpoint than {source.url}. Copy to a new location.")
        elif not _is_marked(store, folder) and not check_checkpoint(dest, meter, quick=True):
            _put(store, folder.record_key, data)  # A copy that was killed may not have synced it.
            meter.add(record.size_bytes)
            return None
    pairs = list(zip(shards_of(source, record), shards_of(dest, record), strict=True))
    if stray := next((shard.key for _, shard in pairs if not folder.owns(shard.key)), None):
        raise CorruptError(f"{source.record_url} is malformed: {stray} is not a file of this checkpoint.")
    config_keys = [key_in(dest, CONFIG_NAME)] if record.config else []
    intent = Intent(**sealed.current(), token=record.token, files=[shard.key for _, shard in pairs] + config_keys)
    _put(store, folder.intent_key, sealed.seal(intent))
    threads = min(_FILES_AT_ONCE, max(store.hints.parallel, source.store.hints.parallel))
    written = each(lambda pair: _copy_shard(*pair, record, meter), pairs, threads=threads)
    if (config := source.config(record)) is not None:
        _put(store, key_in(dest, CONFIG_NAME), config)
    _put(store, folder.record_key, data)
    marks.remove(store, folder, marks.DAMAGED)
    if faults := check_checkpoint(dest, meter, quick=True):
        store.delete(folder.record_key)
        raise StorageError(
            f"{faults[0].file} {faults[0].problem}: another program changed it. Copy again.", is_outage=False
        )
    return sum(written)


def _is_marked(store: Store, folder: Folder) -> bool:
    return marks.DAMAGED in marks.read_all(store).get(folder, ())


def _copy_shard(source: Shard, dest: Shard, record: Record, meter: Meter) -> int:
    def check(shard: Shard, *, quick: bool = False) -> str | None:
        fault = check_shards([shard], record.block_bytes, Meter(None), quick=quick)[0]
        return f"{fault.file} {fault.problem}." if fault else None

    if not check(dest):
        meter.add(source.file.size)
        return 0
    if problem := check(source, quick=True):
        raise CorruptError(problem)
    dest.store.write(dest.key, meter.counting(_chunks(source)), source.file.size)
    if problem := check(dest):
        if at_source := check(source):
            raise CorruptError(at_source)
        raise StorageError(
            f"{problem} The source is whole, and this copy was not committed. Check the destination.", is_outage=False
        )
    return source.file.size


def _chunks(shard: Shard) -> Iterator[memoryview]:
    size, hints = shard.file.size, shard.store.hints
    step, at_once = hints.request_bytes, min(4, hints.parallel) if hints.gap_bytes else 1

    def read(start: int) -> memoryview:
        chunk = memoryview(bytearray(min(step, size - start)))
        if blob.read_into(start, [chunk]) != len(chunk):
            raise CorruptError(f"{shard.url} is damaged: it ends early.")
        return chunk

    with closing(shard.store.open(shard.key)) as blob:
        for first in range(0, size, step * at_once):
            yield from each(read, range(first, min(size, first + step * at_once), step), threads=at_once)
