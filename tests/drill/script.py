"""A user's training script, with the quirks that its arguments name. Each start is noted in `starts`."""

import json
import os
import secrets
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import waypost

quirks, rank = set(sys.argv[1:]), int(os.environ["RANK"])
if rank == 0:
    with open("starts", "a") as file:
        file.write("x")
start = len(Path("starts").read_text()) if rank == 0 else 0
if os.environ["WORLD_SIZE"] != "1":
    dist.init_process_group("gloo")

torch.manual_seed(secrets.randbits(32) if "unseeded" in quirks else 0)
model, momentum = torch.nn.Linear(4, 1), torch.zeros(1, 4)
state = {"model": model, "data": waypost.data.Batches(torch.randn(64, 4), batch_size=4), "seen": 0}
state |= {"now": 0.0} if "clock" in quirks else {}
state |= {} if "forgets" in quirks else {"momentum": momentum}
location = f"run-{start}" if "new-location" in quirks else "run"
options = {"every": None if quirks & {"no-every", "by-hand"} else "1h"}
seen = 0

if "busy" in quirks:
    assert (Path(os.environ["TMPDIR"]) / "staged").read_text() == "data"
    (Path(os.environ["TMPDIR"]) / f"litter-{start}").touch()
    options |= {"init_from": "run/base", "local": waypost.Local("tier"), "keep": waypost.Keep(last=1)}
    options |= {"stop_on": "SIGTERM", "on_restore": lambda event: Path(f"{event.reason}-{event.to_step}").touch()}
if "peeks" in quirks:
    state["seen"] = seen = sum(each.step for each in waypost.checkpoints(location)[-1:])
if "bucket" in quirks:
    location = os.environ["BUCKET_RUN"]
    options["storage_options"] = json.loads(os.environ["BUCKET_OPTIONS"])
if "save-only" in quirks:
    waypost.save(location, state, step=1000)
if "two-runs" in quirks:
    waypost.Checkpointer("other", {"n": 1})


def train(step):
    global seen
    if ("fails" in quirks and step == 2) or ("fails-later" in quirks and start == 3):
        raise RuntimeError("a bug of the script's")
    if "hangs" in quirks:
        Path("hanging").touch()
        time.sleep(600)
    if "idle" in quirks:
        return
    model.zero_grad()
    torch.nn.functional.dropout(model(next(state["data"]))).sub(1).square().mean().backward()
    if dist.is_initialized():
        dist.all_reduce(model.weight.grad)
    model.weight.data -= 0.01 * momentum.mul_(0.9).add_(model.weight.grad)
    seen += 1
    state["seen"] = seen if "counts-outside" in quirks or ("last-rank-counts" in quirks and rank) else state["seen"] + 1
    if "clock" in quirks:
        state["now"] = time.time()
    ckpt.observe(now=time.time())
    if "busy" in quirks:
        if step == 1:
            waypost.save("side", {"model": model}, step=1)
        with waypost.storage.open("run/notes.txt", "w") as notes:
            notes.write("overwritten")


with waypost.Checkpointer(location, state, config={"pid": os.getpid()}, **options) as ckpt:
    if quirks & {"no-resume", "from-one", "from-zero", "by-hand"}:
        done = 0 if "no-resume" in quirks else ckpt.resume()
        first = 1 if "from-one" in quirks else done if "from-zero" in quirks else done + 1
        for step in range(first, 10**9):
            train(step)
            if "by-hand" not in quirks:
                ckpt.maybe_save(step)
            elif step % 2 == 0:
                ckpt.save(step)
    else:
        for step in ckpt.steps(2 if "short" in quirks else 1 if "quits" in quirks and start == 2 else None):
            train(step)
Path("ended").touch()
