"""Memory beyond the state: over 50 asynchronous saves, and during a load. Linux only."""

import shutil
from pathlib import Path

import torch.distributed as dist

import waypost
from benchmarks.harness import kernel_mib, on_ranks, scratch, show
from benchmarks.workloads import WORKLOADS, as_state_dict, local_tensors

SAVES = 50


def resident_mib(field="VmRSS"):
    return kernel_mib(field, "/proc/self/status")


def baseline_mib():
    """The memory in use now, from which the peak counts anew."""
    Path("/proc/self/clear_refs").write_text("5")
    return resident_mib()


def saves(workload, folder):
    state = WORKLOADS[workload]()
    size = sum(tensor.nbytes for tensor in local_tensors(as_state_dict(state))) / 2**20
    before, after = baseline_mib(), []
    with waypost.Checkpointer(folder, state) as checkpointer:
        for step in range(1, SAVES + 1):
            checkpoint = checkpointer.save(step).wait()
            after.append(resident_mib() - before)
            if dist.get_rank() == 0 and step < SAVES:
                shutil.rmtree(checkpoint.url)
    return size, resident_mib("VmHWM") - before, after[4], after[-1]


def load(workload, folder):
    state = WORKLOADS[workload]()
    before = baseline_mib()
    waypost.load(folder, state)
    return resident_mib("VmHWM") - before


def main():
    rows = []
    for workload in WORKLOADS:
        with scratch() as folder:
            size, *saving = on_ranks(2, saves, workload, folder)
            figures = [size, 1.1 * size + 128, *saving, on_ranks(2, load, workload, folder)]
            figures.append(on_ranks(3 if workload == "large" else 4, load, workload, folder))
        rows.append((workload, *(f"{figure:.0f}" for figure in figures)))
    columns = ["", "state", "1.1x + 128", "saves: peak", "after 5", f"after {SAVES}", "load: peak", "resharded: peak"]
    show("MiB on rank 0, beyond its state", columns, rows)
