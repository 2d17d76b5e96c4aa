"""Which part of a saved state is its models."""

from __future__ import annotations

import re

from waypost.format.keys import OWN_ITEM, item_of
from waypost.format.record import AliasEntry, TensorEntry, ValueEntry
from waypost.format.values import Tree, type_of
from waypost.run.merging import fields_of, key_below
from waypost.run.reader import ValueReader, first_held

PRETRAINED, FILES = "pretrained", "files"
"""The features that describe a model's folder, and that hold the files beside a model or of a processor."""
FILES_OF_RELEASES = "pretrained_files"
"""The item in which earlier releases stored a Trainer's tokenizer."""
_OF_A_MODEL = re.compile(rf"{OWN_ITEM}/(?:buffers|base|{PRETRAINED})/")
_FILES_START = f"{OWN_ITEM}/{FILES}/"


def model_items(reader: ValueReader) -> list[str]:
    """The items that are modules or hold some. Where there are none, those that are flat dicts of tensors."""
    with_tensors = {item_of(key) for key in reader.entries if "/" in key} - {FILES_OF_RELEASES}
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
    """The keys that it takes to load and export the models: theirs, Waypost's notes and files, and their ties."""
    items = {*model_items(reader), FILES_OF_RELEASES}
    keys = {key for key in reader.entries if item_of(_OF_A_MODEL.sub("", key)) in items or key.startswith(_FILES_START)}
    if items == {FILES_OF_RELEASES}:
        return []
    keys |= {entry.of for key in keys if isinstance(entry := reader.entries[key], AliasEntry)}
    return [key for key in reader.entries if key in keys]


def files_beside(reader: ValueReader, model: str) -> tuple[list[str], list[str]]:
    """The keys of the files for the folder of the model at the key `model`, and of those that it is unclear of.

    Those are the model's own, and each processor's. Of processors that have files of one name, as two tokenizers do,
    the model gets the one that lies beside it in the state and whose name ends in the same number, if there is one.
    """
    stored = [key for key, entry in reader.entries.items() if key.startswith(_FILES_START)]
    sets = [key for key in stored if not isinstance(first_held(reader, key).entry, TensorEntry)]
    processors = [key for key in sets if f"{OWN_ITEM}/{PRETRAINED}/{key[len(_FILES_START) :]}" not in reader.entries]
    names = {key: set(reader.children.get(key, ())) for key in processors if key != _FILES_START + model}

    def nearness(key: str) -> tuple[bool, bool]:
        (above, name), (near, other) = (each.rpartition("/")[::2] for each in (key[len(_FILES_START) :], model))
        return above == near, re.findall(r"[0-9]+$", name) == re.findall(r"[0-9]+$", other)

    taken, unclear = [key for key in (FILES_OF_RELEASES, _FILES_START + model) if key in reader.entries], list[str]()
    for key in names:
        best = max((nearness(each) for each in names if each != key and names[each] & names[key]), default=None)
        if best is None or nearness(key) >= best:
            (unclear if nearness(key) == best else taken).append(key)
    return taken, unclear
