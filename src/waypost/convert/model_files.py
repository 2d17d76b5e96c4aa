"""The files of a Hugging Face folder besides its weights, and how an import keeps them for an export."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from waypost.convert.extents import Extent
from waypost.convert.foreign import ForeignTensor
from waypost.format.keys import escape
from waypost.state.folder_files import Files
from waypost.state.hub_forms import Pretrained
from waypost.storage.base import Store

_CONFIGS = ("config.json", "generation_config.json", "adapter_config.json")
# Only what the libraries read. Another file in such a folder may hold a script's arguments, with its tokens.
_OF_A_LIBRARY = re.compile(
    r"(\w+_)?(tokenizer|processor|preprocessor|sentence_\w+|feature_extractor)_config\.json"
    r"|config_sentence_transformers\.json|modules\.json|tokenizer\.json|tekken\.json|(\w+[-_])?vocab\.(json|txt)"
    r"|merges\.txt|bpe\.codes|special_tokens_map\.json|added_tokens\.json|normalizer\.json|chat_template\.json"
    r"|[\w.-]+\.(model|spm|tiktoken|jinja)"
)
_LARGEST_BYTES = 256 << 20


@dataclass
class ModelFolder:
    """Its other files are read only by an import."""

    store: Store
    weights: dict[str, dict[str, ForeignTensor]] = field(default_factory=dict)
    """For each file that an export is to write, its tensors."""
    names: list[str] = field(default_factory=list)
    converted: list[str] = field(default_factory=list)

    def add(self, folder: str, names: Iterable[str], *, with_code: bool) -> None:
        wanted = (name for name in names if _is_of_a_library(name) or (with_code and name.endswith(".py")))
        self.names += [folder + name for name in wanted]

    def describe(self, items: dict[str, Any]) -> tuple[str, Pretrained, Files] | None:
        """With the key of the item that has the folder's weights; None if no item has any of them."""
        in_files = {id(each) for tensors in self.weights.values() for each in tensors.values()}
        for item, value in items.items():
            if isinstance(value, dict) and not in_files.isdisjoint(map(id, value.values())):
                names = {id(each): escape(str(name)) for name, each in reversed(value.items())}
                weights = {
                    file: {name: (names[id(each)], each.dtype) for name, each in tensors.items() if id(each) in names}
                    for file, tensors in self.weights.items()
                }
                files = {name: self._read(name) for name in self.names}
                configs = {name: files.pop(name).tobytes().decode("utf-8-sig") for name in _CONFIGS if name in files}
                return escape(item), Pretrained(configs, weights, self.converted), files
        return None

    def _read(self, name: str) -> Any:
        file = Extent.of_file(self.store, name)
        if file.size > _LARGEST_BYTES:
            raise ValueError(
                f"{file.url} is too large for a tokenizer's or a config's file. Move it out of the folder."
            )
        return np.frombuffer(bytearray(file.read(0, file.size, "its content")), np.uint8)


def _is_of_a_library(name: str) -> bool:
    return name in _CONFIGS or bool(_OF_A_LIBRARY.fullmatch(name))
