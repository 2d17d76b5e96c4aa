"""Which name in a Hugging Face file stands for which of a live model's.

Files leave out tied weights, and a base model's file lacks the prefix that a model with a head gives it.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn


class Naming:
    """The conventions of one model. They are read from attributes, so a model without them has none."""

    def __init__(self, module: nn.Module | None) -> None:
        modules = [] if module is None else module.modules()
        model = next((each for each in modules if hasattr(each, "base_model_prefix")), None)
        prefix = getattr(model, "base_model_prefix", "")
        self._prefix = f"{prefix}." if prefix else ""
        self._ignored = list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
        ties = getattr(model, "all_tied_weights_keys", None)
        self._twins: dict[str, list[str]] = {}
        # Declared ties hold even on a pipeline stage that has only one of the two.
        for pair in ties.items() if isinstance(ties, dict) else ():
            self.tie(pair)

    def tie(self, names: Iterable[str]) -> None:
        names = list(names)
        for name in names:
            self._twins.setdefault(name, []).extend(names)

    def tie_shared(self, state: dict[str, Any]) -> None:
        """Tie the names under which `state` has one and the same object."""
        by_id: dict[int, list[str]] = {}
        for name, value in state.items():
            by_id.setdefault(id(value), []).append(name)
        for names in by_id.values():
            self.tie(names)

    def stored_name(self, name: str, stored: Collection[str]) -> str | None:
        for twin in [name, *self._twins.get(name, ())]:
            for spelling in (twin, twin.removeprefix(self._prefix), self._prefix + twin):
                if spelling in stored:
                    return spelling
        return None

    def is_obsolete(self, name: str) -> bool:
        """Whether the model says that it has no use for this stored tensor, such as an old attention mask."""
        return any(re.search(pattern, name) for pattern in self._ignored)
