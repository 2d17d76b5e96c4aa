"""Faults under `waypost run` with its defaults: each may cost one finished step, and the job must end bit-equal.

Run as a script, it is that job.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import waypost
from waypost.drill.jobs import loopback_environment
from waypost.recovery.tier import slots
from waypost.saving import staging

STEP_S = 0.4
"""Mostly sleep, as when a GPU does the work. A snapshot then fits the budget at every step."""
FAULTS = {"any moment": 40, "copy": 18, "hashing": 18, "optimizer": 18, "exception": 4, "hang": 2}


def build(layout: str) -> dict:
    torch.manual_seed(0)
    samples = torch.utils.data.TensorDataset(torch.randn(100, 65))
    model = nn.Sequential(nn.Linear(65, 65), nn.Dropout(0.1), nn.Tanh(), nn.Linear(65, 65))
    if layout == "FSDP2":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(1 + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters())
    return {"model": model, "optim": optimizer, "data": waypost.data.Batches(samples, batch_size=4)}


def train_step(state: dict, halfway=lambda: None) -> None:
    """`halfway` is called when the optimizer has updated one parameter, and not the others."""
    (batch,) = next(state["data"])
    (state["model"](batch) - batch).square().mean().backward()
    _, *others = state["model"].parameters()
    gradients = [each.grad for each in others]
    for each in others:
        each.grad = None
    state["optim"].step()
    state["optim"].zero_grad()
    halfway()
    for each, gradient in zip(others, gradients, strict=True):
        each.grad = gradient
    state["optim"].step()
    state["optim"].zero_grad()


def digest(state: dict) -> str:
    tensors = [each.to_local() if hasattr(each, "to_local") else each for each in state["model"].parameters()]
    return xxhash.xxh3_128_hexdigest(b"".join(t.detach().numpy().tobytes() for t in [*tensors, torch.get_rng_state()]))


def job(folder: Path, layout: str, faults: int, seed: int) -> None:
    dist.init_process_group("gloo")
    restarts, rank = waypost.recovery.context().restart_count, dist.get_rank()
    rng, state, made = random.Random(f"{seed} {restarts}"), build(layout), 0
    (fault,), victim, at = rng.choices(list(FAULTS), list(FAULTS.values())), rng.randrange(2), rng.choice([3, 3, 4, 6])

    def say(*words: object) -> None:
        with open(folder / "journal", "ab", buffering=0) as file:
            file.write(("\t".join(map(str, (restarts, *words))) + "\n").encode())

    def reach(moment: str) -> None:
        if moment == fault and rank == victim and made >= at and restarts < faults:
            say("fault", fault)
            if fault == "exception":
                raise ValueError("as planned")
            time.sleep(600 if fault == "hang" else 0)
            os.kill(os.getpid(), signal.SIGKILL)

    copy, seal = staging._copy_on_host, slots.Slot.seal
    staging._copy_on_host = lambda to, of: (copy(to[:3], of[:3]), reach("copy"), copy(to[3:], of[3:]))
    slots.Slot.seal = lambda *arguments: (seal(*arguments), reach("hashing"))[0]
    with waypost.Checkpointer(folder / "run", state, every=25, keep=waypost.Keep(last=2)) as checkpointer:
        say("resumed", done := checkpointer.resume())
        for step in checkpointer.steps(None if restarts < faults else done + 3):
            if (made := made + 1) == at:
                threading.Timer(rng.uniform(0, 1.1 * STEP_S), reach, ["any moment"]).start()
            time.sleep(STEP_S)
            train_step(state, lambda: reach("optimizer"))
            say("finished", step)
            reach("exception"), reach("hang")
    say("digest", digest(state))
    unbroken = build(layout)
    for _ in range(step):
        train_step(unbroken)
    say("unbroken", digest(unbroken))
    dist.barrier()


def run(layout: str, faults: int, seed: int) -> str:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as tier:
        command = [Path(sys.executable).with_name("waypost"), "run", "--standalone", "--local-addr=127.0.0.1"]
        command += ["--nproc-per-node=2", f"--max-restarts={faults}", "--hang-timeout=5", __file__]
        done = subprocess.run(
            [*command, folder, layout, str(faults), str(seed)],
            env=loopback_environment(Path(folder)) | {"WAYPOST_RECOVERY_PATH": tier},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-4000:]
        journal = [line.split("\t") for line in Path(folder, "journal").read_text().splitlines()]
        assert not [path for path in Path(tier).rglob("*") if path.is_file()], "The tier was not emptied."

    def heard(word: str, generation: int | None = None) -> list[str]:
        return [value for at, said, value in journal if said == word and generation in (None, int(at))]

    redone = [max(map(int, heard("finished", n))) - int(heard("resumed", n + 1)[0]) for n in range(faults)]
    fired = heard("fault")
    assert len(fired) == faults, fired
    assert sorted(heard("digest")) == sorted(heard("unbroken")) != [], "The two jobs ended apart."
    assert max(redone) <= 1, [(n, fired[n], count) for n, count in enumerate(redone) if count > 1]
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(fired).most_common())
    return f"{layout}: {faults} faults ({kinds}); {redone.count(0)} cost no finished step, and {redone.count(1)} one"


if __name__ == "__main__":
    job(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
