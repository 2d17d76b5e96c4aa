import os
import re
import runpy
import secrets
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil
from frameworks.jobs import EXAMPLES, damage, require
from kit import assert_same
from ranks import run_ranks

import waypost


def without_ray(rank, location, steps):
    runpy.run_path(str(EXAMPLES / "ray_train.py"))["train"]({"location": location, "steps": steps, "kill_at": None})


def isolated():
    """Where the system allows, a network with nothing but loopback: torch's store would listen on every address."""
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    works = shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return prefix if works else []


def started_with(name, value):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] if process.environ().get(name) == value else []
    return found


def test_the_example_falls_back_past_damage_and_outlives_a_killed_worker(tmp_path, run, no_cloud):
    require("ray")
    run_ranks(2, without_ray, tmp_path / "unbroken", 40)
    run_ranks(2, without_ray, run, 20)
    damage(run, 20)

    mark = "WAYPOST_TEST_JOB", secrets.token_hex(8)
    command = [*isolated(), sys.executable, EXAMPLES / "ray_train.py", run, "--steps", "40", "--kill-at", "30"]
    try:
        environment = {**os.environ, mark[0]: mark[1]}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    finally:
        _, left = psutil.wait_procs(started_with(*mark), timeout=20)
        for process in left:
            process.kill()
    assert done.returncode == 0, done.stderr
    assert not left
    assert list(dict.fromkeys(re.findall(r"Starting after step (\d+)", done.stdout))) == ["10", "20"]
    ours, unbroken = waypost.checkpoints(run)[-1], waypost.checkpoints(tmp_path / "unbroken")[-1]
    assert (ours.step, ours.attempt) == (40, 3)
    assert_same(ours.read("model"), unbroken.read("model"))
