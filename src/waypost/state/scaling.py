"""The factors by which adapters scale their outputs. They are attributes of modules, and in no `state_dict()`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from waypost.format.keys import escape
from waypost.state import torch_private
from waypost.state.module_view import ModuleView

_NAMES = ("scaling", "scale", "alpha", "lora_alpha", "lora_scale")
_ADAPTER = re.compile("lora|adapter", re.IGNORECASE)


def of(view: ModuleView) -> dict[str, float]:
    """By names such as `q_proj.scaling.default`."""
    return {name: float(holder[field]) for name, holder, field in _places(view)}


def put(view: ModuleView, factors: Mapping[str, float]) -> None:
    for name, holder, field in _places(view):
        if name in factors and holder[field] != factors[name]:
            holder[field] = factors[name]


@cache
def _is_adapter(module: str, name: str) -> bool:
    return module.startswith("peft.") or bool(_ADAPTER.search(name))


def _places(view: ModuleView) -> Iterator[tuple[str, dict[str, Any], str]]:
    """In a `Trainable`, any module that trains may be an adapter."""
    kinds = {kind for kind in view.kinds if _is_adapter(kind.__module__, kind.__name__)}
    for prefix, module in view.submodules if kinds or view.is_trainable else ():
        own = vars(module)
        if own.keys().isdisjoint(_NAMES) or not (
            type(module) in kinds or (view.is_trainable and _has_parameters_that_train(module))
        ):
            continue
        # Where there is a `scaling`, the others only went into it.
        for field in ["scaling"] if "scaling" in own else [each for each in _NAMES if each in own]:
            name = view.name(prefix + field)
            if type(factors := own[field]) is dict:  # peft has one for each adapter.
                yield from ((f"{name}.{escape(str(n))}", factors, n) for n in factors if _is_factor(factors[n]))
            elif _is_factor(factors):
                yield name, own, field


def _has_parameters_that_train(module: Any) -> bool:
    """Itself, or in its children."""
    holders = [module, *(each for each in torch_private.children(module).values() if each is not None)]
    return any(each.requires_grad for holder in holders for each in torch_private.own_parameters(holder).values())


def _is_factor(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
