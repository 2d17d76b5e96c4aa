"""The stall, the blocking save and the load, beside the peers and the bare operation."""

import re
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.contenders import Bare
from benchmarks.contest import check_load, compete, everyone, record_medians, run, wipe
from benchmarks.harness import REPEATS, kernel_mib, scratch, timed
from benchmarks.workloads import fingerprint, large, layers, many

FEW = min(REPEATS, 3)
"""The turns of the rows that take long."""


def bytes_read(counter):
    """By all ranks so far, as the kernel counts: `rchar` through system calls, `read_bytes` from the disk."""
    count = torch.tensor(int(re.search(rf"^{counter}: (\d+)", Path("/proc/self/io").read_text(), re.M)[1]))
    dist.all_reduce(count)
    return count.item()


def bytes_needed(contender):
    size = torch.tensor(contender.size)
    dist.all_reduce(size)
    return size.item()


def try_async(contender):
    """The state is wiped as soon as the stall ends, so a save that has not copied it by then is found out."""
    contender.prepare()
    if isinstance(contender, Bare):
        contender.start()
        return
    expected = fingerprint(contender.state_dict())
    writing = contender.start()
    contender.hold()
    wipe(contender)
    writing.wait()
    dist.barrier()
    check_load(contender, expected)
    contender.clear()


def try_blocking(contender):
    expected = fingerprint(contender.state_dict())
    contender.save()
    dist.barrier()
    check_load(contender, expected)


def start_and_hold(contender):
    writing = contender.start()
    contender.hold()
    return writing


def stall_seconds(contender):
    contender.warm()
    seconds, writing = timed(lambda: start_and_hold(contender))
    writing.wait()
    contender.clear()
    return seconds


def save_seconds(contender, *, durably=False):
    def save():
        contender.save()
        if durably and not contender.syncs:
            contender.sync()

    contender.warm()
    return timed(save)[0]


def load_seconds(contender):
    contender.warm()
    return timed(contender.load)[0]


def stall_save_and_load(contender):
    figures = {"stall": stall_seconds(contender)} if "stall" in contender.own_rows else {}
    figures |= {"save": save_seconds(contender), "load": load_seconds(contender)}
    contender.clear()
    return {row: seconds for row, seconds in figures.items() if row in contender.own_rows}


def _stalls(contest):
    return contest.turns(large(), try_async, lambda contender: {"stall": stall_seconds(contender)})


def _try_and_clear(contender):
    try_blocking(contender)
    contender.clear()


def _saves(contest):
    def measure(contender):
        seconds = save_seconds(contender)
        contender.clear()
        return {"save-tmpfs": seconds}

    return contest.turns(large(), _try_and_clear, measure)


def _saves_on_disk(contest):
    def trial(contender):
        _try_and_clear(contender)
        if "stall" in contender.own_rows and not isinstance(contender, Bare):
            try_async(contender)

    def finish(contender, writing):
        writing.wait()
        if not contender.syncs:
            contender.sync()

    def measure(contender):
        cached = kernel_mib("Cached")
        figures = {"save-disk": save_seconds(contender, durably=True)}
        figures["save-cached"] = max(0, kernel_mib("Cached") - cached) * 2**20 / bytes_needed(contender)
        contender.clear()
        if isinstance(contender, Bare):
            figures["write-disk"] = save_seconds(contender)
        elif "stall" in contender.own_rows:
            contender.warm()
            figures["write-disk"] = timed(partial(finish, contender, start_and_hold(contender)))[0]
        contender.clear()
        return figures

    return contest.turns(large(), trial, measure)


def _cold_loads(contest):
    def measure(contender):
        contender.evict()
        before = bytes_read("read_bytes")
        seconds = load_seconds(contender)
        if bytes_read("read_bytes") - before < 0.9 * bytes_needed(contender):
            raise RuntimeError("The cold load did not come from a disk. Set TMPDIR to a folder on one.")
        contender.evict()
        return {"load-cold": seconds}

    return contest.turns(large(), try_blocking, measure)


def _warm_loads(contest):
    def measure(contender):
        contender.cache()
        return {"load-warm": load_seconds(contender)}

    return contest.turns(large(), try_blocking, measure)


def _write_for_resharding(contest):
    state = large()
    expected = None
    for name in contest.names:
        with contest.turn_of(name):
            contender = contest.enter(name, state, reshard=True)
            expected = fingerprint(contender.state_dict())
            contender.clear()
            contender.save()
    return expected


def _resharded_loads(contest, expected):
    row = f"reshard-{dist.get_world_size()}"

    def measure(contender):
        before = bytes_read("rchar")
        seconds = load_seconds(contender)
        return {row: seconds, f"{row}-bytes": (bytes_read("rchar") - before) / bytes_needed(contender)}

    return contest.turns(large(), partial(check_load, expected=expected), measure, FEW, reshard=True)


def _many(contest):
    def trial(contender):
        (try_async if "stall" in contender.own_rows else _try_and_clear)(contender)

    return contest.turns(many(), trial, stall_save_and_load, FEW)


def _layers(contest):
    # Not checked by a load: DCP takes tensors that are not sharded to be equal on all ranks.
    def trial(contender):
        contender.prepare()
        stall_seconds(contender)

    return contest.turns(layers(), trial, lambda contender: {"layers-stall": stall_seconds(contender)}, FEW)


def stall():
    compete(_stalls, names=everyone("stall"))


def save():
    compete(_saves, names=everyone("save"))
    entered = everyone("save", bare="direct")
    samples, _ = run(_saves_on_disk, names=[*entered, "keeping"], in_memory=False)
    keeping = {row: figures.pop("keeping") for row, figures in samples.items()}
    kept = {"direct": samples["write-disk"]["direct"], "waypost": keeping["write-disk"]}
    record_medians({"write-kept": kept}, kept)
    record_medians(samples, entered)


def load():
    entered = everyone("load")
    samples, _ = run(_warm_loads, names=[*entered, "hashed"], in_memory=False)
    warm = samples["load-warm"]
    record_medians({"load-hashed": {"bare": warm.pop("hashed"), "waypost": warm["waypost"]}}, ["bare", "waypost"])
    record_medians(samples, entered)
    compete(_cold_loads, names=everyone("load", bare="direct"), in_memory=False)


def reshard():
    entered = everyone("reshard", bare=None)
    with scratch() as folder:
        expected, names = run(_write_for_resharding, names=entered, folder=folder)
        for world_size in (3, 4):
            samples, _ = run(_resharded_loads, expected, names=names, world_size=world_size, folder=folder)
            record_medians(samples, entered)


def many_tensors():
    compete(_many, names=everyone("save", "load"), prefix="many-")


def small_layers():
    compete(_layers, names=everyone("stall"))
