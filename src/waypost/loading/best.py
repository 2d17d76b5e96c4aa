"""Which of a run's checkpoints are its best: by the rules that the run was kept by, or by its trainer's word."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from waypost.errors import CorruptError, NotFoundError
from waypost.format.values import ENTRY
from waypost.loading.contents import PlainDecoder
from waypost.run import rules
from waypost.run.catalog import Catalog
from waypost.run.marks import Marks
from waypost.run.names import Folder
from waypost.run.retention import Candidate, Ranking, best_by, usable
from waypost.run.steps import split_name
from waypost.run.stored import RecordReader, Stored
from waypost.storage.base import Store
from waypost.storage.locations import Location, StorageOptions, open_store


def best_of(
    run: Store, line: Mapping[Folder, Candidate] | None = None, rankings: Iterable[Ranking] | None = None
) -> dict[Folder, str]:
    """The run's best checkpoints, each with why it is one. The very best comes first; a run may have none.

    `line` has one save of each step, and spares reading the records again. `rankings` replace the run's own.
    """
    rankings = stored_rankings(run, Marks(run)) if rankings is None else list(rankings)
    line = Catalog(run).current(rankings) if line is None else line
    folders = {candidate.step: folder for folder, candidate in line.items()}
    candidates = usable(line.values())
    found = [(each.step, ranking.as_the_runs) for ranking in rankings for each in best_by(ranking, candidates)]
    whole = (Stored(run, folders[each.step]) for each in candidates if not each.thinned)
    found += [(step, "the trainer's best") for step in _trainers_best(whole) if step in folders]
    best: dict[Folder, str] = {}
    for step, why in found:
        best.setdefault(folders[step], why)
    return best


def split_step(location: Location, options: StorageOptions | None) -> tuple[Location, int | None]:
    """The run and the step that `RUN@STEP` or `RUN@best` names; or `location` itself, and None."""
    run, name = split_name(location, options)
    if name != "best":
        return run, None if name is None else int(name)
    store = open_store(run, options)
    if best := best_of(store):
        return run, next(iter(best)).step
    why = 'Give its Checkpointer keep=waypost.Keep(lowest="val_loss") or the like, and observe that metric'
    raise NotFoundError(f"{store.url} has no best checkpoint. {why}. Or name a step, as in {store.url}@100.")


def stored_rankings(run: Store, marked: Marks) -> list[Ranking]:
    """Rules that are damaged rank nothing."""
    with suppress(CorruptError):
        if stored := rules.read(run, marked.rules):
            return stored.rankings
    return []


def _trainers_best(newest_first: Iterable[Stored]) -> list[int]:
    """A trainer stores which step is its best in every checkpoint, so a rollback or a copy needs nothing more."""
    for stored in newest_first:
        with suppress(CorruptError, NotFoundError):
            reader = RecordReader(stored)
            items, steps = set(reader.items), []
            if {"best_step", "trainer_state"} <= items:
                steps = [PlainDecoder(reader).decode(ENTRY, "best_step")]
            elif {"names", "trainer"} <= items:
                steps = _monitored(*(PlainDecoder(reader).decode(ENTRY, item) for item in ("names", "trainer")))
            return [step for step in steps if type(step) is int]
    return []


def _monitored(names: Any, trainer: Any) -> list[Any]:
    """The steps that Lightning's `ModelCheckpoint`s keep by a monitor, each callback's best first."""
    if not (isinstance(names, dict) and isinstance(trainer, dict)):
        return []
    if not isinstance(
        callbacks := trainer.get("callbacks"), dict
    ):  # With save_weights_only, Lightning leaves them out.
        return [names.get("best")]
    steps = []
    for state in callbacks.values():
        if isinstance(state, dict) and state.get("monitor") and isinstance(kept := state.get("best_k_models"), dict):
            steps += [names.get(path) for path in (str(state.get("best_model_path")), *kept)]
    return steps
