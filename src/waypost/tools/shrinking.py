"""Reducing a run that has finished to its models."""

from __future__ import annotations

from contextlib import nullcontext

import msgspec

from waypost.errors import SupersededError
from waypost.loading.best import best_of
from waypost.run import leases, marks, rules
from waypost.run.catalog import changing_from_outside
from waypost.run.line import Run
from waypost.run.names import Folder
from waypost.run.retention import Keep, Ranking
from waypost.run.retiring import obstacle_to_thinning
from waypost.run.stored import Stored
from waypost.run.thinning import finish_thinning
from waypost.storage.locations import StorageOptions
from waypost.tools.listing import survey
from waypost.tools.pruning import Pruned, prune, retire_now, run_of
from waypost.tools.statuses import status
from waypost.tools.targets import Where, resolve

_WEIGHTS_ONLY = "its models"


def shrink(
    where: Where,
    keep: Keep | None = None,
    *,
    unfinished: bool = False,
    best: bool = True,
    dry_run: bool = False,
    damaged: bool = False,
    off_line: bool = False,
    storage_options: StorageOptions | None = None,
) -> list[Pruned]:
    """Thin a run's checkpoints to their models, after a `prune` by `keep` if that is given. Pinned ones stay whole.

    Training cannot go on from a thinned checkpoint. So a run whose job is alive is refused, and so is a run whose job
    has failed or was stopped, unless `unfinished` is given.
    """
    target = resolve(where, storage_options)
    run = run_of(target)
    _refuse_unless_over(target.url, status(where, storage_options=storage_options).state, unfinished)
    options = {"best": best, "dry_run": dry_run, "damaged": damaged, "off_line": off_line}
    pruned = prune(where, keep, **options, storage_options=storage_options) if keep else []
    results = {Folder(each.step, each.attempt): each for each in pruned}
    marked = marks.Marks(run.store)
    saves = {Folder(each.step, each.attempt): each for each, _ in survey(target, marked) if each.health != "unfinished"}
    spared = leases.spared(marked.leases, list(saves))
    with nullcontext() if dry_run else changing_from_outside(run.store):
        if not dry_run:
            marked = _note_the_trainers_best(run, marked)
        for folder, listed in saves.items():
            before = results.get(folder)
            if before and (before.thinned or not before.reasons):
                continue
            why = "pinned" if listed.pinned else "damaged" if listed.health == "damaged" else spared.get(folder)
            if listed.thinned:
                why = "already thinned"
                if not dry_run:
                    finish_thinning(run.store, folder)
            elif not why:
                stored = Stored(run.store, folder)
                why = obstacle_to_thinning(stored) if dry_run else retire_now(run, folder, marked, keep_weights=True)
            reasons = [*(before.reasons if before else ()), why or _WEIGHTS_ONLY]
            results[folder] = Pruned(
                **folder._asdict(),
                url=listed.url,
                size_bytes=listed.size_bytes,
                reasons=list(dict.fromkeys(reasons)),
                thinned=not why,
            )
    return [results[folder] for folder in sorted(results)]


def _refuse_unless_over(url: str, state: str, unfinished: bool) -> None:
    if state in ("running", "restarting"):
        raise SupersededError(f"The job of {url} is {state}, and could not resume from models alone. Let it finish.")
    if state not in ("finished", "unknown") and not unfinished:
        raise ValueError(
            f"The job of {url} has not finished (its state is {state}), and could not resume from models alone. "
            "Nothing was changed. If it is never to go on, give --unfinished (unfinished=True)."
        )


def _note_the_trainers_best(run: Run, marked: marks.Marks) -> marks.Marks:
    """A trainer names its best checkpoints in its own state, which thinning drops. So they get a score and a rule."""
    if not (best := list(best_of(run.store, rankings=()))):
        return marked
    for place, folder in enumerate(best, 1):
        marks.put_score(run.store, folder, {marks.TRAINERS_BEST: place})
    earlier = rules.read(run.store, marked.rules)
    rankings = [each for each in (earlier.rankings if earlier else ()) if each.metric != marks.TRAINERS_BEST]
    noted = rules.Rules.of(Keep(last=1), [*rankings, Ranking(marks.TRAINERS_BEST, len(best), "lowest")], guarded=False)
    rules.put(run.store, marked.rules, msgspec.structs.replace(earlier, best=noted.best) if earlier else noted)
    return marks.Marks(run.store)
