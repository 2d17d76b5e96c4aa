"""A writer and a reader that keep `torch.distributed.checkpoint`'s state in ordinary Waypost checkpoints."""

from __future__ import annotations

import dataclasses
import io
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from waypost.api import save
from waypost.cluster.groups import ALONE, Ranks
from waypost.errors import CorruptError, StorageError
from waypost.format.layout import Box
from waypost.interop.dcp_state import Leaves, RawBytes, StoredTensor, nested_state
from waypost.loading.checkpoint import Checkpoint, stored_of
from waypost.loading.sources import RunSource
from waypost.loading.tensors import CheckpointReader
from waypost.run.holding import holding
from waypost.run.names import check_step
from waypost.saving.destination import check_prefix_strategy
from waypost.saving.pending import await_writes
from waypost.storage.locations import Location, StorageOptions, open_store

__all__ = ["Reader", "Writer"]

T = TypeVar("T")


class Writer(StorageWriter):
    """Makes `dcp.save` or `dcp.async_save` store the checkpoint of `step` in the run at `location`.

    `step` must be higher than any that the run has. If `dcp.save` is given a `process_group`, give it
    here too, as `group`.
    """

    def __init__(
        self,
        location: Location,
        *,
        step: int = 0,
        prefix_strategy: Callable[[int], str] | None = None,
        storage_options: StorageOptions | None = None,
        group: dist.ProcessGroup | None = None,
        timeout: str | timedelta = "10m",
    ) -> None:
        Ranks(group, timeout)
        check_prefix_strategy(prefix_strategy)
        self._location = open_store(location, storage_options).url
        self._group = group
        self._options: dict[str, Any] = {
            "step": check_step(step),
            "prefix_strategy": prefix_strategy,
            "storage_options": storage_options,
            "timeout": timeout,
        }
        self._local_plan = SavePlan([])
        self._sees_all_plans, self._is_alone = True, False

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self._location = open_store(checkpoint_id, self._options["storage_options"]).url

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return _is_location(checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._sees_all_plans, self._is_alone = kwargs.get("use_collectives", True), False

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        self._local_plan = plan
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        size = dist.get_world_size(self._group) if dist.is_initialized() else 1
        if not self._sees_all_plans:
            return plans
        self._is_alone = len(plans) == 1  # As with no_dist=True, of which a writer is not told.
        if len(plans) not in (1, size):
            raise ValueError(
                f"{len(plans)} ranks take part in this dcp.save, but the Writer's group has {size}. "
                "Give the Writer the same process group, as group=."
            )
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        state: dict[str, Any]
        try:
            # With the replicas that DCP took out, so that the ranks' states have one structure, which is stored once.
            local = self._local_plan
            if not local.usable:  # A caching planner hands out an unchanged plan only once.
                local = create_default_local_save_plan(planner.state_dict, False)  # type: ignore[attr-defined]
            state = nested_state([*local.items, *plan.items], planner)
        except Exception as error:
            state = {"state": _Failing(error)}
        save(self._location, state, group=ALONE if self._is_alone else self._group, **self._options)
        return _done([WriteResult(item.index, item.tensor_storage_size() or 0, None) for item in plan.items])

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """The checkpoint was committed when all ranks had written."""


class _Failing:
    """Takes one rank's error into the save, where the other ranks would otherwise wait for it."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def state_dict(self) -> None:
        raise self._error

    load_state_dict = state_dict


class Reader(StorageReader):
    """Makes `dcp.load` read a Waypost checkpoint: the one given, or that of `step`, or the run's newest.

    Every byte is verified. Damage is an error, with no fallback. After a load, `step` says what was read.
    """

    def __init__(
        self,
        location: Location | Checkpoint,
        *,
        step: int | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        self._storage_options = storage_options
        self._where = stored_of(location) if isinstance(location, Checkpoint) else open_store(location, storage_options)
        self._refusal: Exception | None = None
        self.step = self._wanted_step = None if step is None else check_step(step)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self._where = open_store(checkpoint_id, self._storage_options)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return _is_location(checkpoint_id)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        # dcp.load swallows an error here, and asks again for one rank's own metadata. So it is raised a step later.
        if "rank" in kwargs and self._refusal:
            return Metadata({})
        try:
            self._refusal = None
            return self._open()
        except Exception as error:
            self._refusal = error
            raise

    def _open(self) -> Metadata:
        await_writes(self._where.url)
        source = RunSource(self._where, self._storage_options, step=self._wanted_step)
        self._stored = next(source.candidates())
        if source.damage:
            raise CorruptError(f"{source.damage[0]} To load an earlier checkpoint, give the Reader its step=.")
        self._source = CheckpointReader(self._stored)
        self.step = self._source.step
        is_same_world = dist.is_initialized() and dist.get_world_size() == self._source.world_size
        self._leaves = Leaves(self._source, dist.get_rank() if is_same_world else 0)
        described: dict[str, Any] = {name: _describe(leaf) for name, leaf in self._leaves.values.items()}
        return Metadata(described, planner_data=self._leaves.paths)

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if self._refusal:
            raise self._refusal

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return dataclasses.replace(plan, storage_data=self.step)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len(steps := sorted({plan.storage_data for plan in plans})) > 1:
            raise StorageError(
                f"The ranks found different steps at {self._where.url}: {steps}. Nothing was loaded. "
                "Give every rank's Reader the same step=.",
                is_outage=False,
            )
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        # One read for all, which takes each shard in order, unless a planner may make a new tensor for each.
        at_once = type(planner).resolve_tensor.__module__.startswith("torch.")
        reads: list[tuple[Any, torch.Tensor]] = []
        try:
            with holding(self._stored):
                for item in plan.items:
                    leaf = self._leaves.values[item.storage_index.fqn]
                    if item.type == LoadItemType.BYTE_IO:
                        planner.load_bytes(item, _as_bytes(leaf))
                        continue
                    target = planner.resolve_tensor(item)
                    box = Box(tuple(item.storage_offsets), tuple(item.lengths))
                    if isinstance(leaf, StoredTensor) and type(target) in (torch.Tensor, torch.nn.Parameter):
                        reads.append((self._source.prepare(leaf.found, box), target.detach()))
                    else:
                        target.detach().copy_(self._leaves.tensor(leaf, box))
                    if not at_once:
                        self._source.read(reads)
                        reads.clear()
                        planner.commit_tensor(item, target)
                self._source.read(reads)
        except CorruptError as error:
            raise self._stored.explain(error) from None
        for item in plan.items if at_once else ():
            if item.type == LoadItemType.TENSOR:
                planner.commit_tensor(item, planner.resolve_tensor(item))
        return _done(None)


def _describe(leaf: Any) -> TensorStorageMetadata | BytesStorageMetadata:
    """A tensor is one chunk to DCP, whatever its pieces were: Waypost reads any box of it."""
    if not isinstance(leaf, StoredTensor | torch.Tensor):
        return BytesStorageMetadata()
    size = torch.Size(leaf.shape)
    whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(TensorProperties(dtype=leaf.dtype), size, [whole])


def _as_bytes(value: Any) -> io.BytesIO:
    """Planners take a value only as a pickle. This one is made here, of decoded data, and is never stored."""
    if isinstance(value, RawBytes):
        return io.BytesIO(value.data)
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return buffer


def _is_location(checkpoint_id: str | os.PathLike[str]) -> bool:
    try:
        open_store(checkpoint_id)
    except (TypeError, ValueError):
        return False
    return True


def _done(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future
