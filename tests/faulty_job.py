"""A training script that meets a list of faults, one for each generation of trainers.

`faulty_job.py FOLDER` reads FOLDER/plan.json, and appends what happens to FOLDER/events.jsonl.
"""

import json
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from gloo_race import avoid_gloo_race
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import waypost
from waypost.drill.demo_job import fingerprint
from waypost.recovery.environment import node_name
from waypost.recovery.tier.slots import Slot
from waypost.storage.local import LocalStore


def events(folder, kind, **wanted):
    path = folder / "events.jsonl"
    found = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else ())
    return [event for event in found if event["kind"] == kind and wanted.items() <= event.items()]


def write_plan(folder, **plan):
    (folder / "plan.json").write_text(json.dumps(plan))


class Story:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.plan = json.loads((self.folder / "plan.json").read_text())
        self.step = 0
        self.fired = len(events(self.folder, "fault"))
        self._fault = next(iter(self.plan.get("faults", [])[self.fired :]), None)

    def tell(self, kind, **fields):
        event = {"kind": kind, "rank": dist.get_rank(), "step": self.step, "pid": os.getpid(), **fields}
        event["time"] = time.time()
        with open(self.folder / "events.jsonl", "ab", buffering=0) as file:
            file.write(json.dumps(event).encode() + b"\n")

    def reach(self, moment):
        fault = self._fault
        if not fault or fault.get("at", "step") != moment or self.step < fault.get("step", 0):
            return
        if fault["on"] in (dist.get_rank(), os.environ.get("TEST_NODE")):
            while not (self.folder / fault.get("after", ".")).exists():
                time.sleep(0.02)
            self._fault = None
            self.tell("fault", do=fault["do"], at=moment)
            FAULTS[fault["do"]]()

    def reach_after(self, owner, name, moment):
        call = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **options: (call(*arguments, **options), self.reach(moment))[0])

    def state_dict(self):
        return {}

    def load_state_dict(self, _):
        self.reach("resume")


def raise_an_error():
    raise ValueError("the batch is poisoned")


def lose_a_gpu():
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")


def hang_in_plain_sight():
    time.sleep(600)


def kill_supervisor():
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)


def terminate_node():
    psutil.Process().parent().parent().terminate()
    time.sleep(1)


FAULTS = {
    "terminate node": terminate_node,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "exit": lambda: os._exit(3),
    "lose a GPU": lose_a_gpu,
    "raise": raise_an_error,
    "hang": hang_in_plain_sight,
    "kill supervisor": kill_supervisor,
    "stop supervisor": lambda: (os.kill(os.getppid(), signal.SIGSTOP), time.sleep(600)),
    "nothing": lambda: None,
}


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 12), nn.Dropout(0.2), nn.ReLU(), nn.Linear(12, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    samples = torch.utils.data.TensorDataset(torch.randn(101, 6))
    torch.manual_seed(1 + dist.get_rank())
    batches = waypost.data.Batches(samples, batch_size=4, num_workers=1)
    return {"model": model, "optim": torch.optim.AdamW(model.parameters()), "data": batches}


def train_step(state):
    state["model"](*next(state["data"])).square().mean().backward()
    state["optim"].step()
    state["optim"].zero_grad()


def unbroken(rank, steps):
    """The fingerprint after each step, with no Checkpointer in sight."""
    state = build()
    ends = [train_step(state) or repr(fingerprint(state)) for _ in range(steps)]
    state["data"].close()
    return dict(enumerate(ends, 1))


def main():
    avoid_gloo_race()
    dist.init_process_group("gloo")
    story = Story(sys.argv[1])
    dist.barrier()  # All have read which fault is next.
    plan, context = story.plan, waypost.recovery.context()
    story.reach_after(LocalStore, "write", "save")
    story.reach_after(Slot, "seal", "save")
    story.reach_after(multiprocessing.connection, "SocketClient", "fetch")  # Of a batch from a loader worker.
    signal.signal(signal.SIGUSR2, lambda *_: story.tell("signal"))
    subprocess.Popen(["sleep", "600"], start_new_session=True)  # Outside the trainer's process group.
    story.tell(
        "start",
        supervisor=os.getppid(),
        node=node_name(),
        host=os.environ.get("TEST_NODE"),
        restarts=context.restart_count,
        size=context.world_size,
        tier=context.path,
        need_reset=context.need_reset,
        checkpoint_path=context.checkpoint_path,
    )
    state = build()
    if context.world_size < plan.get("first_size", 0) and not story.fired:
        time.sleep(600)  # The other nodes are late. When they come, torchrun starts all anew.
    options = {"every": plan["every"], **({"stop_on": plan["stop_on"]} if "stop_on" in plan else {})}
    if "local" in plan:
        options["local"] = waypost.Local(context.path, **plan["local"])
    with waypost.Checkpointer(story.folder / "run", {**state, "story": story}, **options) as checkpointer:
        story.step = checkpointer.resume()
        story.tell("resumed", state=repr(fingerprint(state)), need_reset=context.need_reset)
        for story.step in checkpointer.steps(plan["steps"]):
            time.sleep(plan.get("pause", 0))
            story.reach("step")
            train_step(state)
    story.tell("end", state=repr(fingerprint(state)))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
