"""Taking what DDP, `torch.compile` and their kin added off the names in another program's checkpoint."""

from __future__ import annotations

import re
from collections.abc import Callable, Container
from functools import partial
from typing import Any

from waypost.convert.foreign import is_optimizer, is_weights
from waypost.format import metadata

_RESERVED = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_DDP = "module."


def without_prefix(items: dict[str, Any], prefix: str) -> dict[str, Any]:
    count = 0

    def short(name: str) -> str:
        nonlocal count
        count += name.startswith(prefix)
        return name.removeprefix(prefix)

    result = {name: _renamed(value, short) for name, value in items.items()}
    if any(isinstance(value, dict) and len(value) != len(result[name]) for name, value in items.items()):
        raise ValueError(f"Without {prefix!r}, two weights would have one name.")
    if not count:
        raise ValueError(f"No weight's name starts with {prefix!r}.")
    return result


def without_wrappers(items: dict[str, Any], notes: list[str], *, has_own_module: Container[str] = ()) -> dict[str, Any]:
    """Only where that is unambiguous. A child may well be called `module`, so that goes only if all names have it."""
    result, changed = dict(items), dict[str, str]()
    for item, weights in items.items():
        if not is_weights(weights):
            continue
        names = {name: _RESERVED.sub("", name) for name in weights}
        if item not in has_own_module and all(name.startswith(_DDP) for name in names.values()):
            names = {name: short.removeprefix(_DDP) for name, short in names.items()}
        moved = {name: short for name, short in names.items() if name != short}
        if moved and len(set(names.values())) == len(names):
            start = _DDP * all(_RESERVED.sub("", name) != short for name, short in names.items())
            plain = {names[name]: value for name, value in weights.items()}
            result[item], changed = metadata.renamed(weights, plain, partial(_unwrapped, start)), changed | moved
            name, short = next(iter(moved.items()))
            notes.append(f"Took a wrapper's part off {len(moved)} names of {item}: {name} is now {short}.")
    for item, value in items.items() if changed else ():
        if is_optimizer(value):
            result[item] = _renamed(value, lambda name: changed.get(name, name))
    return result


def _unwrapped(start: str, name: str) -> str:
    return _RESERVED.sub("", name).removeprefix(start)


def _renamed(item: Any, rename: Callable[[str], str]) -> Any:
    """The names of weights, in a model or in an optimizer."""

    def short(name: Any) -> Any:
        return rename(name) if type(name) is str else name

    if not is_optimizer(item):
        if not isinstance(item, dict):
            return item
        return metadata.renamed(item, {short(name): value for name, value in item.items()}, rename)
    groups = [
        {name: list(map(short, each)) if name in ("params", "param_names") else each for name, each in group.items()}
        for group in item["param_groups"]
    ]
    return {**item, "state": _renamed(item.get("state", {}), rename), "param_groups": groups}
