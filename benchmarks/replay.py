"""A replay buffer of 200,000 transitions: the stall beside `pickle.dumps`, and the memory beside the buffer's own."""

import itertools
import pickle
from collections import deque

import numpy as np

import waypost
from benchmarks.harness import interleaved, on_ranks, scratch, show, timed
from benchmarks.memory import baseline_mib, resident_mib
from benchmarks.results import SHRINK

ROWS = 200_000 // SHRINK


def transitions(observe):
    return deque(((observe(), row % 4, row / 7, observe(), row % 100 == 0) for row in range(ROWS)), ROWS)


def measure(has_arrays, folder):
    random, steps = np.random.default_rng(0), itertools.count(1)
    with waypost.Checkpointer(folder, state := {}) as checkpointer:

        def stall():
            seconds, pending = timed(lambda: checkpointer.save(next(steps)))
            pending.wait()
            return seconds

        stall()
        empty = baseline_mib()
        state["buffer"] = transitions((lambda: random.random(8, np.float32)) if has_arrays else random.random)
        full = baseline_mib()
        stall()
        peak = resident_mib("VmHWM") - full
        seconds = interleaved({"waypost": stall, "pickle": lambda: timed(lambda: pickle.dumps(state["buffer"]))[0]})
    return *seconds.values(), seconds["waypost"] / seconds["pickle"], full - empty, peak, peak / (full - empty)


def main():
    rows = []
    for name, has_arrays in (("numbers", False), ("arrays of 8 floats", True)):
        with scratch() as folder:
            rows.append((name, *on_ranks(1, measure, has_arrays, folder)))
    show("Seconds and MiB", ["", "stall", "pickle.dumps", "ratio", "buffer", "peak beyond it", "ratio"], rows)
