"""Asynchronous saves beside a training loop: the first one, overlapped ones, and what they cost the loop."""

import time
from collections import defaultdict

import torch
import torch.distributed as dist

from benchmarks.contenders import Bare
from benchmarks.contest import compete, everyone, record_medians, run
from benchmarks.core import FEW, stall_seconds, start_and_hold, try_async
from benchmarks.harness import timed
from benchmarks.workloads import large

BEFORE_THE_FIRST_SAVE_S = 3
FORWARD_AND_BACKWARD_S = 1
LONGEST_LOOP_S = 6
MATRIX = torch.rand(512, 512)


def kernels():
    """A step that, like one on a CPU, fills its core but seldom holds the GIL."""
    for _ in range(8):
        torch.mm(MATRIX, MATRIX)


def python():
    """A step that holds the GIL throughout."""
    total = 0
    for number in range(1_000_000):
        total += number


def train(step, *, seconds, until=lambda: False):
    """Take steps in unison, as data-parallel ranks do, until the time is up or `until()` holds on all. Their count."""
    end, count, go_on = time.perf_counter() + seconds, 0, torch.ones(1)
    while go_on:
        step()
        count += 1
        go_on.fill_(time.perf_counter() < end and not until())
        dist.all_reduce(go_on, dist.ReduceOp.MAX)
    return count


def _first_stalls(contest):
    """Waypost is the first to save in these processes, so it pays for whatever a process does once."""
    state, seconds = large(), {}
    for name in sorted(contest.names, key=lambda name: name != "waypost"):
        with contest.turn_of(name):
            contender = contest.enter(name, state)
            contender.prepare()
            if isinstance(contender, Bare):
                contender.start()
            else:
                train(kernels, seconds=BEFORE_THE_FIRST_SAVE_S)
            seconds[name] = stall_seconds(contender)
            contender.close()
    return seconds


def _overlapped_stalls(contest):
    def measure(contender):
        if isinstance(contender, Bare):
            return {"overlap": stall_seconds(contender)}
        contender.warm()
        starting, writing = timed(contender.start)
        train(kernels, seconds=FORWARD_AND_BACKWARD_S)
        holding, _ = timed(contender.hold)
        writing.wait()
        contender.clear()
        return {"overlap": starting + holding}

    return contest.turns(large(), try_async, measure, overlap=True)


def _beside(step, contender):
    """Train until one save is written. The seconds of its stall, of the loop, of the write, and the loop's steps."""
    contender.warm()
    stall, writing = timed(lambda: start_and_hold(contender))
    start = time.perf_counter()
    steps = train(step, seconds=LONGEST_LOOP_S, until=writing.done)
    loop = time.perf_counter() - start
    writing.wait()
    dist.barrier()
    write = time.perf_counter() - start
    contender.clear()
    return stall, loop, write, steps


def _step_seconds():
    seconds, steps = timed(lambda: train(kernels, seconds=0.4))
    return seconds / steps


def _costs(contest):
    def measure(contender):
        before = _step_seconds()
        stall, loop, write, steps = _beside(kernels, contender)
        undisturbed = steps * (before + _step_seconds()) / 2
        return {"lost": stall + loop - undisturbed, "write": write, "write-python": _beside(python, contender)[2]}

    return contest.turns(large(), try_async, measure, FEW)


def first():
    names = entered = everyone("stall")
    samples = defaultdict(list)
    for _ in range(FEW):
        seconds, names = run(_first_stalls, names=names)
        for name in names:
            samples[name].append(seconds[name])
    record_medians({"first": {name: samples[name] for name in names}}, entered)


def overlap():
    compete(_overlapped_stalls, names=everyone("stall"))


def cost():
    compete(_costs, names=everyone("stall", bare=None))
