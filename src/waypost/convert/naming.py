"""Which tensors of a Hugging Face file stand for which of a live model's."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import nn

from waypost.convert import transformers_rules
from waypost.convert.transformers_rules import Made


class Fitted(NamedTuple):
    made: dict[str, Made]
    """By the model's name."""
    obsolete: set[str]
    """The file's tensors for which the model says that it has no use, such as an old attention mask."""
    optional: set[str]
    """The model's that such a file is not meant to have."""

    @property
    def used(self) -> set[str]:
        return {name for each in self.made.values() for name in each.sources}


class Naming:
    """Files leave out tied weights, and a base model's file lacks the prefix that a model with a head gives it.

    These conventions are read from attributes, so a model without them has none. What else `transformers`
    would change as it loads the file, it is asked for.
    """

    def __init__(self, module: nn.Module, parameters: Mapping[str, Any]) -> None:
        """`parameters` are by name, with the same object for those that are tied."""
        self._module = module
        model = next((each for each in module.modules() if hasattr(each, "base_model_prefix")), None)
        prefix = getattr(model, "base_model_prefix", "")
        self._prefix = f"{prefix}." if prefix else ""
        self._ignored = list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
        self._optional = list(getattr(model, "_keys_to_ignore_on_load_missing", None) or ())
        ties = getattr(model, "all_tied_weights_keys", None)
        self._twins: dict[str, list[str]] = {}
        by_id: dict[int, list[str]] = {}
        for name, value in parameters.items():
            by_id.setdefault(id(value), []).append(name)
        # Declared ties hold even on a pipeline stage that has only one of the two.
        for names in [*(ties.items() if isinstance(ties, dict) else ()), *by_id.values()]:
            for name in names:
                self._twins.setdefault(name, []).extend(names)

    def fit(self, weights: Mapping[str, Any], live: Mapping[str, Any]) -> Fitted:
        """`live` is the model's state, by name. No tensor is read."""
        offered = transformers_rules.as_transformers_loads(self._module, weights, {*live, *self._twins})
        made = {name: offered[twin] for name in live if (twin := self._stored_name(name, offered))}
        computed = transformers_rules.computed_buffers(self._module)
        obsolete = _matching(weights, self._ignored) | {name for name in weights if name.endswith(computed)}
        return Fitted(made, obsolete, _matching(live.keys() - made.keys(), self._optional))

    def _stored_name(self, name: str, stored: Collection[str]) -> str | None:
        for twin in [name, *self._twins.get(name, ())]:
            for spelling in (twin, twin.removeprefix(self._prefix), self._prefix + twin):
                if spelling in stored:
                    return spelling
        return None


def _matching(names: Iterable[str], patterns: list[str]) -> set[str]:
    return {name for name in names if any(re.search(pattern, name) for pattern in patterns)}


def fit_to_skeleton(
    architecture: str, config: dict[str, Any], weights: Mapping[str, Any]
) -> tuple[Fitted, list[str]] | None:
    """How `from_pretrained` would use the weights, and all the names of its model. None if it cannot be asked."""
    if (model := _skeleton(architecture, config)) is None:
        return None
    live = model.state_dict()
    return Naming(model, dict(model.named_parameters(remove_duplicate=False))).fit(weights, live), list(live)


def _skeleton(architecture: str, config: dict[str, Any]) -> nn.Module | None:
    """One of transformers' own models, without memory. Code that a config points to is never loaded."""
    if find_spec("transformers") is None:
        return None
    try:
        import transformers

        kind = getattr(transformers, architecture)
        if not issubclass(kind, transformers.PreTrainedModel):
            return None
        # These settings can name a kernel or a backbone to download, and change no weight's name.
        if config.get("use_pretrained_backbone") or config.get("backbone"):
            return None
        settings = {name: value for name, value in config.items() if not name.endswith("_implementation")}
        with torch.device("meta"):
            model: nn.Module = kind(kind.config_class.from_dict(settings, attn_implementation="eager"))
    except Exception:  # Whatever it is, the weights can still be imported under their own names.
        return None
    return model
