"""Making rows again from their columns."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import numpy as np
import torch

from waypost.format import containers
from waypost.format.containers import Branch
from waypost.format.values import MALFORMED, Decoder
from waypost.state import memory
from waypost.state.packing import SEQUENCES, Column, rows_at_once

_BYTES: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray}


class Unpacker:
    def __init__(
        self, key: str, decoder: Decoder, leaves: Callable[[Column], list[Any]], *, plain: bool = False
    ) -> None:
        """`leaves` makes the values of a column of arrays or tensors. With `plain`, users' classes become dicts."""
        self._key, self._decoder, self._leaves, self._plain = key, decoder, leaves, plain

    def whole(self, description: Column) -> Any:
        try:
            if description["is"] in _BYTES:
                return _BYTES[description["is"]](description["data"].data)
            rows = Branch(description["kind"], self._column(description["rows"]), description["of"])
            return containers.build(rows, None, self._key)
        except (*MALFORMED, msgspec.MsgspecError, RecursionError) as error:
            raise self._decoder.malformed(self._key, error) from None

    def _column(self, column: Column) -> list[Any]:
        data: Any = column.get("data")
        match column["is"]:
            case "scalars":
                return msgspec.msgpack.decode(data, type=list)
            case "json":
                return [self._decoder.decode(tree, None) for tree in msgspec.json.decode(data, type=list)]
            case "numpy_scalars":
                return data.tolist() if self._plain else list(data)
            case "arrays" | "tensors":
                return self._leaves(column)
            case "repeated":
                return list(map(self._column(column["distinct"]).__getitem__, column["which"].tolist()))
            case "mixed":
                parts = [iter(self._column(part)) for part in column["parts"]]
                return _exactly(len(column["which"]), map(next, map(parts.__getitem__, column["which"].tolist())))
        return self._containers(column)

    def _containers(self, column: Column) -> list[Any]:
        kind, lengths = column["is"], column["lengths"].tolist()

        def cut(values: list[Any]) -> Iterable[Iterable[Any]]:
            return map(itertools.islice, itertools.repeat(iter(_exactly(sum(lengths), values))), lengths)

        rows = cut(self._column(column["items"]))
        if kind in SEQUENCES:
            return list(map(SEQUENCES[kind], rows))
        names = itertools.repeat(column["fields"]) if kind == "named_tuple" else cut(self._column(column["names"]))
        dicts = [dict(zip(each, row, strict=True)) for each, row in zip(names, rows, strict=False)]
        if kind == "dict" or self._plain:
            return dicts
        like = containers.build(Branch(kind, dicts[0], column["of"]), None, self._key)  # Finds the class, once.
        blank = object.__new__(type(like)) if kind == "dataclass" else like
        return [containers.build(Branch(kind, each, column["of"]), blank, self._key) for each in dicts]


def new_leaves(device: Callable[[], torch.device], column: Column) -> list[Any]:
    """Copies, so that each is freed when its row goes. `device` is for tensors that were on one."""
    data = column["data"]
    if column["is"] == "arrays":
        return [data[number, ...].copy() for number in range(len(data))]
    place = device() if column["on_device"] else data.device
    return [each.clone() for part in data.split(rows_at_once(data[:1])) for each in part.to(place).unbind()]


def _exactly(count: int, values: Iterable[Any]) -> list[Any]:
    if len(listed := list(values)) != count:
        raise ValueError(f"a column has {len(listed)} values, not {count}")
    return listed


@torch.inference_mode()
def refill(live: Any, rows: Any, taken: set[int]) -> None:
    """Where `live` has as many rows, load into its arrays and tensors, which others may hold or be views of.

    `rows` then refer to those. `taken` has the addresses of memory that holds something else that was loaded.
    """
    homes: dict[int, tuple[Any, Any]] = {}

    def home_of(old: Any, new: Any) -> Any:
        if type(old) is type(new) and id(new) not in homes:
            if isinstance(new, np.ndarray | torch.Tensor):
                if (address := _room_for(old, new)) and address not in taken:
                    taken.add(address)
                    old[...], homes[id(new)] = new, (new, old)
            elif (branch := containers.split(new)) and branch.kind not in containers.UNORDERED:
                was = containers.split(old)
                children = {name: home_of(containers.child_of(was, name), child) for _, name, child in branch.named()}
                filled = children if isinstance(branch.children, dict) else list(children.values())
                homes[id(new)] = new, containers.build(branch._replace(children=filled), new, None)
        return homes[id(new)][1] if id(new) in homes else new

    if type(live) is type(rows) and len(live) == len(rows):
        refilled = list(map(home_of, live, rows))
        # Live rows may overlap, as windows on one array do, and then need not be able to hold what was saved.
        if _all_hold([(old, new) for new, old in homes.values() if isinstance(new, np.ndarray | torch.Tensor)]):
            rows.clear()
            rows.extend(refilled)


def _room_for(live: Any, loaded: Any) -> int:
    """The address of `live`, if `loaded` can be written into it."""
    if (live.shape, live.dtype) != (loaded.shape, loaded.dtype):
        return 0
    if isinstance(live, np.ndarray):
        return live.ctypes.data if live.flags.writeable else 0
    is_plain = live.layout is torch.strided and not live.is_meta and memory.has_memory(live)
    return live.data_ptr() if is_plain and not memory.overlaps_itself(live) else 0


def _all_hold(pairs: list[tuple[Any, Any]]) -> bool:
    """Whether each live array or tensor holds the loaded one that it is paired with."""
    arrays = (live.tobytes() == loaded.tobytes() for live, loaded in pairs if isinstance(live, np.ndarray))
    return all(arrays) and all(memory.have_same_bits(pair for pair in pairs if isinstance(pair[0], torch.Tensor)))
