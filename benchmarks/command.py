"""The `waypost` command: how fast it lists and verifies, and how much memory it converts in. Linux only."""

import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import waypost
from benchmarks.harness import interleaved, on_ranks, scratch, show
from benchmarks.workloads import large
from waypost import tools

CHECKPOINTS = 1000
COMMAND = "from waypost.cli import main; main()"
PRINT_PEAK = "import atexit, os; atexit.register(lambda: os.system(f'grep VmHWM /proc/{os.getpid()}/status >&2'));"


def python(code, *args):
    done = subprocess.run([sys.executable, "-c", code, *map(str, args)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return done


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def peak_mib(code, *args):
    return int(python(PRINT_PEAK + code, *args).stderr.split()[-2]) / 1024


def listing(run):
    """Records as large as those of GPT-2 small with AdamW, which has 592 tensors."""
    state = {"model": {f"transformer.h.{n}.attn.c_attn.weight": torch.ones(2) for n in range(592)}}
    with waypost.Checkpointer(run, state) as checkpointer:
        for step in range(CHECKPOINTS):
            checkpointer.save(step, metrics={"loss": 1 / (step + 1)})
    assert len(python(COMMAND, "list", run).stdout.splitlines()) == CHECKPOINTS + 1
    times = interleaved({flag: lambda f=flag: seconds(python, COMMAND, "list", run, f) for flag in ("--all", "--json")})
    rows = [(f"waypost list {flag}", each, 1.0) for flag, each in times.items()]
    show(f"Seconds to list {CHECKPOINTS:,} checkpoints, with Python's start", ["", "seconds", "limit"], rows)


def save(run):
    waypost.save(run, large())


def read(path):
    buffer = bytearray(512 << 10)
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def verifying(run):
    files = sorted(run.glob("*/*.safetensors"))
    with ThreadPoolExecutor() as pool:
        times = interleaved(
            {
                "reading, one file after another": lambda: seconds(lambda: list(map(read, files))),
                "reading, all files at once": lambda: seconds(lambda: list(pool.map(read, files))),
                "tools.verify": lambda: seconds(tools.verify, run),
                "waypost verify, with Python's start": lambda: seconds(python, COMMAND, "verify", run),
            }
        )
    serial, parallel, *_ = times.values()
    rows = [(name, each, each / serial, each / parallel) for name, each in times.items()]
    show("Verifying `large` on tmpfs; the limit is 1.5x", ["", "seconds", "x one after another", "x all at once"], rows)


def converting(run, folder):
    limit = 2 * max(tensor.size_bytes for tensor in tools.show(run).tensors) / 2**20 + 256
    torch_alone, rows = peak_mib("import torch"), []

    def measure(name, *args):
        start = time.perf_counter()
        peak = peak_mib(COMMAND, *args)
        rows.append((name, time.perf_counter() - start, f"{peak:.0f}", f"{peak - torch_alone:.0f}", f"{limit:.0f}"))

    for format in ("safetensors", "dcp", "torch"):
        measure(f"export as {format}", "export", run, folder / "out/state", "--format", format)
        measure(f"import from {format}", "import", folder / "out/state", folder / "out/run")
        if format == "dcp":
            measure("diff --values, 2 ranks against 1", "diff", run, folder / "out/run", "--values")
        shutil.rmtree(folder / "out")
    show("Converting `large`", ["", "seconds", "peak MiB", "beyond `import torch`", "limit"], rows)


def main():
    with scratch() as folder:
        listing(folder / "many")
        on_ranks(2, save, folder / "large")
        verifying(folder / "large")
        converting(folder / "large", folder)
