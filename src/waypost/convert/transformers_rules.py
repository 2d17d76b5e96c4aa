"""What `transformers` does to a file's tensors as it loads them, asked of the library itself."""

from __future__ import annotations

import copy
import sys
import threading
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from waypost.convert.foreign import ForeignTensor, put
from waypost.convert.tracing import Trace
from waypost.errors import MismatchError
from waypost.format.layout import Box
from waypost.state import memory


class Made(NamedTuple):
    """One value for a model."""

    value: Any
    sources: tuple[str, ...]
    """The names in the file of what it is made from."""


def architecture_of(model: nn.Module) -> str | None:
    """The name of the `transformers` class that `model` is, or derives from."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if not isinstance(model, base):
        return None
    return next(kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("transformers."))


def computed_buffers(model: nn.Module) -> tuple[str, ...]:
    """The ends of the names of buffers that older releases stored, and that the model now computes."""
    names = [name for name, _ in model.named_buffers()] if architecture_of(model) else []
    return tuple(end for end in ("position_ids", "rotary_emb.inv_freq") if any(name.endswith(end) for name in names))


def as_transformers_loads(model: nn.Module, weights: Mapping[str, Any], live: Collection[str]) -> dict[str, Made]:
    """`weights`, renamed, fused and split for a model with the names `live`."""
    as_stored = {name: Made(value, (name,)) for name, value in weights.items()}
    loading: Any = sys.modules.get("transformers.core_model_loading")
    if architecture_of(model) is None or loading is None:
        return as_stored
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    known, made, workbench = dict.fromkeys(live, True), {}, _Workbench()
    conversions: dict[str, _Conversion] = {}
    for name in sorted(weights, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, known)
        if target not in known:
            continue
        if pattern is None:
            made[target] = as_stored[name]
        else:
            conversion = conversions.setdefault(target, _Conversion(model, by_pattern[pattern], target, workbench))
            conversion.sources[name] = pattern, weights[name]
    for conversion in conversions.values():
        made |= conversion.results()
    used = {name for each in made.values() for name in each.sources}
    return {name: each for name, each in as_stored.items() if name not in used} | made


class _Workbench:
    """For conversions that do more than move elements. It holds the results of one at a time, to bound their memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: _Conversion | None = None
        self._results: dict[str, torch.Tensor] = {}

    def fill(self, conversion: _Conversion, name: str, box: Box, target: torch.Tensor) -> None:
        with self._lock:
            if self._last is not conversion:
                self._last, self._results = None, {}
                self._results, self._last = conversion.run(), conversion
            put(target, memory.box_of(self._results[name], *box))


class _Conversion:
    """One use of a rule that computes tensors from others, such as the fusing of a layer's experts."""

    def __init__(self, model: Any, rule: Any, target: str, workbench: _Workbench) -> None:
        self._model, self._rule, self._target, self._workbench = model, rule, target, workbench
        self.sources: dict[str, tuple[str, ForeignTensor]] = {}

    def results(self) -> dict[str, Made]:
        try:
            with Trace() as trace:
                shapes = self.run(trace)
        except (RuntimeError, ValueError, LookupError) as error:
            raise MismatchError(
                f"transformers cannot make {self._target} from {next(iter(self.sources))} and its kin: {error}. "
                "Nothing was overwritten. Build the model from the config that belongs to the weights."
            ) from error
        made = {}
        for name, each in shapes.items():
            fill = partial(self._workbench.fill, self, name)
            tensor = trace.stored_as(each) or ForeignTensor(memory.DTYPE_NAMES[each.dtype], tuple(each.shape), fill)
            made[name] = Made(tensor, tuple(self.sources))
        return made

    def run(self, trace: Trace | None = None) -> dict[str, torch.Tensor]:
        """With `trace`, on the meta device."""

        def read(name: str, stored: ForeignTensor) -> torch.Tensor:
            dtype = memory.torch_dtype(stored.dtype, name)
            tensor = torch.empty(stored.shape, dtype=dtype, device="meta" if trace else "cpu")
            if trace:
                trace.note(tensor, stored)
            elif tensor.numel():
                stored.fill(Box.whole(stored.shape), tensor)
            return tensor

        rule = copy.deepcopy(self._rule)
        for name, (pattern, stored) in self.sources.items():
            rule.add_tensor(self._target, name, pattern, partial(read, name, stored))
        results = rule.convert(self._target, model=self._model, config=self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}
