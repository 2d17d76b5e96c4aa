"""Which checkpoints to keep, and why. No I/O."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Ranking(NamedTuple):
    """The `count` best by one metric."""

    metric: str
    count: int  # type: ignore[assignment]
    word: str

    def score(self, metrics: Mapping[str, Any]) -> float | None:
        """Lower is better. A metric that is missing, NaN or no number has none, and never ranks."""
        value = metrics.get(self.metric)
        if type(value) not in (int, float) or value != value:
            return None
        score: float = value if self.word == "lowest" else -value  # type: ignore[operator, assignment]
        return None if score == math.inf else score

    @property
    def as_the_runs(self) -> str:
        return f"the run's best: {self.word} {self.metric}"

    def is_blind(self, line: Iterable[Candidate]) -> bool:
        """Whether no checkpoint has a number of this name, so that any of them might be the best."""
        return not any(type(each.metrics.get(self.metric)) in (int, float) for each in line)


def _check_count(name: str, count: Any) -> None:
    if isinstance(count, bool) or not isinstance(count, int):
        raise TypeError(f"Keep's {name} must be an int, not {count!r}.")
    if count < 1:
        raise ValueError(f"Keep's {name} must be at least 1, not {count}.")


@dataclass(frozen=True)
class Keep:
    """A retention policy: a checkpoint stays if any rule keeps it.

    `last` keeps the newest so many, and `every` the steps that it divides; those do not use up `last`.
    `lowest` and `highest` keep the best by a metric: `("val_loss", 2)`, or just the name for one.
    Until a checkpoint has that metric, all stay. Without either rule, the best by the run's earlier rules stays.
    Of the steps that `weights_every` divides, the models stay when the rest goes.
    The newest checkpoint, the last with finite weights, and pinned ones always stay.
    """

    last: int | None = None
    every: int | None = None
    lowest: tuple[str, int] | str | None = None
    highest: tuple[str, int] | str | None = None
    weights_every: int | None = None

    def __post_init__(self) -> None:
        if (self.last, self.every, self.lowest, self.highest, self.weights_every) == (None,) * 5:
            raise ValueError(
                "Keep() has no rule. Give last, every, weights_every, lowest or highest; leave out keep= to keep all."
            )
        for name in ("last", "every", "weights_every"):
            if getattr(self, name) is not None:
                _check_count(name, getattr(self, name))
        rankings(self)


def rankings(keep: Keep) -> list[Ranking]:
    found = []
    for word in ("lowest", "highest"):
        if (rule := getattr(keep, word)) is not None:
            rule = (rule, 1) if isinstance(rule, str) else rule
            if not (isinstance(rule, tuple | list) and len(rule) == 2 and isinstance(rule[0], str) and rule[0]):
                raise TypeError(f'Keep\'s {word} is a metric and a count, such as ("val_loss", 2), not {rule!r}.')
            _check_count(f"count for {word}", rule[1])
            found.append(Ranking(rule[0], rule[1], word))
    return found


class Candidate(NamedTuple):
    """A checkpoint on the line."""

    step: int
    metrics: Mapping[str, Any]
    pinned: bool = False
    healthy: bool = True
    damaged: bool = False
    nonfinite: int | None = None
    """How many of its weights hold a NaN or an infinity, if that is known."""
    thinned: bool = False
    unasked: bool = False
    has_mates: bool = False
    """Another run was to get the same step, and may not have."""


LAST_FINITE = "the last with finite weights"
UNRANKED = "no checkpoint has"
_WEIGHTS = "weights every"
_UNASKED_KEPT = 2
NEWEST_ONLY = Keep(last=1)


def keeps_weights_only(reasons: Sequence[str]) -> bool:
    return len(reasons) == 1 and reasons[0].startswith(_WEIGHTS)


def usable(line: Iterable[Candidate]) -> list[Candidate]:
    """Those that can rank, newest first."""
    return sorted((each for each in line if each.healthy and not each.damaged), key=lambda each: -each.step)


def best_by(ranking: Ranking, candidates: Iterable[Candidate]) -> list[Candidate]:
    """The best first. Of two that are equal, the earlier is the better."""
    scored = [(score, each.step, each) for each in candidates if (score := ranking.score(each.metrics)) is not None]
    return [each for _, _, each in sorted(scored)[: ranking.count]]


def metric_names(line: Iterable[Candidate]) -> list[str]:
    return sorted({name for each in line for name in each.metrics})


def taken_over(keep: Keep, earlier: Iterable[Ranking], line: Sequence[Candidate]) -> list[Ranking]:
    """The run's `earlier` rankings that a job still heeds: all that rank something, until one of its own does."""
    if not all(ranking.is_blind(line) for ranking in rankings(keep)):
        return []
    return [ranking for ranking in earlier if not ranking.is_blind(line)]


def to_give_up(keep: Keep, sound: Sequence[Candidate], reasons: Mapping[int, list[str]]) -> dict[int, list[str]]:
    """For a full disk: one of the steps that stay only because nothing ranks them yet, with its other reasons.

    It is the oldest that would not be the best by any metric that the run has, whichever of them was meant.
    """
    meant = [ranking._replace(metric=name) for ranking in rankings(keep) for name in metric_names(sound)]
    likely = {each.step for ranking in meant for each in best_by(ranking, sound)}
    for each in reversed(sound):
        others = [why for why in reasons[each.step] if not why.startswith(UNRANKED)]
        if each.step not in likely and (not others or (keeps_weights_only(others) and not each.thinned)):
            return {each.step: others}
    return {}


def reasons_to_keep(
    keep: Keep, line: Sequence[Candidate], *, spare: bool = False, coming: int | None = None
) -> dict[int, list[str]]:
    """For each step, why it stays; one without a reason may go.

    `spare` also keeps the checkpoint before the newest, for a guard that may yet find the newest at fault.
    `coming` is a step that is about to be saved, and takes up its place in `last` already.
    """
    reasons: dict[int, list[str]] = {each.step: [] for each in line}
    newest_first, sound = sorted(line, key=lambda each: -each.step), usable(line)
    good = [each for each in sound if not each.thinned]  # Only these can be resumed from.
    spiked = [each for each in newest_first if not each.healthy and not each.damaged]

    def give(reason: str, candidates: Sequence[Candidate]) -> None:
        for each in candidates:
            reasons[each.step].append(reason)

    give("newest", good[:1])
    give("pinned", [each for each in line if each.pinned])
    give("damaged, so deleted only on request", [each for each in line if each.damaged])
    give("newest after a spike", spiked[:1])
    if good and good[0].nonfinite:
        # By their number, since a sound model may hold some, as in a mask.
        fewest = min((each for each in good if each.nonfinite is not None), key=lambda each: each.nonfinite or 0)
        give(LAST_FINITE, [fewest] if fewest is not good[0] else [])
    majors = [each for each in sound if keep.every and each.step % keep.every == 0]
    give(f"every {keep.every}", majors)
    if keep.last:
        major_steps = {each.step for each in majors}
        count = keep.last - (coming is not None and not (keep.every and coming % keep.every == 0))
        give(f"last {keep.last}", [each for each in good if each.step not in major_steps][:count])
    for ranking in rankings(keep):
        give(f"{ranking.word} {ranking.metric}", best_by(ranking, sound))
        if ranking.is_blind(sound):
            give(f"{UNRANKED} {ranking.metric} yet", sound)
    if good and good[0].has_mates:
        give("until its mates have the newest", [each for each in good[1:2] if not reasons[each.step]])
    if spare:
        give("until the newest has proved healthy", [each for each in good[1:2] if not reasons[each.step]])
    if interval := keep.weights_every:
        give(f"{_WEIGHTS} {interval}", [each for each in sound if each.step % interval == 0])
    return reasons


def reasons_by_default(line: Sequence[Candidate], *, spare: bool, coming: int | None) -> dict[int, list[str]]:
    """For a job without a `Keep`: all stay that somebody asked for, and the newest two of the others."""
    reasons = reasons_to_keep(NEWEST_ONLY, line, spare=spare)
    for each in line:
        reasons[each.step] += ["asked for"] * (not each.unasked)
    for each in [each for each in usable(line) if each.unasked][: _UNASKED_KEPT - (coming is not None)]:
        reasons[each.step].append(f"last {_UNASKED_KEPT} that nobody asked for")
    return reasons
