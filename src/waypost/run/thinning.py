"""Reducing a checkpoint to its models: its record is replaced by a shorter one, and then the other shards go."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from waypost.errors import CorruptError, MismatchError, NotFoundError
from waypost.format import sealed
from waypost.format.record import DEFAULT_PART, THINNED, Entry, Record, TensorEntry, ValueEntry, VariedEntry
from waypost.run.commit import Intent, delete_own, replace_record
from waypost.run.models import model_keys
from waypost.run.names import Folder
from waypost.run.stored import RecordReader, Stored
from waypost.storage.base import Replacing, Store


def thinned_record(stored: Stored) -> Record:
    """Raises `MismatchError` for a checkpoint that cannot be thinned."""
    if not isinstance(stored.store, Replacing):
        raise MismatchError("its store has no replace(), with which to swap the record in one step")
    reader = RecordReader(stored)
    record, entries = reader.record, {key: reader.entries[key] for key in model_keys(reader)}
    if not entries:
        raise MismatchError("none of its items is a model")
    parts = {part for entry in entries.values() for part in _parts_of(entry)}
    files = [file for file in record.files if file.part in parts]
    return msgspec.structs.replace(
        record,
        requires=sorted({*record.requires, THINNED}),
        entries=entries,
        per_rank={key: holders for key, holders in record.per_rank.items() if key in entries},
        files=files,
        size_bytes=sum(file.size for file in files),
    )


def _parts_of(entry: Entry) -> Iterator[str]:
    for each in [copy.entry for copy in entry.copies] if isinstance(entry, VariedEntry) else [entry]:
        if isinstance(each, TensorEntry):
            yield each.part
        elif isinstance(each, ValueEntry) and not each.json:
            yield DEFAULT_PART


def thin(stored: Stored, record: Record) -> None:
    """Put `record`, from `thinned_record`, in place. The folder must be marked as going until this has returned."""
    store, folder = stored.store, stored.place
    assert isinstance(store, Replacing)
    dropped = [stored.place_of(file)[1] for file in stored.record().files if file not in record.files]
    # Record first: dying halfway then leaves stray shards, not a checkpoint with holes.
    replace_record(store, folder, record)
    delete_own(store, folder, dropped)


def finish_thinning(store: Store, folder: Folder) -> None:
    """For a thinned checkpoint: delete the shards that a job which was killed has left."""
    stored = Stored(store, folder)
    if not stored.is_going():
        return
    with suppress(NotFoundError, CorruptError):
        kept = {stored.place_of(file)[1] for file in stored.record().files}
        named = sealed.read(store, folder.intent_key, Intent).files
        delete_own(store, folder, [key for key in named if key.endswith(".safetensors") and key not in kept])
    store.delete(folder.going_key)
