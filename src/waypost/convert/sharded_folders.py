"""What Lightning, Fabric and torchtitan put into a DCP folder and beside it."""

from __future__ import annotations

from typing import Any

from waypost.convert import dcp_files
from waypost.convert.extents import Extent
from waypost.convert.foreign import ForeignState, ForeignTensor, as_items
from waypost.convert.torch_reader import read_saved
from waypost.errors import CorruptError, MismatchError
from waypost.storage.base import Listing, Store

_PLAIN_VALUES = "meta.pt"
_TITAN_PROGRESS = "train_state"


def read_dcp_folder(store: Store, listing: Listing) -> ForeignState:
    found = ForeignState("dcp", store.url)
    saved = dcp_files.read_nested(store, found.sums)
    if isinstance(progress := saved.get(_TITAN_PROGRESS), dict) and "model" not in saved:
        saved = _from_torchtitan(saved, found.notes)
        found.step = step if type(step := progress.get("step")) is int and step >= 0 else None
    found.items = as_items(saved)
    if _PLAIN_VALUES in listing.files:
        found.items |= {name: each for name, each in _plain_values(store, found).items() if name not in found.items}
    return found


def _plain_values(store: Store, found: ForeignState) -> dict[str, Any]:
    """Lightning and Fabric pickle all that is no model or optimizer, such as hyperparameters of any class."""
    try:
        values = read_saved(Extent.of_file(store, _PLAIN_VALUES), found.sums)
    except MismatchError as error:
        found.notes.append(f"Not imported: {_PLAIN_VALUES}. {error}")
        return {}
    if not isinstance(values, dict) or not all(type(name) is str and name for name in values):
        raise CorruptError(f"{store.url}/{_PLAIN_VALUES} is malformed: it does not hold a dict by names.")
    schedulers = values.get("lr_schedulers") if "pytorch-lightning_version" in values else None
    named = enumerate(schedulers if isinstance(schedulers, list) else ())
    return values | {f"sched_{number}" if number else "sched": each for number, each in named}


def _from_torchtitan(saved: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """Its weights lie at the top, and its optimizers in one flat dict, which is how its own container takes them."""
    weights = {n: each for n, each in saved.items() if isinstance(each, ForeignTensor) or n.endswith("_extra_state")}
    items = ({"model": weights} if weights else {}) | {n: each for n, each in saved.items() if n not in weights}
    if "optim" not in items and (optimizer := _unflattened(saved.get("optimizer"), weights)):
        items["optim"] = optimizer
        notes.append("optimizer is for torchtitan's OptimizersContainer. optim has the same state for any optimizer.")
    return items


def _unflattened(flat: Any, weights: dict[str, Any]) -> dict[str, Any] | None:
    """From keys such as `state.<parameter>.exp_avg` and `param_groups.<parameter>.lr`."""
    parts: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in flat.items() if isinstance(flat, dict) else ():
        kind, _, rest = str(key).partition(".")
        name, _, field = rest.rpartition(".")
        if kind not in parts or name not in weights:
            return None
        parts[kind].setdefault(name, {})[field] = value
    groups: list[tuple[dict[str, Any], list[str]]] = []
    for name, options in parts["param_groups"].items():
        if (names := next((names for each, names in groups if each == options), None)) is None:
            groups.append((options, names := []))
        names.append(name)
    described = [options | {"params": names} for options, names in groups]
    return {"state": parts["state"], "param_groups": described} if groups else None
