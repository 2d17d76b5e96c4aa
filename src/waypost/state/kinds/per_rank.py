"""`PerRank`: a rank gets back its own value, or what `on_resize` makes of all that were saved."""

from __future__ import annotations

from typing import Any

import torch

from waypost.format import containers
from waypost.format.layout import from_runs, in_runs
from waypost.format.record import Holders
from waypost.format.values import Tree, type_of
from waypost.run.reader import lowest
from waypost.state.kinds.kind import Kind
from waypost.state.markers import PerRank, is_stateful
from waypost.state.phases import Finishing
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk
from waypost.state.streams import stream_of


def save(walk: SaveWalk, key: str, value: PerRank[Any], _: object) -> Tree:
    walk.out.personal.per_rank[key] = value.key
    return walk.entry(value.obj, key)


def restore(restorer: Restorer, tree: Tree, key: str, live: PerRank[Any], _: object) -> Any:
    rank, saved = restorer.terms.rank, restorer.source.per_rank.get(key, ())
    keyed = live.key is not None and any(holders.key is not None for holders in saved)
    as_rank: int | None
    peers: list[int] = []
    if keyed:
        assert live.key is not None
        restorer.findings.per_rank_keys[key] = live.key
        mine = next((holders.ranks for holders in saved if holders.key == live.key), None)
        if mine is None or key in restorer.terms.resized:
            return _on_resize(restorer, tree, key, live, saved, "the set of its keys has changed")
        if restorer.same_world and in_runs(rank, mine):
            as_rank = rank
        else:
            as_rank, peers = lowest(mine), list(from_runs(mine))
    elif restorer.same_world and (not saved or any(in_runs(rank, holders.ranks) for holders in saved)):
        as_rank = rank
    elif saved or (live.on_resize != "error" and (type_of(tree) != "entry" or key in restorer.source.entries)):
        change = f"it was saved by {restorer.source.world_size} ranks, of which this is none"
        return _on_resize(restorer, tree, key, live, saved, change)
    else:
        as_rank = None
    with restorer.within(as_rank=as_rank, peers=peers):
        loaded = restorer.decode(tree, key, live.obj)
    restorer.then(lambda: setattr(live, "obj", restorer.assign(live.obj, loaded)), Finishing.OBJECTS)
    return live


def _on_resize(restorer: Restorer, tree: Tree, key: str, live: PerRank[Any], saved: Any, change: str) -> PerRank[Any]:
    restorer.take_all(key)
    if live.on_resize == "error":
        restorer.findings.problems.append(
            f'{key} is a PerRank, and {change}; give it on_resize="reset" or a function that merges'
        )
    elif isinstance(live.on_resize, str):
        restorer.findings.reset.append(key)
    else:
        restorer.findings.merged.append(key)
        values = [restorer.read_now(tree, key, as_rank=rank) for rank in _savers(restorer, saved)]
        if not restorer.findings.problems:
            merged = live.on_resize(values)
            restorer.then(lambda: setattr(live, "obj", _put(live.obj, merged)), Finishing.OBJECTS)
    return live


def _savers(restorer: Restorer, saved: list[Holders]) -> list[int]:
    """One saved rank for each key, or every rank that held the value."""
    if not saved:
        return list(range(restorer.source.world_size))
    if all(holders.key is None for holders in saved):
        return sorted(rank for holders in saved for rank in from_runs(holders.ranks))
    ordered = sorted(saved, key=lambda holders: (type(holders.key).__name__, holders.key))
    return [lowest(holders.ranks) for holders in ordered]


def _put(live: Any, value: Any) -> Any:
    """Load a merge function's result into `live`, in place where it can be."""
    if value is live:
        return live
    if is_stateful(live) and not is_stateful(value):
        live.load_state_dict(value)
        return live
    if (stream := stream_of(live)) and (given := stream_of(value)):
        stream.set(given.get())
        return live
    if isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor):
        if (live.shape, live.dtype) != (value.shape, value.dtype):
            return value
        with torch.no_grad():
            return live.copy_(value)
    if isinstance(live, dict) and type(value) is type(live):
        value = type(live)({name: _put(live.get(name), child) for name, child in value.items()})
    elif type(live) is type(value) is list:
        value = [_put(live[index], child) if index < len(live) else child for index, child in enumerate(value)]
    return containers.Assigner()(live, value)


KIND = Kind(save=save, restore=restore, contents=lambda value: [(value.obj, 1)])
