"""Where a Lightning job stands in its data. Lightning fetches one batch ahead from a loader that has no length."""

from __future__ import annotations

import copy
import logging
import sys
from typing import Any

from waypost.data import Batches
from waypost.data.habits import LoaderParts
from waypost.data.loaders import Loaders
from waypost.data.passes import PassProgress
from waypost.data.torch_loaders import inside, is_called
from waypost.errors import MismatchError
from waypost.interop import released_data
from waypost.state.kinds import loaders
from waypost.state.markers import is_stateful

log = logging.getLogger("waypost")


class LightningLoaders:
    """Has the passes of the trainer's `CombinedLoader` go through `Loaders`."""

    def __init__(self, fit_loop: Any) -> None:
        self._fit_loop, self._ranks = fit_loop, 1
        self._loaders = Loaders(remedy="")
        self._loader: Any = None
        self._kind: Any = None
        self._own_at_start: list[Any] = []
        """Where only some loaders keep their place, a resume reads them all again from the pass's start."""
        self.is_muted = False
        """Lightning opens a pass as it sets a loader up. Before a resume, that pass would be one too many."""

    def watch(self) -> None:
        """From before the first validation, whose workers may be persistent."""
        self._loaders.watch()

    def follow(self, loader: Any, ranks: int) -> None:
        self._let_go_of_the_loader()
        self._loader, self._kind, self._ranks, feed = loader, type(loader), ranks, self
        home = next(each.__module__ for each in self._kind.__mro__[::-1] if each.__name__ == "CombinedLoader")

        class Followed(self._kind):  # type: ignore[name-defined]
            def __iter__(self) -> Any:
                if feed.is_muted:
                    modes = sys.modules[home]._SUPPORTED_MODES
                    self._iterator = modes[self._mode]["iterator"](self.flattened, self._limits)  # For its length.
                else:
                    feed._begin_pass(super().__iter__, super().__next__)
                return self

            def __next__(self) -> Any:
                if feed.is_muted:
                    raise StopIteration
                current = feed._loaders.current
                return next(current) if current else super().__next__()

        loader.__class__ = Followed

    @property
    def _fetches_ahead(self) -> bool:
        """`limit_train_batches`, or a second loader, can give a stream a length."""
        fetcher = self._fit_loop._data_fetcher
        return bool(getattr(fetcher, "prefetch_batches", 0)) and fetcher.length is None

    @property
    def is_following(self) -> bool:
        return self._loader is not None

    def let_go(self) -> None:
        self._let_go_of_the_loader()
        self._loaders.let_go()

    def _let_go_of_the_loader(self) -> None:
        if self._loader is not None:
            self._loader.__class__, self._loader = self._kind, None

    def _begin_pass(self, begin: Any, fetch: Any) -> None:
        def iterator() -> Any:
            begin()
            return _Calls(fetch)

        self.end_epoch()
        is_mixed = not all(map(is_stateful, self._loader.flattened))
        self._own_at_start = copy.deepcopy(self._own_states()) if is_mixed else []
        self._loaders.begin(self._loader, self._ranks).open(iterator)

    def end_epoch(self) -> None:
        if (current := self._loaders.current) and self._fetches_ahead:  # Lightning drops what it had fetched ahead.
            current.take_back(lambda loader: isinstance(loader, Batches))
        if current:
            self._loaders.end_epoch()
            self._end_restores()

    def state(self) -> dict[str, Any]:
        own = self._own_at_start if self._loaders.current else self._own_states()
        return self._loaders.state(ahead=self._fetches_ahead) | {"own": own}

    def _own_states(self) -> list[Any]:
        return [each.state_dict() for each in self._loader.flattened if _keeps_its_place(each)]

    def load(self, stored: dict[str, Any], batches: int | None, *, keeps_loaders: bool) -> None:
        """After `batches` of the epoch, or with None between two epochs."""
        self.is_muted = False
        if "moments" in stored:
            self._go_on_as_released(stored, batches)
        else:
            self._loaders.load(stored, keeps_loaders=keeps_loaders)
            for loader, state in zip(filter(_keeps_its_place, self._loader.flattened), stored["own"], strict=False):
                loader.load_state_dict(state)
        if batches is None:
            self._end_restores()

    def take_up(self, batches: int) -> None:
        """Open the pass that was loaded."""
        try:
            with self._loaders.replaying():
                iter(self._fit_loop._data_fetcher)
        except MismatchError as error:  # Lightning itself goes by the count of batches, whatever has changed.
            log.warning("%s So the loader only skips %d batches, and may repeat samples.", error, batches)
            self._loaders.end_pass(goes_on=False)
            self._loaders.progress = PassProgress(batches)
            with self._loaders.replaying():
                iter(self._fit_loop._data_fetcher)

    def _end_restores(self) -> None:
        """litdata's loader goes back to its loaded state until it has run out, and Lightning never asks that far."""
        for loader in self._loader.flattened:
            if is_called(loader, "StreamingDataLoader") and hasattr(loader, "restore"):
                loader.restore = False

    def _go_on_as_released(self, stored: dict[str, Any], batches: int | None) -> None:
        self._loaders.forget(keeps_loaders=True)
        if batches is not None:
            parts = LoaderParts(self._loader, inside(self._loader)[0])
            paths = {id(parts.fields[path].holder): path for path in parts.streams}
            self._loaders.progress = released_data.of_lightning(stored, self._loader, batches, paths)
            return
        for loader, state in zip(filter(is_stateful, self._loader.flattened), stored["states"], strict=True):
            loader.load_state_dict(state)
            if loaders.is_stateful_loader(loader):
                iter(loader)  # Which takes the state of the epoch that has ended, so that the next begins a new one.
        for generator, state in zip(released_data.generators_of(self._loader), stored["generators"], strict=False):
            generator.set_state(state)


class _Calls:
    def __init__(self, fetch: Any) -> None:
        self._fetch = fetch

    def __next__(self) -> Any:
        return self._fetch()


def _keeps_its_place(loader: Any) -> bool:
    """From one epoch to the next. torchdata's is followed as any torch loader is."""
    return is_stateful(loader) and not loaders.is_stateful_loader(loader)
