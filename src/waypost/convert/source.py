"""Loading another program's checkpoint straight into a live state, each rank its own pieces."""

from __future__ import annotations

import re
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import Any

import torch

from waypost.cluster.channel import Operation
from waypost.convert.arranging import Arrangement
from waypost.convert.detection import read_foreign
from waypost.convert.foreign import ForeignReader, ForeignState, ForeignTensor, is_weights
from waypost.convert.naming import Fitted, Naming, fit_to_skeleton
from waypost.convert.transformers_rules import Made, architecture_of
from waypost.convert.wrappers import without_wrappers
from waypost.errors import CorruptError, NotFoundError, StorageError
from waypost.format import metadata
from waypost.format.keys import escape, item_of, unescape
from waypost.format.shard_reader import Shortcut
from waypost.run.reader import StateReader
from waypost.state import hub_forms
from waypost.state.module_view import ModuleView, as_modules
from waypost.storage.locations import Location, StorageOptions, open_store

_IN_A_LAYER = re.compile(r"(?:^|\.)[0-9]+\.")
_NOT_SHARED = "Rank 0 found it. Give all ranks one location that they share."


class ForeignSource:
    """The `Source` of whatever `waypost import` takes."""

    damage: Sequence[str] = ()

    def __init__(
        self,
        location: Location,
        storage_options: StorageOptions | None,
        state: Mapping[str, Any],
        step: int | None,
        *,
        is_renamed: bool,
    ) -> None:
        self._location, self._storage_options, self._state, self.step = location, storage_options, state, step
        self._is_renamed = is_renamed

    def readers(self, operation: Operation) -> Generator[StateReader, None, None]:
        first: list[ForeignState] = []

        def choose() -> str:
            first.append(self._read(self._location, self.step))
            return first[0].url

        url = operation.from_first(choose, str)  # Of numbered folders, a live job may add one at any time.
        try:
            found = first[0] if first else self._read(url, None)
        except NotFoundError as error:
            raise StorageError(f"{error} {_NOT_SHARED}", is_outage=False) from None
        threads = open_store(self._location, self._storage_options).hints.parallel
        yield _FittedReader(found, self._state, threads=threads, is_renamed=self._is_renamed)

    def pass_over(self, damage: CorruptError) -> None:
        raise damage

    def _read(self, location: Location, step: int | None) -> ForeignState:
        # An optimizer's pickle that nobody wants must not stand in the way of the weights.
        is_for_weights = not self._is_renamed and not any(name.startswith(("optim", "sched")) for name in self._state)
        return read_foreign(location, self._storage_options, step=step, for_load=True, weights_only=is_for_weights)


class _FittedReader(ForeignReader):
    """Has the weights under the names that this rank's models use, and accounts for them under the file's."""

    def __init__(self, found: ForeignState, state: Mapping[str, Any], *, threads: int, is_renamed: bool) -> None:
        self._found, self.step = found, found.step or 0
        self._sources: dict[str, list[str]] = {}
        self._obsolete: set[str] = set()
        self.optional, self.excused = set(), set()
        views = {
            name: list(map(ModuleView, modules)) for name, value in state.items() if (modules := as_modules(value))
        }
        items = _dealt_out(found.items, state, keeps_name=is_renamed)
        for name, each in views.items() if found.chain else ():
            if name in items and hub_forms.is_chain(model := each[0].unwrapped):
                items[name] = _as_a_chain(model, items[name], found.chain)
        with_module = [
            n for n, each in views.items() if any(v.name(r).startswith("module.") for v in each for r in v.state)
        ]
        items = without_wrappers(items, [], has_own_module=with_module + [n for n in state if _has_module(state[n])])
        as_stored = Arrangement(items)
        self._stored = {key: getattr(entry, "of", key) for key, entry in as_stored.entries.items()}
        for name in views.keys() & items.keys():
            if is_weights(items[name]):
                items[name] = self._fitted(escape(name), items[name], views[name])
        arranged = Arrangement(items)
        for name, value in items.items():
            if is_weights(value) and all(isinstance(each, ForeignTensor) for each in value.values()):
                arranged.as_module(escape(name), value)
        super().__init__(found.url, arranged.entries, arranged.tensors, threads=threads)

    def _fitted(self, item: str, weights: dict[str, Any], views: Sequence[ModuleView]) -> dict[str, Any]:
        def keys(names: Collection[str]) -> list[str]:
            return [f"{item}/{escape(name)}" for name in names]

        made, used = dict[str, Made](), set[str]()
        for view in views:
            model = view.owner("") or view.module
            live = {unescape(view.name(raw)): value for raw, value in view.state.items()}
            parameters = {unescape(name): each for name, (_, each) in (view.originals | view.shards).items()}
            fitted = Naming(model, parameters).fit(weights, live)
            made, used = made | fitted.made, used | fitted.used
            self._obsolete.update(keys(fitted.obsolete))
            self.optional = {*self.optional, *keys(fitted.optional)}
            self.excused = {*self.excused, *keys(self._passed_by(model, fitted, weights, live))}
        self._sources |= {f"{item}/{escape(name)}": keys(each.sources) for name, each in made.items()}
        unused = {name: value for name, value in weights.items() if name not in used}
        return metadata.renamed(weights, unused | {name: each.value for name, each in made.items()}, str)

    def _passed_by(self, model: Any, fitted: Fitted, weights: dict[str, Any], live: Collection[str]) -> set[str]:
        """What `from_pretrained` would leave out or make anew as well, such as the head for another task."""
        config, architecture = self._found.config, architecture_of(model)
        if not (architecture and isinstance(config, dict) and config.get("model_type") == model.config.model_type):
            return set()
        if weights.keys() <= fitted.used | fitted.obsolete and fitted.made.keys() | fitted.optional >= set(live):
            return set()
        if (skeleton := fit_to_skeleton(architecture, config, weights)) is None or not skeleton[0].made:
            return set()
        theirs, names = skeleton
        base = f"{model.base_model_prefix}." if hasattr(model, model.base_model_prefix) else ""
        # A layer of the base model that the file lacks is no new head, but a file that is not whole.
        new = {name for name in names if not (name.startswith(base) and _IN_A_LAYER.search(name))} - theirs.made.keys()
        return new | (weights.keys() - theirs.used - set(live))

    def usage(self, taken: Collection[str]) -> dict[str, bool]:
        """A tensor that a model uses under one of its names is used under all."""
        sources = [source for key in taken for source in self._sources.get(key, [key])]
        used = {(item_of(key), self._stored[key]) for key in sources if key in self._stored}
        return {key: (item_of(key), home) in used or key in self._obsolete for key, home in self._stored.items()}

    def read(self, reads: Sequence[tuple[Any, torch.Tensor]], shortcuts: Mapping[str, Shortcut] | None = None) -> None:
        try:
            super().read(reads, shortcuts)
            for member in self._found.sums:
                member.check()
        except NotFoundError as error:
            raise StorageError(f"{error} {_NOT_SHARED}", is_outage=False) from None


def _as_a_chain(model: Any, first: dict[str, Any], chain: Mapping[str, dict[str, Any] | None]) -> dict[str, Any]:
    """A sentence-transformers folder's weights under the live model's names. `first` are those at its top."""
    named: dict[str, Any] = {}
    for name, weights in chain.items():
        inner = [start for start in hub_forms.transformers_in(model) if start.startswith(f"{name}.")]
        named |= {next(iter(inner), f"{name}.") + each: value for each, value in (weights or first).items()}
    return named


def _has_module(value: Any) -> bool:
    return isinstance(value, dict) and any(str(name).startswith("module.") for name in value)


def _dealt_out(items: dict[str, Any], state: Mapping[str, Any], *, keeps_name: bool) -> dict[str, Any]:
    """The only set of weights goes to every model, whatever that is called. Of several, each goes by its name."""
    if len(sets := [name for name, value in items.items() if is_weights(value)]) != 1:
        return dict(items)
    only = sets[0]
    takers = [n for n, value in state.items() if as_modules(value) or (isinstance(value, dict) and len(items) == 1)]
    copies = {name: items[only] for name in takers if name not in items}
    return copies | {n: value for n, value in items.items() if n != only or n in state or keeps_name or not copies}
