"""An `Accelerator` in a state stands for what it has prepared, under the names that a script would give those."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, TypeVar, cast

from waypost.state.markers import PerRank, Trainable, is_stateful

S = TypeVar("S")


def _is_accelerator(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", ()))


def with_prepared(state: S) -> S:
    has_one = isinstance(state, Mapping) and "accelerate" in sys.modules and any(map(_is_accelerator, state.values()))
    return cast("S", Prepared(state)) if has_one else state


class Prepared(MutableMapping[str, Any]):
    """A view of the script's state, so that what is added to either later is saved too."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self.has_loaders = True
        """Those that keep their own state. `Checkpointer.batches` keeps it for them."""

    @property
    def accelerators(self) -> list[Any]:
        return list(filter(_is_accelerator, self._state.values()))

    def _items(self) -> dict[str, Any]:
        items = {name: value for name, value in self._state.items() if not _is_accelerator(value)}
        given = {id(each) for value in items.values() for each in _layers(value)}
        for owner, accelerator in self._state.items():
            for kind, members in self._prepared_by(accelerator) if _is_accelerator(accelerator) else ():
                for number, member in enumerate(members):
                    name = f"{kind}_{number}" if number else kind
                    if given.isdisjoint(map(id, _layers(member))):
                        items[f"{owner}_{name}" if name in items else name] = member
        return items

    def _prepared_by(self, accelerator: Any) -> Iterator[tuple[str, list[Any]]]:
        yield "model", accelerator._models
        yield "optim", accelerator._optimizers
        yield "sched", accelerator._schedulers
        yield "scaler", [accelerator.scaler] if accelerator.scaler is not None else []
        yield "custom", accelerator._custom_objects
        if self.has_loaders:
            yield "data", [each for each in accelerator._dataloaders if is_stateful(vars(each).get("base_dataloader"))]

    def __getitem__(self, name: str) -> Any:
        return self._state[name] if name in self._state else self._items()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._state[name] = value

    def __delitem__(self, name: str) -> None:
        del self._state[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __len__(self) -> int:
        return len(self._items())

    def items(self) -> Any:
        return self._items().items()


def _layers(value: Any) -> Iterator[Any]:
    """An object, and those that it merely wraps."""
    while value is not None:
        yield value
        if isinstance(value, PerRank | Trainable):
            value = value.obj if isinstance(value, PerRank) else value.model
        else:
            inner = {"AcceleratedOptimizer": "optimizer", "AcceleratedScheduler": "scheduler"}
            inner |= {"DistributedDataParallel": "module", "OptimizedModule": "_orig_mod"}
            value = getattr(value, inner[name]) if (name := type(value).__name__) in inner else None
