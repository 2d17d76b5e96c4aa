"""The private parts of `DistributedDataParallel`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
import xxhash

from waypost.state import torch_features as features


def has_reducer(ddp: Any) -> bool:
    """False while it is being built, and if all of its parameters are reduced by other means."""
    if "reducer" not in vars(ddp) and not any(type(each).__name__ == "Reducer" for each in vars(ddp).values()):
        return False
    features.DDP.require(ddp)
    return True


def require_buckets(ddp: Any) -> None:
    """For the functions that read or change the order of the buckets."""
    features.DDP_BUCKETS.require(ddp)
    if ddp.static_graph:
        features.DDP_STATIC_GRAPH.require(ddp)


def bucket_order(ddp: Any) -> list[int] | None:
    """The order of the reducer's parameters in its buckets, from DDP's second step on; None before a backward."""
    ddp.logger.set_runtime_stats_and_log()  # As its next forward would.
    known = ddp._get_ddp_logging_data()
    text = known.get("rebuilt_per_bucket_param_indices") or known.get("prev_iteration_grad_ready_order_indices")
    if not text and has_regrouped(ddp):
        raise features.DDP_BUCKETS.refusal("rebuilt_per_bucket_param_indices in DDP's logging data")
    return [int(index) for index in text.replace(",", " ").split()] if text else None


def has_stepped(ddp: Any) -> bool:
    """For a static graph."""
    return bool(ddp._static_graph_delay_allreduce_enqueued)


def has_regrouped(ddp: Any) -> bool:
    return bool(ddp._has_rebuilt_buckets)


def reorder(ddp: Any, order: Sequence[int] | None) -> None:
    """Give DDP a new reducer, whose next forward fills its buckets in `order`. No hook runs, and no rank is asked.

    With `gradient_as_bucket_view`, the gradients that there are become views of its buckets.
    """
    parameters, are_sparse = ddp._build_params_for_reducer()
    if order is not None:
        if sorted(order) != list(range(len(parameters))):
            return
        parameters, are_sparse = ([each[index] for index in order] for each in (parameters, are_sparse))
    hook_name, before, ddp._comm_hooks = ddp._get_ddp_logging_data().get("comm_hook", ""), ddp._comm_hooks, []
    ddp.reducer._remove_autograd_hooks()
    ddp._ddp_init_helper(parameters, are_sparse, ddp._build_debug_param_to_name_mapping(parameters), ddp.static_graph)
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()
    for hook, state in before:
        ddp.register_comm_hook(state, hook)
    if hook_name.startswith("BuiltinCommHookType."):
        ddp._register_builtin_comm_hook(attrgetter(hook_name)(torch.distributed))
    if order is not None:
        ddp.reducer._push_all_rebuilt_params()


def reduced_parameters(ddp: Any) -> list[torch.Tensor]:
    return list(ddp._build_params_for_reducer()[0])


def managed_parameters(ddp: Any) -> list[torch.Tensor]:
    """All of its module's parameters but those that it was told to ignore."""
    return list(ddp._module_parameters)


def hooks(ddp: Any) -> list[tuple[Any, Any]]:
    """The communication hooks that were registered from Python, each with its state."""
    return list(ddp._comm_hooks)


def is_unused(ddp: Any) -> bool:
    """Whether it is known to have had no forward yet."""
    return not getattr(ddp, "_lazy_init_ran", True)


def bucket_layout(ddp: Any) -> str:
    """A hash of all that decides its buckets, but for the order in which the gradients come."""
    sizes = [(each.numel(), each.dtype) for each in managed_parameters(ddp) if each.requires_grad]
    regroups = ddp.static_graph or not ddp.find_unused_parameters
    return xxhash.xxh3_64_hexdigest(repr((ddp.bucket_bytes_cap, regroups, sizes)).encode())


def around_next_forward(ddp: Any, before: Callable[[], None], after: Callable[[], None]) -> None:
    """Around the preparations of DDP's next forward with gradients, which is where it regroups its buckets."""

    def pre_forward(*inputs: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return type(ddp)._pre_forward(ddp, *inputs, **options)
        del ddp._pre_forward
        before()
        prepared = type(ddp)._pre_forward(ddp, *inputs, **options)
        after()
        return prepared

    ddp._pre_forward = torch.compiler.disable(pre_forward)
