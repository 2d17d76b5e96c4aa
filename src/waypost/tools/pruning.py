"""Pins, and retention from outside the job."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

import msgspec

from waypost.errors import CorruptError, NotFoundError, SupersededError
from waypost.format.record import Cut
from waypost.loading.best import best_of
from waypost.loading.checkpoint import Checkpoint
from waypost.run import leases, marks, rules
from waypost.run.catalog import changing_from_outside
from waypost.run.commit import sweep
from waypost.run.damage import find_faults
from waypost.run.line import Run, claimed_numbers
from waypost.run.names import Folder
from waypost.run.pruning import count_nonfinite
from waypost.run.retention import (
    Candidate,
    Keep,
    Ranking,
    best_by,
    keeps_weights_only,
    metric_names,
    rankings,
    reasons_to_keep,
    usable,
)
from waypost.run.retiring import retire
from waypost.run.stored import Stored
from waypost.run.thinning import finish_thinning
from waypost.storage.locations import StorageOptions
from waypost.tools.listing import Listed, candidates, survey
from waypost.tools.statuses import status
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


def run_of(target: Target) -> Run:
    if target.run is None:
        raise ValueError(f"{target.url} lies in no run, so no policy applies to it. Put it in one with `waypost copy`.")
    return target.run


def pin(where: Where, *, storage_options: StorageOptions | None = None) -> Checkpoint:
    """Keep a checkpoint, or the newest of a run, whatever any policy says."""
    target = resolve(where, storage_options)
    run_of(target)
    checkpoint = Checkpoint(target.one())
    checkpoint.pin()
    return checkpoint


def unpin(where: Where, *, storage_options: StorageOptions | None = None) -> Checkpoint:
    """Take the pin off a checkpoint, or off the newest of a run."""
    target = resolve(where, storage_options)
    run_of(target)
    checkpoint = Checkpoint(target.one())
    checkpoint.unpin()
    return checkpoint


def prune(
    where: Where,
    keep: Keep,
    *,
    best: bool = True,
    dry_run: bool = False,
    damaged: bool = False,
    off_line: bool = False,
    storage_options: StorageOptions | None = None,
) -> list[Pruned]:
    """Delete the checkpoints that `keep` does not keep, and say why each of the others stays.

    The run's own best stays too, unless `best` is False or `keep` ranks by the same metric.
    `damaged` and `off_line` also delete those, unless they are pinned. Given one checkpoint, the policy is
    judged over its whole run and applied to that one. A job may be writing to the run meanwhile.
    """
    if not isinstance(keep, Keep):
        raise TypeError(f"prune needs a policy such as waypost.Keep(last=3), not {keep!r}.")
    target = resolve(where, storage_options)
    run = run_of(target)
    marked = marks.Marks(run.store)
    reasons, newest = _decide(run, keep, marked, best=best, damaged=damaged, off_line=off_line)
    results = []
    with nullcontext() if dry_run else changing_from_outside(run.store):
        for listed, why in reasons:
            folder = Folder(listed.step, listed.attempt)
            if target.chosen and folder != target.chosen.place:
                continue
            is_to_thin = keeps_weights_only(why) and not listed.thinned
            if listed.thinned and not dry_run:
                finish_thinning(run.store, folder)
            if (
                (is_to_thin or not why)
                and not dry_run
                and (objection := retire_now(run, folder, marked, keep_weights=is_to_thin))
            ):
                why, is_to_thin = [*why, objection], False
            results.append(
                Pruned(
                    **folder._asdict(), url=listed.url, size_bytes=listed.size_bytes, reasons=why, thinned=is_to_thin
                )
            )
        if not dry_run and not target.chosen:
            sweep(run.store, up_to=newest)
            leases.remove_expired(run.store, marked.leases)
    return results


def _decide(
    run: Run, keep: Keep, marked: marks.Marks, *, best: bool, damaged: bool, off_line: bool
) -> tuple[list[tuple[Listed, list[str]]], Cut]:
    whole_run = Target(run.store.url, run, None)
    whole_run.one()
    found = [pair for pair in survey(whole_run, marked) if pair[0].health != "unfinished"]
    on_line = candidates(found, marked)
    line = {each.step: each for each in on_line.values()}
    stored = {folder.step: Stored(run.store, folder) for folder in on_line}
    # All the others may be deleted on the strength of the newest, so all of it is read first.
    newest = None
    is_all_thinned = all(each.thinned for each in line.values())
    if is_all_thinned:  # Such a run is over, and its models count as its checkpoints.
        line = {step: each._replace(thinned=False) for step, each in line.items()}
    for listed, _ in reversed(found):
        if listed.on_line and listed.health != "damaged" and (is_all_thinned or not listed.thinned):
            if not _is_whole(Stored(run.store, Folder(listed.step, listed.attempt))):
                line[listed.step] = line[listed.step]._replace(damaged=True)
                continue
            newest = newest or Cut(listed.attempt, listed.step)
            if listed.health == "ok":
                break
    if newest is None:
        raise CorruptError(f"No checkpoint of {run.store.url} is whole, so nothing was deleted. Run `waypost verify`.")
    own_rules = _rules_of(run, marked, needed=best)
    heeded = _to_heed(keep, own_rules.rankings if own_rules and best else [], list(line.values()))
    # The runners-up are deleted on the strength of the best, so that is read too.
    checked = {newest.step}
    while unread := {b.step for r in [*rankings(keep), *heeded] for b in best_by(r, usable(line.values()))} - checked:
        checked |= unread
        line |= {step: line[step]._replace(damaged=True) for step in unread if not _is_whole(stored[step])}
    by_step = reasons_to_keep(
        keep,
        count_nonfinite(list(line.values()), lambda step: stored[step].count_nonfinite()),
        spare=bool(own_rules and own_rules.guarded) and status(Checkpoint(stored[newest.step])).alive,
    )
    if best:
        for folder, why in best_of(
            run.store, {stored[step].place: each for step, each in line.items()}, heeded
        ).items():
            by_step[folder.step].append(why)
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


def _rules_of(run: Run, marked: marks.Marks, *, needed: bool) -> rules.Rules | None:
    try:
        return rules.read(run.store, marked.rules)
    except CorruptError as error:
        if needed:
            raise CorruptError(
                f"{error} Nothing was deleted. Say what is best with --lowest or --highest, and add --no-best."
            ) from None
        return None


def _to_heed(keep: Keep, of_the_run: Sequence[Ranking], line: Sequence[Candidate]) -> list[Ranking]:
    """The run's rankings that `keep` does not replace. Raises rather than guess what a metric that is missing meant."""
    own, names = rankings(keep), ", ".join(metric_names(line)) or "none"
    for ranking in own:
        if not best_by(ranking, usable(line)):
            raise ValueError(
                f"No checkpoint has a number for the metric {ranking.metric!r}, so nothing was deleted. "
                f"The run's metrics are: {names}."
            )
    if not own and (blind := [ranking for ranking in of_the_run if ranking.is_blind(usable(line))]):
        raise ValueError(
            f"The run is kept by the {blind[0].word} {blind[0].metric!r}, which no checkpoint has, so any might be its "
            f"best, and nothing was deleted. The run's metrics are: {names}. "
            "Name one with --lowest or --highest, or give --no-best (best=False)."
        )
    return [ranking for ranking in of_the_run if all(ranking.metric != each.metric for each in own)]


def _is_whole(stored: Stored) -> bool:
    try:
        return not find_faults(stored)
    except NotFoundError:
        raise SupersededError(
            f"{stored.url} was deleted while the run was being judged. Nothing else was deleted; prune again."
        ) from None


def retire_now(run: Run, folder: Folder, marked: marks.Marks, *, keep_weights: bool) -> str | None:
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
