"""How Waypost's time and memory grow with 10 times the tensors, and with 5 times the bytes."""

import statistics

from benchmarks.contenders import Waypost
from benchmarks.core import stall_save_and_load, try_async
from benchmarks.harness import REPEATS, on_ranks, scratch, show
from benchmarks.memory import baseline_mib, resident_mib
from benchmarks.workloads import flat

SIZES = {
    "10x the tensors": {"smaller": (900, 64, 64), "larger": (9000, 64, 64)},
    "5x the bytes": {"smaller": (100, 720, 1024), "larger": (100, 3600, 1024)},
}


def seconds(sizes, folder):
    contenders = {name: Waypost(flat(*size), folder / name) for name, size in sizes.items()}
    for contender in contenders.values():
        try_async(contender)
    turns = [{name: stall_save_and_load(each) for name, each in contenders.items()} for _ in range(REPEATS)]
    for contender in contenders.values():
        contender.close()
    return {
        measure: {name: statistics.median(turn[name][measure] for turn in turns) for name in sizes}
        for measure in ("stall", "save", "load")
    }


def peak_mib(size, folder):
    """Beyond the state, over an asynchronous save and a load."""
    contender = Waypost(flat(*size), folder)
    before = baseline_mib()
    contender.prepare()
    contender.start().wait()
    contender.load()
    contender.close()
    return resident_mib("VmHWM") - before


def main():
    rows = []
    for axis, sizes in SIZES.items():
        with scratch() as folder, scratch() as other:
            measures = on_ranks(2, seconds, sizes, folder)
            measures["MiB"] = {name: on_ranks(2, peak_mib, size, other / name) for name, size in sizes.items()}
        for measure, figures in measures.items():
            rows.append((f"{axis}: {measure}", *figures.values(), f"{figures['larger'] / figures['smaller']:.1f}x"))
    show("Growth on 2 ranks, in seconds or in memory beyond the state", ["", "smaller", "larger", "growth"], rows)
