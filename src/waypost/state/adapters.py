"""The names under which `peft` writes an adapter, which are not those that its model has."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from waypost.format.keys import escape, unescape
from waypost.state.modules import ModuleView


class Adapter(NamedTuple):
    stored: dict[str, str]
    """By the model's name, the one in the file."""
    names: Collection[str]
    """All that the model's active adapter has. Its file is not meant to have the others."""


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
    return Adapter(found, own.keys()) if found else None
