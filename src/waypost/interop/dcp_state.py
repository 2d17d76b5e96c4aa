"""DCP's flat items as a nested Waypost state, and a stored state as DCP's flat items."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.planner import SavePlanner, WriteItem, WriteItemType

from waypost.errors import MismatchError
from waypost.format.keys import unescape
from waypost.format.layout import Box, Shape
from waypost.format.record import TensorEntry
from waypost.format.values import ENTRY, Tree, type_of
from waypost.run.merging import Merged, all_groups, fields_of, plain_optimizer
from waypost.run.reader import Found, StateReader, first_held
from waypost.state import memory
from waypost.state.markers import Piece
from waypost.state.restore import LoadPlan
from waypost.state.restorer import Scope, Terms

Path = tuple[str | int, ...]

# Alone in a dict, these mark what a planner gave as one item, though it would read back as something else.
_UNFLATTENED, _RAW = "__dcp_value__", "__dcp_bytes__"


class RawBytes(NamedTuple):
    """What a custom planner serialised in a way of its own."""

    data: bytes


class StoredTensor(NamedTuple):
    """A tensor that has not been read yet."""

    found: Found
    shape: Shape
    dtype: torch.dtype


def nested_state(items: Iterable[WriteItem], planner: SavePlanner) -> dict[str, Any]:
    """The state as it was nested before the planner flattened it, with each shard as a `Piece`."""
    values: dict[str, Any] = {}
    for item in {item.index: item for item in items}.values():
        data, name, about = planner.resolve_data(item), item.index.fqn, item.tensor_data
        if isinstance(data, io.BytesIO):
            values[name] = _value_in(data)
        elif about is not None and (item.type == WriteItemType.SHARD and about.size):
            piece = Piece(data.detach(), offset=about.chunk.offsets, global_shape=about.size)
            values.setdefault(name, []).append(piece)
        else:
            values[name] = data
    paths: Mapping[str, Path] = getattr(planner, "mappings", {})
    state: dict[str, Any] = {}
    for name, value in values.items():
        _put(state, paths.get(name, (name,)), value)
    return state


def _value_in(data: io.BytesIO) -> Any:
    """Undo the planner's `torch.save`, made a moment ago in this process: Waypost stores no pickle."""
    if not zipfile.is_zipfile(data):
        return {_RAW: data.getvalue()}
    data.seek(0)
    value = torch.load(data, weights_only=False)
    return {_UNFLATTENED: value} if _is_flattened(value) else value


def _is_flattened(value: Any) -> bool:
    """Whether DCP would take `value` apart, rather than save it as one pickle."""
    if isinstance(value, list):
        return any(map(_is_flattened, value))
    return isinstance(value, Mapping | torch.Tensor | StoredTensor)


def _put(container: Any, path: Path, value: Any) -> None:
    name, rest = path[0], path[1:]
    if isinstance(name, int):
        container.extend([None] * (name + 1 - len(container)))
    if not rest:
        container[name] = value
        return
    if (container[name] if isinstance(name, int) else container.get(name)) is None:
        container[name] = [] if isinstance(rest[0], int) else {}
    _put(container[name], rest, value)


class Leaves:
    """A checkpoint under DCP's flat names. Values are read at once, and tensors not yet.

    Where the saving ranks held different things, it takes those of `rank`, or else of the first that had any.
    """

    def __init__(self, source: StateReader, rank: int) -> None:
        self._source, self._rank = source, rank
        self._restorer = LoadPlan(source, Terms(), detached=True)
        self._restorer.scope = Scope(rank)
        self.values: dict[str, Any] = {}
        self.paths: dict[str, Path] = {}
        for item in source.items:
            self._flatten((unescape(item),), self._walk(ENTRY, item))
        if problems := self._restorer.findings.problems:
            raise MismatchError(f"{source.url}: {'; '.join(dict.fromkeys(problems))}.")

    def tensor(self, leaf: StoredTensor | torch.Tensor, box: Box) -> torch.Tensor:
        """A box of `leaf`, for a target that cannot be read into."""
        if isinstance(leaf, torch.Tensor):
            is_whole = box.size == tuple(leaf.shape)
            return leaf if is_whole else leaf[tuple(slice(at, at + n) for at, n in zip(*box, strict=True))]
        tensor = torch.empty(box.size, dtype=leaf.dtype, device="cpu")
        self._source.read([(self._source.prepare(leaf.found, box), tensor)])
        return tensor

    def _flatten(self, path: Path, value: Any) -> None:
        if isinstance(value, Mapping) and list(value) == [_RAW]:
            value = RawBytes(value[_RAW])
        elif isinstance(value, Mapping) and list(value) == [_UNFLATTENED]:
            value = value[_UNFLATTENED]
        elif isinstance(value, Mapping | list) and _is_flattened(value):
            named: Any = enumerate(value) if isinstance(value, list) else ((str(n), v) for n, v in value.items())
            for name, child in named:
                self._flatten((*path, name), child)
            return
        name = ".".join(map(str, path))
        self.values[name], self.paths[name] = value, path

    def _walk(self, tree: Tree, key: str) -> Any:
        restorer = self._restorer
        if type(tree) not in (dict, list):
            return tree
        if type_of(tree) != "entry":
            return self._open(tree, key)
        if key not in self._source.entries:
            raise restorer.malformed(key, "it has no entry")
        own = restorer.pick(key)
        found = own or first_held(self._source, key)
        if isinstance(entry := found.entry, TensorEntry):
            if entry.form.numpy:
                return restorer.read_now(tree, key, as_rank=self._rank if own else found.rank, to_cpu=True)
            return StoredTensor(found, entry.shape, memory.torch_dtype(entry.dtype, key))
        tree = self._source.value(found)
        if not {_RAW, _UNFLATTENED} & (fields_of(tree) or {}).keys():
            tree = Merged(self._source, key, self._rank, past_conflicts=True).tree
        return self._open(tree, key)

    def _open(self, tree: Tree, key: str) -> Any:
        restorer, kind = self._restorer, type_of(tree)
        if kind == "object" and "of" not in tree:
            return self._open(tree.get("value"), key)
        if kind == "module":
            return {unescape(name): self._walk(ENTRY, f"{key}/{name}") for name in self._source.children.get(key, ())}
        if kind == "optimizer":
            return self._optimizer(key)
        branch = restorer.branch(tree, key) if kind in (None, "dict", "ordered_dict") else None
        if branch is None or (branch.kind != "list" and list(branch.children) == [_UNFLATTENED]):
            return restorer.read_now(tree, key, as_rank=self._rank, to_cpu=True)
        children = {name: self._walk(child, f"{key}/{part}") for part, name, child in branch.named()}
        return list(children.values()) if branch.kind == "list" else children

    def _optimizer(self, key: str) -> dict[str, Any]:
        """One that Waypost saved itself, in the form of DCP's `get_optimizer_state_dict`."""
        plain = plain_optimizer(
            all_groups(self._source, key, self._rank),
            lambda group: self._walk(group.options, group.key),
            lambda name: self._walk(ENTRY, f"{key}/state/{name}"),
        )
        for group in plain["param_groups"]:
            group["params"] = list(map(_parameter_name, group["params"]))
        return plain | {"state": {_parameter_name(name): each for name, each in plain["state"].items()}}


def _parameter_name(stored: str) -> str:
    return unescape(stored.rpartition("/")[2])
