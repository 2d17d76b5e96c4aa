"""One pass over a script's own loader, which a resumed job can take up at any batch.

| the loader | a resume |
|---|---|
| a torch loader over samples with indices | has the sampler draw its order again, and loads only what is to come |
| a torch loader over a stream with a state | gives each worker's stream its state |
| any other with a `state_dict()` | loads that state |
| anything else | fetches the batches again, under the random streams that they were fetched under |
"""

from __future__ import annotations

import copy
import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from typing import Any, Self

import msgspec

from waypost.data import draws, resizing, torch_loaders
from waypost.data.crews import Crews, StoredCrew
from waypost.data.draws import Draws, Recording, Tape
from waypost.data.following import Follower, Open, is_persistent
from waypost.data.habits import LoaderParts
from waypost.data.resizing import Prefix, Sharing
from waypost.data.skipping import Bookmark, Skipping
from waypost.errors import MismatchError
from waypost.state.markers import is_stateful

log = logging.getLogger("waypost")


class PassProgress(msgspec.Struct):
    """How far one rank has come in a pass."""

    batches: int
    """Those that it has consumed, since the cut if there is one."""
    sharing: Sharing | None = None
    workers: int | None = None
    cut: Prefix | None = None
    shuffle: bytes | None = None
    fetches: Recording = msgspec.field(default_factory=Recording)
    """Call 0 is `iter()`."""
    bookmark: Bookmark | None = None
    states: list[Any] | None = None
    """Of loaders that keep their own."""
    generators: Draws = {}
    """The loader's own, as they stand now."""
    had_iterator: bool = False


class Pass:
    """An iterator over `iterable`. With `progress`, it goes on from there; see `Loaders.replaying`."""

    def __init__(self, iterable: Any, crews: Crews, ranks: int, progress: PassProgress | None, *, remedy: str) -> None:
        self._iterable, self._crews, self._remedy = iterable, crews, remedy
        self.loader, self._is_one_for_one = torch_loaders.inside(iterable)
        self._sharing = resizing.sharing_of(iterable, self.loader, ranks)
        self._workers = self.loader.num_workers if self.loader is not None else None
        self.is_resumed = progress is not None
        self._from = self._fitted(progress) if progress else PassProgress(0)
        self._had_iterator = False
        self._streams = draws.shared_streams()
        self.parts = LoaderParts(iterable, self.loader)
        self._own = [] if self.loader is not None and self._from.states is None else _with_states(iterable)
        self._own_states: deque[list[Any]] = deque(maxlen=1)
        self._tape = Tape(self._streams, self._from.fetches)
        self._route: Skipping | None = None
        self._iterator: Iterator[Any] | None = None
        self._calls = self.fetched = 0
        self.is_fetching = self._has_run_out = False
        self.opened: list[tuple[Any, StoredCrew | None]] = []
        """The loaders with persistent workers that it has opened, each with those workers as they were before."""

    # Before it is opened

    def refusal(self, why: str) -> MismatchError:
        return MismatchError(f"The epoch cannot go on where it was: {why}. Nothing was deleted. {self._remedy}".strip())

    def _fitted(self, progress: PassProgress) -> PassProgress:
        """`progress`, for the ranks, the batch size and the workers that there are now."""
        before, now = progress.sharing or self._sharing, self._sharing
        is_stream = self.loader is not None and torch_loaders.is_stream(self.loader.dataset)
        if before.samples not in (None, now.samples) and now.samples is not None:
            raise self.refusal(f"the data set had {before.samples:,} samples, and now has {now.samples:,}")
        if (before.ranks, before.batch_size) != (now.ranks, now.batch_size):
            return self._resized(progress, before)
        if progress.workers not in (None, self._workers) and self._workers is not None:
            if is_stream and max(progress.workers or 0, self._workers) > 1:
                raise self.refusal(f"the stream was read by {progress.workers} workers, and now by {self._workers}")
            mark = None if is_stream else progress.bookmark
            mark = mark and msgspec.structs.replace(mark, reports={}, next_worker=0)
            return msgspec.structs.replace(progress, bookmark=mark)
        return progress

    def _resized(self, progress: PassProgress, before: Sharing) -> PassProgress:
        now, cut = self._sharing, progress.cut or Prefix(0, progress.shuffle)
        if progress.states is not None:  # Such a loader knows best.
            return progress
        if not (progress.batches or progress.cut):
            return PassProgress(0)
        if not (before.is_one_order and now.is_one_order and before.batch_size):
            raise self.refusal(
                f"it had {_described(before)}, and now has {_described(now)}, and this loader cannot begin at a given "
                "sample. That takes a DistributedSampler or Accelerate's sharding, batches of one size, and for a "
                "stream at most one worker"
            )
        last = progress.bookmark.last if progress.bookmark else None
        cut = Prefix(cut.samples + progress.batches * before.batch_size, cut.shuffle, last[1] if last else cut.sign)
        first = {} if cut.shuffle else {call: each for call, each in progress.fetches.draws.items() if call < 2}
        return PassProgress(0, cut=cut, fetches=Recording(2 * bool(first), first))

    @property
    def is_cut(self) -> bool:
        return self._from.cut is not None

    def left(self) -> int | None:
        """The batches that are to come; None if the loader has no length."""
        with self._after_the_cut(self.loader), suppress(TypeError, NotImplementedError):
            return max(0, len(self._iterable) - max(self.fetched, self._from.batches))
        return None

    def _after_the_cut(self, loader: Any) -> Any:
        attributes = resizing.after(self._from.cut, loader) if loader is self.loader else {}
        return torch_loaders.with_attributes(loader, **attributes) if attributes else nullcontext()

    def find_generators(self, names: Any) -> None:
        """A data set may make its generator with its first sample."""
        if self.loader is not None and any(".dataset." in name and name not in self.parts.fields for name in names):
            with draws.undrawn(self._streams):
                torch_loaders.load_a_sample(self.loader.dataset)
            self.parts = LoaderParts(self._iterable, self.loader)

    # Iterating

    def go_live(self) -> None:
        """All that had been fetched has been fetched again."""
        draws.give(self._streams, self._from.generators)
        for tape in [self._tape, *([self._route.tape] if self._route else [])]:
            tape.go_live()

    def open(self, make: Callable[[], Iterator[Any]] | None = None) -> Self:
        """`make` stands in for `iter(iterable)`."""
        start, loader = self._from, self.loader
        self._streams |= self.parts.streams
        if loader is not None:
            if self.is_resumed and not start.had_iterator:
                torch_loaders.forget_own_position(loader)
            self._had_iterator = torch_loaders.has_iterator_in_hand(loader)
        for each, state in zip(self._own, start.states or (), strict=False):
            each.load_state_dict(copy.deepcopy(state))
        mark = start.bookmark
        if self._is_one_for_one and not (self._own or self._had_iterator):
            if mark is None and start.batches and not torch_loaders.is_stream(loader.dataset):
                mark = Bookmark(start.batches, sampler=Recording(0))
            self._route = Skipping(loader, self._streams, start.batches if mark else 0, mark)
        self._iterator = self._taped(make or (lambda: iter(self._iterable)))
        if mark and self._route:
            self._taped(self._iterator.__next__)
            self._calls = self._tape.calls = 1 + start.batches
        if (mark and self._route) or start.states is not None:
            self.fetched = start.batches
        elif start.batches:
            self._fetch_again(start)
        return self

    def _fetch_again(self, start: PassProgress) -> None:
        if start.fetches.has_gaps:
            log.warning(
                "The loader draws from the same random streams as training, and too often to keep all those draws. "
                "If its order depends on them, the rest of this epoch differs. Give it a generator of its own."
            )
        try:
            for _ in range(start.batches):
                next(self)
        except StopIteration:
            raise self.refusal(f"the loader has ended after {self.fetched} of the {start.batches} batches") from None

    def open_loader(self, loader: Any, original: Open) -> Any:
        """In place of `iter(loader)`, for any torch loader that the iterable opens."""
        route = self._route if loader is self.loader else None
        follower = Follower() if route else None
        if is_persistent(loader) and not (self.is_cut and torch_loaders.is_stream(loader.dataset)):
            follower = self._crews.follower_of(loader, original)
            if not any(each is loader for each, _ in self.opened):
                self.opened.append((loader, None if self._had_iterator else self._crews.of(loader)))
            self._crews.opened(loader)
        if route and follower:
            route.take_over(follower)
        # A loader whose `__iter__` is a generator draws its seed at the first batch. The unbroken run is past that.
        is_late = self._calls == 2 and self._from.batches and any(each is loader for each in self._own)
        with self._after_the_cut(loader), draws.undrawn(self._streams) if is_late else nullcontext():
            is_followed = follower and not torch_loaders.has_iterator_in_hand(loader)
            return follower.open(loader, original) if follower and is_followed else original(loader)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        assert self._iterator is not None
        if self._own:
            self._own_states.append(self._states_now())
        self._has_run_out = True
        batch = self._taped(self._iterator.__next__)
        self._has_run_out, self.fetched = False, self.fetched + 1
        if self.fetched == 1:  # A generator may have been made for the first batch.
            self.parts = LoaderParts(self._iterable, self.loader)
            self._streams |= self.parts.streams
        return batch

    def _taped(self, call: Callable[[], Any]) -> Any:
        """Where the sampler has a tape of its own, only the opening is on this one."""
        self._calls, self.is_fetching = self._calls + 1, True
        try:
            return call() if self._calls > 2 and self._route and self._route.goes_straight else self._tape(call)
        finally:
            self.is_fetching = False

    def take_back(self, is_wanted: Callable[[Any], bool]) -> None:
        """Have loaders with a state of their own serve their last batch again."""
        for loader, state in zip(self._own, self._own_states[-1] if self._own_states else (), strict=False):
            if is_wanted(loader):
                loader.load_state_dict(state)

    def _states_now(self) -> list[Any]:
        return copy.deepcopy([each.state_dict() for each in self._own])

    def progress(self, *, ahead: int) -> PassProgress:
        """`ahead` is 1 if the last fetch has not been consumed, and will be made again."""
        consumed, fetches, states = self.fetched - (ahead and not self._has_run_out), self._tape.recording(), None
        if self._own:
            states = self._own_states[-1] if ahead and self._own_states else self._states_now()
            again = self._tape.recording(whole_from=self._tape.calls - ahead).draws.get(self._tape.calls - 1)
            first = {call: each for call, each in fetches.draws.items() if call == 0}
            fetches = Recording(1 + ahead, first | ({1: again} if ahead and again else {}))
        return PassProgress(
            consumed,
            self._sharing,
            self._workers,
            self._from.cut,
            self._route.shuffle if self._route else None,
            fetches,
            self._route.bookmark(consumed) if self._route else None,
            states,
            draws.take(self.parts.streams),
            self._had_iterator,
        )

    def close(self, *, goes_on: bool) -> None:
        """If training `goes_on`, persistent workers are heard out, since their streams go on from what they fetched."""
        self._iterator, loader, route = None, self.loader, self._route
        if route:
            route.follower.route = None
            if goes_on and is_persistent(loader) and loader._iterator is not None:
                route.follower.is_silent = True
                with suppress(Exception):  # The script would never have seen the failure of these batches.
                    deque(loader._iterator, maxlen=0)
        if self.is_cut and torch_loaders.is_stream(loader.dataset):
            torch_loaders.forget_iterator(loader)


def _with_states(iterable: Any) -> list[Any]:
    """The loaders that keep their own state, if all do. Accelerate's has a `state_dict()` either way."""
    loaders = iterable.flattened if torch_loaders.is_called(iterable, "CombinedLoader") else [iterable]
    return loaders if all(is_stateful(getattr(each, "base_dataloader", each)) for each in loaders) else []


def _described(sharing: Sharing) -> str:
    ranks = f"{sharing.ranks} rank{'s' * (sharing.ranks > 1)}"
    return ranks if sharing.batch_size is None else f"{ranks} and batches of {sharing.batch_size}"
