"""Keeping the tests' jobs clear of a race in torch that corrupts the heap.

After each collective, a worker in `ProcessGroupGloo::runLoop` assigns the collective's name to a `std::string` that the
group's two workers share, and holds no lock. A name of more than 15 characters lives on the heap, so two workers that
finish together can free one buffer twice. The rank then dies of SIGSEGV or SIGABRT, in any later `malloc`.
A loop of such collectives crashes torch 2.9 and 2.13 within seconds, and did not crash torch 2.16.

`DTensor.full_tensor()` has such a name, ALLGATHER_COALESCED. A group with one worker would be safe too, but PowerSGD's
hook needs two: it waits for a collective in the callback of another.
"""

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group

_KERNELS = []  # A library's kernels go when the library is collected.


def _all_gather(tensor, group_size, group):
    group = _resolve_process_group(group) if isinstance(group, str) else group
    parts = [tensor.new_empty(tensor.shape) for _ in range(group_size)]
    dist.all_gather(parts, tensor.contiguous(), group)
    return torch.cat(parts) if tensor.dim() else torch.stack(parts)


def avoid_gloo_race():
    """Have DTensors on the CPU gathered by a plain ALLGATHER. Call on every rank."""
    if not _KERNELS:
        _KERNELS.append(torch.library.Library("_c10d_functional", "IMPL"))
        _KERNELS[0].impl("all_gather_into_tensor", _all_gather, "CPU")
