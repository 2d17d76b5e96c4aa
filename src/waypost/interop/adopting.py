"""What a trainer needs once `waypost adopt` has reached it: its settings, and a way into classes that exist."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from waypost.adoption import launching
from waypost.interop.framework_run import Settings
from waypost.recovery.environment import place


def settings() -> Settings:
    return Settings(**launching.settings())


def location() -> str | None:
    """None leaves it to the trainer, which takes the folder of its own files."""
    return os.environ.get(launching.LOCATION) or None


def announce(trainer: object, url: str) -> None:
    if place()[0] == 0:
        kind = type(trainer)
        print(f"waypost: adopted {kind.__module__}.{kind.__qualname__}, which also saves to {url}.", file=sys.stderr)


def mix_into(stock: type, get_mixed: Callable[[], type]) -> None:
    """From now on, make every new `stock` as if its class, or its base, had been `get_mixed()`.

    That is a subclass of `stock` which can be imported by its name. It is asked for when it is first needed.
    """

    def new(kind: type, *_: Any, **__: Any) -> Any:
        return object.__new__(_with_base(kind, get_mixed()))

    # Command lines and PL_TRAINER_* go by the class's signature, which must stay that of its `__init__`.
    vars(new).update(__wrapped__=object.__new__, __signature__=inspect.signature(vars(stock)["__init__"]))
    stock.__new__ = staticmethod(new)  # type: ignore[assignment, method-assign]


@cache
def _with_base(kind: type, mixed: type) -> type:
    if issubclass(kind, mixed):
        return kind
    if issubclass(mixed, kind):
        return mixed

    def reduce(self: object, _: int) -> tuple[Any, ...]:
        return _blank, (kind, mixed), self.__getstate__()

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__reduce_ex__": reduce}
    return type(kind.__name__, (kind, mixed), names)


def _blank(kind: type, mixed: type) -> Any:
    return object.__new__(_with_base(kind, mixed))
