"""Optimizer state that only one rank keeps up to date, as Muon's is, when the number of ranks changes.

Nothing says which rank will own a parameter next, so every rank gets its owner's state. Hashes of what was handed out
are saved from then on: at the next change, they tell the copies that nobody has touched from the one that counts.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import xxhash

from waypost.format import containers
from waypost.format.keys import OWN_ITEM
from waypost.format.record import VariedEntry
from waypost.format.values import ENTRY
from waypost.run.reader import follow, variants
from waypost.state import memory
from waypost.state.optimizer_view import Member, OptimizerView, handed_out
from waypost.state.phases import Finishing
from waypost.state.restorer import Restorer


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """A hash of each, but for the zeros that an optimizer begins with on every rank."""
    if branch := containers.split(value) or containers.split_instance(value):
        for part, _, child in branch.named():
            yield from _leaves(child, f"{path}/{part}")
    elif type(value) is torch.Tensor and value.layout is torch.strided:
        raw = memory.raw_copy(value)
        if raw.numel() and raw.flatten().view(torch.uint8).any():
            yield path, xxhash.xxh3_64_hexdigest(memory.bytes_of(raw))
    elif isinstance(value, int | float | str) and value:
        yield path, repr(value)


class Owners:
    """For one load of one optimizer."""

    def __init__(self, restorer: Restorer, key: str, view: OptimizerView) -> None:
        self._restorer, self._key, self._holder = restorer, key, view.holder
        self._stale: dict[str, str] = {}
        if (stored := f"{OWN_ITEM}/handed_out/{key}") in restorer.source.entries:
            for _, found in variants(restorer.source, stored):
                self._stale |= restorer.decode(restorer.source.value(found), None)

    def rank_for(self, member: Member) -> int | None:
        """The saved rank whose state of `member` this rank is to load."""
        restorer, key = self._restorer, f"{self._key}/state/{member.name}"
        if restorer.scope.as_rank is not None or key not in restorer.source.entries:
            return restorer.scope.as_rank
        varied = [each for each in restorer.keys_at(key) if isinstance(follow(restorer.source, each)[1], VariedEntry)]
        ranks: dict[Any, int] = {}
        for rank in range(restorer.source.world_size) if varied and type(member.like) in memory.PLAIN_TENSORS else ():
            with restorer.within(as_rank=rank):
                if restorer.pick(key):
                    picked = (restorer.pick(each) for each in varied)
                    ranks.setdefault(tuple(found and (id(found.entry), found.rank) for found in picked), rank)
        held = {rank: set(_leaves(restorer.read_now(ENTRY, key, as_rank=rank), member.name)) for rank in ranks.values()}
        fresh = {rank: leaves - self._stale.items() for rank, leaves in held.items()}
        fullest = max(held, key=lambda rank: (len(fresh[rank]), len(held[rank])), default=None)
        if fullest is None or not all(leaves <= fresh[fullest] for leaves in fresh.values()):
            return None
        restorer.take_all(key)
        return fullest

    def remember(self, states: list[tuple[Member, Any]]) -> None:
        self._restorer.then(partial(self._remember, states), Finishing.OBJECTS)

    def _remember(self, states: list[tuple[Member, Any]]) -> None:
        restorer, hashes = self._restorer, self._stale
        if not restorer.same_world:
            # torch's own optimizers keep all state on all ranks.
            may_own = len(restorer.terms.members) > 1 and not type(self._holder).__module__.startswith("torch.")
            hashes = {path: each for member, state in states if may_own for path, each in _leaves(state, member.name)}
        if hashes or self._holder in handed_out:
            handed_out[self._holder] = hashes
