"""Loading a Hugging Face folder or a safetensors file straight into live models, each rank its own pieces."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple, cast

import msgspec
from torch import nn

from waypost.cluster.groups import job_of
from waypost.convert.foreign import ForeignReader, ForeignTensor
from waypost.convert.safetensors_files import INDEX_SUFFIX, SUFFIX, TensorPlace, find_weights, read_places
from waypost.errors import MismatchError, NotFoundError, StorageError
from waypost.events import LoadReport
from waypost.format.keys import escape, unescape
from waypost.format.record import RECORD_NAME, AliasEntry, Entry, Record, TensorEntry, ValueEntry
from waypost.format.values import tagged
from waypost.loading.fit import Fit, Match, judge
from waypost.loading.load import LoadOptions
from waypost.run.names import ATTEMPTS, INTENT_NAME, Folder
from waypost.saving.snapshot import settle_overlaps
from waypost.state.modules import ModuleView, as_modules
from waypost.state.restore import Restorer, Terms
from waypost.storage.base import Store
from waypost.storage.locations import Location, open_store, split_location
from waypost.units import format_bytes

log = logging.getLogger("waypost")


_MODULE = ValueEntry(json=msgspec.Raw(msgspec.json.encode(tagged("module", None))))


class Naming:
    """The conventions of one model. They are read from attributes, so a model without them has none."""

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


class _Stored(NamedTuple):
    """All that `judge` asks of a record."""

    entries: dict[str, Entry]


def names_a_file(location: Location) -> bool:
    return split_location(location)[1].endswith((SUFFIX, SUFFIX + INDEX_SUFFIX))


def _find(location: Location, options: LoadOptions) -> tuple[bool, dict[str, TensorPlace]] | None:
    """Whether the location is a file, and its tensors."""
    if names_a_file(location):
        folder, name = split_location(location)
        store = open_store(folder, options.storage_options)
        if name in store.list("").files:
            return True, read_places(store, name)
    store = open_store(location, options.storage_options)
    listing = store.list("")
    # A run may hold exported weights too, and the shards of a save that did not finish are safetensors files.
    if ATTEMPTS in listing.folders or any(map(Folder.parse, listing.folders)):
        return None
    if {INTENT_NAME, RECORD_NAME} & set(listing.files) or (key := find_weights(store, listing)) is None:
        if {"pytorch_model.bin", f"pytorch_model.bin{INDEX_SUFFIX}"} & set(listing.files):
            raise NotFoundError(f"{store.url} has pickled weights and no safetensors. Use `waypost import` first.")
        return None
    return False, read_places(store, key)


def load_pretrained(
    state: MutableMapping[str, Any], location: Location, step: int | None, options: LoadOptions
) -> LoadReport | None:
    """Call on every rank. None if the location holds no such weights."""
    settle_overlaps()
    started, job = time.monotonic(), job_of(options.group)
    with job.channel.operation("load()", options.timeout_s) as operation:
        found = operation.from_first(lambda: _find(location, options), tuple[bool, dict[str, TensorPlace]] | None)
        if found is None:
            return None
        url = open_store(location, options.storage_options).url
        if step not in (None, 0):
            raise NotFoundError(f"{url} holds weights, not a run, so it has no step {step}. Leave step= out.")
        store = open_store(split_location(location)[0] if found[0] else location, options.storage_options)
        stored, source, obsolete = _match_names(state, store, url, found[1])
        terms = Terms(rank=operation.rank, members=job.members, allow_missing=options.allow_missing, cast=options.cast)
        restorer = Restorer(source, terms)
        restorer.plan(state, rng=False)
        taken = {getattr(source.entries[key], "of", key) for key in restorer.taken if key in source.entries}
        taken |= {key for key, entry in stored.entries.items() if getattr(entry, "of", None) in taken} | obsolete
        record = cast("Record", stored)

        def decide(matches: list[Match]) -> Fit:
            allowed = {"allow_missing": options.allow_missing, "allow_extra": options.allow_extra}
            verdict = judge(record, matches, every_item=False, **allowed)
            if problems := verdict.findings.problems:
                raise MismatchError(
                    f"{url} does not fit the state:\n"
                    + "".join(f"  {problem}\n" for problem in problems)
                    + "Nothing was overwritten. It holds weights only: give it models, built as it was saved, "
                    "or name keys in allow_missing= and allow_extra=."
                )
            return verdict

        match = Match.of(restorer.findings, [escape(name) for name in state], taken, record)
        verdict = operation.agree(match, decide, types=(Match, Fit))
        try:
            restorer.tensors.read()
        except NotFoundError as error:
            raise StorageError(
                f"{error} Rank 0 found it. Give all ranks one location that they share.", is_outage=False
            ) from None
        bytes_read = operation.agree(source.bytes_read, lambda counts: sum(counts), types=(int, int))
        restorer.finish()
        operation.from_first(lambda: None, None)
    seconds = time.monotonic() - started
    if operation.rank == 0:
        log.info("Loaded weights from %s: %s in %.3f s", url, format_bytes(bytes_read), seconds)
    return LoadReport(
        step=0,
        url=url,
        saved_world_size=1,
        world_size=operation.size,
        missing=tuple(verdict.findings.missing),
        extra=tuple(verdict.extra),
        cast=tuple(verdict.findings.cast),
        bytes_read=bytes_read,
        seconds=seconds,
    )


def _match_names(
    state: Mapping[str, Any], store: Store, url: str, places: dict[str, TensorPlace]
) -> tuple[_Stored, ForeignReader, set[str]]:
    """The file's entries under each item, which all ranks agree on, and a source that adds this rank's names."""
    stored: dict[str, Entry] = {}
    own: dict[str, Entry] = {}
    tensors: dict[str, ForeignTensor] = {}
    obsolete: set[str] = set()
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
            obsolete.update(key for each, key in keys.items() if naming.is_obsolete(each))
            for live in map(view.name, view.state):
                if unescape(live) not in places and (twin := naming.stored_name(unescape(live), places)):
                    own[f"{item}/{live}"] = AliasEntry(getattr(stored[keys[twin]], "of", keys[twin]))
    return _Stored(stored), ForeignReader(url, stored | own, tensors, threads=store.hints.parallel), obsolete
