"""`save` and `load`: one checkpoint, and no object to keep."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, MutableMapping
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from waypost.cluster.groups import Ranks
from waypost.convert.probing import is_foreign
from waypost.event_stream import EventStream
from waypost.events import LoadReport
from waypost.format.config import to_yaml
from waypost.loading.best import split_step
from waypost.loading.checkpoint import Checkpoint, stored_of
from waypost.loading.load import LoadOptions, load_into
from waypost.loading.renaming import Renames
from waypost.loading.sources import EitherSource, RunSource, Source
from waypost.options import RunOptions, settled
from waypost.run.names import check_step
from waypost.run.steps import split_name
from waypost.run.writer import RunWriter, forget_claims
from waypost.saving.coordinator import PlanCache
from waypost.saving.destination import RunLocation
from waypost.saving.payload import SaveDetails, SaveRequest
from waypost.saving.pending import await_writes
from waypost.saving.save import Saver
from waypost.state.accelerate import with_prepared
from waypost.state.findings import Globs
from waypost.state.markers import check_state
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
    config: Any = None,
    prefix_strategy: Callable[[int], str] | None = None,
    storage_options: StorageOptions | None = None,
    group: ProcessGroup | None = None,
    timeout: str | timedelta = "10m",
) -> Checkpoint:
    """Save `state` into the run at `location`, and return once the checkpoint is durable.

    Call on every rank of `group`. `step` must be higher than any that the run has. Tensors are written
    from where they lie, with no staging copy. The global RNGs are left out; a `Checkpointer` saves them.
    `config` is stored beside it, as a `Checkpointer`'s is.
    """
    ranks, step = Ranks(group, timeout), check_step(step)
    details = SaveDetails(config=None if config is None else to_yaml(config))
    options = settled(RunOptions(client="function", location=location, storage_options=storage_options))
    store = open_store(options.location or location, storage_options)
    await_writes(store.url)
    saver = Saver(ranks, EventStream(store.url, lambda: ranks.rank), _plans)
    destination = RunLocation(RunWriter(store, append=True), prefix_strategy)
    return saver.save(SaveRequest(with_prepared(state), step, lambda: metrics, details), destination).wait()


def load(
    location_or_checkpoint: Location | Checkpoint,
    state: MutableMapping[str, Any],
    *,
    step: int | None = None,
    allow_missing: str | Iterable[str] = (),
    allow_extra: str | Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    grow: str | Iterable[str] = (),
    cast: bool = False,
    storage_options: StorageOptions | None = None,
    group: ProcessGroup | None = None,
    timeout: str | timedelta = "10m",
) -> LoadReport:
    """Load the items of `state` in place, from a checkpoint, or from the newest one of a run that is whole.

    Call on every rank of `group`, whatever their number and layout were at the save. Stored items that
    `state` does not have are not read. `allow_missing` and `allow_extra` are key globs for what may be
    wanted but not stored, and stored but not wanted. `cast` converts tensors to their live dtypes.

    `rename` maps stored keys to live ones, as {"model/fc.*": "model/head.*"}; optimizer state follows its parameter.
    A larger live tensor that a glob of `grow` covers takes the stored values in its leading corner and keeps its own
    elsewhere, where its optimizer state is zero.

    It also takes "RUN@STEP", "RUN@best", and whatever `waypost import` takes. If that has one set of weights, each
    model gets them.
    """
    ranks = Ranks(group, timeout)
    check_state(state, to_load=True)
    state = with_prepared(state)
    options = LoadOptions(
        allow_missing=Globs(allow_missing, name="allow_missing"),
        allow_extra=Globs(allow_extra, name="allow_extra"),
        rename=Renames(rename),
        grow=Globs(grow, name="grow"),
        cast=cast,
        caller="load",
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
    source: Source
    if isinstance(where, Checkpoint):
        await_writes(url := stored_of(where).store.url)
        source = RunSource(stored_of(where), storage_options, step=step)
    else:
        location, name = split_name(where, storage_options)
        at = None if name in (None, "best") else int(name or 0)
        if name == "best":  # A live run's best may change while the ranks look.
            at = ranks.from_first("load()", lambda: split_step(where, storage_options)[1], int)
        if None not in (at, step) and at != step:
            raise ValueError(f"{location}@{at} and step={step} name different steps. Give only one of them.")
        await_writes(url := (store := open_store(location, storage_options)).url)
        step = step if at is None else at

        def foreign() -> Source:
            from waypost.convert.source import ForeignSource

            return ForeignSource(location, storage_options, state, step, is_renamed=bool(options.rename))

        source = EitherSource(
            partial(is_foreign, location, storage_options), foreign, RunSource(store, storage_options, step=step)
        )
    report = load_into(state, source, options, ranks, EventStream(url, lambda: ranks.rank))
    assert report is not None
    forget_claims(url)
    return report
