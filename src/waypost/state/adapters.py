"""The names under which `peft` writes an adapter, which are not those that its model has."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from waypost.format.keys import escape, unescape
from waypost.state.kinds import frozen_base
from waypost.state.module_view import ModuleView
from waypost.state.restorer import Restorer

CONFIG = "adapter_config"
"""In the metadata of weights that come from an adapter's folder: what `settings` kept of its config."""
_BASE = "base_model_name_or_path"
_SCALING = re.compile(r".*(?:alpha|scaling|scale)(?:_pattern)?|use_rslora|use_dora|fan_in_fan_out|projection_prng_key")


class Adapter(NamedTuple):
    stored: dict[str, str]
    """By the model's name, the one in the file."""
    names: Collection[str]
    """All that the model's active adapter has. Its file is not meant to have the others."""
    config: Any


def as_adapter(view: ModuleView, stored: Collection[str]) -> Adapter | None:
    """If the names `stored` are those of an adapter's file, and the model takes one. `peft` itself is asked."""
    model: Any = view.owner("")
    if not isinstance(configs := getattr(model, "peft_config", None), dict) or not configs:
        return None
    live = {view.name(raw): value for raw, value in view.state.items()}
    if not (strange := set(stored) - live.keys()):
        return None
    from peft import get_peft_model_state_dict

    active = getattr(model, "active_adapters", None) or list(configs)
    adapter = (active() if callable(active) else active)[0]
    # Stand-ins, of which peft picks some and renames them. The live ones may be sharded, and it would gather those.
    stand_ins = {unescape(name): torch.empty(getattr(each, "shape", ()), device="meta") for name, each in live.items()}
    names = {id(each): escape(name) for name, each in stand_ins.items()}
    if configs[adapter].is_prompt_learning:  # Its file has the prompt as computed, which peft loads into this table.
        own = {escape(f"prompt_encoder.{adapter}.embedding.weight"): "prompt_embeddings"}
    else:
        written = get_peft_model_state_dict(model, dict(stand_ins), adapter, save_embedding_layers=False)
        own = {names[id(each)]: escape(name) for name, each in written.items() if id(each) in names}
    # A model that holds its adapter itself lacks the prefix of a `PeftModel`.
    found = {
        name: each for name, short in own.items() for each in (short, f"base_model.model.{short}") if each in strange
    }
    return Adapter(found, own.keys(), configs[adapter]) if found else None


def settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an `adapter_config.json` that change the outputs without changing a tensor's name or shape."""
    return {name: value for name, value in config.items() if name == _BASE or _SCALING.fullmatch(name)}


def is_only_config(metadata: Mapping[str, Any]) -> bool:
    """An adapter's folder says nothing of its modules' versions."""
    return isinstance(root := metadata.get(""), dict) and CONFIG in root


def check(restorer: Restorer, key: str, adapter: Adapter, metadata: Any) -> None:
    """Refuse an adapter's folder that was made for another scaling, or names another base."""
    stored = metadata.get(CONFIG) if isinstance(metadata, dict) else None
    if not isinstance(stored, dict):
        return
    live = {name: getattr(adapter.config, name) for name in stored if hasattr(adapter.config, name)}
    odd = {
        name: f"is {now!r}, but was {stored[name]!r}"
        for name, now in live.items()
        if not (_may_be_one_base(now, stored[name]) if name == _BASE else (now or None) == (stored[name] or None))
    }
    base = {_BASE: odd.pop(_BASE)} if _BASE in odd else {}
    frozen_base.refuse(restorer, key, "scaling", "an adapter that is scaled otherwise", odd)
    frozen_base.refuse(restorer, key, "base", "another frozen base than it was saved with", base)


def _may_be_one_base(one: Any, other: Any) -> bool:
    """A folder has only its base's name. A download or a copy of the base keeps the last part of that in its path."""
    paths = [re.split(r"[/\\]|--", str(each or "").lower().rstrip("/")) for each in (one, other)]
    return not (one and other) or paths[0][-1] in paths[1] or paths[1][-1] in paths[0]
