"""Which part of a saved state is its models."""

from __future__ import annotations

from waypost.format.keys import OWN_ITEM, item_of
from waypost.format.record import AliasEntry, TensorEntry, ValueEntry
from waypost.format.values import Tree, type_of
from waypost.run.merging import fields_of, key_below
from waypost.run.reader import ValueReader, first_held


def model_items(reader: ValueReader) -> list[str]:
    """The items that are modules or hold some. Where there are none, those that are flat dicts of tensors."""
    with_tensors = {item_of(key) for key in reader.entries if "/" in key}
    trees: dict[str, Tree] = {}
    for item in reader.items:
        if item in with_tensors and isinstance((found := first_held(reader, item)).entry, ValueEntry):
            trees[item] = reader.value(found)
    modules = [item for item, tree in trees.items() if _holds_module(reader, item, tree)]
    return modules or [item for item, tree in trees.items() if _is_state_dict(reader, item, tree)]


def _holds_module(reader: ValueReader, key: str, tree: Tree) -> bool:
    if type_of(tree) == "entry" and key in reader.entries:
        found = first_held(reader, key)
        return isinstance(found.entry, ValueEntry) and type_of(reader.value(found)) == "module"
    fields = dict(enumerate(tree)) if type(tree) is list else fields_of(tree) or {}
    return type_of(tree) == "module" or any(
        _holds_module(reader, key_below(key, name), child) for name, child in fields.items()
    )


def _is_state_dict(reader: ValueReader, key: str, tree: Tree) -> bool:
    names = [name for name in fields_of(tree) or () if not str(name).endswith("_extra_state")]
    below = reader.children.get(key, ())
    return 0 < len(names) <= len(below) and all(
        isinstance(first_held(reader, f"{key}/{name}").entry, TensorEntry) for name in below
    )


def model_keys(reader: ValueReader) -> list[str]:
    """The keys that it takes to load the models: theirs, their buffers' and bases', and those they are tied to."""
    items, buffers = set(model_items(reader)), f"{OWN_ITEM}/buffers/"
    keys = {key for key in reader.entries if item_of(key.removeprefix(buffers)) in items}
    keys |= {key for key in reader.entries if item_of(key.removeprefix(f"{OWN_ITEM}/base/")) in items}
    keys |= {entry.of for key in keys if isinstance(entry := reader.entries[key], AliasEntry)}
    return [key for key in reader.entries if key in keys]
