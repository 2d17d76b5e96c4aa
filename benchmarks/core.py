"""The stall, the blocking save and the load, beside torch.distributed.checkpoint and the bare operation."""

import itertools
import os
import shutil

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict

import waypost
from benchmarks.harness import REPEATS, interleaved, on_ranks, scratch, show, timed, warm_pages
from benchmarks.workloads import WORKLOADS, as_state_dict, local_tensors


class Bench:
    """The contenders of one workload. Each measure leaves the folder empty, so that all start alike."""

    def __init__(self, workload, folder):
        self.state = WORKLOADS[workload]()
        self.plain = as_state_dict(self.state)
        self.tensors = local_tensors(self.plain)
        self.size = sum(tensor.nbytes for tensor in self.tensors)
        self.folder, self.steps = folder, itertools.count(1)
        self.file = folder / f"bare-{dist.get_rank()}"
        self.buffers = [memoryview(tensor.view(-1).numpy()).cast("B") for tensor in self.tensors]
        self.repeats = REPEATS if workload == "large" else min(REPEATS, 3)
        self.planner = dcp.DefaultSavePlanner(enable_plan_caching=True)

    def clear(self, pattern):
        dist.barrier()
        for path in self.folder.glob(pattern) if dist.get_rank() == 0 else ():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        dist.barrier()

    def bare_write(self):
        with open(self.file, "wb", buffering=0) as file:
            for start in range(0, len(self.buffers), 1024):
                os.writev(file.fileno(), self.buffers[start : start + 1024])
            os.fsync(file.fileno())

    def bare_read(self):
        with open(self.file, "rb", buffering=0) as file:
            for start in range(0, len(self.buffers), 1024):
                os.readv(file.fileno(), self.buffers[start : start + 1024])

    def dcp_save(self):
        dcp.save(self.plain, storage_writer=dcp.FileSystemWriter(self.folder / "dcp"), planner=self.planner)

    def waypost_save(self):
        waypost.save(self.folder / "run", self.state)

    def stall(self):
        targets = [torch.zeros_like(tensor) for tensor in self.tensors]
        checkpointer = waypost.Checkpointer(self.folder / "staged", self.state)
        options = StagingOptions(
            use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
        )
        stager, group = DefaultStager(options), dist.new_group(backend="gloo")

        def ours():
            seconds, pending = timed(lambda: checkpointer.save(next(self.steps)))
            pending.wait()
            self.clear("staged/step_*")
            return seconds

        def theirs(state_dict):
            writer = dcp.FileSystemWriter(self.folder / "dcp")
            settings = {"planner": self.planner, "process_group": group, "async_stager": stager}
            seconds, future = timed(lambda: dcp.async_save(state_dict(), storage_writer=writer, **settings))
            future.result()
            self.clear("dcp")
            return seconds

        contenders = {
            "bare": lambda: timed(lambda: torch._foreach_copy_(targets, self.tensors))[0],
            "waypost": ours,
            "dcp": lambda: theirs(lambda: self.plain),
        }
        if "optim" in self.state:
            contenders["dcp from the objects"] = lambda: theirs(self.dcp_state_dict)
        with checkpointer:
            return interleaved(contenders, self.repeats)

    def dcp_state_dict(self):
        """As DCP's documentation has it, and as Waypost does inside its own time."""
        return dict(zip(("model", "optim"), get_state_dict(self.state["model"], self.state["optim"]), strict=True))

    def save(self):
        def measure(write):
            self.clear("*")
            warm_pages(self.size * 5 // 4)
            return timed(write)[0]

        writes = {"bare": self.bare_write, "waypost": self.waypost_save, "dcp": self.dcp_save}
        return interleaved({name: lambda write=write: measure(write) for name, write in writes.items()}, self.repeats)

    def load(self):
        self.clear("*")
        for write in (self.bare_write, self.waypost_save, self.dcp_save):
            write()
        reads = {
            "bare": self.bare_read,
            "waypost": lambda: waypost.load(self.folder / "run", self.state),
            "dcp": lambda: dcp.load(self.plain, checkpoint_id=self.folder / "dcp"),
        }
        return interleaved({name: lambda read=read: timed(read)[0] for name, read in reads.items()}, self.repeats)


def measure(workload, folder):
    bench = Bench(workload, folder)
    return {"stall of an async save": bench.stall(), "blocking save": bench.save(), "load": bench.load()}


def main():
    rows = []
    for workload in os.environ.get("BENCH_WORKLOADS", "large many").split():
        with scratch() as folder:
            for name, seconds in on_ranks(2, measure, workload, folder).items():
                for peer in ("dcp", "dcp from the objects"):
                    if peer in seconds:
                        bare, ours, theirs = seconds["bare"], seconds["waypost"], seconds[peer]
                        label = f"{workload}: {name}" + (", DCP with get_state_dict" if peer != "dcp" else "")
                        rows.append((label, bare, ours, theirs, f"{ours / bare:.2f}x", f"{theirs / ours:.1f}x"))
    show("Seconds on 2 ranks, on tmpfs", ["", "bare", "Waypost", "DCP", "Waypost / bare", "DCP / Waypost"], rows)
