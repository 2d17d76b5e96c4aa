"""What a lost node costs under `waypost run` with its defaults, on two hosts made of namespaces. It needs root."""

import time

import faulty_job
import pytest
from faulty_job import events, write_plan
from hosts import hosts

from benchmarks.harness import scratch, show

STATIC = ["--nnodes=2", "--master-addr=a", "--master-port=29500"]
C10D = ["--rdzv-backend=c10d", "--rdzv-endpoint=a:29400", "--rdzv-id=bench"]
CASES = {
    "another node is replaced, static": (STATIC, "b", True),
    "the first node is replaced, static": (STATIC, "a", True),
    "another node is replaced, c10d": (["--nnodes=2", *C10D], "b", True),
    "the first node is replaced, c10d": (["--nnodes=2", *C10D], "a", True),
    "an elastic job shrinks": (["--nnodes=1:2", *C10D], "b", False),
}
REPLACED_AFTER_S = 8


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


def main():
    try:
        rows = [(name, *(f"{each:.1f}" for each in lose_a_node(*case))) for name, case in CASES.items()]
    except pytest.skip.Exception as reason:
        print(f"This {reason}.")
        return
    show("Seconds until trainers start", ["", "at the first launch", "after the loss, or the new node's launch"], rows)
