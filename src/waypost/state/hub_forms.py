"""The folder that a model's own library would write for it: the configs, and the names that it gives the tensors.

The libraries are asked with stand-ins for the tensors, so that an export needs neither them nor the model's code.
"""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import msgspec
import torch
from torch import nn

from waypost.format.keys import escape, unescape
from waypost.state.folder_files import Files, written_by
from waypost.state.fragments import Fragment
from waypost.state.module_view import ModuleView

WEIGHTS_NAME, ADAPTER_NAME = "model.safetensors", "adapter_model.safetensors"
_DIFFUSERS_NAME = "diffusion_pytorch_model.safetensors"


class Pretrained(msgspec.Struct):
    files: dict[str, str] = {}
    """By name, the text of each config."""
    weights: dict[str, dict[str, tuple[str, str]]] = {}
    """For each file of weights, by each tensor's name there: its name in the model, and its dtype."""
    converted: list[str] = []
    """The tensors that transformers splits or joins as it saves."""
    base_config: str | None = None
    """For adapters, that of the model under them."""


def is_of(value: object, library: str) -> bool:
    return any(kind.__module__.startswith(f"{library}.") for kind in type(value).__mro__)


def _is_transformer(model: Any) -> bool:
    return hasattr(type(model), "save_pretrained") and hasattr(getattr(model, "config", None), "to_json_string")


def is_chain(model: Any) -> bool:
    """Whether it is a model of sentence-transformers, whose modules each have a folder."""
    return isinstance(model, nn.Sequential) and is_of(model, "sentence_transformers")


def transformers_in(module: nn.Module, start: str = "") -> dict[str, Any]:
    """The outermost ones, by the start of their tensors' names."""
    if _is_transformer(module) and not is_chain(module):
        return {start: module}
    below = (transformers_in(child, f"{start}{name}.") for name, child in module.named_children())
    return {path: each for found in below for path, each in found.items()}


def settings_of(model: Any) -> list[str] | None:
    """What a description rests on; None for a model that has none."""
    if not hasattr(type(model), "save_pretrained"):
        return None
    if is_chain(model):
        own = [repr(getattr(model, name, None)) for name in ("prompts", "default_prompt_name", "max_seq_length")]
        return own + [text for each in transformers_in(model).values() for text in settings_of(each) or ()]
    if _is_transformer(model):
        configs = [model.config, getattr(model, "generation_config", None), *getattr(model, "peft_config", {}).values()]
        return [repr({n: v for n, v in vars(each).items() if n != "transformers_version"}) for each in configs if each]
    is_plain = is_of(model, "diffusers") and not getattr(model, "peft_config", None)
    return [model.to_json_string()] if is_plain else None


def _stand_in(value: torch.Tensor | Fragment) -> torch.Tensor:
    dtype = value.flat.dtype if isinstance(value, Fragment) else value.dtype
    return torch.empty(getattr(value, "ds_shape", value.shape), dtype=dtype, device="meta")


def describe(model: Any, wrapped: ModuleView) -> tuple[Pretrained, Files]:
    """With the further files that its library writes. Whatever that library raises comes through."""
    asking, files = _Asking(model, wrapped), Files()
    if is_chain(model):
        files = asking.chain(model)
    elif _is_transformer(model):
        asking.transformer(model, "", "")
    else:
        asking.described.files["config.json"] = model.to_json_string()
        asking.plain(_DIFFUSERS_NAME, "")
    return asking.described, files


class _Asking:
    def __init__(self, model: Any, wrapped: ModuleView) -> None:
        self.described, self._view, stand_ins = Pretrained(), ModuleView(model), dict[int, torch.Tensor]()
        if wrapped.units:  # The model's own `state_dict()` would gather.
            live = {unescape(wrapped.name(raw)): each for raw, each in wrapped.state.items()}
        else:
            live = model.state_dict(keep_vars=True)
        self._state = {
            raw: stand_ins.setdefault(id(each), _stand_in(each))
            for raw, each in live.items()
            if isinstance(each, torch.Tensor | Fragment)
        }
        self._origins = {id(each): self._view.name(raw) for raw, each in reversed(self._state.items())}

    def _below(self, start: str) -> dict[str, torch.Tensor]:
        return {raw.removeprefix(start): each for raw, each in self._state.items() if raw.startswith(start)}

    def _clean(self, start: str, raw: str) -> str:
        """Without what wrappers have added."""
        return self._view.name(start + raw).removeprefix(escape(start))

    def _traced(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[str, str]]:
        found = {name: each for name, each in tensors.items() if id(each) in self._origins}
        return {name: (self._origins[id(each)], str(each.dtype).removeprefix("torch.")) for name, each in found.items()}

    def plain(self, file: str, start: str) -> None:
        named = {unescape(self._clean(start, raw)): each for raw, each in self._below(start).items()}
        self.described.weights[file] = self._traced(named)

    def chain(self, model: Any) -> Files:
        """Its own save runs, and each module that would write weights only says where."""

        def of_transformer(start: str, module: Any, root: str, folder: str, **_: Any) -> None:
            self.transformer(module, start, _within(root, folder))

        def of_module(start: str, root: str, folder: str, **_: Any) -> None:
            self.plain(_within(root, folder) + WEIGHTS_NAME, start)

        def write(root: str) -> None:
            with ExitStack() as stack:

                def divert(module: nn.Module, name: str, function: Any) -> None:
                    vars(module)[name] = function
                    stack.callback(vars(module).pop, name)

                for start, module in transformers_in(model).items():
                    divert(module, "save_pretrained", partial(of_transformer, start, module, root))
                for path, module in model.named_modules():
                    if hasattr(type(module), "save_torch_weights"):
                        divert(module, "save_torch_weights", partial(of_module, f"{path}.", root))
                model.save(root, create_model_card=False)

        files = written_by(write)
        if weights := [name for name in files if name.endswith((".safetensors", ".bin"))]:
            raise ValueError(f"one of its modules writes {weights[0]} in a way of its own")
        return files

    def transformer(self, model: Any, start: str, folder: str) -> None:
        described, state = self.described, self._below(start)
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        config = copy.deepcopy(base.config)
        config.dtype, config.architectures = base.dtype, [type(base).__name__.removeprefix("FSDP")]
        if getattr(model, "peft_config", None):
            described.base_config = config.to_json_string()
            self._adapters(model, base, state, folder)
            return
        from transformers.core_model_loading import revert_weight_conversion

        described.files[f"{folder}config.json"] = config.to_json_string()
        if model.can_generate():
            described.files[f"{folder}generation_config.json"] = model.generation_config.to_json_string()
        ignored, tied = model._keys_to_ignore_on_save or (), getattr(model, "all_tied_weights_keys", ())
        names = {id(state[raw]): raw for raw in sorted(state, key=lambda raw: raw not in tied) if raw not in ignored}
        kept = {self._clean(start, raw): state[raw] for raw in names.values()}
        found = described.weights[folder + WEIGHTS_NAME] = self._traced(revert_weight_conversion(model, kept))
        renamed = {name for name, _ in found.values()}
        converted = [name for name, each in kept.items() if self._origins[id(each)] not in renamed]
        if converted and start:
            raise ValueError(f"transformers splits or joins {converted[0]} as it saves")
        described.converted = converted

    def _adapters(self, model: Any, base: Any, state: dict[str, torch.Tensor], root: str) -> None:
        from peft import get_peft_model_state_dict

        for name, adapter in model.peft_config.items():
            folder = root + f"{name}/" * (name != "default")
            tensors = get_peft_model_state_dict(model, dict(state), name)
            if base is model:  # The adapters were added by transformers, which saves them as if PEFT had wrapped it.
                tensors = {f"base_model.model.{each}": tensor for each, tensor in tensors.items()}
            if len(found := self._traced(tensors)) < len(tensors):
                raise ValueError(f"PEFT computes the weights of {adapter.peft_type} as it saves them")
            self.described.weights[folder + ADAPTER_NAME] = found
            self.described.files[f"{folder}adapter_config.json"] = _adapter_config(adapter, base)


def _within(root: str, folder: str) -> str:
    return f"{os.path.relpath(folder, root)}/".removeprefix("./")


def _adapter_config(adapter: Any, base: Any) -> str:
    fields = adapter.to_dict() | {"inference_mode": True}
    fields["base_model_name_or_path"] = adapter.base_model_name_or_path or base.name_or_path or None
    if adapter.task_type is None:
        fields["auto_mapping"] = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    return json.dumps(fields, indent=2, sort_keys=True, default=sorted)
