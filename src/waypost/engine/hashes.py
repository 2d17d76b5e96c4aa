"""Finding out which ranks hold equal copies, from hashes that stay few however many keys agree. No I/O."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from waypost.engine.structure import Structure
from waypost.state.manifest import Manifest

DIGEST_BYTES = 16
NO_DIGEST = bytes(DIGEST_BYTES)
"""From a rank that stages nothing of a tensor."""

SAME = "same"
"""The pattern of a key on which all agree."""

_DIGEST = np.dtype((np.void, DIGEST_BYTES))


class Digests(NamedTuple):
    """The hashes that one rank sends."""

    listed: bytes
    """End to end, in the order of `digest_keys`."""
    rest: bytes = b""
    """If only the suspects are listed, one hash over all the others."""


def digest_keys(manifest: Manifest, compared: Sequence[str]) -> list[str]:
    """The keys that a rank with this manifest hashes, in their order."""
    return [*(key for key in compared if key in manifest.tensors), *manifest.values]


def abridge(digests: bytes, manifest: Manifest, compared: Sequence[str], suspects: Collection[str] | None) -> Digests:
    """List only the keys that are expected to differ within a team: `suspects`, or at first all values."""
    is_listed = np.array(_is_listed(manifest, digest_keys(manifest, compared), suspects), bool)
    each = np.frombuffer(digests, _DIGEST)
    return Digests(each[is_listed].tobytes(), xxhash.xxh3_128_digest(each[~is_listed].tobytes()))


def _is_listed(manifest: Manifest, keys: list[str], suspects: Collection[str] | None) -> list[bool]:
    wanted = set(manifest.values if suspects is None else suspects)
    return [key in wanted for key in keys]


class _TeamHashes(NamedTuple):
    first: dict[str, bytes]
    """Those of its first rank."""
    varied: dict[str, list[bytes]]
    """Those of each rank, for the keys on which its ranks differ."""


class Hashes:
    """Every rank's hash of each compared tensor and each value."""

    def __init__(self, structure: Structure, teams: list[_TeamHashes]) -> None:
        self._structure, self._teams = structure, teams
        self.varied = {key for team in teams for key in team.varied}
        """The keys that differ within a team."""

    @classmethod
    def of(cls, structure: Structure, sent: Sequence[Digests], suspects: Collection[str] | None) -> Hashes | None:
        """None if a rank differs in a key that it has not listed. The first rank of a team must list all."""
        teams = []
        for outline, ranks in structure.teams:
            manifest, first = outline.manifest, sent[ranks[0]]
            listed = keys = digest_keys(manifest, structure.compared)
            rows = [first, *(sent[rank] for rank in ranks[1:])]
            if rows[-1].rest:
                rows[0] = abridge(first.listed, manifest, structure.compared, suspects)
                listed = [key for key, kept in zip(keys, _is_listed(manifest, keys, suspects), strict=True) if kept]
            if len({row.rest for row in rows}) > 1:
                return None
            table = np.frombuffer(b"".join(row.listed for row in rows), np.uint64).reshape(len(rows), 2 * len(listed))
            differs = (table != table[0]).any(axis=0).reshape(-1, 2).any(axis=1)
            varied = {listed[at]: table.view(_DIGEST)[:, at].tolist() for at in np.flatnonzero(differs).tolist()}
            firsts = dict(zip(keys, np.frombuffer(first.listed, _DIGEST).tolist(), strict=True))
            teams.append(_TeamHashes(firsts, varied))
        return cls(structure, teams)

    def is_same(self, key: str, teams: tuple[int, ...]) -> bool:
        """Whether all ranks of `teams` hold the same under `key`."""
        return not any(key in self._teams[team].varied for team in teams) and (
            len(teams) == 1 or len({self._teams[team].first[key] for team in teams}) == 1
        )

    def _each(self, key: str, team: int) -> list[bytes]:
        first, varied = self._teams[team]
        return varied.get(key) or [first[key]] * len(self._structure.teams[team].ranks)

    def by_content(self, key: str, teams: tuple[int, ...]) -> dict[bytes, list[int]]:
        """The ranks of `teams` that have each hash."""
        if self.is_same(key, teams):
            return {self._teams[teams[0]].first[key]: self._structure.ranks_of(teams)}
        groups: dict[bytes, list[int]] = {}
        for team in teams:
            for digest, rank in zip(self._each(key, team), self._structure.teams[team].ranks, strict=True):
                groups.setdefault(digest, []).append(rank)
        return groups if len(teams) == 1 else {digest: sorted(ranks) for digest, ranks in groups.items()}

    def pattern(self, key: str) -> Hashable:
        """Equal at two saves only if the same ranks have equal copies of `key` at both."""
        teams = self._structure.teams_with(key)
        if self.is_same(key, teams):
            return SAME
        digests = [digest for team in teams for digest in self._each(key, team)]
        if len(set(digests)) == len(digests):
            return "all differ"
        numbers = {digest: number for number, digest in enumerate(dict.fromkeys(digests))}
        return np.array([numbers[digest] for digest in digests], np.int32).tobytes()
