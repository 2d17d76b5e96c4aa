"""A Lightning trainer's model and optimizers as the items of a checkpoint, whole or sharded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from waypost.api import load
from waypost.convert import lightning_files
from waypost.errors import MismatchError, UnsavableError
from waypost.format.keys import unescape
from waypost.interop import seams
from waypost.loading.checkpoint import Checkpoint, stored_of
from waypost.state import torch_fsdp1
from waypost.state.construction import view_of
from waypost.state.fragments import Fragment
from waypost.state.markers import is_engine

_SHARDING = {"ModelParallelStrategy", "FSDPStrategy", "DeepSpeedStrategy"}


def is_sharded(trainer: Any) -> bool:
    return any(kind.__name__ in _SHARDING for kind in type(trainer.strategy).__mro__)


def engine_of(trainer: Any) -> Any:
    """DeepSpeed's, while it trains."""
    model = trainer.strategy.model
    return model if is_engine(model) and model.optimizer is not None else None


def _sharded_model(trainer: Any) -> Any:
    """Only its wrapper knows how a module is sharded."""
    model = trainer.strategy.model
    return trainer.lightning_module if is_engine(model) and not engine_of(trainer) else model


def has_waiting_gradients(trainer: Any, *, accumulates: bool) -> bool:
    """Whether a sharded trainer has gradients that a resume would lose. DeepSpeed accumulates across epochs."""
    if engine := engine_of(trainer):
        return bool(engine.micro_steps % engine.gradient_accumulation_steps())
    return accumulates and is_sharded(trainer)


def without_waiting_gradients(trainer: Any) -> AbstractContextManager[Any]:
    """For the end of training, after which nothing would apply them."""
    if not (engine := engine_of(trainer)):
        return nullcontext()
    return seams.replaced(engine, micro_steps=engine.global_steps * engine.gradient_accumulation_steps())


def switches(module: torch.nn.Module) -> Iterator[tuple[str, Any, str]]:
    """The flags by which fine-tuning freezes and thaws: each one's key, its owner, and its name there."""
    for path, each in module.named_modules():
        yield from (
            (f"{path}.{name}", each, name) for name in ("training", "track_running_stats") if name in vars(each)
        )
    yield from ((f"{path}.requires_grad", each, "requires_grad") for path, each in module.named_parameters())


def items_of(trainer: Any, weights_only: bool) -> dict[str, Any]:
    """As in Lightning's file, the first rank's state stands for all, but for what is sharded."""
    if not is_sharded(trainer):
        dumped = trainer._checkpoint_connector.dump_checkpoint(weights_only)
        return lightning_files.to_items(dumped) if trainer.is_global_zero else {}
    # The live model and optimizers. The strategy's own state dicts are copies, and may take a dummy step.
    module = _sharded_model(trainer)
    view, is_flat = view_of(module), bool(engine_of(trainer))
    if view.units:
        is_flat, before = True, {unescape(view.name(raw)): each for raw, each in view.state.items()}
    else:
        before = trainer.lightning_module.state_dict(keep_vars=True)
    with seams.replaced(trainer.strategy, lightning_module_state_dict=before.copy, optimizer_state=lambda each: each):
        items = lightning_files.to_items(trainer._checkpoint_connector.dump_checkpoint(weights_only))
    after = items["model"]
    if after.keys() == before.keys() and all(after[name] is before[name] for name in before):
        items["model"] = module  # No on_save_checkpoint hook has changed it.
    elif is_flat:
        if changed := [name for name in after if after[name] is not before.get(name)]:
            raise UnsavableError(
                f'on_save_checkpoint has changed {changed[0]} in checkpoint["state_dict"], but FSDP1 and DeepSpeed are '
                "saved from their own shards. Put that under another key of the checkpoint."
            )
        items["model"] = module
    if (engine := engine_of(trainer)) and "optim" in items:
        items["optim"] = engine.optimizer  # An engine's is an item of its own.
    return items if trainer.is_global_zero else {name: items[name] for name in ("model", "optim") if name in items}


def load_sharded(checkpoint: Checkpoint, trainer: Any, optimizers: Sequence[Any], timeout: timedelta) -> dict[str, Any]:
    """Load the model and `optimizers` in place, and return the rest of Lightning's dict. Call on every rank."""
    lightning_files.check_origin(checkpoint)
    state, engine, rename = {"model": _sharded_model(trainer)}, engine_of(trainer), None
    entries = stored_of(checkpoint).record().entries
    was_engine, were_sharded = "optim/param_groups" in entries, "optim/0/param_groups" in entries
    if optimizers and (was_engine or were_sharded):
        state["optim"] = optimizers[0] if engine or was_engine else {str(n): each for n, each in enumerate(optimizers)}
        rename, optimizers = {"optim/0": "optim"} if engine and were_sharded else None, ()
    view = view_of(state["model"])
    if optimizers and (engine or any(map(torch_fsdp1.is_flat_name, view.parameters))):
        raise MismatchError(
            f"{checkpoint.url} knows its optimizer's parameters by position, and this strategy has flattened them. "
            "Resume it once under FSDPStrategy with use_orig_params=True, whose checkpoints go by name."
        )
    lenient = () if trainer.lightning_module.strict_loading else "model"
    load(checkpoint, state, allow_missing=lenient, allow_extra=lenient, rename=rename, cast=True, timeout=timeout)
    shards = {id(shard.parameter): shard.in_parameter for _, shard in view.shards.values()}
    for index, optimizer in enumerate(optimizers):
        _shard_into(optimizer, checkpoint.read(f"optim/{index}", rank=0), shards)
    return lightning_files.without_tensors(checkpoint)


def _shard_into(optimizer: torch.optim.Optimizer, whole: dict[str, Any], shards: dict[int, Fragment]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, like in enumerate(parameters):
        state = whole["state"].get(index, {})
        for name, value in state.items():
            if isinstance(like, DTensor) and isinstance(value, torch.Tensor) and value.shape == like.shape:
                state[name] = distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
            elif (own := shards.get(id(like))) and isinstance(value, torch.Tensor) and value.shape == own.shape:
                flat = value.permute(own.order or tuple(range(value.dim()))).flatten()
                state[name] = flat[own.start : own.start + own.size].clone()
    optimizer.load_state_dict(whole)
