"""The rules that a run is kept by, as its jobs have stored them."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated

import msgspec

from waypost.errors import CorruptError, NotFoundError
from waypost.format import sealed
from waypost.run.names import MARKS
from waypost.run.retention import Keep, Ranking
from waypost.storage.base import Store

_NAME = re.compile(r"rules\.([0-9]{1,18})\.[0-9a-f]{8}\.json")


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


def keys_among(names: Iterable[str]) -> list[str]:
    """Of the files in `marks/`, those that hold rules, oldest first."""
    found = sorted((int(match[1]), match[0]) for match in map(_NAME.fullmatch, names) if match)
    return [f"{MARKS}/{name}" for _, name in found]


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
    number = int(earlier[-1].split(".")[1]) + 1 if earlier else 1
    run.create(f"{MARKS}/rules.{number}.{secrets.token_hex(4)}.json", sealed.seal(rules))
