"""Pins, and retention from outside the job."""

from __future__ import annotations

import msgspec

from waypost.errors import CorruptError, NotFoundError, SupersededError
from waypost.format.record import Cut
from waypost.loading.checkpoint import Checkpoint
from waypost.run import leases, marks
from waypost.run.commit import sweep
from waypost.run.damage import find_faults
from waypost.run.line import Run, claimed_numbers
from waypost.run.names import Folder
from waypost.run.pruning import count_nonfinite
from waypost.run.retention import Candidate, Keep, keeps_weights_only, rankings, reasons_to_keep
from waypost.run.retiring import retire
from waypost.run.stored import Stored
from waypost.run.thinning import finish_thinning
from waypost.storage.locations import StorageOptions
from waypost.tools.listing import Listed, survey
from waypost.tools.targets import Target, Where, resolve


class Pruned(msgspec.Struct, frozen=True, kw_only=True):
    step: int
    attempt: int
    url: str
    size_bytes: int | None
    reasons: list[str]
    """Why it stays. One without a reason was deleted, or in a dry run would be."""
    thinned: bool = False
    """Whether it was reduced to its models now, or in a dry run would be."""


def _run_of(target: Target) -> Run:
    if target.run is None:
        raise ValueError(f"{target.url} lies in no run, so no policy applies to it. Put it in one with `waypost copy`.")
    return target.run


def pin(where: Where, *, storage_options: StorageOptions | None = None) -> Checkpoint:
    """Keep a checkpoint, or the newest of a run, whatever any policy says."""
    target = resolve(where, storage_options)
    _run_of(target)
    checkpoint = Checkpoint(target.one())
    checkpoint.pin()
    return checkpoint


def unpin(where: Where, *, storage_options: StorageOptions | None = None) -> Checkpoint:
    """Take the pin off a checkpoint, or off the newest of a run."""
    target = resolve(where, storage_options)
    _run_of(target)
    checkpoint = Checkpoint(target.one())
    checkpoint.unpin()
    return checkpoint


def prune(
    where: Where,
    keep: Keep,
    *,
    dry_run: bool = False,
    damaged: bool = False,
    off_line: bool = False,
    storage_options: StorageOptions | None = None,
) -> list[Pruned]:
    """Delete the checkpoints that `keep` does not keep, and say why each of the others stays.

    `damaged` and `off_line` also delete those, unless they are pinned. Given one checkpoint, the policy is
    judged over its whole run and applied to that one. A job may be writing to the run meanwhile.
    """
    if not isinstance(keep, Keep):
        raise TypeError(f"prune needs a policy such as waypost.Keep(last=3), not {keep!r}.")
    target = resolve(where, storage_options)
    run = _run_of(target)
    marked = marks.Marks(run.store)
    reasons, newest = _decide(run, keep, marked, damaged=damaged, off_line=off_line)
    results = []
    for listed, why in reasons:
        folder = Folder(listed.step, listed.attempt)
        if target.chosen and folder != target.chosen.place:
            continue
        is_to_thin = keeps_weights_only(why) and not listed.thinned
        if listed.thinned and not dry_run:
            finish_thinning(run.store, folder)
        if (is_to_thin or not why) and not dry_run and (objection := _retire(run, folder, marked, is_to_thin)):
            why, is_to_thin = [*why, objection], False
        results.append(
            Pruned(**folder._asdict(), url=listed.url, size_bytes=listed.size_bytes, reasons=why, thinned=is_to_thin)
        )
    if not dry_run and not target.chosen:
        sweep(run.store, up_to=newest)
    return results


def _decide(
    run: Run, keep: Keep, marked: marks.Marks, *, damaged: bool, off_line: bool
) -> tuple[list[tuple[Listed, list[str]]], Cut]:
    whole_run = Target(run.store.url, run, None)
    whole_run.one()
    found = [pair for pair in survey(whole_run, marked) if pair[0].health != "unfinished"]
    line = {
        listed.step: Candidate(
            listed.step,
            marks.metrics_of(summary) | marked.scores(Folder(listed.step, listed.attempt)) if summary else {},
            pinned=listed.pinned,
            healthy=listed.health != "spiked",
            damaged=listed.health == "damaged",
            nonfinite=summary.nonfinite if summary else None,
            thinned=listed.thinned,
        )
        for listed, summary in found
        if listed.on_line
    }
    # All the others may be deleted on the strength of the newest, so all of it is read first.
    newest = None
    for listed, _ in reversed(found):
        if listed.on_line and listed.health != "damaged" and not listed.thinned:
            if not _is_whole(Stored(run.store, Folder(listed.step, listed.attempt))):
                line[listed.step] = line[listed.step]._replace(damaged=True)
                continue
            newest = newest or Cut(listed.attempt, listed.step)
            if listed.health == "ok":
                break
    if newest is None:
        raise CorruptError(f"No checkpoint of {run.store.url} is whole, so nothing was deleted. Run `waypost verify`.")
    for ranking in rankings(keep):
        if all(ranking.score(each.metrics) is None for each in line.values()):
            names = ", ".join(sorted({name for each in line.values() for name in each.metrics})) or "none"
            raise ValueError(
                f"No checkpoint has a number for the metric {ranking.metric!r}, so nothing was deleted. "
                f"The run's metrics are: {names}."
            )
    stored = {each.step: Stored(run.store, Folder(each.step, each.attempt)) for each, _ in found if each.on_line}
    by_step = reasons_to_keep(keep, count_nonfinite(list(line.values()), lambda step: stored[step].count_nonfinite()))

    spared = leases.spared(marked.leases, [each.place for each in stored.values()])

    def reasons(listed: Listed) -> list[str]:
        lease = spared.get(Folder(listed.step, listed.attempt))
        return [*by_policy(listed), *filter(None, [lease])]

    def by_policy(listed: Listed) -> list[str]:
        pinned = ["pinned"] if listed.pinned else []
        if not listed.on_line:
            return pinned if off_line else [*pinned, "off the line, so deleted only on request"]
        return pinned if damaged and line[listed.step].damaged else by_step[listed.step]

    return [(listed, reasons(listed)) for listed, _ in found], newest


def _is_whole(stored: Stored) -> bool:
    try:
        return not find_faults(stored)
    except NotFoundError:
        raise SupersededError(
            f"{stored.url} was deleted while the run was being judged. Nothing else was deleted; prune again."
        ) from None


def _retire(run: Run, folder: Folder, marked: marks.Marks, keep_weights: bool) -> str | None:
    """Returns why it stays as it is after all."""
    # A job that has rolled back or resumed since the decision may be continuing from this very checkpoint.
    if claimed_numbers(run.store) != run.claimed:
        return "a job began a new attempt meanwhile; prune again"
    try:
        return retire(run.store, folder, marked, keep_weights=keep_weights)
    except NotFoundError:
        return None  # The job's own policy was quicker.
    except CorruptError:
        return "its record and intent are both damaged, so its files are not known; delete it by hand"
