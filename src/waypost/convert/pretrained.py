"""Loading a Hugging Face folder or a safetensors file straight into live models, each rank its own pieces."""

from __future__ import annotations

import re
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from typing import Any

import msgspec
import torch
from torch import nn

from waypost.cluster.channel import Operation
from waypost.convert.foreign import ForeignReader, ForeignTensor
from waypost.convert.safetensors_files import INDEX_SUFFIX, SUFFIX, TensorPlace, find_weights, read_places
from waypost.errors import CorruptError, NotFoundError, StorageError
from waypost.format.keys import escape, unescape
from waypost.format.record import RECORD_NAME, AliasEntry, Entry, TensorEntry, ValueEntry
from waypost.format.shard_reader import Shortcut
from waypost.format.values import tagged
from waypost.run.names import ATTEMPTS, INTENT_NAME, Folder
from waypost.run.reader import StateReader, follow
from waypost.state.modules import ModuleView, as_modules
from waypost.storage.base import Store
from waypost.storage.locations import Location, StorageOptions, open_store, split_location

_MODULE = ValueEntry(json=msgspec.Raw(msgspec.json.encode(tagged("module", None))))


class Naming:
    """Which name in a Hugging Face file stands for which of a live model's.

    Files leave out tied weights, and a base model's file lacks the prefix that a model with a head gives it. These
    conventions are read from attributes, so a model without them has none.
    """

    def __init__(self, module: nn.Module | None) -> None:
        modules = [] if module is None else module.modules()
        model = next((each for each in modules if hasattr(each, "base_model_prefix")), None)
        prefix = getattr(model, "base_model_prefix", "")
        self._prefix = f"{prefix}." if prefix else ""
        self._ignored = list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
        ties = getattr(model, "all_tied_weights_keys", None)
        self._twins: dict[str, list[str]] = {}
        # Declared ties hold even on a pipeline stage that has only one of the two.
        for pair in ties.items() if isinstance(ties, dict) else ():
            self.tie(pair)

    def tie(self, names: Iterable[str]) -> None:
        names = list(names)
        for name in names:
            self._twins.setdefault(name, []).extend(names)

    def tie_shared(self, state: dict[str, Any]) -> None:
        """Tie the names under which `state` has one and the same object."""
        by_id: dict[int, list[str]] = {}
        for name, value in state.items():
            by_id.setdefault(id(value), []).append(name)
        for names in by_id.values():
            self.tie(names)

    def stored_name(self, name: str, stored: Collection[str]) -> str | None:
        for twin in [name, *self._twins.get(name, ())]:
            for spelling in (twin, twin.removeprefix(self._prefix), self._prefix + twin):
                if spelling in stored:
                    return spelling
        return None

    def is_obsolete(self, name: str) -> bool:
        """Whether the model says that it has no use for this stored tensor, such as an old attention mask."""
        return any(re.search(pattern, name) for pattern in self._ignored)


def names_a_file(location: Location) -> bool:
    return split_location(location)[1].endswith((SUFFIX, SUFFIX + INDEX_SUFFIX))


class PretrainedSource:
    """The `Source` of the weights at a location. It has nothing if that is neither such a file nor such a folder."""

    damage: Sequence[str] = ()

    def __init__(
        self,
        store: Store,
        location: Location,
        storage_options: StorageOptions | None,
        state: Mapping[str, Any],
        step: int | None,
    ) -> None:
        self._location, self._storage_options, self._state, self.step = location, storage_options, state, step
        self._store = store

    def readers(self, operation: Operation) -> Generator[StateReader, None, None]:
        if found := operation.from_first(self._find, tuple[bool, dict[str, TensorPlace]] | None):
            (is_file, places), url = found, self._store.url
            if self.step not in (None, 0):
                raise NotFoundError(f"{url} holds weights, not a run, so it has no step {self.step}. Leave step= out.")
            yield _WeightsReader(url, self._folder() if is_file else self._store, places, self._state)

    def pass_over(self, damage: CorruptError) -> None:
        raise damage

    def _folder(self) -> Store:
        return open_store(split_location(self._location)[0], self._storage_options)

    def _find(self) -> tuple[bool, dict[str, TensorPlace]] | None:
        """Whether the location is a file, and its tensors."""
        name, store = split_location(self._location)[1], self._store
        if names_a_file(self._location) and name in (folder := self._folder()).list("").files:
            return True, read_places(folder, name)
        listing = store.list("")
        # A run may hold exported weights too, and the shards of a save that did not finish are safetensors files.
        if ATTEMPTS in listing.folders or any(map(Folder.parse, listing.folders)):
            return None
        if {INTENT_NAME, RECORD_NAME} & set(listing.files) or (key := find_weights(store, listing)) is None:
            if {"pytorch_model.bin", f"pytorch_model.bin{INDEX_SUFFIX}"} & set(listing.files):
                raise NotFoundError(f"{store.url} has pickled weights and no safetensors. Use `waypost import` first.")
            return None
        return False, read_places(store, key)


class _WeightsReader(ForeignReader):
    """Has the file's tensors below each model of a state, and also under the names that this rank's models use."""

    advice = "It holds weights only: give it models, built as it was saved"

    def __init__(self, url: str, store: Store, places: dict[str, TensorPlace], state: Mapping[str, Any]) -> None:
        stored: dict[str, Entry] = {}
        own: dict[str, Entry] = {}
        tensors: dict[str, ForeignTensor] = {}
        self._obsolete: set[str] = set()
        for name, value in state.items():
            item, modules = escape(name), as_modules(value)
            if modules is None and not isinstance(value, dict):
                continue
            stored[item] = _MODULE
            first_at: dict[TensorPlace, str] = {}
            keys = {each: f"{item}/{escape(each)}" for each in places}
            for each, place in places.items():
                if (first := first_at.setdefault(place, keys[each])) == keys[each] or not all(place.shape):
                    stored[keys[each]] = TensorEntry(place.dtype, place.shape, rank=0)
                    tensors[keys[each]] = place.tensor(store)
                else:
                    stored[keys[each]] = AliasEntry(first)
            for view in map(ModuleView, modules or ()):
                naming = Naming(view.module)
                naming.tie_shared({unescape(each): parameter for each, (_, parameter) in view.parameters.items()})
                self._obsolete.update(key for each, key in keys.items() if naming.is_obsolete(each))
                for live in map(view.name, view.state):
                    if unescape(live) not in places and (twin := naming.stored_name(unescape(live), places)):
                        own[f"{item}/{live}"] = AliasEntry(getattr(stored[keys[twin]], "of", keys[twin]))
        super().__init__(url, stored | own, tensors, threads=store.hints.parallel)
        self._stored_keys = list(stored)

    def usage(self, taken: Collection[str]) -> dict[str, bool]:
        """A tensor that is used under one of its names is used under all."""
        used = {follow(self, key)[0] for key in taken if key in self.entries}
        return {key: follow(self, key)[0] in used or key in self._obsolete for key in self._stored_keys}

    def read(self, reads: Sequence[tuple[Any, torch.Tensor]], shortcuts: Mapping[str, Shortcut] | None = None) -> None:
        try:
            super().read(reads, shortcuts)
        except NotFoundError as error:
            text = f"{error} Rank 0 found it. Give all ranks one location that they share."
            raise StorageError(text, is_outage=False) from None
