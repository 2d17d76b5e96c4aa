"""What a save's background work takes from a Python loop that has a core to itself, with one to spare."""

import itertools
import os
import shutil
import threading
import time
from pathlib import Path

import numpy

import waypost
from benchmarks.harness import REPEATS, aligned_pages, on_ranks, scratch, show, write_directly
from benchmarks.workloads import as_state_dict, large, local_tensors


def stolen_seconds(core):
    """For which a virtual machine's host has not run this core, in hundredths."""
    line = next(line for line in Path("/proc/stat").read_text().splitlines() if line.startswith(f"cpu{core} "))
    return int(line.split()[8]) / os.sysconf("SC_CLK_TCK")


def time_lost(is_done):
    """The seconds for which a loop of pure Python was off its core: in all, and without what the host took."""
    (core,) = os.sched_getaffinity(0)
    start, used, stolen = time.perf_counter(), time.thread_time(), stolen_seconds(core)
    while not is_done():
        for _ in range(10_000):
            pass
    lost = time.perf_counter() - start - (time.thread_time() - used)
    return numpy.array([lost, lost - (stolen_seconds(core) - stolen)])


def measure(folder):
    state, steps = large(), itertools.count(1)
    own, *spare = os.sched_getaffinity(0)
    gib = sum(tensor.nbytes for tensor in local_tensors(as_state_dict(state))) / 2**30
    pages = aligned_pages(int(gib * 2**30))
    pages.write(bytes(len(pages)))
    with waypost.Checkpointer(folder, state) as checkpointer:

        def beside_a_save():
            os.sched_setaffinity(0, spare)  # What the save starts inherits this.
            pending = checkpointer.save(next(steps))
            os.sched_setaffinity(0, [own])
            lost = time_lost(pending.done)
            shutil.rmtree(pending.wait().url)
            return lost / gib * 1000

        def beside_a_bare_write():
            os.sched_setaffinity(0, spare)
            (writing := threading.Thread(target=write_directly, args=(folder / "bare", pages))).start()
            os.sched_setaffinity(0, [own])
            lost = time_lost(lambda: not writing.is_alive())
            (folder / "bare").unlink()
            return lost / gib * 1000

        turns = [(beside_a_save(), beside_a_bare_write()) for _ in range(REPEATS + 1)]
    return numpy.median(turns[1:], axis=0).T.tolist()


def main():
    with scratch(in_memory=False) as folder:
        whole, own = on_ranks(1, measure, folder)
    rows = [("in all", *whole), ("without the time that the host took", *own)]
    show("Milliseconds a GiB that a Python loop does not run", ["", "beside a save", "beside a bare write"], rows)
