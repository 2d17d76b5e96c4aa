"""The loops of `Checkpointer.epochs()` and `Checkpointer.batches()`.

Each batch is a step. The boundary after a batch comes once the next batch has been fetched. So the last batch of an
epoch has its boundary after the code at the epoch's end, and no job ever resumes into an epoch that has nothing left.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

import msgspec
from torch.utils.data import DataLoader

from waypost.data import draws
from waypost.data.loaders import Loaders
from waypost.data.passes import Pass
from waypost.errors import CorruptError, MismatchError, UnsavableError
from waypost.events import Closed, Event
from waypost.state.accelerate import Prepared
from waypost.state.markers import PerRank
from waypost.state.survey import find
from waypost.training.loop import Loop
from waypost.training.steps import Steps
from waypost.training.undoing import Undo, streams_of

log = logging.getLogger("waypost")

_REMEDY = 'Go on as the job was, or begin that epoch anew with ckpt.batches(loader, on_change="restart").'
_END: Any = object()


class _Place(msgspec.Struct):
    epoch: int = 0
    tops: list[draws.Draws] = []
    """For each pass that has begun, the random streams before the code that led up to it. Empty between epochs."""
    index: int = 0
    """Of the next batch, as `enumerate` gives it."""
    position: int = 0


class Epochs:
    def __init__(self, loop: Loop, steps: Steps, *, saves_each: bool) -> None:
        self._loop, self._steps, self._saves_each = loop, steps, saves_each
        self._loaders, self._place = Loaders(remedy=_REMEDY), _Place()
        self._skips: list[range] = []
        self._restores = 0
        """How many loads it knows of."""
        self._undo: Undo | None = None
        """While code runs whose effects the state has already, or must not get."""
        self._passes, self._top = 0, draws.Draws()
        self._is_step_open = self.is_under_way = False
        self._pass: object = None
        """Stands for the loop over batches that is under way. A script may leave one hanging at an epoch's end."""
        if isinstance(loop.core.state, Prepared):
            loop.core.state.has_loaders = False
        loop.observer.follow_epochs(PerRank(self), self)
        loop.core.listen(self._hear)

    def _hear(self, event: Event) -> None:
        if isinstance(event, Closed):
            self._loaders.let_go()

    # As a stream that the guard can skip in, and as Waypost's own part of a checkpoint

    @property
    def position(self) -> int:
        """The batches that have been consumed or skipped, in all epochs."""
        return self._place.position

    @property
    def epoch(self) -> int:
        return self._place.epoch

    def skip(self, start: int, stop: int) -> None:
        self._skips.append(range(start, stop))

    def state_dict(self) -> dict[str, Any]:
        return {"place": msgspec.json.encode(self._place).decode(), "data": self._loaders.state(ahead=1)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        try:
            self._place, data = msgspec.json.decode(state["place"], type=_Place), state["data"]
        except (msgspec.MsgspecError, LookupError, TypeError) as error:
            raise CorruptError(f"The stored place in the epochs is malformed: {error!r}.") from None
        self._loaders.load(data)

    def _follow_loads(self) -> None:
        position = self._loop.position
        if self._restores != position.restores:
            if position.stored_place is None and position.completed and not position.is_of_a_fork:
                raise MismatchError(
                    f"Step {position.completed} of {self._loop.core.url} was not saved inside epochs(), so it does not "
                    "say how far the epochs had come. Go on with the loop that saved it. Or count epochs from 0 in a "
                    f'new run, with init_from=waypost.Fork("{self._loop.core.url}").'
                )
            self._restores, self._undo = position.restores, None
            if position.stored_place is not None:
                self.load_state_dict(position.stored_place)
            self._loop.observer.begin_step()

    # The epochs

    def each(self, start: int, total: int) -> Iterator[int]:
        loop, position = self._loop, self._loop.position

        def has_work(_: int) -> bool:
            self._follow_loads()
            if self._place.epoch < start:
                self._place, self._loaders.progress = _Place(start, position=self._place.position), None
            if (done := self._place.epoch) >= total and loop.core.ranks.rank == 0:
                log.log(logging.WARNING if done > total else logging.INFO, "%d of %d epochs are done.", done, total)
            return done < total

        with self._steps.looping(None, has_work) as check:
            try:
                self._loaders.watch()
                self.is_under_way = True
                while self._place.epoch < total and not position.has_stopped:
                    self._begin_epoch()
                    yield self._place.epoch
                    check()
                    self._end_epoch(is_last=self._place.epoch + 1 == total)
            finally:
                self.is_under_way = False
                self._loaders.close()

    def _begin_epoch(self) -> None:
        self._passes, self._is_step_open, self._pass = 0, False, None
        self._begin_step()
        if self._place.tops:
            self._undo = self._undo or Undo(self._loop.core, self._loop.load_again)
        self._before_a_pass()

    def _before_a_pass(self) -> None:
        streams, tops = streams_of(self._loop.core), self._place.tops
        if self._passes < len(tops):
            draws.give(streams, tops[self._passes])
        else:
            self._top = draws.take(streams)

    def _end_epoch(self, *, is_last: bool) -> None:
        position = self._loop.position
        if position.has_stopped or self._restores != position.restores:
            self._go_back()
            return
        self._undo_what_ran()
        self._loaders.progress = None
        self._loaders.end_epoch()
        self._place = _Place(self._place.epoch + 1, position=self._place.position)
        self._end_step(is_last=is_last, is_due=self._saves_each)
        self._follow_loads()

    def _go_back(self) -> None:
        """The code at the epoch's end has run after a stop or a rollback, and so has run too early."""
        undo, position = self._undo, self._loop.position
        if position.has_stopped:  # The state is the script's now, but the next loop must go on from the checkpoint.
            position.load_before_going_on()
            return
        self._follow_loads()
        self._undo = undo
        if not self._place.tops:
            self._undo_what_ran()

    def _undo_what_ran(self) -> None:
        undo, self._undo = self._undo, None
        if undo:
            with self._loop.stalling():
                undo()
            self._loop.observer.forget_the_step()

    def _begin_step(self) -> None:
        position = self._loop.position
        assert position.completed is not None
        position.begin_step(position.completed + 1)

    def _end_step(self, *, is_last: bool = False, is_due: bool = False) -> None:
        loop, self._is_step_open = self._loop, False
        assert loop.position.completed is not None
        loop.between_steps(loop.position.completed + 1, None, "steps", is_last=is_last, is_due=is_due)

    # The batches

    def through(self, iterable: Any, start: int, *, may_restart: bool) -> Iterator[tuple[int, Any]]:
        loop, position = self._loop, self._loop.position
        if self._pass:
            raise ValueError("Another loop over batches() is under way. To join two loaders, give one iterable.")
        for key, each in find(loop.core.state, DataLoader).items():
            if each is iterable:
                raise UnsavableError(f"batches() keeps the position of its loader, so take {key} out of the state.")
        number, self._passes = self._passes, self._passes + 1
        if position.has_stopped or self._restores != position.restores:
            return
        self._pass = this = object()
        try:
            while number + 1 >= len(self._place.tops):
                yield from self._each_batch(iterable, start, number, may_restart)
                if self._restores == position.restores:
                    break
                if not self._can_go_on_in(number):
                    self._undo = Undo(loop.core, loop.load_again)
                    break
                self._follow_loads()
        finally:
            if self._pass is this:
                self._pass = None
                if self.is_under_way and self._restores == position.restores:
                    self._before_a_pass()

    def _can_go_on_in(self, number: int) -> bool:
        """After a load: whether its checkpoint lies in the pass that is under way."""
        stored = self._loop.position.stored_place
        place = msgspec.json.decode(stored["place"], type=_Place) if stored else _Place()
        return (place.epoch, len(place.tops)) == (self._place.epoch, number + 1)

    def _each_batch(self, iterable: Any, start: int, number: int, may_restart: bool) -> Iterator[tuple[int, Any]]:
        loop, position, place, this = self._loop, self._loop.position, self._place, self._pass
        if is_resumed := number < len(place.tops):
            self._undo_what_ran()
        else:
            place.tops, place.index = [*place.tops, self._top], 0
        batches, batch = self._open(iterable, number, may_restart) if is_resumed else self._first(iterable, number)
        if batch is not _END and not (self._is_step_open or is_resumed) and loop.core.best:
            assert position.completed is not None
            loop.label_again(position.completed)
        while batch is not _END and not position.has_stopped and self._restores == position.restores:
            if self._is_step_open:
                self._end_step()
                continue
            index, place.index, place.position = place.index, place.index + 1, place.position + 1
            if not (self._skips and any(place.position - 1 in each for each in self._skips)):
                self._begin_step()
                self._is_step_open = True
                yield start + index, batch
                if self._pass is not this:
                    raise ValueError("This loop over batches() is of an epoch that has ended. Call batches() in each.")
            del batch
            batch = next(batches, _END) if self._restores == position.restores else _END
        if self._restores != position.restores:
            self._is_step_open = False

    def _first(self, iterable: Any, number: int) -> tuple[Pass, Any]:
        with self._loaders.replaying():
            batches = self._loaders.begin(iterable, self._loop.core.ranks.size, number)
            left = batches.left() if batches.is_cut else None
            if left is not None:
                self._place.index = len(iterable) - left
            return batches, next(batches.open(), _END)

    def _open(self, iterable: Any, number: int, may_restart: bool) -> tuple[Pass, Any]:
        """Take the pass up. All ranks do, or none."""
        ranks, refusal, taken_up = self._loop.core.ranks, None, None
        with self._loop.waiting():
            try:
                taken_up = self._first(iterable, number)
            except MismatchError as error:
                refusal = str(error)
            with ranks.operation("batches()") as operation:
                kind: Any = str | None
                refusal = operation.agree(refusal, lambda each: next(filter(None, each), None), types=(kind, kind))
        if taken_up and refusal is None:
            return taken_up
        if not may_restart:
            raise MismatchError(refusal)
        self._loop.warn(f"Epoch {self._place.epoch} begins anew. {str(refusal).removesuffix(_REMEDY)}".strip())
        self._loaders.progress, self._place.index = None, 0
        return self._first(iterable, number)
