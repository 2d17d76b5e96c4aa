"""A Transformers `Trainer` that saves into a Waypost run."""

from __future__ import annotations

import inspect
from dataclasses import fields
from typing import Any

from waypost.interop import seams
from waypost.interop.framework_run import Settings
from waypost.interop.transformers_hub import runs_held_back
from waypost.interop.transformers_saves import TransformersOptions
from waypost.interop.transformers_training import Training, check_seams
from waypost.storage.locations import Location

with seams.importing("transformers"):
    from transformers.trainer import Trainer as _Stock

__all__ = ["Trainer", "WaypostMixin"]

_Base: Any = object


class WaypostMixin(_Base):
    """Put it before `Trainer`, or a subclass of it, among a class's bases.

    Checkpoints are then written in the background to the run at `location`, by default `output_dir`. It also takes a
    Checkpointer's `every`, `keep`, `local`, `guard`, `config`, `on_event`, `stop_on`, `allow_missing`,
    `prefix_strategy`, `storage_options` and `timeout`, unless the class after it has an argument of that name.
    With `folders`, each of the Trainer's saves also writes its `checkpoint-N` folder, as the stock Trainer does.
    `resume_from_checkpoint` takes True for the newest that is whole, a Waypost checkpoint's URL, or
    one of the `Trainer`'s own folders.
    """

    def __init__(self, *args: Any, location: Location | None = None, folders: bool = False, **kwargs: Any) -> None:
        check_seams()
        settings = Settings.take_from(kwargs, but=inspect.signature(super().__init__).parameters)
        self._waypost = TransformersOptions(location, settings, folders)
        super().__init__(*args, **kwargs)
        settings.check(self._waypost.location_of(self, None))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if _Stock in order[: order.index(WaypostMixin)]:
            raise TypeError(
                f"WaypostMixin has no effect after the Trainer. Put it first in the bases of {cls.__name__}."
            )

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        return Training(self, self._waypost, trial).train(super().train, resume_from_checkpoint, *args, **kwargs)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """What the stock Trainer would push. No run in or under `output_dir` goes with it."""
        with runs_held_back(self._waypost.location_of(self, None)):
            return super().push_to_hub(*args, **kwargs)


class Trainer(WaypostMixin, _Stock):
    """`transformers.Trainer` with `WaypostMixin`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


def _spell_out(method: Any) -> None:
    """Libraries that build a Trainer look at its signature to see which arguments it takes."""
    stock, keyword = inspect.signature(_Stock.__init__), inspect.Parameter.KEYWORD_ONLY
    ours = [each for each in inspect.signature(WaypostMixin.__init__).parameters.values() if each.kind == keyword]
    ours += [inspect.Parameter(each.name, keyword, default=each.default) for each in fields(Settings)]
    method.__signature__ = stock.replace(parameters=[*stock.parameters.values(), *ours])


_spell_out(Trainer.__init__)
