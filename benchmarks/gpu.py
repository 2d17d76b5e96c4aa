"""A model of a billion parameters on one GPU, beside DCP and a bare copy into pinned memory."""

import copy
import itertools
import os
import shutil
import statistics
import sys
import time
import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import BlockingAsyncStager

import waypost
from benchmarks.harness import aligned_pages, interleaved, read_directly, scratch, show, write_directly
from benchmarks.workloads import as_state_dict, leaves

BATCHES_IN_A_STEP, TIMED_STEPS = 6, 4


def trained(width, layers):
    """In bfloat16, with the moments of fused AdamW."""
    blocks = (nn.Linear(width, width, dtype=torch.bfloat16, device="cuda") for _ in range(layers))
    model = nn.Sequential(*blocks)
    for layer in model:  # So that the activations do not fade to zeros, which a GPU multiplies sooner.
        nn.init.normal_(layer.weight, std=width**-0.5)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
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


def stalls(state, folder, turns, pause_s):
    plain, steps = as_state_dict(state), itertools.count(1)
    tensors = [tensor for tensor in leaves(plain) if tensor.is_cuda]
    pinned = [torch.empty(each.shape, dtype=each.dtype, device="cpu", pin_memory=True) for each in tensors]
    # This stager keeps its pinned buffers. torch 2.11's DefaultStager frees its own after one save, and fails the next.
    stager = BlockingAsyncStager(cache_staged_state_dict=True)

    def bare(targets, sources):
        pairs = zip(targets, sources, strict=True)
        return seconds(lambda: [target.copy_(source, non_blocking=True) for target, source in pairs])[0]

    def ours(checkpointer):
        torch.cuda.synchronize()
        pending = checkpointer.save(next(steps))
        time.sleep(pause_s)  # In place of forward and backward.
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


def steps(state, folder, turns, tokens):
    """The seconds of a training step, alone and with a snapshot in RAM after each. The loss is read at every step."""
    model, optimizer, numbers = *state.values(), itertools.count(1)
    batch = torch.randn(tokens, model[0].in_features, dtype=torch.bfloat16, device="cuda")

    def step():
        for _ in range(BATCHES_IN_A_STEP):
            (loss := model(batch).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    def train(checkpointer):
        durations = []
        for _ in range(1 + TIMED_STEPS):
            start = time.perf_counter()
            step()
            if checkpointer:
                checkpointer.maybe_save(next(numbers))
            durations.append(time.perf_counter() - start)
        if checkpointer:
            checkpointer.wait()
        return statistics.mean(durations[1:])  # No snapshot was under way during the first.

    def check(checkpointer):
        """A snapshot that was copied during a step must hold every bit from before that step."""
        before, loaded = copy.deepcopy(state), copy.deepcopy(state)
        snapshot = checkpointer.maybe_save(next(numbers))
        step()
        torch._foreach_zero_(leaves(as_state_dict(loaded)))
        waypost.load(snapshot.wait(), loaded)
        if not have_same_bits(loaded, before) or have_same_bits(state, before):
            raise RuntimeError("A snapshot does not hold the state as it was before the next step.")

    with (
        scratch() as ram,
        waypost.Checkpointer(
            folder / "steps", state, every=None, local=waypost.Local(ram, every=1), overlap=True
        ) as checkpointer,
    ):
        took = interleaved({"step": lambda: train(None), "step and snapshot": lambda: train(checkpointer)}, turns)
        for _ in range(turns):
            check(checkpointer)
        return took


def have_same_bits(*states):
    one, other = ([tensor.view(-1).view(torch.uint8) for tensor in leaves(as_state_dict(each))] for each in states)
    return all(torch.equal(*pair) for pair in zip(one, other, strict=True))


def evict(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(width=4096, layers=60, tokens=16384, turns=3, pause_s=0.5):
    """Rows of a name, the seconds of Waypost, DCP and the bare operation, and the most that Waypost should take."""
    warnings.simplefilter("ignore")
    state = trained(width, layers)
    with scratch() as folder:  # A stall is over before anything is written, and a disk would only add waiting.
        took = stalls(state, folder, turns, pause_s)
    with scratch(in_memory=False) as folder:
        took |= steps(state, folder, turns, tokens) | loads(state, folder, turns)
    slower = max(took["read"], took["copy in"])
    return [
        ("stall", took["stall"], took["dcp stall"], took["copy out"], 1.15 * took["copy out"]),
        ("stall with overlap", took["overlap"], "", "", 0.020),
        ("load from disk", took["load"], took["dcp load"], slower, 1.15 * slower),
        ("step and snapshot", took["step and snapshot"], "", took["step"], 1.01 * took["step"]),
    ]


def main(**sizes):
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU that torch can use.")
    rows = [(*row, "met" if row[1] <= row[-1] else "missed") for row in measure(**sizes)]
    show("Seconds", ["", "Waypost", "DCP", "bare", "target", ""], rows)


if __name__ == "__main__":
    main()
