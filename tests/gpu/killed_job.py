"""A training script for GPUs, whose last rank is killed in each generation of trainers but the last.

`killed_job.py FOLDER` reads FOLDER/plan.json, and appends what happens to FOLDER/events.jsonl.
"""

import hashlib
import json
import os
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from gpu.nccl_ranks import gpus_with_a_context, join_over_nccl
from jobs import until
from kit import bits
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import waypost
from waypost.recovery.tier.slots import Slot
from waypost.run.names import Folder
from waypost.storage.local import LocalStore

_HASHED_BY_A_HELPER = 40 << 20


def build(kind):
    """The sizes divide evenly among no number of ranks, and each rank draws its own batches and masks on its GPU."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 301), nn.LayerNorm(301), nn.Dropout(0.3), nn.GELU(), nn.Linear(301, 3)).cuda()
    if kind == "ddp":
        model = DistributedDataParallel(model, device_ids=[torch.cuda.current_device()])
    else:
        mesh = init_device_mesh("cuda", (dist.get_world_size(),))
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
    torch.manual_seed(1 + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, **{"fused" if kind == "ddp" else "foreach": True})
    return {"model": model, "optim": optimizer, "sched": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)}


def train_step(state):
    batch = torch.randn(4, 5, device="cuda")
    loss = (state["model"](batch) - batch[:, :3]).square().mean()
    loss.backward()
    state["optim"].step()
    state["optim"].zero_grad()
    state["sched"].step()
    return loss.detach()


def tensors_of(state):
    parameters = list(state["model"].parameters())
    return parameters + [value for each in parameters for _, value in sorted(state["optim"].state[each].items())]


def fingerprint(state):
    """Of this rank's weights, moments, learning rate and generator."""
    digest = hashlib.sha256(bits(torch.cuda.get_rng_state()) + repr(state["sched"].get_last_lr()).encode())
    for tensor in tensors_of(state):
        digest.update(bits((tensor.to_local() if hasattr(tensor, "to_local") else tensor).cpu()))
    return digest.hexdigest()


def without_waypost(rank, kind, steps):
    """This rank's fingerprint after each step."""
    state, fingerprints = build(kind), {}
    for step in range(1, steps + 1):
        train_step(state)
        fingerprints[step] = fingerprint(state)
    return fingerprints


def events(folder, kind):
    path = folder / "events.jsonl"
    found = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else ())
    return [event for event in found if event["kind"] == kind]


class Generation:
    """One start of the script, with the plan's entry for it."""

    def __init__(self, folder, generations):
        self._folder, self.number, self.step = folder, len(events(folder, "killed")), 0
        self.plan, self._dying = generations[self.number], threading.Lock()

    def tell(self, kind, **fields):
        event = {"kind": kind, "rank": dist.get_rank(), "generation": self.number, "step": self.step, **fields}
        with open(self._folder / "events.jsonl", "ab", buffering=0) as file:
            file.write(json.dumps(event).encode() + b"\n")

    def reach(self, moment, step, key=None):
        is_last_rank = dist.get_rank() == dist.get_world_size() - 1
        if is_last_rank and self.plan.get("kill") == moment and step >= self.plan["step"]:
            self._dying.acquire()  # Two shards may be written at once, and only one thread is to report the kill.
            self.tell("killed", moment=moment, key=key, contexts=gpus_with_a_context())
            os.kill(os.getpid(), signal.SIGKILL)

    def watch_the_writes(self):
        """A save is reached once its first shard is written, and a snapshot when it is copied but not yet sealed."""
        write, seal = LocalStore.write, Slot.seal

        def write_and_reach(store, key, *arguments):
            write(store, key, *arguments)
            if key.endswith(".safetensors"):
                self.reach("save", Folder.parse(key.partition("/")[0]).step, key)

        def reach_and_seal(*arguments, **options):
            self.reach("snapshot", self.step)
            return seal(*arguments, **options)

        LocalStore.write, Slot.seal = write_and_reach, reach_and_seal


def main():
    folder = Path(sys.argv[1])
    plan = json.loads((folder / "plan.json").read_text())
    generation = Generation(folder, plan["generations"])
    generation.watch_the_writes()
    join_over_nccl(int(os.environ["LOCAL_RANK"]))
    state = build(plan["kind"])
    local = waypost.Local(waypost.recovery.context().path, every=2) if plan["has_tier"] else None
    options = {"every": plan["every"], "local": local, "overlap": generation.plan["overlap"]}
    with waypost.Checkpointer(folder / "run", state, **options) as checkpointer:
        generation.step = checkpointer.resume()
        generation.tell("resumed", state=fingerprint(state) if generation.step else None)
        for generation.step in checkpointer.steps(plan["steps"]):
            checkpointer.observe(loss=train_step(state))
            generation.reach("step", generation.step)
        end = fingerprint(state)
        state["large"] = waypost.PerRank(torch.ones(_HASHED_BY_A_HELPER, dtype=torch.uint8, device="cuda"))
        checkpointer.save(plan["steps"] + 1).wait()
        generation.tell("idle", pid=os.getpid())
        until((folder / "inspected").exists, "the test to look at the job's processes")
    generation.tell("end", state=end, contexts=gpus_with_a_context())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
