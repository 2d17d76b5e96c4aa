"""Finding a user's class again by its name, without importing or calling anything."""

from __future__ import annotations

import sys
from collections.abc import Callable

from waypost.errors import MismatchError


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def find_class(name: str, fits: Callable[[type], bool], live: object, key: str | None) -> type:
    """The class `name`, provided that it `fits`: that of `live`, or one that the program has defined."""
    module, _, qualname = name.partition(":")
    # The live value's class may have moved to another module, or out of `__main__`.
    if type(live).__name__ == qualname.rpartition(".")[2] and fits(type(live)):
        return type(live)
    found: object = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and fits(found):
        return found
    # A class made inside a function has no name that leads to it.
    seen: set[int] = set()
    pending: list[type] = [object]
    while pending:
        kind = pending.pop()
        if kind.__qualname__ == qualname and kind.__module__ == module and fits(kind):
            return kind
        children: list[type] = type.__subclasses__(kind)
        children = [child for child in children if id(child) not in seen]
        seen.update(map(id, children))
        pending += children
    raise MismatchError(
        f"{key or 'A value'} was saved as a {name}, which this program has not defined. "
        f"Import {module} before loading: Waypost imports nothing that a checkpoint names."
    )
