"""Bringing a foreign checkpoint into a run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import msgspec

from waypost.errors import MismatchError
from waypost.run.names import Folder, check_step
from waypost.run.stored import Stored
from waypost.storage.locations import Location, StorageOptions
from waypost.tools.progress import Meter, Progress
from waypost.tools.targets import options_for_dest
from waypost.tools.writing import open_run, refuse_earlier_step, write_state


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
    wrapper's prefix off the names of weights. Without it, those of DDP, `torch.compile` and activation checkpointing
    go where that is unambiguous, and "" keeps them. Pickles run no code.
    """
    from waypost.convert import arranging, wrappers
    from waypost.convert.detection import read_foreign
    from waypost.format.config import to_yaml
    from waypost.state.markers import epoch_of

    store = open_run(run, options_for_dest(source, run, storage_options, dest_storage_options))
    found = read_foreign(source, storage_options)
    step = check_step((found.step or 0) if step is None else step)
    items = arranging.renamed(found.items, rename or {}, found.url)
    if names := [only] if isinstance(only, str) else list(only):
        items = {name.rpartition("/")[2]: arranging.take(items, name, found.url) for name in names}
    if strip_prefix:
        items = wrappers.without_prefix(items, strip_prefix)
    elif strip_prefix is None:
        items = wrappers.without_wrappers(items, found.notes)
    if not items or items == {"model": {}}:
        raise MismatchError(f"{found.url} is empty, so there is nothing to import.")
    refuse_earlier_step(store, step, "imported", "Import")
    arrangement = arranging.Arrangement(items)
    if described := found.folder and found.folder.describe(items):
        arrangement.beside(*described)

    def check() -> None:
        for member in found.sums:
            member.check()

    reader = arrangement.reader(found.url, threads=store.hints.parallel)
    config = None if found.config is None else to_yaml(found.config)
    record = write_state(
        store,
        step,
        reader,
        Meter(progress),
        config=config,
        epoch=epoch_of(found.items),
        features=arrangement.features,
        check=check,
    )
    return Imported(
        url=Stored(store, Folder(step, record.attempt)).url,
        step=step,
        source=found.url,
        format=found.format,
        items=list(items),
        size_bytes=record.size_bytes,
        notes=found.notes + arrangement.notes,
    )
