"""Non-persistent buffers. Those that training changed come back, and those that the script computed stay its own.

Each checkpoint holds their values, and a digest of each as it was constructed. A cache that grows keeps its length in
an attribute beside it, so the changed attributes of a buffer's module go wherever that buffer goes.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

import msgspec
import torch
import xxhash
from torch import nn

from waypost.errors import UnsavableError
from waypost.format import containers
from waypost.format.keys import OWN_ITEM
from waypost.format.record import TensorEntry
from waypost.format.values import ENTRY, type_of
from waypost.state import memory, sparse, torch_private
from waypost.state.module_view import ModuleView
from waypost.state.phases import Finishing
from waypost.state.restore_tensors import LoadMode
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk

log = logging.getLogger("waypost")

_START = f"{OWN_ITEM}/buffers/"
_SCALARS = frozenset({type(None), bool, int, float, str})
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_PARCEL_BYTES = 32 << 20
_ABSENT, _UNKNOWN = "absent", "unknown"
"""In place of a digest."""
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class BufferNote(msgspec.Struct, array_like=True):
    """Of one buffer, at a save."""

    built: str
    """Its digest as it was constructed."""
    module: str
    """A digest of its module's buffers and plain attributes, as they were constructed."""
    fate: Literal["kept", "written", "replaced", "dropped"]
    attributes: list[str] | None
    """Those of its module that have changed, and are stored. None if some could not be."""
    is_computed: bool = False
    """Its model looked as if `to_empty()` had left it without values, and yet trained with it as it was."""


class _Buffer(NamedTuple):
    tensor: torch.Tensor | None
    changes: int | None
    digest: str


class BuiltBuffers:
    """A model's non-persistent buffers as they were constructed, and the attributes of the modules that have them."""

    def __init__(self, view: ModuleView) -> None:
        owners = {view.name(prefix): module for prefix, module in view.buffer_owners}
        live = {start: _buffers_of(module) for start, module in owners.items()}
        # Any other attribute may lead back to the model, which has to be free to go.
        self.attributes = {
            start: {name: each if _is_storable(each) else _Other(id(each)) for name, each in _attributes(module)}
            for start, module in owners.items()
        }
        held = containers.values_in([*live.values(), *self.attributes.values()])
        tensors = [each for each in held if isinstance(each, torch.Tensor)]
        known = dict(zip(map(id, tensors), _digests(tensors), strict=True))
        self.buffers = {
            start + name: _Buffer(each, _changes(each), known.get(id(each), _ABSENT))
            for start, named in live.items()
            for name, each in named.items()
        }
        self.modules = {start: _module_digest(self.attributes[start] | live[start], known) for start in owners}
        self.looking_empty = {name for name, each in self.buffers.items() if each.changes == 0 and view.is_unwritten}

    def buffer(self, name: str) -> _Buffer:
        return self.buffers.get(name) or _Buffer(None, None, _ABSENT)

    def module(self, start: str, module: nn.Module) -> str:
        """One that had no such buffer when it was constructed goes by its attributes as they are."""
        return self.modules.get(start) or _module_digest(dict(_attributes(module)), {})

    def changed_attributes(self, start: str, module: nn.Module) -> dict[str, Any] | None:
        """None if one of them could not be stored."""
        if (built := self.attributes.get(start)) is None:
            return {}
        changed = {name: each for name, each in _attributes(module) if not _is_as_built(each, built.get(name, built))}
        return changed if all(map(_is_storable, changed.values())) else None


class _Other(int):
    """The id of an attribute that is no number, string or plain tensor."""


def _is_storable(value: Any) -> bool:
    return type(value) in _SCALARS or (type(value) is torch.Tensor and _is_readable(value))


def _is_as_built(value: Any, built: Any) -> bool:
    if type(built) is _Other:
        return id(value) == built
    return value is built or (type(value) is type(built) and type(value) in _SCALARS and value == built)


def _attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    own = vars(module)
    # Hooks and compilers put methods on a module.
    return ((name, own[name]) for name in sorted(own.keys() - _OF_EVERY_MODULE) if not callable(own[name]))


def _buffers_of(module: nn.Module) -> dict[str, torch.Tensor | None]:
    found = {name: getattr(module, name, None) for name in sorted(torch_private.unsaved_buffers(module))}
    return {name: each if isinstance(each, torch.Tensor) else None for name, each in found.items()}


def _changes(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None or nn.parameter.is_lazy(tensor) else torch_private.changes(tensor)


def _module_digest(named: Mapping[str, Any], digests: Mapping[int, str]) -> str:
    plain = {name: each for name, each in named.items() if type(each) in _SCALARS or id(each) in digests}
    described = [(name, digests.get(id(each), each)) for name, each in plain.items()]
    return xxhash.xxh3_64_hexdigest(ascii(described).encode())


def _is_readable(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in memory.PLAIN_TENSORS and tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and not tensor.is_meta and tensor.dtype in memory.DTYPE_NAMES and memory.has_memory(tensor)


def _digests(tensors: Sequence[torch.Tensor]) -> list[str]:
    """Of each one's dtype, shape and local values. Small ones leave a device together."""
    local = [each.detach() if _is_readable(each) else None for each in torch_private.local_tensors(tensors)]
    found, parcels, sizes = [_UNKNOWN] * len(local), dict[Any, list[int]](), dict[torch.device, int]()
    for at, each in enumerate(local):
        if each is not None:
            sizes[each.device] = sizes.get(each.device, 0) + each.nbytes
            parcels.setdefault(at if each.is_cpu else (each.device, sizes[each.device] // _PARCEL_BYTES), []).append(at)
        elif type(tensors[at]) is torch.Tensor and tensors[at].layout in _SPARSE:
            dense = [part for part in sparse.split(tensors[at], "").values() if isinstance(part, torch.Tensor)]
            found[at] = xxhash.xxh3_64_hexdigest(f"{tuple(tensors[at].shape)}{_digests(dense)}".encode())
    for members in parcels.values():
        parts = [_as_bytes(local[at]) for at in members]
        data = memory.bytes_of((parts[0] if len(parts) == 1 else torch.cat(parts)).cpu())
        for at, part, end in zip(members, parts, itertools.accumulate(map(len, parts)), strict=True):
            digest = xxhash.xxh3_64(f"{tensors[at].dtype}{tuple(tensors[at].shape)}".encode())
            digest.update(data[end - len(part) : end])
            found[at] = digest.hexdigest()
    return found


def _as_bytes(tensor: Any) -> torch.Tensor:
    return memory.flat_bytes(tensor.resolve_conj().resolve_neg().contiguous())


def save(walk: SaveWalk, key: str, view: ModuleView, built: BuiltBuffers | None) -> dict[str, BufferNote]:
    """Without `built`, the buffers are stored only for a model that is built without values."""
    notes = {}
    for prefix, module in view.buffer_owners:
        start, fates = view.name(prefix), dict[str, Any]()
        for name, tensor in _buffers_of(module).items():
            with suppress(UnsavableError):  # Its module makes it anew, and did not ask for it to be saved.
                if tensor is not None:
                    walk.own("buffers", f"{key}/{view.name(prefix + name)}", tensor.detach())
                if built:
                    fates[name] = _fate(tensor, built.buffer(start + name))
        if built:
            changed = built.changed_attributes(start, module)
            # A tensor beside buffers that are no caches is as likely to be an activation, kept for a plot.
            if changed and "replaced" not in fates.values() and torch.Tensor in map(type, changed.values()):
                changed = None
            for name, each in (changed or {}).items():
                stored = each.detach() if type(each) is torch.Tensor else each
                walk.own("buffers", f"{key}/{view.name(prefix + name)}", stored)
            listed, digest = None if changed is None else list(changed), built.module(start, module)
            for name, fate in fates.items():
                is_computed = fate == "kept" and start + name in built.looking_empty
                notes[f"{key}/{start}{name}"] = BufferNote(
                    built.buffer(start + name).digest, digest, fate, listed, is_computed
                )
    return notes


def _fate(tensor: torch.Tensor | None, built: _Buffer) -> str:
    if tensor is not built.tensor:
        return "dropped" if tensor is None else "replaced"
    return "dropped" if tensor is None else "kept" if _changes(tensor) == built.changes else "written"


def restore(
    restorer: Restorer, key: str, view: ModuleView, built: BuiltBuffers | None, notes: Mapping[str, BufferNote]
) -> None:
    """`notes` are by name in the model. Without one, a buffer is loaded only if it has no values."""
    filled = _restore_missing_values(restorer, key, view, notes)
    if built is not None:
        built.looking_empty -= filled
    if built is None or not notes:
        return
    modules = {view.name(prefix): module for prefix, module in view.submodules}
    plans = []
    for name, note in notes.items():
        path, dot, leaf = name.rpartition(".")
        if (module := modules.get(path + dot)) is None:
            continue
        if name in filled:  # It was constructed without values, so it counts as constructed as it was before.
            built.buffers[name] = built.buffer(name)._replace(digest=note.built)
            built.modules[path + dot] = note.module
        if not hasattr(module, leaf) or leaf in torch_private.unsaved_buffers(module):
            plans += _Plan.of(restorer, key, path + dot, leaf, module, note)
    restorer.then(partial(_finish, restorer, key, built, plans), Finishing.MODULES)


class _Plan(NamedTuple):
    start: str
    leaf: str
    module: nn.Module
    note: BufferNote
    value: torch.Tensor | None
    attributes: dict[str, Any]

    @classmethod
    def of(
        cls, restorer: Restorer, key: str, start: str, leaf: str, module: nn.Module, note: BufferNote
    ) -> list[_Plan]:
        stored, live = f"{_START}{key}/{start}", getattr(module, leaf, None)
        is_dense = isinstance(restorer.entry_at(stored + leaf), TensorEntry)
        if not (note.fate == "dropped" or is_dense or type_of(restorer.tree_at(stored + leaf)) == "sparse"):
            return []
        like = live if torch_private.is_dtensor(live) else None
        with restorer.within(is_buffer=True, mode=LoadMode(loose=True, like=like)):
            value = None if note.fate == "dropped" else restorer.decode(ENTRY, stored + leaf)
        names = [name for name in note.attributes or () if stored + name in restorer.source.entries]
        with restorer.within(is_buffer=True, mode=LoadMode(loose=True)):
            attributes = {name: restorer.decode(ENTRY, stored + name) for name in names}
        return [cls(start, leaf, module, note, value, attributes)]


def _finish(restorer: Restorer, key: str, built: BuiltBuffers, plans: list[_Plan]) -> None:
    lives = [getattr(plan.module, plan.leaf, None) for plan in plans]
    tensors = [each for each in (*(plan.value for plan in plans), *lives) if each is not None]
    digests = dict(zip(map(id, tensors), _digests(tensors), strict=True))
    alike = [built.module(plan.start, plan.module) == plan.note.module for plan in plans]
    for plan, live, is_module_alike in zip(plans, lives, alike, strict=True):
        name, note, value = plan.start + plan.leaf, plan.note, plan.value
        stored, is_alike = digests.get(id(value), _ABSENT), built.buffer(name).digest == note.built
        if note.built == _UNKNOWN or (torch_private.is_dtensor(value) and not restorer.same_world):
            was_changed = note.fate != "kept"
        else:
            was_changed = stored != note.built
        has_changed_since = restorer.terms.rewind and stored != digests.get(id(live), _ABSENT)
        # One that training has just set back to zero is as it was constructed, while the attributes beside it are not.
        if not (was_changed or (is_alike and (has_changed_since or note.fate in ("written", "replaced")))):
            continue
        has_shape = live is not None and value is not None and live.shape == value.shape
        if is_module_alike or (has_shape and (is_alike or note.fate != "replaced")):
            # Going back must not leave a cache shorter than the attributes beside it say.
            is_known = built.changed_attributes(plan.start, plan.module) is not None
            if has_shape or not restorer.terms.rewind or is_known:
                _put(plan, live, built.attributes.get(plan.start, {}) if restorer.terms.rewind and is_known else {})
        elif restorer.terms.rank == 0:
            log.info("%s/%s stays as the script computes it, since its module is constructed differently.", key, name)


def _put(plan: _Plan, live: torch.Tensor | None, attributes: Mapping[str, Any]) -> None:
    """`attributes` are the module's as it was constructed, if it is to go back to those."""
    value = plan.value
    if value is not None and live is not None and _can_take(live, value):
        with torch.no_grad():
            live.copy_(value)
    else:
        placed = value if value is None or live is None else value.to(live.device)
        plan.module.register_buffer(plan.leaf, placed, persistent=False)
    if plan.note.attributes is not None:
        vars(plan.module).update({name: each for name, each in attributes.items() if type(each) is not _Other})
        vars(plan.module).update(plan.attributes)


def _can_take(live: torch.Tensor, value: torch.Tensor) -> bool:
    if live.layout in _SPARSE or value.layout in _SPARSE:
        return False
    is_writable = live.grad_fn is None and not live.is_inference() and not memory.overlaps_itself(live)
    return is_writable and (live.shape, live.dtype) == (value.shape, value.dtype)


def _restore_missing_values(
    restorer: Restorer, key: str, view: ModuleView, notes: Mapping[str, BufferNote]
) -> set[str]:
    """For a model that was built without values. Returns the names of the buffers that get theirs."""
    empty: list[tuple[str, torch.Tensor, torch.Tensor]] = []
    filled, computed = set(), {name for name, note in notes.items() if note.is_computed}
    trained = {f"{key}/{name}" for name, note in notes.items() if note.fate != "kept"}
    restorer.then(partial(_fill, restorer, empty, trained), Finishing.MODULES)
    for prefix, module in view.buffer_owners:
        for leaf, buffer in _buffers_of(module).items():
            if buffer is None:
                continue
            name = f"{key}/{view.name(prefix + leaf)}"
            entry = restorer.entry_at(stored := _START + name)
            fits = isinstance(entry, TensorEntry) and entry.shape == buffer.shape
            if buffer.is_meta and fits:
                with restorer.within(is_buffer=True), restorer.tensors.casting():
                    restorer.decode(ENTRY, stored, restorer.materialize(buffer, stored))
                filled.add(view.name(prefix + leaf))
            elif buffer.is_meta and not restorer.terms.allow_missing.covers(name):
                restorer.findings.problems.append(
                    f"{name} is a non-persistent buffer on the meta device, and none of its shape is stored; "
                    "give it its values first, or build the model on a real device"
                )
            elif fits and view.name(prefix + leaf) not in computed and _was_left_empty(buffer, view):
                with restorer.within(is_buffer=True):
                    empty.append((name, buffer, restorer.decode(ENTRY, stored)))
                filled.add(view.name(prefix + leaf))
    return filled


def _was_left_empty(buffer: torch.Tensor, view: ModuleView) -> bool:
    """As `to_empty` leaves a model: neither the buffer nor most of the parameters have ever been written to."""
    return type(buffer) is torch.Tensor and torch_private.changes(buffer) == 0 and view.is_unwritten


def _fill(restorer: Restorer, buffers: list[tuple[str, torch.Tensor, torch.Tensor]], trained: set[str]) -> None:
    """Each has a name, a live tensor and a stored one. That the `trained` ones come back is no surprise."""
    pairs = [(buffer, stored.to(buffer)) for _, buffer, stored in buffers]
    for (name, *_), (buffer, stored), is_same in zip(buffers, pairs, memory.have_same_bits(pairs), strict=True):
        if not is_same:
            if restorer.terms.rank == 0 and name not in trained:
                log.warning(
                    "%s takes its stored values, since the model looks uninitialised, as after to_empty().", name
                )
            with torch.no_grad():
                buffer.copy_(stored)
