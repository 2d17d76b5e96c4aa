"""`save` and `load`: one checkpoint, and no object to keep."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, MutableMapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from waypost.cluster.groups import check_group
from waypost.convert.pretrained import load_pretrained, names_a_file
from waypost.drilled import stand_in
from waypost.errors import NotFoundError
from waypost.events import LoadReport
from waypost.loading.checkpoint import Checkpoint, stored_of
from waypost.loading.load import LoadOptions, load_into
from waypost.run.names import check_step
from waypost.run.writer import RunWriter
from waypost.saving.destination import RunLocation
from waypost.saving.pending import await_writes
from waypost.saving.save import SaveDetails, Saver
from waypost.state.findings import Globs
from waypost.state.markers import check_state
from waypost.storage.locations import Location, StorageOptions, open_store
from waypost.storage.prefixes import check_prefix_strategy
from waypost.units import to_seconds

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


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
    check_group(group)
    check_prefix_strategy(prefix_strategy)
    if drill := stand_in():
        location = drill.side_run(location, storage_options)
    store = open_store(location, storage_options)
    writer = RunWriter(store, append=True)
    saver = Saver(writer, staging=None, group=group, timeout_s=to_seconds(timeout, name="timeout"))
    await_writes(store.url)
    details = SaveDetails(metrics=lambda: metrics)
    return saver.start(state, check_step(step), details, RunLocation(writer, prefix_strategy)).wait()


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
    check_group(group)
    check_state(state, to_load=True)
    options = LoadOptions(
        allow_missing=Globs(allow_missing, name="allow_missing"),
        allow_extra=Globs(allow_extra, name="allow_extra"),
        group=group,
        timeout_s=to_seconds(timeout, name="timeout"),
        storage_options=storage_options,
        cast=cast,
    )
    return load_from(location_or_checkpoint, state, None if step is None else check_step(step), options)


def load_from(
    source: Location | Checkpoint, state: MutableMapping[str, Any], step: int | None, options: LoadOptions
) -> LoadReport:
    if isinstance(source, Checkpoint):
        report = load_into(state, stored_of(source), step, options).report
    else:
        report = _load_location(state, source, step, options)
    assert report is not None
    return report


def _load_location(
    state: MutableMapping[str, Any], location: Location, step: int | None, options: LoadOptions
) -> LoadReport | None:
    store = open_store(location, options.storage_options)
    is_file = names_a_file(location)
    if is_file and (report := load_pretrained(state, location, step, options)):
        return report
    try:
        return load_into(state, store, step, options).report
    except NotFoundError as error:  # Every rank has the same error, so all go on together.
        missing = error
    if not is_file and (report := load_pretrained(state, location, step, options)):
        return report
    raise missing
