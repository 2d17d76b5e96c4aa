"""The features of torch whose private parts Waypost relies on, and the refusal when one of those parts has moved.

A feature is checked where a state is found to use it, which is before a save copies or a load overwrites anything.
So a job is refused only over what it uses. The parts are used in the other `torch_*` files.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import lru_cache
from operator import attrgetter
from typing import Any

import torch

from waypost.errors import UnsavableError

NEWEST_TORCH = "2.16"
"""The newest release that the tests run on."""


class Feature:
    def __init__(self, name: str, parts: str = "", *, since: Mapping[str, str] = {}) -> None:
        """`parts` are dotted paths from one of the feature's objects. `since` adds the parts of later releases.

        A pre-release, such as those in NVIDIA's containers, sorts before its release and need not have its parts.
        """
        later = [part for version, added in since.items() if torch.__version__ >= version for part in added.split()]
        self.name, self.parts = name, (*parts.split(), *later)
        self._getters = list(map(attrgetter, self.parts))

    def require(self, owner: Any) -> None:
        for part, get in zip(self.parts, self._getters, strict=True):
            try:
                get(owner)
            except AttributeError:
                raise self.refusal(f"{type(owner).__name__}.{part}") from None

    def refusal(self, part: str, change: str = "no longer has") -> UnsavableError:
        return UnsavableError(
            f"Waypost cannot save or load {self.name} exactly: torch {torch.__version__} {change} {part}. "
            f"Upgrade Waypost, or install a torch that it knows, with pip install 'torch=={NEWEST_TORCH}.*'."
        )


class TorchClass(Feature):
    """A feature that is in a state when an instance of a certain class is."""

    def __init__(self, name: str, path: str, parts: str = "", *, since: Mapping[str, str] = {}) -> None:
        """`path` is the class's public name, if it has one."""
        super().__init__(name, parts, since=since)
        self.home, _, self.class_name = path.rpartition(".")

    def find(self) -> Any:
        """The class, or None. Where nobody imported its module there is no instance, and importing takes a second."""
        return getattr(sys.modules.get(self.home), self.class_name, None)

    def covers(self, kind: type) -> bool:
        """Whether `kind` is the class or a subclass. If the class has moved, whatever might be it is refused."""
        if (found := self.find()) is not None:
            return issubclass(kind, found)
        if _might_be(kind, self.home, self.class_name):
            raise self.refusal(f"{self.home}.{self.class_name}")
        return False


@lru_cache(maxsize=1024)
def _might_be(kind: type, home: str, name: str) -> bool:
    """A class that was renamed still comes from its package, and one that was moved still has its name."""
    homes = [(str(base.__module__), base.__name__) for base in kind.__mro__]
    return any(at.startswith(home) or (at.startswith("torch.") and called == name) for at, called in homes)


TENSORS = Feature("tensors", "_version _base")
AUTOGRAD = Feature("the weights that a late metric was measured on", "_C._autograd._get_sequence_nr")
EMPTY_TENSORS = Feature("a tensor without elements", "_cdata")
SPARSE_TENSORS = Feature("a sparse tensor", "_indices _values")
DTENSOR = TorchClass(
    "a DTensor",
    "torch.distributed.tensor.DTensor",
    "_local_tensor _spec.mesh _spec.placements _spec.tensor_meta.shape",
    since={"2.10": "_spec.shard_order"},
)
STRIDED_SHARD = TorchClass(
    "a DTensor that is sharded twice along one dimension",
    "torch.distributed.tensor.placement_types._StridedShard",
    "dim split_factor _split_tensor",
)
AWAITED_TENSOR = TorchClass(
    "the result of a collective", "torch.distributed._functional_collectives.AsyncCollectiveTensor", "wait"
)

MODULES = Feature("a module", "_modules _non_persistent_buffers_set _load_state_dict_pre_hooks _load_from_state_dict")
SCRIPT_MODULE = TorchClass("a TorchScript module", "torch.jit.ScriptModule")
FSDP1 = TorchClass("FSDP1", "torch.distributed.fsdp.FullyShardedDataParallel", "_fsdp_wrapped_module")
# Each of these modules only wraps another, and its one part is that child.
WRAPPERS = (
    TorchClass("DDP", "torch.nn.parallel.DistributedDataParallel", "module"),
    TorchClass("DataParallel", "torch.nn.DataParallel", "module"),
    TorchClass("a compiled module", "torch._dynamo.eval_frame.OptimizedModule", "_orig_mod"),
    TorchClass(
        "a module with activation checkpointing",
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
    FSDP1,
    TorchClass("Fabric's module", "lightning.fabric.wrappers._FabricModule", "_forward_module"),
    TorchClass("Fabric's module", "lightning_fabric.wrappers._FabricModule", "_forward_module"),
)

ZERO = TorchClass("a ZeroRedundancyOptimizer", "torch.distributed.optim.ZeroRedundancyOptimizer", "_overlap_with_ddp")
ZERO_SHARE = Feature(ZERO.name, "optim")
SCHEDULER_CHAIN = Feature("a SequentialLR or ChainedScheduler", "_schedulers")

DDP = Feature("DDP", "reducer require_forward_param_sync _module_parameters _comm_hooks")
DDP_BUCKETS = Feature(
    "the order of DDP's buckets",
    "logger.set_runtime_stats_and_log _get_ddp_logging_data _has_rebuilt_buckets _pre_forward "
    "_build_params_for_reducer _build_debug_param_to_name_mapping _ddp_init_helper _register_builtin_comm_hook "
    "reducer._remove_autograd_hooks reducer._push_all_rebuilt_params",
)
DDP_STATIC_GRAPH = Feature("DDP with static_graph=True", "_static_graph_delay_allreduce_enqueued _set_static_graph")

FSDP1_UNIT = Feature("FSDP1", "_handle _buffer_name_to_orig_dtype mixed_precision.buffer_dtype")
FSDP1_HANDLE = Feature(
    "FSDP1",
    "uses_sharded_strategy device reshard _training_state _prefetched _use_sharded_views _use_unsharded_grad_views "
    "flat_param._params flat_param._param_infos flat_param._shared_param_infos flat_param._shard_param_infos "
    "flat_param._fqns flat_param._shapes flat_param._strides flat_param._contiguities flat_param._param_extensions "
    "flat_param._sharded_size flat_param._shared_params",
)

FSDP = TorchClass("FSDP2", "torch.distributed.fsdp.FSDPModule", "_get_fsdp_state")
FSDP_GROUP = Feature("FSDP2", "fsdp_params mesh_info.replicate_mesh_dim")
FSDP_PARAMETER = Feature("FSDP2", "sharded_param")
HSDP = Feature("HSDP", "mesh_info.replicate_process_group _partial_reduce_output")
_ACCUMULATION = "the gradients that FSDP2 accumulates while its syncs are off"
FSDP_WAITING_GROUP = Feature(
    _ACCUMULATION, "device", since={"2.15": "_partial_reduce_output_layout _post_backward_pending"}
)
FSDP_WAITING_PARAMETER = Feature(
    _ACCUMULATION,
    "init_unsharded_param to_unsharded _orig_size padded_sharded_param_size",
    since={"2.15": "_unsharded_dtensor_spec is_spmd_types"},
)
