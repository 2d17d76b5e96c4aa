import resource
import signal

import pytest
import torch
import torch.distributed as dist
from ranks import run_alone, run_ranks
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh


def crash_in_plain_sight(rank):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGSEGV)


def test_a_rank_that_crashes_shows_its_stack_whichever_rank_is_heard_first():
    with pytest.raises(AssertionError, match=r"(?s)rank 1 crashed: .*Segmentation fault.* in crash_in_plain_sight"):
        run_ranks(2, lambda rank: crash_in_plain_sight(rank) if rank else dist.barrier())


def test_so_does_a_rank_that_was_expected_to_die_another_way():
    died = run_alone(crash_in_plain_sight, may_die=True)
    assert died.code == -signal.SIGSEGV and "in crash_in_plain_sight" in repr(died)


def test_a_rank_gathers_a_dtensor_without_the_collective_that_corrupts_gloos_heap():
    def gather(rank):
        sharded = distribute_tensor(torch.arange(5.0), init_device_mesh("cpu", (2,)), [Shard(0)])
        with torch.autograd.profiler.profile() as profile:
            values = sharded.full_tensor().tolist()
        return values, {event.name for event in profile.function_events if event.name.startswith("c10d::")}

    assert run_ranks(2, gather) == [([0, 1, 2, 3, 4], {"c10d::allgather_"})] * 2
