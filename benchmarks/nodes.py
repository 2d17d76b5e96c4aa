"""What a lost or a bad node costs under `waypost run` with its defaults, on hosts made of namespaces. It needs root."""

import itertools
import time
from pathlib import Path

import faulty_job
import pytest
from faulty_job import events, write_plan
from hosts import hosts
from jobs import until

from benchmarks.harness import scratch, show
from benchmarks.restart import MODES, PHASES, marks_in

STATIC = ["--nnodes=2", "--master-addr=a", "--master-port=29500"]
C10D = ["--rdzv-backend=c10d", "--rdzv-endpoint=a:29400", "--rdzv-id=bench"]
CASES = {
    "another node is replaced, static": (STATIC, "b", True),
    "the first node is replaced, static": (STATIC, "a", True),
    "another node is replaced, c10d": (["--nnodes=2", *C10D], "b", True),
    "the first node is replaced, c10d": (["--nnodes=2", *C10D], "a", True),
    "an elastic job shrinks": (["--nnodes=1:2", *C10D], "b", False),
}
REPLACED_AFTER_S, SPARE_IS_READY_AT_STEP = 8, 60


def lose_a_node(options, lost, is_replaced):
    """Seconds until the trainers start: at the job's first launch, and after the loss or the replacement's launch."""
    with scratch(in_memory=False) as folder, hosts(folder, "a", "b") as two:
        faults = [{"do": "hang", "on": lost, "step": 3}]
        write_plan(folder, steps=9, every=100, pause=0.5, first_size=2, faults=faults)

        def start(name):
            rank = [f"--node-rank={'ab'.index(name)}"] * (options is STATIC)
            return two.start(name, "run", *options, *rank, faulty_job.__file__, folder)

        launched, nodes = time.time(), {name: start(name) for name in "ab"}
        (survivor,) = (node for name, node in nodes.items() if name != lost)
        survivor.reach(lambda: events(folder, "fault"))
        two.cut_power(lost, nodes[lost])
        before, since = events(folder, "start"), time.time()
        if is_replaced:
            time.sleep(REPLACED_AFTER_S)
            since = time.time()
            start(lost)
        survivor.reach(lambda: len(events(folder, "start")) > len(before))
        return before[0]["time"] - launched, events(folder, "start")[-1]["time"] - since


def swap_a_node(mode):
    """The seconds of each phase, from a fault of the hardware to the spare's first step."""
    with scratch(in_memory=False) as folder, hosts(folder, *"abc") as three:
        (folder / "marks").touch()
        line = ["run", "--nnodes=2", *C10D, Path(__file__).with_name("restart_job.py"), "waypost", mode, folder]
        first, _ = (three.start(name, *line) for name in "ab")
        first.reach(lambda: marks_in(folder))
        spare = three.start("c", *line)
        for step in ("1", str(SPARE_IS_READY_AT_STEP)):
            until(lambda step=step: step in [mark.what for mark in marks_in(folder)], lambda: three.output, 900)
        (folder / "fault").touch()

        def since_fault():
            return list(itertools.dropwhile(lambda mark: mark.what != "fault", marks_in(folder)))

        spare.reach(lambda: len(since_fault()) > len(PHASES))
        times = [mark.time for mark in since_fault()[: len(PHASES) + 1]]
        cold = marks_in(folder)[len(PHASES) - 1].time - marks_in(folder)[len(PHASES) - 2].time
        return [*(after - before for before, after in itertools.pairwise(times)), times[-1] - times[0], cold]


def spares():
    try:
        columns = [swap_a_node(mode) for mode in MODES]
    except pytest.skip.Exception as reason:
        print(f"This {reason}.")
        return
    names = [*PHASES, "from the fault to the spare's first step", "the job's very first step, to compare"]
    show("A spare takes over a Llama", ["seconds", *MODES], zip(names, *columns, strict=True))


def main():
    try:
        rows = [(name, *(f"{each:.1f}" for each in lose_a_node(*case))) for name, case in CASES.items()]
    except pytest.skip.Exception as reason:
        print(f"This {reason}.")
        return
    show("Seconds until trainers start", ["", "at the first launch", "after the loss, or the new node's launch"], rows)
