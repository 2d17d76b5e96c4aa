"""torchmetrics' running values, which its `state_dict()` leaves out."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from waypost.format.keys import OWN_ITEM
from waypost.format.values import ENTRY
from waypost.run.reader import holders
from waypost.state.kinds.kind import Kind
from waypost.state.module_view import ModuleView
from waypost.state.phases import Finishing
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk

_BESIDE_STATES = ("_num_vals_seen", "min_val", "max_val")
"""What wrappers such as `Running` and `MinMaxMetric` keep without declaring it."""
_Submodules = Iterable[tuple[str, Any]]


def _metrics(key: str, view: ModuleView, submodules: _Submodules | None = None) -> Iterator[tuple[str, Any]]:
    if kind := getattr(sys.modules.get("torchmetrics.metric"), "Metric", None):
        for prefix, module in view.instances(kind) if submodules is None else submodules:
            if isinstance(module, kind):
                yield f"{key}/{view.name(prefix + 'values')}", module


def _trackers(key: str, view: ModuleView) -> Iterator[tuple[str, str, Any]]:
    """A `MetricTracker` gets one more copy of its metric for each round."""
    if kind := getattr(sys.modules.get("torchmetrics.wrappers.tracker"), "MetricTracker", None):
        for prefix, module in view.instances(kind):
            yield f"{key}/{view.name(prefix + 'rounds')}", prefix, module


def _each(state: Any, function: Any) -> Any:
    """A state is a tensor or a list, mostly of tensors."""
    if isinstance(state, list):
        return [_each(child, function) for child in state]
    return function(state) if isinstance(state, torch.Tensor) else state


def save(walk: SaveWalk) -> None:
    for key, view in walk.names.views + walk.behind.views:
        _save(walk, key, view)


def _save(walk: SaveWalk, key: str, view: ModuleView) -> None:
    for name, _, tracker in _trackers(key, view):
        walk.own("metrics", name, tracker.n_steps)
    for name, metric in _metrics(key, view):
        states = {each: _each(getattr(metric, each), torch.Tensor.detach) for each in metric._defaults}
        saved = {"rank": walk.rank, "updates": metric._update_count, "states": states}
        if type(metric).__name__ == "MinMaxMetric" or hasattr(metric, "_num_vals_seen"):
            saved["beside"] = {each: getattr(metric, each) for each in _BESIDE_STATES if hasattr(metric, each)}
        walk.own("metrics", name, saved)


def _with_stored_rounds(restorer: Restorer, key: str, view: ModuleView) -> _Submodules:
    submodules = dict(view.submodules)
    for name, prefix, tracker in _trackers(key, view):
        if (stored := f"{OWN_ITEM}/metrics/{name}") in restorer.source.entries:
            count = restorer.read_now(ENTRY, stored, as_rank=holders(restorer.source, stored)[0])
            rounds = [copy.deepcopy(tracker._base_metric) for _ in range(count)]
            for number, each in enumerate(rounds, 1):
                submodules |= {f"{path}.": module for path, module in each.named_modules(prefix=f"{prefix}{number}")}
            restorer.then(partial(_put_rounds, tracker, rounds), Finishing.OPTIMIZERS)
    return submodules.items()


def _put_rounds(tracker: Any, rounds: list[Any]) -> None:
    for number in range(1, len(tracker)):
        delattr(tracker, str(number))
    tracker.extend(rounds)
    tracker._increment_called = bool(rounds)


def restore(restorer: Restorer) -> None:
    for key, view in () if restorer.terms.weights_only else restorer.names.views + restorer.behind.views:
        _restore(restorer, key, view)


def _restore(restorer: Restorer, key: str, view: ModuleView) -> None:
    rank, size = restorer.terms.rank, len(restorer.terms.members)
    for name, metric in _metrics(key, view, _with_stored_rounds(restorer, key, view)):
        if (stored := f"{OWN_ITEM}/metrics/{name}") not in restorer.source.entries:
            continue
        ranks = holders(restorer.source, stored)
        is_own = restorer.same_world and rank in ranks
        saved = [restorer.read_now(ENTRY, stored, as_rank=each) for each in ([rank] if is_own else ranks)]
        if any(each["states"].keys() != metric._defaults.keys() for each in saved):
            restorer.findings.notes.append(f"{name} were another kind of metric's, so they start anew.")
            continue
        states = saved[0]["states"]
        if not is_own:
            restorer.findings.merged.append(name)
            states = {each: _share(metric, each, [s["states"][each] for s in saved], rank, size) for each in states}
        states |= {each: value for each, value in saved[0].get("beside", {}).items() if each in _BESIDE_STATES}
        restorer.then(partial(_put, metric, states, saved[0]["updates"]), Finishing.OPTIMIZERS)


def _share(metric: Any, name: str, saved: list[Any], rank: int, size: int) -> Any:
    """This rank's part of what other ranks had, such that the metric's own reduction gives what it gave."""
    reduce = metric._reductions[name]
    how = getattr(reduce, "__name__", "")
    if isinstance(saved[0], list):
        batches = [each for values in saved for each in values]
        # A rank with an empty list could not tell the others its dtype.
        spare = [each[:0] for each in batches[:1] if how == "dim_zero_cat" and each.dim()]
        return batches[rank::size] or spare
    if how in ("dim_zero_sum", "dim_zero_cat"):
        mine = saved[rank::size]
        return (
            (sum(mine[1:], mine[0]) if how == "dim_zero_sum" else torch.cat(mine)) if mine else metric._defaults[name]
        )
    return saved[rank % len(saved)] if reduce is None else reduce(torch.stack(saved))


def _put(metric: Any, states: dict[str, Any], updates: int) -> None:
    for name, state in states.items():
        # Copied: metrics of a collection share tensors only once they have found that they compute the same.
        setattr(metric, name, _each(state, lambda tensor: tensor.to(metric.device, copy=True)))
    metric._update_count, metric._computed = updates, None


KIND = Kind(save_rest=save, restore_rest=restore)
