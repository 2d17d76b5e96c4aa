"""Noticing that replicas which training should keep equal are not, and which ranks are the odd ones."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import torch

from waypost.cluster.board import name_ranks
from waypost.cluster.channel import Operation
from waypost.events import ReplicasDiffer
from waypost.format.layout import to_runs
from waypost.saving.replicas import live_digests, overall_digest
from waypost.state.manifest import Captured

_MOST_KEYS, _MOST_HOSTS = 100, 4
Replicas = dict[bytes, dict[str, bytes]]
"""For each group of replicas that a rank is in, the digests of its parameters."""


class Expected(NamedTuple):
    """What one rank should have in common with others."""

    rank: int
    """Its global one."""
    plain: dict[bytes, list[str]]
    """The keys of tensors that the save compares anyway."""
    sharded: Replicas
    """Only one replica of a DTensor is staged, so these are taken from live memory."""

    @classmethod
    def of(cls, captured: Captured, rank: int) -> Expected:
        expected, manifest = cls(rank, {}, {}), captured.manifest
        addresses = list(map(torch.Tensor.data_ptr, captured.tensors)) if captured.copies else []
        own = tuple(f"{key}/" for key in captured.personal.per_rank)
        for ranks, wanted in captured.copies:
            group = msgspec.msgpack.encode(to_runs(ranks))
            keys = [key for key, parts in captured.parts.items() if parts and addresses[parts[0].tensor] in wanted]
            keys = [key for key in keys if key not in manifest.aliases and not f"{key}/".startswith(own)]
            placed = {index for index, spec in enumerate(manifest.specs) if spec.placement}
            expected.plain.setdefault(group, []).extend(key for key in keys if manifest.tensors[key] not in placed)
            sharded = [key for key in keys if manifest.tensors[key] in placed]
            expected.sharded.setdefault(group, {}).update(live_digests(captured, sharded))
        return expected

    def digests(self, compared: Mapping[str, bytes]) -> Replicas:
        """A key that is not in `compared` has been found equal on all ranks before it was staged."""
        return {
            group: {key: compared[key] for key in keys if key in compared} | self.sharded[group]
            for group, keys in self.plain.items()
        }


def summed_up(digests: Replicas) -> dict[bytes, bytes]:
    return {group: overall_digest(each) for group, each in digests.items() if each}


def any_differ(sums: Sequence[dict[bytes, bytes]]) -> bool:
    pairs = {pair for each in sums for pair in each.items()}
    return len(pairs) > len(dict(pairs))


class _Account(msgspec.Struct, array_like=True):
    rank: int
    host: str
    digests: Replicas


def find_minority(operation: Operation, step: int, rank: int, digests: Replicas) -> ReplicasDiffer | None:
    """A round for all ranks, once `any_differ`."""
    own = _Account(rank, socket.gethostname(), digests)
    return operation.agree(own, lambda each: _judge(step, each), types=(_Account, ReplicasDiffer | None))


def _judge(step: int, accounts: list[_Account]) -> ReplicasDiffer | None:
    held: dict[tuple[bytes, str], dict[int, bytes]] = {}
    for account in accounts:
        for group, digests in account.digests.items():
            for key, digest in digests.items():
                held.setdefault((group, key), {})[account.rank] = digest
    keys, odd, tied = dict[str, None](), set[int](), set[int]()
    for (_, key), digests_by_rank in held.items():
        (common, count), *others = Counter(digests_by_rank.values()).most_common(2)
        if others:
            keys[key] = None
            if count > others[0][1]:
                odd.update(rank for rank, digest in digests_by_rank.items() if digest != common)
            else:
                tied.update(digests_by_rank)
    if not keys:
        return None
    ranks, host_of = sorted(odd or tied), {account.rank: account.host for account in accounts}
    hosts = [host_of[rank] for rank in ranks]
    named = list(dict.fromkeys(hosts))
    who = f"{name_ranks(ranks)} on {', '.join(named[:_MOST_HOSTS])}{', ...' * (len(named) > _MOST_HOSTS)}"
    what = next(iter(keys)) + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")
    how = f"the minority is {who}" if odd else f"there is no majority among {who}"
    return ReplicasDiffer(step, list(keys)[:_MOST_KEYS], ranks, hosts, f"the replicas of {what} differ: {how}")
