"""Where DeepSpeed keeps each parameter's master weights: which stretch of them this rank has, and in which tensor."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from waypost.errors import UnsavableError
from waypost.state.fragments import Fragment


class Partition(NamedTuple):
    masters: Fragment
    group: int | None
    """None for a parameter that is frozen."""


def is_flat(engine: Any) -> bool:
    """Whether its optimizer works on flat tensors of many parameters. Without ZeRO, only its fused Adam does."""
    return bool(engine.zero_optimization()) or hasattr(engine.optimizer, "fp32_groups_flat")


def inner_optimizer(engine: Any) -> Any:
    """The one that the script or the config gave, inside any of DeepSpeed's own."""
    optimizer = engine.optimizer
    return optimizer.optimizer if is_flat(engine) or hasattr(optimizer, "fp32_groups") else optimizer


def unsupported(engine: Any) -> str | None:
    optimizer = engine.optimizer
    features = {
        "offloading to NVMe": getattr(optimizer, "swap_optimizer", False)
        or getattr(optimizer, "params_in_nvme_and_cpu", False),
        "offloading of only a part of the optimizer": getattr(optimizer, "partial_offload", 1) not in (0, 1),
        "expert parallelism": engine.has_moe_layers,
        "pipeline or tensor parallelism": engine.pipeline_parallelism or engine.mp_world_size > 1,
        "quantized weights": engine.zero_quantized_nontrainable_weights(),
        "Muon": is_flat(engine) and any(group.get("use_muon") for group in optimizer.optimizer.param_groups),
    }
    return next((name for name, is_used in features.items() if is_used), None)


def check(engine: Any, key: str) -> None:
    if name := unsupported(engine):
        raise UnsavableError(f"{key} is a DeepSpeed engine with {name}, which Waypost cannot save. Turn that off.")


def whole_masters(engine: Any) -> dict[int, torch.Tensor]:
    """By the id of each parameter that has a master weight of its own shape, as without ZeRO in 16 bits."""
    groups = zip(getattr(engine.optimizer, "fp16_groups", ()), getattr(engine.optimizer, "fp32_groups", ()))  # noqa: B905
    return {id(low): high for lows, highs in groups for low, high in zip(lows, highs, strict=True)}


def partitions(engine: Any) -> dict[int, Partition]:
    """By the id of each parameter that is partitioned."""
    optimizer, found = engine.optimizer, dict[int, Partition]()
    if not engine.zero_optimization():
        for number, flat in enumerate(getattr(optimizer, "fp32_groups_flat", ())):
            at = 0
            for parameter in optimizer.fp16_groups[number]:
                found[id(parameter)] = Partition(
                    Fragment(tuple(parameter.shape), 0, parameter.numel(), flat, at), number
                )
                at += parameter.numel()
        return found
    if not hasattr(optimizer, "fp32_partitioned_groups_flat"):
        groups = getattr(optimizer, "bit16_groups", None) or optimizer.bf16_groups
        for number, (parameters, group) in enumerate(zip(groups, optimizer.optimizer.param_groups, strict=True)):
            for parameter in parameters:
                start = size = at = 0
                if mapping := parameter._hp_mapping:
                    start, size = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
                    at = mapping.hp_fragment_address.start
                masters = Fragment(tuple(parameter.shape), start, size, group["params"][0], at)
                found[id(parameter)] = Partition(masters, number)
        return found
    trained = {id(parameter) for group in optimizer.fp16_groups for parameter in group}
    for parameter in (each for each in engine.module.parameters() if hasattr(each, "ds_tensor")):
        flat, at, group, share = parameter.ds_tensor, 0, None, parameter.partition_numel()
        if id(parameter) in trained:
            number, at, _ = optimizer.grad_position[optimizer.get_param_id(parameter)]
            flat, group = optimizer.fp32_partitioned_groups_flat[number], optimizer.sub_group_to_group_id[number]
        start = dist.get_rank(parameter.ds_process_group) * share
        size = max(0, min(share, parameter.ds_numel - start))
        found[id(parameter)] = Partition(Fragment(tuple(parameter.ds_shape), start, size, flat, at), group)
    return found


def _pairs(engine: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """This rank's stretches of the model's own weights, each with its master weights."""
    masters, parts = whole_masters(engine), partitions(engine)
    for parameter in engine.module.parameters():
        if id(parameter) in masters:
            yield parameter.detach(), masters[id(parameter)].detach()
        elif (found := parts.get(id(parameter))) and (part := found.masters).size and found.group is not None:
            low = parameter.ds_tensor if hasattr(parameter, "ds_tensor") else parameter.reshape(-1)[part.start :]
            yield low.detach()[: part.size], part.flat.detach()[part.at : part.at + part.size]


@torch.no_grad()
def follow_weights(engine: Any) -> None:
    """Give the master weights whatever has been written to the model's own. The others keep their lower bits."""
    for low, high in _pairs(engine):
        low = low.to(high.device)
        high.copy_(torch.where(high.to(low.dtype) == low, high, low))


@torch.no_grad()
def spread_masters(engine: Any) -> None:
    """Make the model's own weights anew from the master weights. Call on every rank."""
    optimizer = engine.optimizer
    if not engine.zero_optimization():
        for low, high in _pairs(engine):
            low.copy_(high)
        return
    if not hasattr(optimizer, "fp32_partitioned_groups_flat"):
        optimizer.update_lp_params()
        return
    optimizer.checkpoint_event_prologue()
    for low, high in zip(optimizer.fp16_partitioned_groups_flat, optimizer.fp32_partitioned_groups_flat, strict=True):
        low.copy_(high)
    optimizer.checkpoint_event_epilogue()
