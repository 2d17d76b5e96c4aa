"""FSDP1: the stall beside a bare copy, the save and the load beside `get_state_dict` with DCP, and the memory."""

import itertools
import shutil

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel

import waypost
from benchmarks.harness import REPEATS, interleaved, on_ranks, scratch, show, timed, warm_pages
from benchmarks.memory import baseline_mib, resident_mib
from benchmarks.workloads import gpt2_small, with_moments


def build(use_orig_params):
    """GPT-2 small with AdamW's moments, 1.49 GB, with a unit for each block. Also returns this rank's tensors."""
    torch.manual_seed(0)
    model = FullyShardedDataParallel(
        gpt2_small(),
        device_id=torch.device("cpu"),
        use_orig_params=use_orig_params,
        auto_wrap_policy=lambda module, recurse, **_: recurse or isinstance(module, nn.ModuleDict),
    )
    state = with_moments(model)
    moments = state["optim"].state
    for parameter in [each for each in moments if not each.numel()]:  # It would never get a gradient.
        del moments[parameter]
    return state, [
        each.detach() for weight, own in moments.items() for each in (weight, own["exp_avg"], own["exp_avg_sq"])
    ]


def clear(folder):
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
    dist.barrier()


def stall(state, tensors, folder):
    """With the peak of the memory that the saves take, in MiB."""
    targets, steps = [torch.zeros_like(each) for each in tensors], itertools.count(1)
    before = baseline_mib()
    with waypost.Checkpointer(folder, state, keep=waypost.Keep(last=1)) as checkpointer:

        def ours():
            seconds, saving = timed(lambda: checkpointer.save(next(steps)))
            saving.wait()
            checkpointer.wait()
            return seconds

        seconds = interleaved(
            {"ours": ours, "bare": lambda: timed(lambda: torch._foreach_copy_(targets, tensors))[0]}, 9
        )
    peak = resident_mib("VmHWM") - before
    clear(folder)
    return *seconds.values(), peak


def save_with_dcp(folder, state):
    model, optimizer = get_state_dict(*state.values())
    dcp.save({"model": model, "optim": optimizer}, checkpoint_id=folder)


def load_with_dcp(folder, state):
    model, optimizer = get_state_dict(*state.values())
    dcp.load(loaded := {"model": model, "optim": optimizer}, checkpoint_id=folder)
    set_state_dict(*state.values(), model_state_dict=loaded["model"], optim_state_dict=loaded["optim"])


def measure(use_orig_params, folder):
    state, tensors = build(use_orig_params)
    size = sum(each.nbytes for each in tensors)
    stalled, bare, save_peak = stall(state, tensors, folder / "stall")

    def saving(name, save):
        def turn():
            clear(folder / name)
            warm_pages(size)
            return timed(lambda: save(folder / name, state))[0]

        return turn

    saves = {"ours": saving("ours", lambda *given: waypost.save(*given, step=1)), "dcp": saving("dcp", save_with_dcp)}
    saved = interleaved(saves, min(REPEATS, 3))
    expected = [each.double().sum().item() for each in tensors]
    torch._foreach_zero_(tensors)
    before = baseline_mib()
    waypost.load(folder / "ours", state)
    load_peak = resident_mib("VmHWM") - before
    if [each.double().sum().item() for each in tensors] != expected:
        raise RuntimeError("The load did not bring the state back.")
    loads = {
        "ours": lambda: timed(lambda: waypost.load(folder / "ours", state))[0],
        "dcp": lambda: timed(lambda: load_with_dcp(folder / "dcp", state))[0],
    }
    loaded = interleaved(loads, min(REPEATS, 3))
    return (stalled, bare), tuple(saved.values()), tuple(loaded.values()), (size / 2**20, save_peak, load_peak)


def main():
    times, memory = [], []
    for name, use_orig_params in (("flat", False), ("use_orig_params", True)):
        with scratch() as folder:
            (stalled, bare), saved, loaded, sizes = on_ranks(2, measure, use_orig_params, folder)
        times.append([name, stalled, bare, f"{stalled / bare:.2f}x"])
        times[-1] += [cell for ours, theirs in (saved, loaded) for cell in (ours, theirs, f"{theirs / ours:.1f}x")]
        memory.append((name, *(f"{each:.0f}" for each in sizes)))
    columns = ["", "stall", "bare copy", "ratio", "save", "DCP", "faster", "load", "DCP", "faster"]
    show("Seconds under FSDP1, on 2 ranks and tmpfs", columns, times)
    show("MiB on rank 0, beyond its state", ["", "its shard", "saves: peak", "load: peak"], memory)
