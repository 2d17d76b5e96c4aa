"""Real ranks, interleaved timing and tables."""

import mmap
import multiprocessing
import os
import re
import socket
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table

REPEATS = int(os.environ.get("BENCH_REPEATS", "5"))


def _rank_main(rank, world_size, port, results, function, args):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(world_size))
    os.environ["TORCH_LOGS"] = "-torch.distributed.device_mesh"  # A peer's own processes warn at every save.
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    result = function(*args)
    dist.barrier()
    if rank == 0:
        results.put(result)
    dist.destroy_process_group()


def on_ranks(world_size, function, *args):
    """What `function(*args)` returns on rank 0 of new processes, each with one thread, as under torchrun."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    _store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    results = multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(_rank_main, (world_size, port, results, function, args), nprocs=world_size)
    return results.get()


@contextmanager
def scratch(*, in_memory=True):
    """A folder on tmpfs, or on the disk of the temporary folder."""
    with tempfile.TemporaryDirectory(prefix="waypost-bench-", dir="/dev/shm" if in_memory else None) as folder:
        yield Path(folder)


def warm_pages(size):
    """Touch and free `size` bytes. On a virtual machine, whoever writes to idle pages first pays for them."""
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
        torch.frombuffer(memory, dtype=torch.uint8)[:: mmap.PAGESIZE].fill_(1)


def aligned_pages(size):
    memory = mmap.mmap(-1, size + -size % mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _in_flight(call, descriptor, memory):
    view, step = memoryview(memory), 16 << 20
    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(lambda at: call(descriptor, [view[at : at + step]], at), range(0, len(view), step))
        if sum(counts) != len(view):
            raise OSError("A direct transfer came short.")


def write_directly(path, memory):
    with open(path, "wb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_DIRECT)) as file:
        os.posix_fallocate(file.fileno(), 0, len(memory))
        _in_flight(os.pwritev, file.fileno(), memory)
        os.fsync(file.fileno())


def read_directly(path, memory):
    with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_DIRECT)) as file:
        _in_flight(os.preadv, file.fileno(), memory)


def kernel_mib(field, file="/proc/meminfo"):
    return int(re.search(rf"^{field}:\s*(\d+) kB", Path(file).read_text(), re.M)[1]) / 1024


def timed(function):
    """The seconds that `function` takes on the slowest rank, from a common start, and its result."""
    dist.barrier()
    start = time.perf_counter()
    result = function()
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item(), result


def interleaved(contenders, repeats=REPEATS):
    """The median of each contender's measure. They take turns, after one turn that does not count."""
    samples = {name: [] for name in contenders}
    for _ in range(repeats + 1):
        for name, measure in contenders.items():
            samples[name].append(measure())
    return {name: statistics.median(each[1:]) for name, each in samples.items()}


def show(title, columns, rows):
    table = Table(*columns, title=title, title_justify="left")
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row))
    Console(width=140).print(table)
