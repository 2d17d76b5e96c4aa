"""For a Hugging Face model in the state: its config files, and the names that `save_pretrained` gives its tensors.

The libraries are asked once for each model, with stand-ins for its tensors, so that an export needs neither them nor
the model's code.
"""

from __future__ import annotations

import copy
import json
import logging
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import msgspec
import torch
from torch import nn

from waypost.format.keys import unescape
from waypost.state.construction import view_of
from waypost.state.fragments import Fragment
from waypost.state.kinds.kind import Kind
from waypost.state.module_view import ModuleView
from waypost.state.save_walk import SaveWalk

log = logging.getLogger("waypost")

FEATURE = "pretrained"
FILES_ITEM = "pretrained_files"
"""An item of further files that belong beside the model, as arrays of bytes by name."""
WEIGHTS_NAME, ADAPTER_NAME = "model.safetensors", "adapter_model.safetensors"


class Pretrained(msgspec.Struct):
    files: dict[str, str] = {}
    """By name, the text of each config."""
    weights: dict[str, dict[str, tuple[str, str]]] = {}
    """For each file of weights, by each tensor's name there: its name in the model, and its dtype."""
    converted: list[str] = []
    """The tensors that transformers splits or joins as it saves."""
    base_config: str | None = None
    """For adapters, that of the model under them."""


_known: weakref.WeakKeyDictionary[nn.Module, tuple[object, Pretrained | None, str]] = weakref.WeakKeyDictionary()


def save(walk: SaveWalk) -> None:
    for key, view in () if walk.is_early else walk.names.views:
        if (model := view.unwrapped) is not None and _describe(view):
            walk.own(FEATURE, key, _known[model][2])


def exported_parameters(model: nn.Module) -> list[nn.Parameter]:
    """With PEFT's adapters, that includes frozen embeddings which have been resized."""
    described = _describe(view := view_of(model))
    names = {name for each in (described.weights.values() if described else ()) for name, _ in each.values()}
    return [parameter for name, (_, parameter) in view.originals.items() if name in names]


def _describe(view: ModuleView) -> Pretrained | None:
    model: Any = view.unwrapped
    if not (hasattr(type(model), "save_pretrained") and hasattr(getattr(model, "config", None), "to_json_string")):
        return None
    configs = [model.config, getattr(model, "generation_config", None), *getattr(model, "peft_config", {}).values()]
    settings = [repr({n: v for n, v in vars(each).items() if n != "transformers_version"}) for each in configs if each]
    if model not in _known or _known[model][0] != settings:
        try:
            with warnings.catch_warnings(action="ignore"):
                described = _ask_libraries(model, view)
        except Exception as error:  # Whatever it is, the checkpoint matters more than the form of its export.
            log.warning(
                "An export of %s will have no config, and the model's own names: %r", type(model).__name__, error
            )
            described = None
        _known[model] = settings, described, msgspec.json.encode(described).decode()
    return _known[model][1]


def _stand_in(value: torch.Tensor | Fragment) -> torch.Tensor:
    dtype = value.flat.dtype if isinstance(value, Fragment) else value.dtype
    return torch.empty(getattr(value, "ds_shape", value.shape), dtype=dtype, device="meta")


def _ask_libraries(model: Any, wrapped: ModuleView) -> Pretrained:
    view, stand_ins = ModuleView(model), dict[int, torch.Tensor]()
    if wrapped.units:  # The model's own `state_dict()` would gather.
        live = {unescape(wrapped.name(raw)): each for raw, each in wrapped.state.items()}
    else:
        live = model.state_dict(keep_vars=True)
    state = {
        raw: stand_ins.setdefault(id(each), _stand_in(each))
        for raw, each in live.items()
        if isinstance(each, torch.Tensor | Fragment)
    }
    origins = {id(each): view.name(raw) for raw, each in reversed(state.items())}

    def traced(tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[str, str]]:
        found = {name: each for name, each in tensors.items() if id(each) in origins}
        return {name: (origins[id(each)], str(each.dtype).removeprefix("torch.")) for name, each in found.items()}

    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    described, config = Pretrained(), copy.deepcopy(base.config)
    config.dtype, config.architectures = base.dtype, [type(base).__name__.removeprefix("FSDP")]
    if adapters := getattr(model, "peft_config", None):
        from peft import get_peft_model_state_dict

        described.base_config = config.to_json_string()
        for name, adapter in adapters.items():
            folder, tensors = f"{name}/" * (name != "default"), get_peft_model_state_dict(model, dict(state), name)
            if base is model:  # The adapters were added by transformers, which saves them as if PEFT had wrapped it.
                tensors = {f"base_model.model.{each}": tensor for each, tensor in tensors.items()}
            if len(found := traced(tensors)) < len(tensors):
                raise ValueError(f"PEFT computes the weights of {adapter.peft_type} as it saves them")
            described.weights[folder + ADAPTER_NAME] = found
            described.files[f"{folder}adapter_config.json"] = _adapter_config(adapter, base)
        return described
    from transformers.core_model_loading import revert_weight_conversion

    described.files["config.json"] = config.to_json_string()
    if model.can_generate():
        described.files["generation_config.json"] = model.generation_config.to_json_string()
    ignored, tied = model._keys_to_ignore_on_save or (), getattr(model, "all_tied_weights_keys", ())
    names = {id(state[raw]): raw for raw in sorted(state, key=lambda raw: raw not in tied) if raw not in ignored}
    kept = {view.name(raw): state[raw] for raw in names.values()}
    found = described.weights[WEIGHTS_NAME] = traced(revert_weight_conversion(model, kept))
    renamed = {name for name, _ in found.values()}
    described.converted = [name for name, each in kept.items() if origins[id(each)] not in renamed]
    return described


def _adapter_config(adapter: Any, base: Any) -> str:
    fields = adapter.to_dict() | {"inference_mode": True}
    fields["base_model_name_or_path"] = adapter.base_model_name_or_path or base.name_or_path or None
    if adapter.task_type is None:
        fields["auto_mapping"] = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    return json.dumps(fields, indent=2, sort_keys=True, default=sorted)


KIND = Kind(save_rest=save)
