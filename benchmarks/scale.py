"""Planning for thousands of simulated ranks, beside DCP's planner, and a job of 16 real processes."""

import dataclasses
import pickle
import statistics
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from crowd import LAYOUTS, crowd, model
from ranks import run_alone, run_ranks

import waypost
from benchmarks.core import FEW
from benchmarks.harness import REPEATS, scratch, show, timed
from benchmarks.workloads import fingerprint, flat

SIZES = (64, 1024, 16384)
DCP_SIZES, DCP_PATIENCE_S = (64, 1024), 300


def simulate(_, size, layout, folder):
    """Rank 0's seconds from its snapshot to the commit, less those of playing the other ranks."""
    with crowd(size) as others:
        state, seconds = {"model": model(layout)}, []
        with waypost.Checkpointer(folder, state) as checkpointer:
            for step in range(REPEATS + 1):
                others.acting_s = 0
                pending = checkpointer.save(step)
                record = Path(pending.wait().url, "checkpoint.json")
                seconds.append(pending.write_seconds - others.acting_s)
        others.acting_s = 0
        # Only rank 0's shards exist, so this load would fail if it opened another.
        load = waypost.load(folder, state).seconds - others.acting_s if layout == "FSDP2" else ""
    return seconds[0], statistics.median(seconds[1:]), record.stat().st_size / 1e6, load


def dcp_planning(_, size):
    """The coordinator's `create_global_plan` alone, without gathering the plans or writing anything."""

    def moved(item, rank):
        chunk = item.tensor_data.chunk
        offsets = torch.Size([rank * chunk.sizes[0], 0])
        data = dataclasses.replace(item.tensor_data, chunk=dataclasses.replace(chunk, offsets=offsets))
        return dataclasses.replace(item, index=dataclasses.replace(item.index, offset=offsets), tensor_data=data)

    with crowd(size):
        planner = dcp.DefaultSavePlanner()
        planner.set_up_planner({"model": model("FSDP2")}, is_coordinator=True)
        first = planner.create_local_plan()
        plans = [dataclasses.replace(first, items=[moved(item, rank) for item in first.items]) for rank in range(size)]
        start = time.perf_counter()
        _, metadata = planner.create_global_plan(plans)
        return time.perf_counter() - start, "", len(pickle.dumps(metadata)) / 1e6, ""


def really(_, folder):
    state = flat(1000, 64, 256)
    expected = fingerprint(state)
    with waypost.Checkpointer(folder, state) as checkpointer:
        saves = [timed(lambda step=step: checkpointer.save(step).wait())[0] for step in (1, 2)]
    torch._foreach_zero_([tensor.to_local() for tensor in state["model"].values()])
    load, _ = timed(lambda: waypost.load(folder, state))
    if fingerprint(state) != expected:
        raise RuntimeError("The 16 ranks did not load what they had saved.")
    return *saves, load


def simulated_rows(layout):
    """Medians over new processes, since each has only one first save. The sizes take turns."""
    samples = {size: [] for size in SIZES}
    for _ in range(FEW):
        for size in SIZES:
            with scratch() as folder:
                samples[size].append(run_alone(simulate, size, layout, folder))
    return [(layout, size, *map(statistics.median_low, zip(*runs, strict=True))) for size, runs in samples.items()]


def main():
    rows = [row for layout in LAYOUTS for row in simulated_rows(layout)]
    rows += [("DCP, FSDP2", size, *run_alone(dcp_planning, size, timeout_s=DCP_PATIENCE_S)) for size in DCP_SIZES]
    columns = ["", "ranks", "first save, s", "later saves, s", "record, MB", "load, s"]
    show("Rank 0 among simulated ranks, with 1,000 tensors", columns, rows)
    with scratch() as folder:
        seconds = run_ranks(16, really, folder)[0]
    show("Seconds for 16 real ranks with 1,000 DTensors", ["first save", "second save", "load"], [seconds])
