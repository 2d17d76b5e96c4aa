"""Which ranks the demo's jobs get, from the GPUs that this machine has."""

from __future__ import annotations

import os
from typing import NamedTuple

import torch.distributed as dist

from waypost.device import Accelerator

_MOST_GPUS = 3


class DemoRanks(NamedTuple):
    size: int
    on_gpus: bool
    """Each rank then has a GPU of its own, since NCCL refuses two ranks on one GPU."""

    def __str__(self) -> str:
        plural = "s" * (self.size > 1)
        return f"{self.size} GPU{plural}" if self.on_gpus else f"{self.size} CPU rank{plural}"


def choose_ranks(gpus: int) -> tuple[DemoRanks, DemoRanks]:
    """The ranks of the first four jobs, and those of the resized job."""
    if gpus == 0:
        return DemoRanks(2, on_gpus=False), DemoRanks(3, on_gpus=False)
    if gpus == 1:
        return DemoRanks(1, on_gpus=True), DemoRanks(2, on_gpus=False)
    return DemoRanks(2, on_gpus=True), DemoRanks(1 if gpus == 2 else 3, on_gpus=True)


def count_gpus() -> int:
    """How many GPUs torch can use over NCCL, up to the three that the demo has work for.

    A child asks the driver, because this process forks the jobs, and CUDA does not survive a fork.
    """
    if not dist.is_nccl_available():
        return 0
    if pid := os.fork():
        return max(0, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    count = 0
    try:
        if accelerator := Accelerator.find(may_start=True):
            count = min(accelerator.runtime.device_count(), _MOST_GPUS)
    finally:
        os._exit(count)
