"""The position in the data as releases 0.1 and 0.2 stored it for the trainers, in today's terms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from waypost.data import draws
from waypost.data.draws import Draws, Recording
from waypost.data.passes import PassProgress
from waypost.data.resizing import Prefix, Sharing
from waypost.data.skipping import Bookmark


def _draws(stored: Mapping[str, Any] | None, paths: Mapping[str, str] = {}) -> Draws:
    return {paths.get(name, name): draws.packed(state) for name, state in (stored or {}).items()}


def of_transformers(stored: Mapping[str, Any], ranks: int, *, is_stream: bool) -> PassProgress | None:
    """Accelerate had fetched one batch ahead, under the draws `at_last`."""
    batches, first, last = stored["batches"], _draws(stored["at_first"]), _draws(stored["at_last"])
    if not (batches or stored["skipped"]):
        return None
    ahead = {batches: last} if batches > 1 else {}
    mark = None if is_stream else Bookmark(batches, sampler=Recording(batches + 1, ahead))
    return PassProgress(
        batches,
        Sharing(ranks, stored["batch_size"], is_one_order=True),
        cut=Prefix(stored["skipped"]) if stored["skipped"] else None,
        fetches=Recording(batches + 1, {1: first} | ahead),
        bookmark=mark,
    )


def generators_of(combined: Any) -> list[torch.Generator]:
    """In the order in which they were stored."""
    holders = [each for loader in combined.flattened for each in (loader, getattr(loader, "sampler", None))]
    return [found for each in holders if isinstance(found := getattr(each, "generator", None), torch.Generator)]


def of_lightning(stored: Mapping[str, Any], combined: Any, batches: int, paths: Mapping[int, str]) -> PassProgress:
    """`paths` has the name of each of the loader's generators, by its id."""
    names = {str(number): paths.get(id(each), "") for number, each in enumerate(generators_of(combined))}
    moments = {name: _draws(each, names) for name, each in stored["moments"].items()}
    now = {names[str(at)]: state.numpy().tobytes() for at, state in enumerate(stored["generators"]) if str(at) in names}
    at_iter, at_first, ahead = (moments.get(name, {}) for name in ("at_iter", "at_first", "ahead"))
    if len(stored["states"]) == len(combined.flattened):
        shared = {name: at_iter[name] for name in at_iter.keys() - names.values()}
        return PassProgress(
            batches, fetches=Recording(2, {0: shared, 1: ahead}), states=stored["states"], generators=now
        )
    return PassProgress(
        batches, fetches=Recording(batches + 2, {0: at_iter, 1: at_first, batches + 1: ahead}), generators=now
    )
