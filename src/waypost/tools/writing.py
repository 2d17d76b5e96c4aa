"""Committing what a reader offers as a new checkpoint, a slice at a time."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress

from waypost.errors import AlreadyExistsError, CheckpointError
from waypost.format.record import File, Record, TensorEntry
from waypost.format.shard_writer import Content, write_shard
from waypost.loading.contents import size_of
from waypost.parallel import read_ahead
from waypost.run.commit import Announcement, announce, delete_remains, new_record, seal_record
from waypost.run.line import Run
from waypost.run.names import Folder, shard_name
from waypost.run.reader import Found, StateReader
from waypost.run.steps import AT_STEP
from waypost.run.writer import RunWriter
from waypost.storage.base import Store
from waypost.storage.locations import Location, StorageOptions, open_store
from waypost.tools.progress import Meter


def open_run(run: Location, options: StorageOptions | None) -> Store:
    store = open_store(run, options)
    if re.search(f"{AT_STEP}$", store.url) and not Run(store).folders:
        raise ValueError(f"{store.url} names a step. Give only the run, and the step with --step.")
    return store


def refuse_earlier_step(store: Store, step: int, done: str, verb: str) -> None:
    newest = next(Run(store).line(), None)
    if newest and newest.folder and newest.folder.step >= step:
        raise AlreadyExistsError(
            f"{store.url} is already at step {newest.folder.step}, so nothing was {done} as step {step}. "
            f"{verb} into a new run, or give a higher --step."
        )


def write_state(
    store: Store,
    step: int,
    source: StateReader,
    meter: Meter,
    *,
    config: bytes | None,
    epoch: int | None,
    features: Iterable[str] = (),
    check: Callable[[], None] = lambda: None,
) -> Record:
    """`source` has its values inline, and its tensors whole on rank 0. `check` can still refuse it, once it is read."""
    from waypost.loading.slabs import TensorStream

    started = time.monotonic()
    parts: dict[str, dict[str, TensorEntry]] = {}
    for key, entry in source.entries.items():
        if isinstance(entry, TensorEntry) and all(entry.shape):
            parts.setdefault(entry.part, {})[key] = entry
            meter.total += size_of(entry)
    writer = RunWriter(store, append=True)
    attempt = writer.begin(step)
    writer.check()
    folder = Folder(step, attempt.attempt)

    def write(part: str, entries: dict[str, TensorEntry]) -> File:
        name = shard_name(part, 0, 1)
        contents = [Content(key, entry.dtype, entry.shape, size_of(entry)) for key, entry in entries.items()]
        stream = TensorStream(source, [(Found(key, entry, 0), None) for key, entry in entries.items()])
        with closing(read_ahead(stream.rest())) as chunks:
            return File(name, part, 0, *write_shard(store, f"{folder.name}/{name}", contents, meter.counting(chunks)))

    try:
        keys = [f"{folder.name}/{shard_name(part, 0, 1)}" for part in parts]
        announce(store, Announcement(folder, attempt.token, keys, config, list(features)))
        files = [write(part, entries) for part, entries in parts.items()]
        check()
    except BaseException:
        with suppress(CheckpointError):
            delete_remains(store, folder)
        raise
    record = new_record(
        attempt,
        step,
        files,
        config,
        features,
        epoch=epoch,
        world_size=1,
        metrics={},
        write_seconds=round(time.monotonic() - started, 6),
        layouts=[],
        per_rank={},
        entries=dict(source.entries),
    )
    writer.commit(folder, seal_record(record))
    return record
