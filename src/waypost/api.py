"""`save` and `load`: one checkpoint, and no object to keep."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, MutableMapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from waypost.cluster.groups import Ranks
from waypost.convert.pretrained import PretrainedSource, names_a_file
from waypost.errors import NotFoundError
from waypost.events import EventStream, LoadReport
from waypost.loading.checkpoint import Checkpoint, stored_of
from waypost.loading.load import LoadOptions, load_into
from waypost.loading.sources import RunSource, Source
from waypost.options import RunOptions, settled
from waypost.run.names import check_step
from waypost.run.stored import Stored
from waypost.run.writer import RunWriter
from waypost.saving.coordinator import PlanCache
from waypost.saving.destination import RunLocation
from waypost.saving.pending import await_writes
from waypost.saving.save import Saver
from waypost.saving.snapshot import SaveDetails
from waypost.state.findings import Globs
from waypost.state.markers import check_state
from waypost.storage.base import Store
from waypost.storage.locations import Location, StorageOptions, open_store

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_plans = PlanCache()
"""For `save`, which has no object of the caller's to keep them on."""


def save(
    location: Location,
    state: Mapping[str, Any],
    *,
    step: int = 0,
    metrics: Mapping[str, Any] | None = None,
    prefix_strategy: Callable[[int], str] | None = None,
    storage_options: StorageOptions | None = None,
    group: ProcessGroup | None = None,
    timeout: str | timedelta = "10m",
) -> Checkpoint:
    """Save `state` into the run at `location`, and return once the checkpoint is durable.

    Call on every rank of `group`. `step` must be higher than any that the run has. Tensors are written
    from where they lie, with no staging copy. The global RNGs are left out; a `Checkpointer` saves them.
    """
    ranks, step = Ranks(group, timeout), check_step(step)
    options = settled(RunOptions(client="function", location=location, storage_options=storage_options))
    store = open_store(options.location or location, storage_options)
    await_writes(store.url)
    saver = Saver(ranks, EventStream(store.url, lambda: ranks.rank), _plans)
    destination = RunLocation(RunWriter(store, append=True), prefix_strategy)
    return saver.save(state, step, destination, lambda: metrics, SaveDetails()).wait()


def load(
    location_or_checkpoint: Location | Checkpoint,
    state: MutableMapping[str, Any],
    *,
    step: int | None = None,
    allow_missing: str | Iterable[str] = (),
    allow_extra: str | Iterable[str] = (),
    cast: bool = False,
    storage_options: StorageOptions | None = None,
    group: ProcessGroup | None = None,
    timeout: str | timedelta = "10m",
) -> LoadReport:
    """Load the items of `state` in place, from a checkpoint, or from the newest one of a run that is whole.

    Call on every rank of `group`, whatever their number and layout were at the save. Stored items that
    `state` does not have are not read. `allow_missing` and `allow_extra` are key globs for what may be
    wanted but not stored, and stored but not wanted. `cast` converts tensors to their live dtypes.

    A Hugging Face folder or a safetensors file is loaded into each model of `state`, as step 0.
    """
    ranks = Ranks(group, timeout)
    check_state(state, to_load=True)
    options = LoadOptions(
        allow_missing=Globs(allow_missing, name="allow_missing"),
        allow_extra=Globs(allow_extra, name="allow_extra"),
        cast=cast,
    )
    step = None if step is None else check_step(step)
    return load_from(location_or_checkpoint, state, options, ranks, storage_options, step=step)


def load_from(
    where: Location | Checkpoint,
    state: MutableMapping[str, Any],
    options: LoadOptions,
    ranks: Ranks,
    storage_options: StorageOptions | None,
    *,
    step: int | None = None,
) -> LoadReport:
    """From whatever `where` turns out to be: a checkpoint, a run, or another program's weights."""
    place: Stored | Store
    if isinstance(where, Checkpoint):
        place = stored_of(where)
        sources: list[Source] = [RunSource(place, storage_options, step=step)]
    else:
        place = open_store(where, storage_options)
        sources = [RunSource(place, storage_options, step=step)]
        sources.insert(0 if names_a_file(where) else 1, PretrainedSource(place, where, storage_options, state, step))
    await_writes(url := place.store.url if isinstance(place, Stored) else place.url)
    events, missing = EventStream(url, lambda: ranks.rank), None
    for source in sources:
        try:
            if report := load_into(state, source, options, ranks, events):
                return report
        except NotFoundError as error:  # Every rank has the same error, so all go on together.
            if not isinstance(source, RunSource):
                raise
            missing = error
    assert missing is not None
    raise missing
