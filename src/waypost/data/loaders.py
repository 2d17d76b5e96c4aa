"""Where a job stands in the loaders that its script has built. `Checkpointer.batches` and both trainers use this."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec

from waypost.data import draws, following, torch_loaders
from waypost.data.crews import Crews, StoredCrew
from waypost.data.habits import Habits
from waypost.data.passes import Pass, PassProgress
from waypost.data.resizing import OtherOrderError
from waypost.errors import CorruptError
from waypost.recovery.environment import place


class _Stored(msgspec.Struct):
    """It is stored as one text, so that the layout of a save stays the same from batch to batch."""

    crews: list[StoredCrew] = []
    progress: PassProgress | None = None
    ranks: int = 0


class Loaders:
    """An epoch has one pass, or several in a row. Between `watch` and `close`, all torch loaders are followed."""

    def __init__(self, *, remedy: str) -> None:
        """`remedy` says how to go on in an epoch that cannot be taken up."""
        self._remedy, self._crews = remedy, Crews()
        self._habits: defaultdict[int, Habits] = defaultdict(Habits)
        self._stored_habits: dict[int, dict[str, Any]] = {}
        self._older: dict[int, Any] = {}
        self._number = 0
        self.current: Pass | None = None
        self.progress: PassProgress | None = None
        """What was loaded, until its pass is taken up."""

    def watch(self) -> None:
        following.release(self._open)
        following.intercept(self._open)

    def close(self) -> None:
        following.release(self._open)
        self.end_pass(goes_on=False)

    def let_go(self) -> None:
        """No loop will follow. Workers end at once with their loader only if the collector has no part in that."""
        self.close()
        self._habits.clear()
        self._older = {}

    def _open(self, loader: Any, original: following.Open) -> Any:
        if type(loader.dataset).__module__.startswith("waypost.data.reader"):  # That of `Batches`.
            return original(loader)
        if self.current and self.current.is_fetching:
            return self.current.open_loader(loader, original)
        if not following.is_persistent(loader):
            return original(loader)
        follower = self._crews.follower_of(loader, original)
        self._crews.opened(loader)
        return original(loader) if torch_loaders.has_iterator_in_hand(loader) else follower.open(loader, original)

    def plan(self, iterable: Any, ranks: int) -> Pass:
        """The pass that `begin` would begin. It refuses progress that does not fit."""
        return Pass(iterable, self._crews, ranks, self.progress, remedy=self._remedy)

    def begin(self, iterable: Any, ranks: int, number: int = 0) -> Pass:
        """The epoch's pass of that `number`, not yet opened. It takes up the progress that was loaded."""
        self.end_pass(goes_on=True)
        if number - 1 in self._habits:
            self._habits[number - 1].end()
        self.watch()  # The script may have imported another kind of loader since.
        made, stored = self.plan(iterable, ranks), self._stored_habits.pop(number, None)
        if stored and made.loader is not None and not made.is_resumed:
            torch_loaders.forget_own_position(made.loader)
        made.find_generators(
            [*(stored["values"] if stored else ()), *(self.progress.generators if self.progress else ())]
        )
        self._habits[number].begin(made.parts, stored, self._older)
        self.current, self._number, self.progress = made, number, None
        if not self._stored_habits:
            self._older = {}
        return made

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Around `begin`, the pass's `open`, and the fetch of what had been fetched ahead. No global stream moves."""
        if self.progress is None:
            yield
            return
        try:
            with draws.undrawn(draws.shared_streams(on_devices=True)):
                yield
        except OtherOrderError:
            assert self.current is not None
            raise self.current.refusal(
                "the sampler has not drawn the order that it drew before. Either the sampler has changed, or its order "
                "comes from something that is in no state, such as a set of strings"
            ) from None
        assert self.current is not None
        self.current.go_live()

    def end_pass(self, *, goes_on: bool) -> None:
        if ended := self.current:
            self.current = None
            ended.close(goes_on=goes_on)
            self._habits[self._number].go_on_with(ended.parts)

    def end_epoch(self) -> None:
        """After the code at its end, and before that at the top of the next."""
        self.end_pass(goes_on=True)
        for habits in self._habits.values():
            habits.end()

    def state(self, *, ahead: int = 0) -> dict[str, Any]:
        """As plain data. For `ahead`, see `Pass.progress`."""
        current, habits = self.current, dict(self._stored_habits)
        for number, each in self._habits.items():
            if stored := each.at_start() if current and number == self._number else each.at_end():
                habits[number] = stored
        progress = current.progress(ahead=ahead) if current else self.progress
        states: dict[str, Any] = {}
        if progress:  # These are the script's values, and need not be JSON.
            mark, states["loaders"] = progress.bookmark, progress.states
            states["streams"] = {worker: each.state for worker, each in mark.reports.items()} if mark else {}
            if mark:
                bare = {worker: msgspec.structs.replace(each, state=None) for worker, each in mark.reports.items()}
                mark = msgspec.structs.replace(mark, reports=bare)
            progress = msgspec.structs.replace(progress, bookmark=mark, states=None)
        text = msgspec.json.encode(_Stored(self._crews.stored(current.opened if current else ()), progress, place()[1]))
        return {"text": text.decode(), "states": states, "habits": dict(sorted(habits.items()))}

    def load(self, state: Mapping[str, Any], *, keeps_loaders: bool = False) -> None:
        """Before the script's code for that epoch. With `keeps_loaders`, no loader is ever built a second time."""
        try:
            stored, habits = msgspec.json.decode(state["text"], type=_Stored), dict(state["habits"])
            if progress := stored.progress:
                progress.states = state["states"]["loaders"]
                for worker, report in progress.bookmark.reports.items() if progress.bookmark else ():
                    report.state = state["states"]["streams"][worker]
        except (msgspec.MsgspecError, LookupError, TypeError) as error:
            raise CorruptError(f"The stored position in the data is malformed: {error!r}.") from None
        self._go_on_from(stored, habits, keeps_loaders)

    def forget(self, *, keeps_loaders: bool) -> None:
        """`load`, for a checkpoint that has no such state."""
        self._go_on_from(_Stored(), {}, keeps_loaders)

    def _go_on_from(self, stored: _Stored, habits: dict[int, dict[str, Any]], keeps_loaders: bool) -> None:
        self.end_pass(goes_on=False)
        for each in self._habits.values():
            each.rewind()
        self._habits.clear()
        self.progress, self._stored_habits = stored.progress, habits
        if stored.ranks != place()[1]:  # All ranks have got the first's, and their workers must not draw alike.
            stored.crews = []
        kinds = {kind for each in habits.values() for kind in each.get("holders", ())}
        is_unsure = not keeps_loaders and not all(each.is_reused for each in stored.crews)
        self._older = _alive(kinds, with_loaders=is_unsure) if kinds or is_unsure else {}
        self._crews.load(stored.crews, None if keeps_loaders else filter(_is_loader, self._older.values()))


def _is_loader(value: Any) -> bool:
    return issubclass(type(value), torch_loaders.loader_classes()[0])


def _alive(kinds: set[str], *, with_loaders: bool) -> dict[int, Any]:
    """By id, the objects of the classes with these names. Only a run's first epoch leaves that need.

    After that epoch, nothing has shown yet whether the script keeps a loader or builds one for each.
    """
    tracked = gc.get_objects()
    objects = tracked + gc.get_referents(*tracked) if kinds else tracked  # The collector does not track generators.
    wanted = {
        kind
        for kind in set(map(type, objects))
        if kind.__name__ in kinds or (with_loaders and issubclass(kind, torch_loaders.loader_classes()[0]))
    }
    return {id(each): each for each in objects if type(each) in wanted}
