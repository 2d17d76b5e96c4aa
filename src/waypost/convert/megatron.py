"""Megatron-LM's `torch_dist` checkpoints: DCP with flat names, and the unsharded rest in `common.pt`."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from waypost.convert.dcp_files import METADATA_NAME, read_flat
from waypost.convert.extents import Extent
from waypost.convert.foreign import ForeignState, ForeignTensor, adam_state
from waypost.convert.json_files import parse_json
from waypost.convert.torch_reader import read_saved
from waypost.errors import CorruptError, MismatchError
from waypost.storage.base import Listing, Store

DESCRIPTION_NAME = "metadata.json"
COMMON_NAME = "common.pt"

_OPTIMIZER = re.compile(r"(chained_\d+\.)?optimizer\.")
_MOMENT = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(exp_avg|exp_avg_sq)\.(.+)")


class _Description(msgspec.Struct):
    sharded_backend: str


def is_megatron(store: Store, listing: Listing) -> bool:
    if DESCRIPTION_NAME in listing.files and b"sharded_backend" in store.read(DESCRIPTION_NAME, 4096):
        return True
    return COMMON_NAME in listing.files and any(name.endswith((".distcp", METADATA_NAME)) for name in listing.files)


def read_megatron(store: Store, listing: Listing) -> ForeignState:
    file = Extent.of_file(store, DESCRIPTION_NAME)
    backend = parse_json(file.read(0, file.size, "its end"), _Description, file.url).sharded_backend
    if backend != "torch_dist":
        raise MismatchError(f"{store.url} is in Megatron's {backend} format. Convert it to torch_dist there first.")
    found = ForeignState("megatron", store.url)
    flat, _ = read_flat(store, found.sums)
    # An object is saved as a list of the copies that its rank held.
    objects = {n: v[0] if type(v) is list and len(v) == 1 else v for n, v in flat.items() if not _is_tensor(v)}
    inline = next((name for name in objects if name.startswith("common_state/")), None)
    if inline and COMMON_NAME not in listing.files:
        common = objects.pop(inline)
    else:
        common = read_saved(Extent.of_file(store, COMMON_NAME), found.sums)
    if not isinstance(common, dict):
        raise CorruptError(f"{store.url}/{COMMON_NAME} is malformed: it does not hold a dict.")
    if isinstance(common.get("args"), argparse.Namespace | dict):
        found.config = common.pop("args")
    found.step = common["iteration"] if type(common.get("iteration")) is int else None

    model = {name: value for name, value in flat.items() if _is_tensor(value) and not _OPTIMIZER.match(name)}
    moments: dict[str, dict[str, ForeignTensor]] = {}
    rest = {}
    for name, value in flat.items():
        if (match := _MOMENT.fullmatch(name)) and match[2] in model and _is_tensor(value):
            moments.setdefault(match[2], {})[match[1]] = value
        elif name not in model and _is_tensor(value):
            rest[name] = value
    step = next(_step_counts(common.get("optimizer")), found.step or 0)
    optimizer = adam_state(moments, step) if moments else None
    if optimizer and (scalers := list(_scalers(common.get("optimizer")))):
        optimizer["grad_scaler"] = scalers
    items = {"model": model, "optim": optimizer, "optimizer_tensors": rest, "objects": objects, "common": common}
    items["sched"] = common.get("opt_param_scheduler")
    found.items = {name: item for name, item in items.items() if item}
    if rest:
        found.notes.append(
            f"{len(rest)} tensors of the optimizer, such as {next(iter(rest))}, are not Adam's moments of a "
            "named weight. They are kept as they are, in optimizer_tensors."
        )
    return found


def _is_tensor(value: Any) -> bool:
    return isinstance(value, ForeignTensor)


def _scalers(optimizer: Any) -> Iterator[Any]:
    """The state of each loss scaler that has one. A chain has its optimizers by number."""
    for name, child in optimizer.items() if isinstance(optimizer, dict) else ():
        if name == "grad_scaler" and child:
            yield child
        elif type(name) is int:
            yield from _scalers(child)


def _step_counts(value: Any) -> Iterator[int]:
    """The optimizer's own counts, which lag behind the iteration where updates were skipped."""
    if isinstance(value, dict | list):
        for name, child in value.items() if isinstance(value, dict) else enumerate(value):
            if name in ("step", "common_step") and type(child) in (int, float):
                yield int(child)
            else:
                yield from _step_counts(child)
