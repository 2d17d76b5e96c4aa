"""Ranks with a GPU each, joined by NCCL, and what they can tell of their own use of CUDA."""

import os

import torch
import torch.distributed as dist
from ranks import run_ranks

from waypost.drill.demo_job import use_deterministic_kernels
from waypost.drill.jobs import off_the_network


def most_ranks():
    """Two, or one where there is only one GPU: NCCL refuses two ranks on a GPU."""
    return min(2, torch.cuda.device_count())


def join_over_nccl(gpu, **group):
    os.environ.update(off_the_network())
    use_deterministic_kernels()
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl", device_id=torch.device("cuda", gpu), **group)


def swap_gloo_for_nccl():
    """In a rank that `run_ranks` has started."""
    rank, size, store = dist.get_rank(), dist.get_world_size(), dist.distributed_c10d._get_default_store()
    dist.destroy_process_group()
    join_over_nccl(rank, store=dist.PrefixStore("nccl", store), rank=rank, world_size=size)


def other_ranks():
    """Their process ids. As a launcher would, a test must end them with this rank, or they wait for it for ever."""
    if not dist.is_initialized():
        return []
    dist.all_gather_object(processes := [None] * dist.get_world_size(), os.getpid())
    return [each for each in processes if each != os.getpid()]


def run_over_nccl(world_size, function, *args):
    """As `run_ranks`. It also checks that no rank has touched a GPU other than its own."""

    def on_rank(rank):
        swap_gloo_for_nccl()
        result = function(rank, *args)
        assert gpus_with_a_context() == [rank]
        return result

    return run_ranks(world_size, on_rank, timeout_s=240)


def gpus_with_a_context():
    """A context takes hundreds of megabytes of its GPU, so seven strays on GPU 0 can run rank 0 out of memory."""
    return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
