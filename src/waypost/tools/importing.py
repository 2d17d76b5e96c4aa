"""Bringing a foreign checkpoint into a run."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from waypost.errors import AlreadyExistsError, CheckpointError, MismatchError
from waypost.format.record import File, Record, TensorEntry
from waypost.format.shard_writer import Content, write_shard
from waypost.loading.contents import size_of
from waypost.run.commit import Announcement, announce, delete_remains, new_record, seal_record
from waypost.run.line import Run
from waypost.run.names import Folder, shard_name
from waypost.run.stored import Stored
from waypost.run.writer import RunWriter
from waypost.storage.base import Store
from waypost.storage.locations import Location, StorageOptions, open_store
from waypost.tools.progress import Meter, Progress
from waypost.tools.targets import options_for_dest

if TYPE_CHECKING:
    from waypost.convert.arranging import Arrangement
    from waypost.convert.foreign import ForeignState


class Imported(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    """Of the new checkpoint."""
    step: int
    source: str
    format: str
    items: list[str]
    size_bytes: int
    notes: list[str]


def import_checkpoint(
    source: Location,
    run: Location,
    *,
    step: int | None = None,
    only: str | Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    strip_prefix: str | None = None,
    storage_options: StorageOptions | None = None,
    dest_storage_options: StorageOptions | None = None,
    progress: Progress | None = None,
) -> Imported:
    """Save a checkpoint of DCP, Megatron-LM, llmq, Hugging Face or `torch.save` into `run`, a slice at a time.

    `step` defaults to what the source says, or 0, and must be higher than any that the run has. `rename`
    makes the part at each key an item of the name given; `only` then chooses items. `strip_prefix` takes a
    wrapper's prefix, such as "module.", off the names of weights. Pickles run no code.
    """
    from waypost.convert import arranging
    from waypost.convert.detection import read_foreign
    from waypost.run.names import check_step

    store = open_store(run, options_for_dest(source, run, storage_options, dest_storage_options))
    if re.search(r"@[0-9]+$", store.url) and not Run(store).folders:
        raise ValueError(f"{store.url} names a step. Give only the run, and the step with --step.")
    found = read_foreign(source, storage_options)
    step = check_step((found.step or 0) if step is None else step)
    items = arranging.renamed(found.items, rename or {}, found.url)
    if names := [only] if isinstance(only, str) else list(only):
        items = {name.rpartition("/")[2]: arranging.take(items, name, found.url) for name in names}
    if strip_prefix:
        items = arranging.without_prefix(items, strip_prefix)
    if not items or items == {"model": {}}:
        raise MismatchError(f"{found.url} is empty, so there is nothing to import.")
    newest = next(Run(store).line(), None)
    if newest and newest.folder and newest.folder.step >= step:
        raise AlreadyExistsError(
            f"{store.url} is already at step {newest.folder.step}, so nothing was imported as step {step}. "
            "Import into a new run, or give a higher --step."
        )
    arrangement = arranging.Arrangement(items)
    record = _save(store, step, found, arrangement, Meter(progress))
    return Imported(
        url=Stored(store, Folder(step, record.attempt)).url,
        step=step,
        source=found.url,
        format=found.format,
        items=list(items),
        size_bytes=record.size_bytes,
        notes=found.notes + arrangement.notes,
    )


def _save(store: Store, step: int, found: ForeignState, arrangement: Arrangement, meter: Meter) -> Record:
    from waypost.format.config import to_yaml
    from waypost.loading.slabs import TensorStream
    from waypost.run.reader import Found
    from waypost.state.markers import epoch_of

    started, config = time.monotonic(), None if found.config is None else to_yaml(found.config)
    parts: dict[str, dict[str, TensorEntry]] = {}
    for key, entry in arrangement.entries.items():
        if isinstance(entry, TensorEntry) and all(entry.shape):
            parts.setdefault(entry.part, {})[key] = entry
            meter.total += size_of(entry)
    source = arrangement.reader(found.url, threads=store.hints.parallel)
    writer = RunWriter(store, append=True)
    attempt = writer.begin(step)
    writer.check()
    folder = Folder(step, attempt.attempt)

    def write(part: str, entries: dict[str, TensorEntry]) -> File:
        name = shard_name(part, 0, 1)
        contents = [Content(key, entry.dtype, entry.shape, size_of(entry)) for key, entry in entries.items()]
        stream = TensorStream(source, [(Found(key, entry, 0), None) for key, entry in entries.items()])
        return File(
            name, part, 0, *write_shard(store, f"{folder.name}/{name}", contents, meter.counting(stream.rest()))
        )

    try:
        keys = [f"{folder.name}/{shard_name(part, 0, 1)}" for part in parts]
        announce(store, Announcement(folder, attempt.token, keys, config))
        files = [write(part, entries) for part, entries in parts.items()]
        for member in found.sums:
            member.check()
    except BaseException:
        with suppress(CheckpointError):
            delete_remains(store, folder)
        raise
    record = new_record(
        attempt,
        step,
        files,
        config,
        epoch=epoch_of(found.items),
        world_size=1,
        metrics={},
        write_seconds=round(time.monotonic() - started, 6),
        layouts=[],
        per_rank={},
        entries=arrangement.entries,
    )
    writer.commit(folder, seal_record(record))
    return record
