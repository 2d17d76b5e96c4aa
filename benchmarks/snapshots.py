"""Snapshots into a tier on tmpfs: their stall beside a bare copy, their memory, and their traffic among many ranks."""

import threading

import torch
import torch.distributed as dist
from crowd import traffic
from ranks import run_alone

import waypost
from benchmarks.harness import interleaved, kernel_mib, on_ranks, scratch, show, timed
from benchmarks.memory import resident_mib
from benchmarks.workloads import WORKLOADS, as_state_dict, layers, local_tensors

STATES = {"large": WORKLOADS["large"], "replicated": WORKLOADS["replicated"], "layers": layers}
SIZES = (64, 1024, 4096)


def stall(name, folder):
    sources = local_tensors(as_state_dict(state := STATES[name]()))
    targets, steps = [torch.zeros_like(each) for each in sources], iter(range(1, 1000))
    with waypost.Checkpointer(folder / "run", state, local=waypost.Local(folder / "tier", every=1)) as checkpointer:

        def snapshot():
            seconds, _ = timed(lambda: checkpointer.maybe_save(next(steps)))
            checkpointer.wait()
            return seconds

        snapshot(), snapshot()  # The slots are made.
        return interleaved(
            {"ours": snapshot, "bare": lambda: timed(lambda: torch._foreach_copy_(targets, sources))[0]}, 9
        )


def memory(folder):
    """A rank's state in MiB, and the peak of its own growth plus its half of what the tier takes."""
    state = STATES["large"]()
    size = sum(tensor.nbytes for tensor in local_tensors(as_state_dict(state))) / 2**20
    samples, done = [], threading.Event()

    def used():
        return resident_mib("RssAnon") + kernel_mib("Shmem") / 2

    def sample():
        while not done.wait(0.002):
            samples.append(used())

    dist.barrier()
    before, sampler = used(), threading.Thread(target=sample)
    dist.barrier()
    sampler.start()
    with scratch(in_memory=False) as disk:
        dist.broadcast_object_list(location := [disk])
        with waypost.Checkpointer(location[0], state, every=3, local=waypost.Local(folder, every=1)) as checkpointer:
            for _ in checkpointer.steps(7):
                checkpointer.wait()
        dist.barrier()
    done.set()
    sampler.join()
    return size, max(samples) - before


def main():
    rows = []
    for name in STATES:
        with scratch() as folder:
            ours, bare = on_ranks(2, stall, name, folder).values()
        rows.append((name, ours, bare, f"{ours / bare:.2f}x"))
    show("Seconds for which training stands still, on 2 ranks", ["", "snapshot", "bare copy", "ratio"], rows)
    with scratch() as folder:
        size, peak = on_ranks(2, memory, folder)
    row = ("large", f"{size:.0f}", f"{peak:.0f}", f"{peak / size:.2f}x")
    show("MiB for each rank, with saves to a disk", ["", "state", "staging and tier: peak", "ratio"], [row])
    rows = []
    for size in SIZES:
        rows.append([size])
        for every in (1000, 1):
            with scratch() as folder:
                rows[-1] += [f"{each:.0f}" for each in run_alone(traffic, size, folder / "run", folder / "tier", every)]
    show("Each rank's traffic with the store", ["ranks", "requests: a step", "bytes", "with a snapshot", "bytes"], rows)
