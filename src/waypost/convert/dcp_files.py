"""The folders of `torch.distributed.checkpoint`: a pickled `.metadata`, and pieces that `torch.save` wrote."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import torch

from waypost.convert.extents import Extent, Summed
from waypost.convert.foreign import ForeignTensor, assembled
from waypost.convert.pickles import unpickle
from waypost.convert.torch_reader import read_saved
from waypost.convert.torch_writer import Archive
from waypost.errors import CorruptError, MismatchError
from waypost.format.layout import Box, covers_exactly
from waypost.format.record import stays_inside
from waypost.parallel import each
from waypost.state import memory
from waypost.storage.base import Store

METADATA_NAME = ".metadata"
DATA_NAME = "__0_0.distcp"

Path = tuple[str | int, ...]


def read_nested(store: Store, sums: list[Summed], folder: str = "") -> dict[Any, Any]:
    """The state dict that was saved. `folder` is empty, or a folder in the store with a slash at its end."""
    flat, paths = read_flat(store, sums, folder)
    nested: dict[Any, Any] = {}
    for name, value in flat.items():
        *above, last = paths.get(name, (name,))
        parent = nested
        for part in above:
            parent = parent.setdefault(part, _Level())
        parent[last] = value
    return {name: _restored(value) for name, value in nested.items()}


class _Level(dict[Any, Any]):
    """A container that DCP flattened."""


def _restored(value: Any) -> Any:
    if not isinstance(value, _Level):
        return value
    if all(type(name) is int for name in value):
        return [_restored(value.get(index)) for index in range(max(value) + 1)]
    # DCP turns every key into a string. Those of an optimizer's state or a scheduler's milestones were numbers.
    numbered = all(
        type(name) is str and name.isascii() and name.isdecimal() and str(int(name)) == name for name in value
    )
    return {int(name) if numbered else name: _restored(child) for name, child in value.items()}


def read_flat(store: Store, sums: list[Summed], folder: str = "") -> tuple[dict[str, Any], dict[str, Path]]:
    """Everything by its flattened name, and the path that each name stands for. No tensor is read."""
    file = Extent.of_file(store, folder + METADATA_NAME)
    metadata = unpickle(file.read(0, file.size, "the metadata"), file.url)
    try:
        fields = metadata.state
        places = _places(store, folder, fields["storage_data"])
        plans = {
            name: _plan(name, entry, places, sums, file.url) for name, entry in fields["state_dict_metadata"].items()
        }
        paths = {name: tuple(path) for name, path in (fields.get("planner_data") or {}).items() if path}
    except (AttributeError, KeyError, TypeError, ValueError, IndexError) as error:
        raise CorruptError(f"{file.url} is malformed: {type(error).__name__}: {error}.") from None
    if sharded := next((name for name, each in (fields.get("mcore_data") or {}).items() if each), None):
        raise MismatchError(
            f"{store.url} holds {sharded} flattened, as Megatron did before 0.14. Load it there and save it again."
        )
    values = each(lambda plan: plan(), list(plans.values()), threads=store.hints.parallel)
    return dict(zip(plans, values, strict=True)), paths


def _places(store: Store, folder: str, storage_data: dict[Any, Any]) -> dict[tuple[str, Any], Extent]:
    """Where each piece lies. A file that is missing or short is found out here, before anything is written."""
    names = sorted({info.state["relative_path"] for info in storage_data.values()})
    if outside := next((name for name in names if not stays_inside(name)), None):
        raise ValueError(f"{outside!r} is not a path inside the folder")
    if any(name.endswith(".safetensors") for name in names):
        raise MismatchError(f"{store.url} holds its pieces as safetensors. Consolidate them with torch first.")
    extents = each(partial(Extent.of_file, store), [folder + name for name in names], threads=store.hints.parallel)
    files, places = dict(zip(names, extents, strict=True)), {}
    for index, info in storage_data.items():
        name, offset, where = index.state["fqn"], index.state.get("offset"), info.state
        if extensions := where.get("transform_descriptors"):
            raise MismatchError(f"{store.url} was written through {', '.join(extensions)}. Save it without that.")
        extent = files[where["relative_path"]].part(where["offset"], where["length"], name)
        places[name, None if offset is None else tuple(offset)] = extent
    return places


def _plan(
    name: str, entry: Any, places: dict[tuple[str, Any], Extent], sums: list[Summed], url: str
) -> Callable[[], Any]:
    def place(offset: Any) -> Extent:
        if (name, offset) not in places:
            raise CorruptError(f"{url} is incomplete: no file holds {name}{f' at {offset}' if offset else ''}.")
        return places[name, offset]

    if entry.kind == "BytesStorageMetadata":
        return partial(read_saved, place(None), sums)
    properties, shape = entry.state["properties"].state, tuple(entry.state["size"])
    dtype = memory.DTYPE_NAMES[properties["dtype"] if isinstance(properties, dict) else properties[0]]
    chunks = [Box(tuple(chunk.state["offsets"]), tuple(chunk.state["sizes"])) for chunk in entry.state["chunks"]]
    boxes = [box for box in dict.fromkeys(chunks) if all(box.size)]
    if not all(box.inside(shape) for box in boxes) or not covers_exactly(boxes, shape):
        raise CorruptError(f"{url} is incomplete: the pieces of {name} do not cover its shape {shape}.")

    def piece(box: Box, extent: Extent) -> ForeignTensor:
        tensor = read_saved(extent, sums)
        if not isinstance(tensor, ForeignTensor) or (tensor.dtype, tensor.shape) != (dtype, box.size):
            raise CorruptError(f"{extent.url} does not hold the piece of {name} that {METADATA_NAME} puts there.")
        return tensor

    return partial(assembled, dtype, shape, [(box, cache(partial(piece, box, place(box.offset)))) for box in boxes])


class DcpFiles:
    """A state, whose tensors are on the meta device, as the two files that one rank would write."""

    def __init__(self, state: dict[str, Any]) -> None:
        from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
        from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo

        planner = DefaultSavePlanner()
        planner.set_up_planner(state, None, True)
        plans, metadata = planner.create_global_plan([planner.create_local_plan()])
        self._archives: list[Archive] = []
        self.size = 0
        metadata.storage_data, metadata.version = {}, CURRENT_DCP_VERSION
        for item in plans[0].items:
            self._archives.append(archive := Archive(planner.state_dict[item.index.fqn]))
            metadata.storage_data[item.index] = _StorageInfo(DATA_NAME, self.size, archive.size)
            self.size += archive.size
        self.metadata = pickle.dumps(metadata)
        self.tensors: list[torch.Tensor] = [tensor for archive in self._archives for tensor in archive.tensors]

    def chunks(self, next_tensor: Callable[[], Iterable[memoryview]]) -> Iterator[memoryview]:
        for archive in self._archives:
            yield from archive.chunks(next_tensor)
