"""The rules that a run is kept by, as its jobs have stored them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

import msgspec

from waypost.errors import CorruptError, NotFoundError
from waypost.format import sealed
from waypost.run.names import next_numbered_key
from waypost.run.retention import Keep, Ranking
from waypost.storage.base import Store


class _Best(msgspec.Struct):
    metric: str
    count: Annotated[int, msgspec.Meta(ge=1)]
    by: Annotated[str, msgspec.Meta(pattern="^(lowest|highest)$")]


class Rules(sealed.Sealed, kw_only=True):
    last: int | None
    every: int | None
    weights_every: int | None
    best: list[_Best]
    """The job's own rankings, and those that it has taken over from earlier jobs."""
    guarded: bool
    """Whether the job may roll back past its newest checkpoint."""

    @classmethod
    def of(cls, keep: Keep, rankings: Sequence[Ranking], *, guarded: bool) -> Rules:
        return cls(
            **sealed.current(["rules"]),
            last=keep.last,
            every=keep.every,
            weights_every=keep.weights_every,
            best=[_Best(*each) for each in rankings],
            guarded=guarded,
        )

    @property
    def rankings(self) -> list[Ranking]:
        return [Ranking(each.metric, each.count, each.by) for each in self.best]


def read(run: Store, keys: Sequence[str]) -> Rules | None:
    """The newest that are whole. If there are some and none is whole, this raises `CorruptError`."""
    for key in reversed(keys):
        with suppress(CorruptError, NotFoundError):
            return sealed.read(run, key, Rules)
    if keys:
        raise CorruptError.of_file(f"{run.url}/{keys[-1]}", "is damaged, so the run's best checkpoint is not known")
    return None


def put(run: Store, earlier: Sequence[str], rules: Rules) -> None:
    """The `earlier` files stay, since a listing that is under way could otherwise miss both old and new."""
    run.create(next_numbered_key("rules", earlier), sealed.seal(rules))
