"""A Lightning trainer's model and optimizers as the items of a checkpoint, whole or sharded."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from waypost.api import load
from waypost.convert import lightning_files
from waypost.interop import seams
from waypost.loading.checkpoint import Checkpoint, stored_of


def is_sharded(trainer: Any) -> bool:
    return any(kind.__name__ == "ModelParallelStrategy" for kind in type(trainer.strategy).__mro__)


def items_of(trainer: Any, weights_only: bool) -> dict[str, Any]:
    """As in Lightning's file, the first rank's state stands for all, but for what is sharded."""
    if not is_sharded(trainer):
        dumped = trainer._checkpoint_connector.dump_checkpoint(weights_only)
        return lightning_files.to_items(dumped) if trainer.is_global_zero else {}
    # The live model and optimizers. The strategy's own state dicts are copies, and may take a dummy step.
    module = trainer.lightning_module
    before = module.state_dict(keep_vars=True)
    with seams.replaced(trainer.strategy, lightning_module_state_dict=before.copy, optimizer_state=lambda each: each):
        items = lightning_files.to_items(trainer._checkpoint_connector.dump_checkpoint(weights_only))
    after = items["model"]
    if after.keys() == before.keys() and all(after[name] is before[name] for name in before):
        items["model"] = module  # No on_save_checkpoint hook has changed it.
    return items if trainer.is_global_zero else {name: items[name] for name in ("model", "optim") if name in items}


def load_sharded(checkpoint: Checkpoint, module: Any, optimizers: Sequence[Any], timeout: timedelta) -> dict[str, Any]:
    """Load `module` and `optimizers` in place, and return the rest of Lightning's dict. Call on every rank."""
    lightning_files.check_origin(checkpoint)
    state = {"model": module}
    were_sharded = "optim/0/param_groups" in stored_of(checkpoint).record().entries
    if optimizers and were_sharded:
        state["optim"] = {str(index): each for index, each in enumerate(optimizers)}
    lenient = () if module.strict_loading else "model"
    load(checkpoint, state, allow_missing=lenient, allow_extra=lenient, cast=True, timeout=timeout)
    for index, optimizer in enumerate(() if were_sharded else optimizers):
        _shard_into(optimizer, checkpoint.read(f"optim/{index}", rank=0))
    return lightning_files.without_tensors(checkpoint)


def _shard_into(optimizer: torch.optim.Optimizer, whole: dict[str, Any]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, like in enumerate(parameters):
        state = whole["state"].get(index, {})
        for name, value in state.items():
            if isinstance(like, DTensor) and isinstance(value, torch.Tensor) and value.shape == like.shape:
                state[name] = distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
    optimizer.load_state_dict(whole)
