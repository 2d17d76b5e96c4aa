"""What the ranks hold between them: the structure of the job's state, and which copies are equal. No I/O."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from waypost.cluster.board import name_ranks
from waypost.errors import UnsavableError
from waypost.format.layout import Box, Shape, covers_exactly, from_runs, to_runs
from waypost.format.record import Holders
from waypost.state.manifest import Manifest, Personal, Spec

DIGEST_BYTES = 16
NO_DIGEST = bytes(DIGEST_BYTES)
"""From a rank that stages nothing of a tensor."""

SAME = "same"
"""The pattern of a key on which all agree."""

_DIGEST = np.dtype((np.void, DIGEST_BYTES))


class Outline(msgspec.Struct, array_like=True):
    """What a rank tells the first one about its state. Ranks with equal outlines are one team."""

    manifest: Manifest
    replicas: dict[str, int]
    """For each DTensor with several replicas, the one that is written."""


def choose_replicas(manifest: Manifest) -> dict[str, int]:
    """Share the writing of replicated DTensors evenly among their replicas.

    Every rank of a mesh comes to the same answer by itself, so it stages only what it will write.
    """
    sizes = {
        index: spec.size_bytes
        for index, spec in enumerate(manifest.specs)
        if spec.placement and spec.placement.replicas > 1
    }
    replicated = sorted((-sizes[index], key) for key, index in manifest.tensors.items() if index in sizes)
    loads: dict[Hashable, list[tuple[int, int]]] = {}
    chosen = {}
    for negative_size, key in replicated:
        if key not in manifest.aliases:
            placement = manifest.specs[manifest.tensors[key]].placement
            assert placement is not None
            alike = placement.mesh, placement.ranks, tuple(placement.replica_dims)
            if alike not in loads:
                loads[alike] = [(0, replica) for replica in range(placement.replicas)]
            load, chosen[key] = loads[alike][0]
            heapq.heapreplace(loads[alike], (load - negative_size, chosen[key]))
    chosen.update({key: chosen[first] for key, first in manifest.aliases.items() if first in chosen})
    return chosen


class Team(NamedTuple):
    outline: Outline
    ranks: list[int]


class Holding(NamedTuple):
    """What some teams hold under a key. `spec` is None for a value."""

    spec: Spec | None
    teams: tuple[int, ...]
    replica: int = 0


_Step = tuple[int | None, int, int | None, int]
"""The kind so far; a team; its spec's index, or None for a value; the replica that is written."""


class Structure:
    """Who holds what. It refuses pieces that do not cover their tensor, and is reused while nothing changes."""

    def __init__(self, teams: Sequence[Team], personal: Sequence[Personal]) -> None:
        self.teams = teams
        self.size = len(personal)
        self._ranks: dict[tuple[int, ...], list[int]] = {}
        self._whole_meshes: set[Hashable] = set()
        self.kind_of, self.kinds = self._kinds()
        """A number for each key, and by that number what is held under it. Keys that are held alike share one."""
        self._teams_of_kind = {
            kind: tuple(sorted(team for holding in holdings for team in holding.teams))
            for kind, holdings in self.kinds.items()
        }
        tied = {key for team in teams for key in team.outline.manifest.aliases}
        self.aliases = self._aliases(tied)
        self.boxes = self._boxes(personal)
        self.per_rank = self._per_rank(personal)
        doubtful = {kind for kind, holdings in self.kinds.items() if self._needs_comparing(holdings)}
        self.compared = [
            key
            for key, kind in self.kind_of.items()
            if (kind in doubtful or key in tied) and key not in self.aliases and key not in self.boxes
        ]
        """The tensors whose content decides how they are stored."""
        values = {key: None for team in teams for key in team.outline.manifest.values}
        self.values = [key for key in values if all(holding.spec is None for holding in self.holdings(key))]
        """The keys that are a tensor on no rank."""
        self.mixed = [key for key in values if key in self.boxes]
        """The keys that are pieces on some ranks, and a value on others."""

    def holdings(self, key: str) -> list[Holding]:
        return self.kinds[self.kind_of[key]]

    def teams_with(self, key: str) -> tuple[int, ...]:
        return self._teams_of_kind[self.kind_of[key]]

    def ranks_of(self, teams: tuple[int, ...]) -> list[int]:
        if teams not in self._ranks:
            self._ranks[teams] = sorted(rank for team in teams for rank in self.teams[team].ranks)
        return self._ranks[teams]

    def _kinds(self) -> tuple[dict[str, int], dict[int, list[Holding]]]:
        kind_of: dict[str, int] = {}
        # A kind is the one that its keys had before a team, and what that team holds under them.
        steps: dict[_Step, int] = {}
        for team, (outline, _) in enumerate(self.teams):
            manifest, replica_of = outline.manifest, outline.replicas.get
            for key, index in itertools.chain(manifest.tensors.items(), dict.fromkeys(manifest.values).items()):
                kind_of[key] = steps.setdefault((kind_of.get(key), team, index, replica_of(key, 0)), len(steps))
        chain = list(steps)
        kinds = {kind: self._holdings(chain, kind) for kind in set(kind_of.values())}
        for kind, key in dict(zip(kind_of.values(), kind_of, strict=True)).items():
            for holding in kinds[kind]:
                self._check_mesh(key, holding)
        return kind_of, kinds

    def _holdings(self, chain: list[_Step], kind: int | None) -> list[Holding]:
        steps = []
        while kind is not None:
            steps.append(chain[kind])
            kind = chain[kind][0]
        found: dict[Hashable, tuple[Spec | None, int, list[int]]] = {}
        for _, team, index, replica in reversed(steps):
            s = None if index is None else self.teams[team].outline.manifest.specs[index]
            # Without the form, which may differ between ranks that hold one tensor.
            alike = s and (s.dtype, s.shape, s.part, s.placement, s.in_pieces, s.form.numpy, replica)
            found.setdefault(alike, (s, replica, []))[2].append(team)
        return [Holding(spec, tuple(teams), replica) for spec, replica, teams in found.values()]

    def _check_mesh(self, key: str, holding: Holding) -> None:
        placement = holding.spec and holding.spec.placement
        if placement and (placement.ranks, holding.teams) not in self._whole_meshes:
            if lacking := set(from_runs(placement.ranks)).difference(self.ranks_of(holding.teams)):
                raise UnsavableError(
                    f"{key} is a DTensor, but {name_ranks(lacking)} of its mesh did not give it, or not with "
                    "the same shape, dtype and placements. Give all ranks of a mesh the same DTensors."
                )
            self._whole_meshes.add((placement.ranks, holding.teams))

    def _aliases(self, tied: set[str]) -> dict[str, str]:
        """The keys that are another key's memory on every rank that has either."""
        aliases = {}
        for key in tied:
            teams = self.teams_with(key)
            first, *others = {self.teams[team].outline.manifest.aliases.get(key) for team in teams}
            if first is not None and not others and self.teams_with(first) == teams:
                aliases[key] = first
        return aliases

    def _needs_comparing(self, holdings: list[Holding]) -> bool:
        spec, teams, _ = holdings[0]
        return len(holdings) > 1 or (spec is not None and spec.placement is None and len(self.ranks_of(teams)) > 1)

    def _boxes(self, personal: Sequence[Personal]) -> dict[str, dict[Box, list[int]]]:
        """For each tensor that was given in pieces, the ranks that hold each box. Those cut alike share a dict."""
        given: dict[str, list[int | Box]] = {}
        for rank, each in enumerate(personal):
            for key, held in each.pieces.items():
                given.setdefault(key, []).extend((rank, *held))
        boxes, cuts = {}, dict[Hashable, dict[Box, list[int]]]()
        for key, listed in given.items():
            specs = [holding.spec for holding in self.holdings(key) if holding.spec]
            if len(specs) > 1:
                kinds = ", ".join(f"{'pieces' if s.in_pieces else 'a tensor'} of {s.dtype} {s.shape}" for s in specs)
                raise UnsavableError(f"The ranks disagree about {key}: they gave {kinds}. Make them the same.")
            cut = specs[0].shape, tuple(listed)
            if (holders := cuts.get(cut)) is None:
                holders = cuts[cut] = _holders(key, specs[0].shape, listed)
            boxes[key] = holders
        return boxes

    @staticmethod
    def _per_rank(personal: Sequence[Personal]) -> dict[str, list[Holders]]:
        ranks: dict[str, dict[int | str | None, list[int]]] = {}
        for rank, each in enumerate(personal):
            for key, label in each.per_rank.items():
                ranks.setdefault(key, {}).setdefault(label, []).append(rank)
        return {key: [Holders(to_runs(r), label) for label, r in labels.items()] for key, labels in ranks.items()}


def _holders(key: str, shape: Shape, listed: list[int | Box]) -> dict[Box, list[int]]:
    """The ranks that hold each box, from a list in which each rank is followed by its boxes."""
    holders: dict[Box, list[int]] = {}
    rank = 0
    for each in listed:
        if isinstance(each, int):
            rank = each
        else:
            holders.setdefault(each, []).append(rank)
    if not covers_exactly(holders, shape):
        given = sum(math.prod(box.size) for box in holders)
        some = "; ".join(f"rank {ranks[0]} has {b.size} at {b.offset}" for b, ranks in list(holders.items())[:8])
        raise UnsavableError(
            f"The pieces of {key} leave a gap or overlap: they hold {given} elements of a tensor of "
            f"shape {shape} ({some}). Correct their offsets, and give every piece on some rank."
        )
    return holders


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
