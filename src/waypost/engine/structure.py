"""The structure of the whole job's state, put together from the ranks' manifests. No I/O."""

from __future__ import annotations

import heapq
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import msgspec

from waypost.cluster.board import name_ranks
from waypost.errors import UnsavableError
from waypost.format.layout import Box, covers_exactly, from_runs, to_runs
from waypost.format.record import Holders
from waypost.state.manifest import Manifest, Personal, Spec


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


class Structure:
    """Who holds what. It refuses pieces that do not cover their tensor, and is reused while nothing changes."""

    def __init__(self, teams: Sequence[Team], personal: Sequence[Personal]) -> None:
        self.teams = teams
        self.size = len(personal)
        self._ranks: dict[tuple[int, ...], list[int]] = {}
        self._whole_meshes: set[Hashable] = set()
        self.holdings = self._holdings()
        self.aliases = self._aliases()
        self.boxes = self._boxes(personal)
        self.per_rank = self._per_rank(personal)
        self.compared = [
            key
            for key, holdings in self.holdings.items()
            if key not in self.aliases and key not in self.boxes and self._needs_comparing(key, holdings)
        ]
        """The tensors whose content decides how they are stored."""

    def ranks_of(self, teams: tuple[int, ...]) -> list[int]:
        if teams not in self._ranks:
            self._ranks[teams] = sorted(rank for team in teams for rank in self.teams[team].ranks)
        return self._ranks[teams]

    def _holdings(self) -> dict[str, list[Holding]]:
        found: dict[str, dict[Hashable, tuple[Spec | None, int, list[int]]]] = {}
        for team, (outline, _) in enumerate(self.teams):
            specs = outline.manifest.specs
            # Without the form, which may differ between ranks that hold one tensor.
            kinds = [(s.dtype, s.shape, s.part, s.placement, s.in_pieces, s.form.numpy) for s in specs]
            for key, index in outline.manifest.tensors.items():
                replica = outline.replicas.get(key, 0)
                kind = kinds[index], replica
                found.setdefault(key, {}).setdefault(kind, (specs[index], replica, []))[2].append(team)
            for key in outline.manifest.values:
                found.setdefault(key, {}).setdefault(None, (None, 0, []))[2].append(team)
        holdings = {
            key: [Holding(spec, tuple(teams), replica) for spec, replica, teams in kinds.values()]
            for key, kinds in found.items()
        }
        for key, held in holdings.items():
            for holding in held:
                self._check_mesh(key, holding)
        return holdings

    def _check_mesh(self, key: str, holding: Holding) -> None:
        placement = holding.spec and holding.spec.placement
        if placement and (placement.ranks, holding.teams) not in self._whole_meshes:
            if lacking := set(from_runs(placement.ranks)).difference(self.ranks_of(holding.teams)):
                raise UnsavableError(
                    f"{key} is a DTensor, but {name_ranks(lacking)} of its mesh did not give it, or not with "
                    "the same shape, dtype and placements. Give all ranks of a mesh the same DTensors."
                )
            self._whole_meshes.add((placement.ranks, holding.teams))

    def _teams_with(self, key: str) -> set[int]:
        return {team for holding in self.holdings[key] for team in holding.teams}

    def _aliases(self) -> dict[str, str]:
        """The keys that are another key's memory on every rank that has either."""
        aliases = {}
        for key in {key for team in self.teams for key in team.outline.manifest.aliases}:
            teams = self._teams_with(key)
            first, *others = {self.teams[team].outline.manifest.aliases.get(key) for team in teams}
            if first is not None and not others and self._teams_with(first) == teams:
                aliases[key] = first
        return aliases

    def _needs_comparing(self, key: str, holdings: list[Holding]) -> bool:
        if all(holding.spec is None for holding in holdings):
            return False
        spec, teams, _ = holdings[0]
        if len(holdings) > 1 or any(key in self.teams[team].outline.manifest.aliases for team in teams):
            return True
        return spec is not None and spec.placement is None and len(self.ranks_of(teams)) > 1

    def _boxes(self, personal: Sequence[Personal]) -> dict[str, dict[Box, list[int]]]:
        """For each tensor that was given in pieces, the ranks that hold each box."""
        boxes: dict[str, dict[Box, list[int]]] = {}
        for rank, each in enumerate(personal):
            for key, held in each.pieces.items():
                holders = boxes.setdefault(key, {})
                for box in held:
                    holders.setdefault(box, []).append(rank)
        for key, holders in boxes.items():
            specs = [holding.spec for holding in self.holdings[key] if holding.spec]
            if len(specs) > 1:
                kinds = ", ".join(f"{'pieces' if s.in_pieces else 'a tensor'} of {s.dtype} {s.shape}" for s in specs)
                raise UnsavableError(f"The ranks disagree about {key}: they gave {kinds}. Make them the same.")
            if not covers_exactly(holders, specs[0].shape):
                given = sum(math.prod(box.size) for box in holders)
                some = "; ".join(
                    f"rank {ranks[0]} has {b.size} at {b.offset}" for b, ranks in list(holders.items())[:8]
                )
                raise UnsavableError(
                    f"The pieces of {key} leave a gap or overlap: they hold {given} elements of a tensor of "
                    f"shape {specs[0].shape} ({some}). Correct their offsets, and give every piece on some rank."
                )
        return boxes

    @staticmethod
    def _per_rank(personal: Sequence[Personal]) -> dict[str, list[Holders]]:
        ranks: dict[str, dict[int | str | None, list[int]]] = {}
        for rank, each in enumerate(personal):
            for key, label in each.per_rank.items():
                ranks.setdefault(key, {}).setdefault(label, []).append(rank)
        return {key: [Holders(to_runs(r), label) for label, r in labels.items()] for key, labels in ranks.items()}
