"""A model of a billion parameters on one GPU, beside DCP and a bare copy into pinned memory."""

import itertools
import os
import shutil
import sys
import time
import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import waypost
from benchmarks.harness import aligned_pages, interleaved, read_directly, scratch, show, write_directly
from benchmarks.workloads import as_state_dict, leaves

FORWARD_AND_BACKWARD_S = 0.5


def trained(width, layers):
    """In bfloat16, with AdamW's moments."""
    blocks = (nn.Linear(width, width, dtype=torch.bfloat16, device="cuda") for _ in range(layers))
    model = nn.Sequential(*blocks)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.rand(1, width, dtype=torch.bfloat16, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optim": optimizer}


def seconds(work):
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


def stalls(state, folder, turns):
    plain, steps = as_state_dict(state), itertools.count(1)
    tensors = [tensor for tensor in leaves(plain) if tensor.is_cuda]
    pinned = [torch.empty(each.shape, dtype=each.dtype, device="cpu", pin_memory=True) for each in tensors]
    options = {"use_shared_memory": False, "use_async_staging": False}
    stager = DefaultStager(StagingOptions(use_pinned_memory=True, use_non_blocking_copy=False, **options))

    def bare(targets, sources):
        pairs = zip(targets, sources, strict=True)
        return seconds(lambda: [target.copy_(source, non_blocking=True) for target, source in pairs])[0]

    def ours(checkpointer):
        pending = checkpointer.save(next(steps))
        time.sleep(FORWARD_AND_BACKWARD_S)
        state["optim"].step()  # There are no gradients, so this is the wait for an overlapped copy, and little else.
        checkpointer.wait()
        shutil.rmtree(pending.wait().url)
        return pending.stall_seconds

    def theirs():
        stall, future = seconds(
            lambda: dcp.async_save(plain, checkpoint_id=folder / "dcp", async_stager=stager, no_dist=True)
        )
        future.result()
        shutil.rmtree(folder / "dcp")
        return stall

    with (
        waypost.Checkpointer(folder / "plain", state) as usual,
        waypost.Checkpointer(folder / "overlap", state, overlap=True) as overlapping,
    ):
        contenders = {
            "copy out": lambda: bare(pinned, tensors),
            "copy in": lambda: bare(tensors, pinned),
            "stall": lambda: ours(usual),
            "overlap": lambda: ours(overlapping),
            "dcp stall": theirs,
        }
        return interleaved(contenders, turns)


def loads(state, folder, turns):
    plain = as_state_dict(state)
    tensors = leaves(plain)
    sums = [tensor.float().sum().item() for tensor in tensors]
    pages = aligned_pages(sum(tensor.nbytes for tensor in tensors))
    write_directly(folder / "bare", pages)
    waypost.save(folder / "run", state)
    dcp.save(plain, checkpoint_id=folder / "dcp", no_dist=True)

    def checked(load):
        torch._foreach_zero_([tensor for tensor in tensors if tensor.is_cuda])
        evict(folder)
        taken = seconds(load)[0]
        if [tensor.float().sum().item() for tensor in leaves(as_state_dict(state))] != sums:
            raise RuntimeError("A load did not bring back the values that were saved.")
        return taken

    contenders = {
        "read": lambda: seconds(lambda: read_directly(folder / "bare", pages))[0],
        "load": lambda: checked(lambda: waypost.load(folder / "run", state)),
        "dcp load": lambda: checked(lambda: dcp.load(plain, checkpoint_id=folder / "dcp", no_dist=True)),
    }
    return interleaved(contenders, turns)


def evict(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(width=4096, layers=60, turns=3):
    """Rows of a name, the seconds of Waypost, DCP and the bare operation, and the most that Waypost should take."""
    warnings.simplefilter("ignore")
    state = trained(width, layers)
    with scratch(in_memory=False) as folder:
        took = stalls(state, folder, turns) | loads(state, folder, turns)
    slower = max(took["read"], took["copy in"])
    return [
        ("stall", took["stall"], took["dcp stall"], took["copy out"], 1.15 * took["copy out"]),
        ("stall with overlap", took["overlap"], "", "", 0.020),
        ("load from disk", took["load"], took["dcp load"], slower, 1.3 * slower),
    ]


def main(**sizes):
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU that torch can use.")
    rows = [(*row, "met" if row[1] <= row[-1] else "missed") for row in measure(**sizes)]
    show("Seconds", ["", "Waypost", "DCP", "bare", "target", ""], rows)


if __name__ == "__main__":
    main()
