"""The demo's model, trained without end: `restart_job.py waypost|dcp FOLDER`. Each step is noted in FOLDER/steps."""

import itertools
import os
import shutil
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from waypost.drill.demo_model import build_state, train_step

EVERY = 50


def with_waypost(folder):
    import waypost

    dist.init_process_group("gloo")
    state = build_state()
    with waypost.Checkpointer(folder / "run", state, every=EVERY, keep=waypost.Keep(last=2)) as checkpointer:
        for step in checkpointer.steps(None):
            train_step(state)
            yield step


def with_dcp(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    # torchrun keeps its store across restarts. Without a new prefix, gloo can read the dead ranks' addresses.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    state, group = build_state(), dist.new_group(backend="gloo")

    def state_dict():
        model, optimizer = get_state_dict(state["model"], state["optim"])
        small = {name: state[name].state_dict() for name in ("sched", "data")}
        return {"model": model, "optim": optimizer, **small, f"rng{rank}": torch.get_rng_state()}

    done = max((int(path.parent.name) for path in folder.glob("run/*/.metadata")), default=0)
    if done:
        loaded = state_dict()
        dcp.load(loaded, checkpoint_id=folder / f"run/{done}")
        set_state_dict(
            state["model"], state["optim"], model_state_dict=loaded["model"], optim_state_dict=loaded["optim"]
        )
        for name in ("sched", "data"):
            state[name].load_state_dict(loaded[name])
        torch.set_rng_state(loaded[f"rng{rank}"])
    saving, planner = None, dcp.DefaultSavePlanner(enable_plan_caching=True)
    for step in itertools.count(done + 1):
        train_step(state)
        yield step
        if step % EVERY == 0:
            if saving:
                saving.result()
            if rank == 0:
                shutil.rmtree(folder / f"run/{step - 3 * EVERY}", ignore_errors=True)
            path = folder / f"run/{step}"
            saving = dcp.async_save(state_dict(), checkpoint_id=path, process_group=group, planner=planner)


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    with open(folder / "steps", "ab", buffering=0) as notes:
        for step in {"waypost": with_waypost, "dcp": with_dcp}[sys.argv[1]](folder):
            if dist.get_rank() == 1:
                notes.write(f"{time.time()} {os.getpid()} {step}\n".encode())
