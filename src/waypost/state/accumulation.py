"""How many batches Accelerate has added up since its last optimizer step, which only the `Accelerator` knows."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

_owners: weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]] = weakref.WeakKeyDictionary()


def accelerators(optimizers: Mapping[str, list[Any]]) -> Iterator[tuple[str, Any]]:
    """By the key of an optimizer, the `Accelerator` that prepared it, if that accumulates gradients."""
    prepared = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", ())
    for key, members in optimizers.items():
        for optimizer in members[:1]:
            if isinstance(optimizer, prepared) and optimizer.gradient_state.num_steps > 1:
                if optimizer not in _owners:
                    _owners[optimizer] = list(map(weakref.ref, _search(optimizer)))
                yield from ((key, owner) for each in _owners[optimizer] if (owner := each()) is not None)


def _search(optimizer: Any) -> list[Any]:
    """Nothing leads from an optimizer to its accelerator."""
    kind = sys.modules["accelerate.accelerator"].Accelerator
    kinds = [kind, *kind.__subclasses__()]
    found = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
    return [each for each in found if optimizer in getattr(each, "_optimizers", ())][:1]
