"""Lightning asks the script for its loaders in some epochs. A resume asks again, as things stood at the last time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from waypost.data import draws
from waypost.interop import seams

_SCALARS = (type(None), bool, int, float, str)
_LONGEST_LIST = 4096


class BuildMoment(NamedTuple):
    """When some code of the script's ran."""

    epoch: int
    step: int
    draws: draws.Draws
    """The streams that it drew from, as they stood before."""

    @contextmanager
    def again(self, trainer: Any) -> Iterator[None]:
        """The trainer's counters and the random streams are as they were then, and afterwards as they are now."""
        loop, streams = trainer.fit_loop.epoch_loop, draws.shared_streams(on_devices=True)
        with (
            seams.replaced(trainer.fit_loop.epoch_progress.current, processed=self.epoch, completed=self.epoch),
            seams.replaced(loop.automatic_optimization.optim_progress.optimizer.step.total, completed=self.step),
            seams.replaced(loop.manual_optimization.optim_step_progress.total, completed=self.step),
            draws.undrawn(streams),
        ):
            draws.give(streams, self.draws)
            yield


def noted(trainer: Any, call: Callable[[], Any]) -> tuple[Any, BuildMoment]:
    streams = draws.shared_streams(on_devices=True)
    before, epoch, step = draws.take(streams), trainer.current_epoch, trainer.global_step
    result = call()
    return result, BuildMoment(epoch, step, dict(sorted(before.items() - draws.take(streams).items())))


def _holders(trainer: Any) -> dict[str, dict[str, Any]]:
    holders = {"module": trainer.lightning_module, "datamodule": trainer.datamodule}
    return {name: vars(each) for name, each in holders.items() if each is not None}


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) <= _LONGEST_LIST and all(type(each) in _SCALARS for each in value)
    return type(value) in _SCALARS


def _attributes(trainer: Any) -> dict[str, Any]:
    """The plain ones of the module and the data module, such as a count of shards."""
    held = ((f"{holder}.{name}", each) for holder, own in _holders(trainer).items() for name, each in own.items())
    return {path: copy.copy(each) for path, each in held if _is_plain(each)}


def _exchange(trainer: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Set those attributes that exist, and return what they were."""
    holders, before = _holders(trainer), {}
    for path, value in values.items():
        holder, _, name = path.partition(".")
        if name in (own := holders.get(holder, {})):
            before[path], own[name] = own[name], value
    return before


class Builds:
    """Those of the training loop's loaders, or of the validation loop's."""

    def __init__(self, trainer: Any, loop: Any, last_reload: str) -> None:
        """`last_reload` is the loop's attribute for the epoch from which it counts to the next build."""
        self._trainer, self._loop, self._last_reload = trainer, loop, last_reload
        self._last: tuple[BuildMoment, dict[str, Any], list[str]] | None = None
        """The last build, the attributes before it, and those that it changed."""
        self._stored: dict[str, Any] | None = None
        self._is_held = False

    def watch(self, patches: ExitStack, is_trial: Callable[[], bool]) -> None:
        set_up, source = self._loop.setup_data, self._loop._data_source
        build = source.dataloader

        def dataloader() -> Any:
            if is_trial():
                return build()
            before = _attributes(self._trainer)
            loader, occasion = noted(self._trainer, build)
            after = _attributes(self._trainer)
            self._last = occasion, before, [path for path in before if after.get(path, before[path]) != before[path]]
            return loader

        def setup_data() -> None:
            if stored := self._stored:
                self._stored = None
                self._build_again(set_up, stored)
            elif not self._is_held:
                set_up()

        patches.enter_context(seams.replaced(source, dataloader=dataloader))
        patches.enter_context(seams.replaced(self._loop, setup_data=setup_data))

    def state(self) -> dict[str, Any]:
        if self._last is None:
            return {}
        (occasion, before, changed), now = self._last, _attributes(self._trainer)
        return {
            "occasion": occasion._asdict(),
            "last_reload": getattr(self._loop, self._last_reload),
            "before": {path: each for path, each in before.items() if now.get(path, each) != each or path in changed},
            "changed": {path: now[path] for path in changed if path in now},
        }

    def hold(self, stored: dict[str, Any]) -> None:
        """Until `release`, only the build that `stored` tells of is made, if any."""
        self._stored, self._is_held = stored, True

    def release(self) -> None:
        self._is_held = False

    def _build_again(self, set_up: Callable[[], None], stored: dict[str, Any]) -> None:
        self._loop._combined_loader = None
        loaded = _exchange(self._trainer, copy.deepcopy(stored["before"]))
        with BuildMoment(**stored["occasion"]).again(self._trainer):
            set_up()
        _exchange(self._trainer, loaded | stored["changed"])
        setattr(self._loop, self._last_reload, stored["last_reload"])
