"""Whether a job that was killed came out as the unbroken one did, and if not, why. No I/O."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from waypost.drill.messages import Digest

History = Mapping[int, Mapping[str, Digest]]
"""By step and key, what a run's checkpoints held."""


class FirstDifference(NamedTuple):
    step: int
    keys: dict[str, tuple[Digest | None, Digest | None]]


class Verdict(NamedTuple):
    difference: FirstDifference | None
    """The first one. None if the script resumes exactly."""
    is_deterministic: bool = True
    """If not, `difference` is between runs that had not been killed."""
    clocks: Collection[str] = ()
    """The keys that were taken for readings of a clock, and left out."""


def first_difference(one: History, other: History, *, but: Collection[str] = ()) -> FirstDifference | None:
    """Of the steps that both saved."""
    for step in sorted(one.keys() & other.keys()):
        pairs = {key: (one[step].get(key), other[step].get(key)) for key in {**one[step], **other[step]}}
        if keys := {key: pair for key, pair in pairs.items() if pair[0] != pair[1] and key not in but}:
            return FirstDifference(step, keys)
    return None


def changing(history: History) -> set[str]:
    """The keys that training changes."""
    first, *later = (history[step] for step in sorted(history))
    return {key for each in later for key in {**first, **each} if first.get(key) != each.get(key)}


def judge(unbroken: History, again: History, killed: History, *, first_resume: int) -> Verdict:
    """`again` is a second unbroken run. Up to the step `first_resume`, `killed` is a third."""
    before_kills = {step: keys for step, keys in killed.items() if step <= first_resume}
    clocks = _clocks(unbroken, [again, before_kills])
    for other in (again, before_kills):
        if difference := first_difference(unbroken, other, but=clocks):
            return Verdict(difference, is_deterministic=False)
    return Verdict(first_difference(unbroken, killed, but=clocks), clocks=sorted(clocks))


def _clocks(unbroken: History, others: list[History]) -> set[str]:
    """Scalars that differ between unbroken runs, while tensors train alike in all: training does not depend on them."""
    noisy: set[str] = set()
    for other in others:
        while difference := first_difference(unbroken, other, but=noisy):
            if not all(each is None or each.is_scalar for pair in difference.keys.values() for each in pair):
                return set()
            noisy |= difference.keys.keys()
    tensors = {key for keys in unbroken.values() for key, digest in keys.items() if digest.text is None}
    return noisy if tensors & changing(unbroken) else set()
