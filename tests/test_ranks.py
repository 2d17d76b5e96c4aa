import resource
import signal

import pytest
import torch.distributed as dist
from ranks import run_alone, run_ranks


def crash_in_plain_sight(rank):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGSEGV)


def test_a_rank_that_crashes_shows_its_stack_whichever_rank_is_heard_first():
    with pytest.raises(AssertionError, match=r"(?s)rank 1 crashed: .*Segmentation fault.* in crash_in_plain_sight"):
        run_ranks(2, lambda rank: crash_in_plain_sight(rank) if rank else dist.barrier())


def test_so_does_a_rank_that_was_expected_to_die_another_way():
    died = run_alone(crash_in_plain_sight, may_die=True)
    assert died.code == -signal.SIGSEGV and "in crash_in_plain_sight" in repr(died)
