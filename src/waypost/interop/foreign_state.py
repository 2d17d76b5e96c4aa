"""What every reader of a foreign format returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from waypost.engine.foreign import ForeignTensor, in_memory
from waypost.interop.torch_reader import Summed


@dataclass
class ForeignState:
    """Plain data whose tensors are `ForeignTensor`s. Optimizers have the form of torch's state dicts."""

    format: str
    url: str
    items: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    config: Any = None
    notes: list[str] = field(default_factory=list)
    sums: list[Summed] = field(default_factory=list)


def as_items(saved: Any) -> dict[str, Any]:
    """A dict of items stays one. A bare state dict becomes the item `model` or `optim`, and anything else `state`."""
    if is_optimizer(saved):
        return {"optim": saved}
    if not isinstance(saved, dict) or not all(type(name) is str and name for name in saved):
        return {"state": saved}
    tensors = [name for name, value in saved.items() if isinstance(value, ForeignTensor)]
    others = [name for name in saved.keys() - tensors if not name.endswith("_extra_state")]
    return {"model": saved} if tensors and not others else dict(saved)


def is_optimizer(value: Any) -> bool:
    """DCP drops empty dicts, so the state of one that has not stepped may be absent."""
    return (
        isinstance(value, dict)
        and isinstance(value.get("state", {}), dict)
        and isinstance(groups := value.get("param_groups"), list)
        and bool(groups)
        and all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups)
        and all(type(name) in (int, str) for group in groups for name in group["params"])
    )


def adam_state(moments: dict[str, dict[str, ForeignTensor]], step: int) -> dict[str, Any]:
    """An optimizer from moments by parameter name. It has no options, so a resume keeps the live ones."""
    state = {name: {"step": in_memory(torch.tensor(float(step))), **each} for name, each in moments.items()}
    return {"state": state, "param_groups": [{"params": list(state)}]}
