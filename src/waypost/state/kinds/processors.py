"""A tokenizer or a processor of Transformers. Its files are stored for an export, and a load leaves it as it is."""

from __future__ import annotations

import weakref
from typing import Any

from waypost.format.values import Tree
from waypost.run.models import FILES
from waypost.state.folder_files import Files, written_by
from waypost.state.kinds.kind import Kind
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk

_SETTINGS = ("chat_template", "special_tokens_map", "padding_side", "truncation_side", "model_max_length")
_known: weakref.WeakKeyDictionary[object, tuple[str, Files]] = weakref.WeakKeyDictionary()


def files_of(processor: Any) -> Files:
    """What its `save_pretrained` writes. That takes long, so it is called again only after a change."""
    tokenizer = getattr(processor, "tokenizer", processor)
    size = len(tokenizer) if hasattr(type(tokenizer), "__len__") else None
    settings = repr([size, *(getattr(each, name, None) for each in (processor, tokenizer) for name in _SETTINGS)])
    if processor not in _known or _known[processor][0] != settings:
        _known[processor] = settings, written_by(processor.save_pretrained)
    return _known[processor][1]


def save(walk: SaveWalk, key: str, value: Any, _: object) -> Tree:
    walk.notes.setdefault(FILES, {})[key] = value
    return walk.encode(type(value).__name__, key)


def save_files(walk: SaveWalk) -> bool:
    """Once all items have been walked. Returns whether they had a processor."""
    for key, processor in (found := walk.notes.get(FILES, {})).items():
        if _is_first(walk):
            store(walk, key, files_of(processor))
    return bool(found)


def store(walk: SaveWalk, key: str, files: Files) -> None:
    """By the first rank alone, and in a shard of their own, which thinning keeps."""
    if _is_first(walk) and not walk.is_early:
        before, walk.part = walk.part, FILES
        walk.own(FILES, key, files)
        walk.part = before


def _is_first(walk: SaveWalk) -> bool:
    return len(walk.members) == 1 or walk.rank == walk.members[0]


def restore(restorer: Restorer, tree: Tree, key: str, live: Any, _: object) -> Any:
    restorer.take_all(key)
    restorer.notes[FILES] = True
    return live


KIND = Kind(save=save, restore=restore)
