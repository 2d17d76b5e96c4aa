"""What a Lightning module has logged in this epoch: the last values, and the sums behind the epoch's means."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

_META = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph"),
    *("add_dataloader_idx", "dataloader_idx", "metric_attribute"),
)
_SUMS = ("value", "cumulated_batch_size", "_forward_cache")
_LAST_VALUES = {"logged": "_callback_metrics", "sent": "_logged_metrics", "shown": "_progress_bar_metrics"}


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    kept = {name: each for name, each in values.items() if type(each) in (torch.Tensor, float, int)}
    return {name: each.detach() if torch.is_tensor(each) else each for name, each in kept.items()}


def has_own_group(trainer: Any) -> bool:
    """Whether a mean is over a `sync_dist_group`, which cannot be stored."""
    results = trainer.fit_loop.epoch_loop._results.values()
    return any(each.meta.on_epoch and each.meta.sync.group is not None for each in results)


def state(trainer: Any) -> dict[str, Any]:
    connector, results = trainer._logger_connector, {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        if not result.has_reset and (meta := result.meta).sync.group is None:
            results[key] = {
                "meta": {name: getattr(meta, name) for name in _META} | {"reduce_fx": meta.reduce_fx.__name__},
                "builtin": meta.reduce_fx in (sum, min, max),
                "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
                "sums": _plain({name: getattr(result, name, None) for name in _SUMS}),
            }
    last = {name: _plain(getattr(connector, attribute)) for name, attribute in _LAST_VALUES.items()}
    return last | {"results": results, "hook": connector._current_fx, "is_first": connector._first_loop_iter}


def put(trainer: Any, stored: dict[str, Any]) -> None:
    """A scheduler or a callback may watch a metric that is not logged again in this epoch."""
    connector, device = trainer._logger_connector, trainer.lightning_module.device
    for name, attribute in _LAST_VALUES.items():
        values = stored.get(name, {}).items()
        getattr(connector, attribute).update(
            {n: each.to(device) if torch.is_tensor(each) else each for n, each in values}
        )
    if stored["moment"] == "batch" and "results" in stored:
        results = trainer.fit_loop.epoch_loop._results
        results.clear()
        for key, each in stored["results"].items():
            with suppress(AttributeError):  # The module no longer has that metric.
                results[key] = _result(trainer, each).to(device)
        connector._current_fx, connector._first_loop_iter = stored["hook"], stored["is_first"]


def _result(trainer: Any, stored: dict[str, Any]) -> Any:
    kinds = ("_Metadata", "_Sync", "_ResultMetric")
    make_meta, make_sync, make = (trainer._lightning(f"trainer.connectors.logger_connector.result.{n}") for n in kinds)
    meta, is_tensor = make_meta(**stored["meta"]), "value" in stored["sums"]
    if stored["builtin"]:
        meta.reduce_fx = {"sum": sum, "min": min, "max": max}[meta.reduce_fx.__name__]
    meta.sync = make_sync(fn=trainer.strategy.reduce, **stored["sync"])
    result = make(meta, is_tensor)
    vars(result).update(stored["sums"], _update_count=1)
    if not is_tensor:
        result.value = trainer.lightning_module.get_submodule(meta.metric_attribute)
    return result
