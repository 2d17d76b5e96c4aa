"""The manual's Slurm recipe on a real Slurm of one node, inside namespaces that have only loopback. It needs root."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from soak import ROOT

CONFIG = """
ClusterName=soak
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
ReturnToService=2
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=localhost CPUs=4
PartitionName=all Nodes=localhost Default=YES
"""
STEPS = 160


def run() -> str:
    if not shutil.which("slurmctld") or os.getuid():
        return "skipped: it needs root, and Debian's slurmctld and slurmd"
    with tempfile.TemporaryDirectory() as folder:
        inside = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]
        # Slurm resolves no name on a host that has only 127.0.0.1.
        boot = "hostname localhost && ip link set lo up && ip address add 192.0.2.1 dev lo"
        boot += ' && mount -t tmpfs tmpfs /dev/shm && exec "$@"'
        command = [*inside, boot, "sh", sys.executable, "-m", "soak.slurm", folder]
        return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def _start(folder: Path, *, minutes: int) -> str:
    line = ["sbatch", "--parsable", f"--time={minutes}", "--output=output", "job.sh"]
    return subprocess.check_output(line, cwd=folder, text=True).strip()


def _outcome(folder: Path, job: str) -> tuple[str, str]:
    """Once the queue is empty: the job's output, and what Slurm says of it."""
    deadline = time.monotonic() + 900
    while subprocess.check_output(["squeue", "--noheader"]):
        assert time.monotonic() < deadline, (folder / "daemons.log").read_text()
        time.sleep(1)
    return (folder / "output").read_text(), subprocess.check_output(["scontrol", "show", "job", job], text=True)


def _cancel(folder: Path, *options: str) -> None:
    """A job that gets SIGTERM saves its step, however long that takes. If it was cancelled, it is not queued again."""
    import faulty_job
    from jobs import until

    faults = [{"do": "nothing", "on": 0, "step": 2}]
    faulty_job.write_plan(folder, steps=10**6, every=10**6, pause=2, stop_on=["SIGTERM", "SIGUSR1"], faults=faults)
    number = _start(folder, minutes=60)
    until(lambda: faulty_job.events(folder, "fault"), (folder / "output").read_text)
    subprocess.run(["scancel", *options, number], check=True)
    if options:  # A signal alone cancels nothing, so the job queues itself again.
        until(
            lambda: "Restarts=1" in subprocess.check_output(["scontrol", "show", "job", number], text=True), "a requeue"
        )
        subprocess.run(["scancel", number], check=True)
    output, job = _outcome(folder, number)
    assert "JobState=CANCELLED" in job and f"Restarts={int(bool(options))}" in job, job + output
    assert "waits as a spare" in output, output
    assert re.search(r"on SIGTERM; step \d+ is saved", output), output
    shutil.rmtree(folder / "run")
    for name in ("events.jsonl", "output"):
        (folder / name).unlink()


def _submit(folder: Path) -> str:
    import faulty_job
    from ranks import run_ranks

    recipe = re.search(r"## Slurm.*?```sh\n(.*?)```", (ROOT / "docs/launching.md").read_text(), re.S)[1]
    smaller = {"--nodes=5 --ntasks-per-node=1": "--nodes=1 --ntasks-per-node=2", "--nnodes 4": "--nnodes 1"}
    smaller |= {"=64 --gpus-per-node=8": "=2", "per-node 8": "per-node 2"}  # The second task is a spare.
    for old, new in {**smaller, "train.py": f"{faulty_job.__file__} {folder}"}.items():
        assert old in recipe, old
        recipe = recipe.replace(old, new)
    (folder / "job.sh").write_text(recipe)
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    faults = [{"do": "kill", "on": 1, "step": 5}]
    os.environ.update(SLURM_CONF=str(folder / "slurm.conf"), GLOO_SOCKET_IFNAME="lo")
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with (folder / "daemons.log").open("wb") as log:
        for daemon in ("slurmctld", "slurmd"):  # They end with the namespace.
            subprocess.Popen([daemon, "-D"], stdout=log, stderr=log)
    time.sleep(3)
    _cancel(folder)
    _cancel(folder, "--full", "--signal=TERM")
    faulty_job.write_plan(folder, steps=STEPS, every=1000, pause=0.3, stop_on=["SIGTERM", "SIGUSR1"], faults=faults)
    # The warning comes five minutes before the limit, and so within the first.
    output, job = _outcome(folder, _start(folder, minutes=6))
    requeues, stops = int(re.search(r"Restarts=(\d+)", job)[1]), re.findall(r"on SIGUSR1; step (\d+) is saved", output)
    assert "JobState=COMPLETED" in job and requeues == len(stops) > 0 and "was killed by SIGKILL" in output, output
    assert [each["step"] for each in faulty_job.events(folder, "resumed", rank=0)][2:] == list(map(int, stops)), output
    expected = run_ranks(2, faulty_job.unbroken, STEPS)[0][STEPS]
    assert [each["state"] for each in faulty_job.events(folder, "end")] == [expected] * 2
    version = subprocess.check_output(["sbatch", "--version"], text=True).strip()
    return (
        f"{version}: scancel saves, and requeues nothing; bit-equal after a kill and {requeues} requeues before the "
        "time limit, which cost no step"
    )


if __name__ == "__main__":
    print(_submit(Path(sys.argv[1])))
