"""The mean of several checkpoints' models, as a new checkpoint."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import msgspec

from waypost.errors import CorruptError, NotFoundError
from waypost.loading.checkpoint import Checkpoint
from waypost.run.names import Folder, check_step
from waypost.run.stored import Stored
from waypost.storage.locations import Location, StorageOptions
from waypost.tools.listing import survey
from waypost.tools.progress import Meter, Progress
from waypost.tools.targets import Where, held_all, held_one, options_for_dest, resolve
from waypost.tools.writing import open_run, refuse_earlier_step, write_state


class Averaged(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    """Of the new checkpoint."""
    step: int
    sources: list[str]
    weights: list[float]
    """The share of each source. They add up to 1."""
    items: list[str]
    size_bytes: int


def average(
    sources: Where | Iterable[Where],
    run: Location,
    *,
    weights: Sequence[float] | None = None,
    last: int | None = None,
    step: int | None = None,
    storage_options: StorageOptions | None = None,
    dest_storage_options: StorageOptions | None = None,
    progress: Progress | None = None,
) -> Averaged:
    """Save the mean of the models of `sources`, or of the `last` checkpoints of one run, into `run`.

    `weights` has a share for each. Sums are made in float32, or in float64 for that dtype, a slice at a time. Integers
    and all else that has no mean are the last source's, and so are the config and, by default, the step.
    """
    from waypost.tools.means import mean_of

    given = [sources] if isinstance(sources, str | os.PathLike | Checkpoint) else list(sources)
    with _held(given, last, storage_options) as chosen:
        shares = _shares(weights, len(chosen))
        store = open_run(run, options_for_dest(given[0], run, storage_options, dest_storage_options))
        if any(each.store.url == store.url for each in chosen):
            raise ValueError(f"{store.url} is a source, and could not resume from a mean. Average into a new run.")
        step = check_step(chosen[-1].place.step if step is None else step)
        refuse_earlier_step(store, step, "averaged", "Average")
        try:
            mean, final = mean_of(chosen, shares), chosen[-1].record()
            features = {"base", "buffers", "files", "instances", "metadata", "packed", "pretrained"}.intersection(
                final.requires
            )
            config = chosen[-1].config(final)
            record = write_state(
                store, step, mean, Meter(progress), config=config, epoch=final.epoch, features=features
            )
        except CorruptError as error:
            raise next((each for each in chosen if each.has_changed()), chosen[-1]).explain(error) from None
    return Averaged(
        url=Stored(store, Folder(step, record.attempt)).url,
        step=step,
        sources=[each.url for each in chosen],
        weights=[share / sum(shares) for share in shares],
        items=mean.items,
        size_bytes=record.size_bytes,
    )


@contextmanager
def _held(given: Sequence[Where], last: int | None, options: StorageOptions | None) -> Iterator[list[Stored]]:
    """The sources, which retention spares meanwhile."""
    if last is None:
        if len(given) < 2:
            raise ValueError("An average takes two checkpoints or more. Name them, or give a run and --last N.")
        with ExitStack() as leases:
            yield [leases.enter_context(held_one(resolve(each, options))) for each in given]
        return
    if len(given) != 1 or check_step(last, name="last") < 1:
        raise ValueError("--last takes a number from 1 up, and one run as the source.")
    target = resolve(given[0], options)
    if target.run is None:
        raise ValueError(f"{target.url} lies in no run, so nothing came before it. Give --last a run.")
    until = target.chosen.place.step if target.chosen else math.inf
    with held_all(target._replace(chosen=None)) as (target, line):
        healthy = {Folder(each.step, each.attempt) for each, _ in survey(target) if each.health == "ok"}
        good = [each for each in line if each.place in healthy and each.place.step <= until]
        if len(good) < last:
            steps = ", ".join(str(each.place.step) for each in good) or "none"
            raise NotFoundError(f"{target.url} has fewer than {last} healthy checkpoints. Its steps are: {steps}.")
        yield good[-last:]


def _shares(weights: Sequence[float] | None, count: int) -> list[float]:
    shares = [1.0] * count if weights is None else list(map(float, weights))
    if len(shares) != count:
        raise ValueError(f"There are {count} checkpoints and {len(shares)} weights. Give one for each, in their order.")
    if not (all(0 <= share < math.inf for share in shares) and any(shares)):
        raise ValueError(f"Weights must be finite, not negative, and not all zero, unlike {shares}.")
    return [share / max(shares) for share in shares]
