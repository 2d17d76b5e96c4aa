"""The last resort for an object that lacks something that Waypost took for granted: an error that names it."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Literal

from waypost.errors import CheckpointError, MismatchError, UnsavableError
from waypost.format.containers import name_of

_OBJECTS = ("value", "live", "given", "optimizer", "module", "view")
"""What the walks through a state call the object at their `key`."""
_THEIR_CALLS = ("state_dict", "load_state_dict")


@contextmanager
def explained(verb: Literal["saved", "loaded"]) -> Iterator[None]:
    """Also a decorator. It reads the traceback, so a walk pays nothing for each value.

    An error from the object's own code, such as its `state_dict()`, passes as it is.
    """
    try:
        yield
    except (AttributeError, TypeError) as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        last = max(number for number, frame in enumerate(frames) if _package(frame) == "waypost")
        if isinstance(error, CheckpointError) or any(map(_is_theirs, frames[last + 1 :])):
            raise
        kind = UnsavableError if verb == "saved" else MismatchError
        raise kind(
            f"{_subject(frames[: last + 1], error)} could not be {verb}, because it is not built as Waypost expects: "
            f"{error}. In its place, give an object of a class of your own with only state_dict() and "
            "load_state_dict(), which pass the state on to it."
        ) from error


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_theirs(frame: FrameType) -> bool:
    if frame.f_code.co_name in ("__getattr__", "__getattribute__"):  # It only reports what is missing.
        return False
    is_library = _package(frame) == "torch" or _package(frame) in sys.stdlib_module_names
    return frame.f_code.co_name in _THEIR_CALLS or not is_library


def _subject(frames: list[FrameType], error: Exception) -> str:
    for frame in reversed(frames):
        names = frame.f_locals
        if _package(frame) == "waypost" and isinstance(key := names.get("key"), str):
            for name in _OBJECTS:
                if (found := names.get(name)) is not None:
                    found = getattr(found, "module", getattr(found, "outer", found)) if name == "view" else found
                    return f"{key}, a {name_of(type(found))},"
    lacking = getattr(error, "obj", None)
    return "An object in the state" + ("" if lacking is None else f", a {name_of(type(lacking))},")
