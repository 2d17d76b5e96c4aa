"""What Waypost notes of a model beside its tensors. A note is JSON text, under the model's key."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

import msgspec

from waypost.format.keys import OWN_ITEM
from waypost.format.record import ValueEntry
from waypost.run.reader import first_held, held_by
from waypost.state.restorer import Restorer

T = TypeVar("T")


def read(restorer: Restorer, feature: str, key: str, kind: type[T]) -> list[T]:
    """This rank's own note. On another number of ranks: the first rank's, and those of the ranks in its place."""
    source, stored = restorer.source, f"{OWN_ITEM}/{feature}/{key}"
    if stored not in source.entries:
        return []
    if restorer.same_world:
        held = [restorer.pick(stored)]
    else:
        rank, before, now = restorer.terms.rank, source.world_size, len(restorer.terms.members)
        near = range(rank * before // now, -(-(rank + 1) * before // now))
        held = [first_held(source, stored), *(held_by(source, stored, each) for each in near)]
    distinct = [found for at, found in enumerate(held) if found and found not in held[:at]]
    try:
        if not all(isinstance(found.entry, ValueEntry) for found in distinct):
            raise TypeError("it is a tensor")
        return [msgspec.json.decode(restorer.decode(source.value(found), None), type=kind) for found in distinct]
    except (msgspec.MsgspecError, TypeError) as error:
        raise restorer.malformed(stored, error) from None


def live_name(restorer: Restorer, key: str, stored: str) -> str | None:
    """The name, in the model at `key`, of what had the key `stored`. None if the load leaves that out."""
    new = restorer.source.renamed(stored)
    return new.removeprefix(f"{key}/") if new and new.startswith(f"{key}/") else None


def by_live_name(restorer: Restorer, key: str, stored: Mapping[str, T]) -> dict[str, T]:
    return {name: each for old, each in stored.items() if (name := live_name(restorer, key, old)) is not None}


def by_key(key: str, named: Mapping[str, T]) -> dict[str, T]:
    return {f"{key}/{name}": each for name, each in named.items()}
