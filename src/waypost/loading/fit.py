"""Judging, over all ranks, whether a checkpoint fits the live state. No I/O."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import msgspec
import numpy as np

from waypost.format.keys import OWN_ITEM, item_of, leaves
from waypost.run.reader import StateReader
from waypost.state.findings import Findings, Globs

_OF_SOME_RANKS = "; if its dict holds what belongs to each rank, wrap that in waypost.PerRank(..., on_resize=...)"


class Match(msgspec.Struct, array_like=True):
    """How one rank's state matched."""

    findings: Findings
    items: list[str]
    taken: bytes
    """One bit for each stored key."""

    @classmethod
    def of(cls, findings: Findings, items: list[str], usage: Mapping[str, bool]) -> Match:
        return cls(findings, items, np.packbits(np.fromiter(usage.values(), bool, len(usage))).tobytes())


class Fit(msgspec.Struct, array_like=True):
    findings: Findings
    """Those of all ranks together; `problems` now has every reason to refuse."""
    extra: list[str]
    resized: list[str]
    refused_missing: list[str] = []
    refused_extra: list[str] = []
    untaken: list[str] = []
    """Where there are problems: the stored keys that no rank takes, also of items that none asked for."""


def _distinct(lists: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(each for items in lists for each in items))


def judge_fit(
    reader: StateReader, matches: Sequence[Match], *, every_item: bool, allow_missing: Globs, allow_extra: Globs
) -> Fit:
    each = [match.findings for match in matches]
    lists = ("problems", "missing", "derived", "from_first_rank", "reset", "merged", "cast", "notes", "excused")
    total = Findings()
    for name in lists:
        setattr(total, name, _distinct(getattr(findings, name) for findings in each))
    for findings in each:
        total.wanted |= findings.wanted
        total.misfits |= findings.misfits
        total.needs_cast |= findings.needs_cast

    taken = np.bitwise_or.reduce([np.frombuffer(match.taken, np.uint8) for match in matches])
    wanted = {item for match in matches for item in match.items}
    left = [key for key, bit in zip(reader.usage(()), np.unpackbits(taken).tolist(), strict=False) if not bit]
    untaken = [key for key in left if item_of(key) != OWN_ITEM]
    left = [key for key in untaken if every_item or item_of(key) in wanted]
    offered = set().union(*(f.offered for f in each)).difference(*(f.accepted for f in each))
    extra = leaves(_distinct([left, sorted(offered)]))

    refused = []
    for keys, allowed, fate in (
        (total.missing, allow_missing, "are not stored, and keep their values"),
        (extra, allow_extra, "are stored, but not used"),
    ):
        unnamed, excused = [key for key in keys if not allowed.covers(key)], set(total.excused)
        refused.append([key for key in unnamed if key not in excused])
        if passed := [key for key in unnamed if key in excused]:
            listed = ", ".join(passed[:8]) + ", ..." * (len(passed) > 8)
            total.notes.append(f"As with from_pretrained, these weights {fate} ({len(passed)} in all): {listed}.")
    total.problems += [f"{key} is wanted, but was not saved" for key in refused[0]]
    total.problems += [
        f"{key} was saved, but no rank wants it{_OF_SOME_RANKS * (key in offered and key not in reader.entries)}"
        for key in refused[1]
    ]

    labels: dict[str, set[int | str]] = {}
    for findings in each:
        for key, label in findings.per_rank_keys.items():
            labels.setdefault(key, set()).add(label)
    resized = [key for key, now in labels.items() if now != {holders.key for holders in reader.per_rank[key]}]
    resized = _distinct([resized, *(findings.split_anew for findings in each)])
    return Fit(total, extra, resized, refused[0], refused[1], untaken if total.problems else [])
