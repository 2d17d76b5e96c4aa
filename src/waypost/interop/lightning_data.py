"""Where a Lightning job stands in its data. Lightning fetches one batch ahead from a loader that has no length."""

from __future__ import annotations

from typing import Any

import torch

from waypost.data import Batches
from waypost.interop import draws
from waypost.state.kinds import loaders
from waypost.state.markers import is_stateful


class LightningLoaders:
    """Follows the fetches from the trainer's `CombinedLoader`, and makes them again after a resume."""

    def __init__(self) -> None:
        self._loader: Any = None
        self._kind: Any = None
        self._moments: dict[str, Any] = {}
        """The random streams before the epoch's `iter`, before its first fetch, and before a fetch ahead."""
        self._states_before: list[Any] | None = None
        self._replay: tuple[dict[str, Any], int] | None = None
        self._fetches_ahead = False

    def follow(self, loader: Any) -> None:
        self.let_go()
        self._loader, self._kind, feed = loader, type(loader), self
        self._fetches_ahead = not all(map(_has_length, loader.flattened))

        class Followed(self._kind):  # type: ignore[name-defined]
            def __iter__(self) -> Any:
                feed._begin_epoch()
                return self

            def __next__(self) -> Any:
                feed._before_fetch()
                return super().__next__()

        loader.__class__ = Followed

    @property
    def is_following(self) -> bool:
        return self._loader is not None

    def let_go(self) -> None:
        if self._loader is not None:
            self._loader.__class__, self._loader = self._kind, None

    @property
    def _stateful(self) -> list[Any]:
        return list(filter(is_stateful, self._loader.flattened))

    @property
    def _generators(self) -> list[torch.Generator]:
        holders = [each for loader in self._loader.flattened for each in (loader, getattr(loader, "sampler", None))]
        return [found for each in holders if isinstance(found := getattr(each, "generator", None), torch.Generator)]

    def _begin_epoch(self) -> None:
        for loader, state in zip(self._stateful, self._states_before or (), strict=False):
            if isinstance(loader, Batches):  # Lightning drops the batch that it had fetched ahead.
                loader.load_state_dict(state)
        replay, self._replay, self._states_before = self._replay, None, None
        if replay is None:
            self._moments = {"at_iter": draws.take(self._generators)}
            self._kind.__iter__(self._loader)
            return
        stored, batches = replay
        self._moments = stored["moments"]
        if is_resumable := len(self._stateful) == len(self._loader.flattened):
            self._load(stored["states"])
        draws.give(self._moments.get("at_iter"), () if is_resumable else self._generators)
        self._kind.__iter__(self._loader)
        draws.give(self._moments.get("at_first"), () if is_resumable else self._generators)
        for _ in range(0 if is_resumable else batches):
            self._kind.__next__(self._loader)
        draws.give(self._moments.get("ahead"))

    def _before_fetch(self) -> None:
        if "at_first" not in self._moments:
            self._moments["at_first"] = draws.take(self._generators)
        if self._fetches_ahead:
            self._moments["ahead"], self._states_before = draws.take(), [each.state_dict() for each in self._stateful]

    def _load(self, states: list[Any]) -> None:
        for loader, state in zip(self._stateful, states, strict=True):
            loader.load_state_dict(state)

    def state(self) -> dict[str, Any]:
        states = self._states_before if self._fetches_ahead else [each.state_dict() for each in self._stateful]
        return {
            "moments": dict(self._moments),
            "states": states or [],
            "generators": [each.get_state() for each in self._generators],
        }

    def go_on(self, stored: dict[str, Any], fetcher: Any, batches: int | None) -> None:
        """After `batches` of the epoch, or with None between two epochs. It changes the global random streams."""
        self._states_before = None
        if batches is None:
            self._load(stored["states"])
            for loader in filter(loaders.is_stateful_loader, self._stateful):
                iter(loader)  # Which takes the state of the epoch that has ended, so that the next begins a new one.
        else:
            self._replay = stored, batches
            iter(fetcher)
        for generator, state in zip(self._generators, stored["generators"], strict=False):
            generator.set_state(state)


def _has_length(loader: Any) -> bool:
    try:
        len(loader)
    except (TypeError, NotImplementedError):
        return False
    return True
