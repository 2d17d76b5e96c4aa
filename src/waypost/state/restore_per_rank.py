"""Loading values that differed between ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from waypost.format import containers
from waypost.format.keys import escape
from waypost.format.layout import from_runs, in_runs
from waypost.format.record import Holders, ValueEntry, VariedEntry
from waypost.format.values import MAX_DEPTH, Tree, type_of
from waypost.run.reader import Found, lowest, variants
from waypost.state.markers import PerRank, is_stateful
from waypost.state.streams import stream_of

if TYPE_CHECKING:
    from waypost.state.restore import Restorer

ABSENT: Any = object()
"""In place of a tree that could not be had. The reason is among the findings."""


class _ConflictError(Exception):
    pass


def _unwrapped(tree: Tree) -> Tree:
    return tree.get("value") if type_of(tree) == "object" and "of" not in tree else tree


def _fields(tree: Tree) -> dict[str, Tree] | None:
    """The children of a dict with string keys."""
    if type_of(tree) in ("dict", "ordered_dict") and type(tree.get("value")) is dict:
        fields: dict[str, Tree] = tree["value"]
        return fields
    return None


def _union(one: Tree, other: Tree, key: str, partial: set[str], depth: int = 0) -> Tree:
    """Two ranks' trees as one. `partial` gains the keys that only one of them has."""
    if one == other:
        return one
    first, second = _fields(one), _fields(other)
    if first is None or second is None or depth > MAX_DEPTH:
        raise _ConflictError
    partial.update(f"{key}/{escape(name)}" for name in first.keys() ^ second.keys())
    both = {n: _union(first[n], second[n], f"{key}/{escape(n)}", partial, depth + 1) for n in first if n in second}
    return {**one, "value": {**first, **second, **both}}


def _wanted_part(restorer: Restorer, tree: Tree, key: str, live: Any, partial: set[str]) -> Tree:
    """`tree` without the partial keys that `live` does not have. Some other rank must take those."""
    fields = _fields(tree)
    if fields is None:
        return tree
    kept = {}
    for name, child in fields.items():
        below = f"{key}/{escape(name)}"
        is_here = isinstance(live, dict) and name in live
        if below in partial:
            (restorer.findings.accepted if is_here else restorer.findings.offered).add(below)
        if is_here or below not in partial:
            kept[name] = _wanted_part(restorer, child, below, live[name] if is_here else None, partial)
    return {**tree, "value": kept}


def _wants_more(restorer: Restorer, tree: Tree, key: str, live: Any) -> bool:
    """Whether `live` has a tensor that another rank saved, as when stages are split anew."""
    fields = _fields(tree)
    if fields is None or not isinstance(live, dict):
        return False
    return any(
        _wants_more(restorer, fields[name], f"{key}/{escape(name)}", child)
        if name in fields
        else f"{key}/{escape(name)}" in restorer.source.entries
        for name, child in live.items()
        if type(name) is str
    )


def value_for(restorer: Restorer, found: Found | None, key: str, live: Any) -> Tree:
    """The tree that this rank is to load from `key`, given its own if it has one.

    Dicts that differ only in which keys they have, as those of pipeline stages do, are merged.
    """
    source = restorer.source
    own = source.value(found) if found else ABSENT
    if found and key not in restorer.terms.resized:
        if isinstance(source.entries[key], VariedEntry) and _wants_more(restorer, _unwrapped(own), key, live):
            restorer.findings.split_anew.append(key)
        return own
    partial: set[str] = set()
    merged = ABSENT
    try:
        for variant in variants(source, key):
            if not isinstance(variant.entry, ValueEntry):
                raise _ConflictError
            tree = _unwrapped(source.value(variant))
            merged = tree if merged is ABSENT else _union(merged, tree, key, partial)
    except _ConflictError:
        if not found:
            restorer.differs(key)
        return own
    return _wanted_part(restorer, merged, key, live, set() if restorer.detached else partial)


def restore(restorer: Restorer, tree: Tree, key: str, live: PerRank[Any]) -> Any:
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
    restorer.then(lambda: setattr(live, "obj", restorer.assign(live.obj, loaded)), turn=2)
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
            restorer.then(lambda: setattr(live, "obj", _put(live.obj, merged)), turn=2)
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
