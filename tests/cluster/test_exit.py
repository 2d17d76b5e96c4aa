"""How a rank's interpreter ends while gloo still has work. Forked ranks never finalize, so these start afresh."""

import os
import subprocess
import sys

from jobs import needs_proc

from waypost.launch.agent import loopback
from waypost.parallel import each

pytestmark = needs_proc

START = """
import atexit, hashlib, os, sys, threading, time
from pathlib import Path
import torch, torch.distributed as dist, waypost

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
store = dist.FileStore(str(folder / "store"), 2)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
"""

LATE_WORKER = """
waypost.save(folder / "run", {"weights": torch.ones(4)}, step=1)
kept = dist.group.WORLD  # As a device mesh does.
is_late, is_ending = threading.Event(), threading.Event()

def lag(_):
    print(Path("/proc/thread-self/comm").read_text().strip(), flush=True)
    is_late.set()
    while not is_ending.is_set():
        pass
    hashlib.pbkdf2_hmac("sha256", b"", b"", 300_000)  # Runs without the GIL, and then asks for it.
    print("done", flush=True)

if rank == 0:
    dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lag)
    store.set("ready", "")
    is_late.wait()
else:
    store.wait(["ready"])
    dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
is_ending.set()
"""

STUCK_WORKER = """
from waypost.cluster import gloo_exit

gloo_exit._LIMIT_S = float("inf")
atexit.register(lambda: (store.set("left", ""), print("left", flush=True), os._exit(0)))  # Runs after Waypost's.
waypost.save(folder / "run", {"weights": torch.ones(4)}, step=1)
if rank == 0:
    work = dist.all_reduce(torch.ones(1), async_op=True)
    print(work.is_completed(), len(gloo_exit._workers()) > 0)
else:
    store.wait(["left"])
"""


def first_ranks_output(script, folder):
    def run(rank):
        command = [sys.executable, "-c", START + script, folder, str(rank)]
        done = subprocess.run(command, env=os.environ | loopback(), capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    return each(run, [0, 1], threads=2)[0]


def test_a_rank_outlasts_a_gloo_worker_that_still_needs_the_interpreter(tmp_path):
    assert first_ranks_output(LATE_WORKER, tmp_path) == ["pt_gloo_runloop", "done"]


def test_a_worker_that_waits_for_another_rank_does_not_hold_up_the_exit(tmp_path):
    assert first_ranks_output(STUCK_WORKER, tmp_path) == ["False", "True", "left"]
