"""Run the long checks: all of them, or those named. Each prints its figures, or fails."""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from soak import ROOT

TARGETS = ("record", "header", "values", "llmq", "tokens")


def folder(options: argparse.Namespace) -> Iterator[str]:
    from soak import kills

    with tempfile.TemporaryDirectory() as run:
        yield kills.run(run, None, options.kills, options.seed)


def minio(options: argparse.Namespace) -> Iterator[str]:
    from servers import run_minio

    from soak import kills

    # Settings for a real cloud, or a proxy, would lead requests away from the server on loopback.
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    with run_minio() as server:
        yield kills.run(server.new_url(), server.options(), options.kills, options.seed)


def steps(options: argparse.Namespace) -> Iterator[str]:
    from soak import steps

    for layout in ("DDP", "FSDP2"):
        yield steps.run(layout, options.kills, options.seed)


def differential(options: argparse.Namespace) -> Iterator[str]:
    from soak import differential

    yield differential.run(options.draws, options.seed)


def slurm(options: argparse.Namespace) -> Iterator[str]:
    from soak import slurm

    yield slurm.run()


def spares(options: argparse.Namespace) -> Iterator[str]:
    from soak import spares

    yield spares.run()


def partition(options: argparse.Namespace) -> Iterator[str]:
    from soak import partition

    yield partition.run()


def flips(options: argparse.Namespace) -> Iterator[str]:
    from soak import flips

    yield flips.run(options.flips, options.seed)


def optimizers(options: argparse.Namespace) -> Iterator[str]:
    from soak import optimizers

    yield optimizers.run()


def tests(options: argparse.Namespace) -> Iterator[str]:
    command = [sys.executable, "-m", "pytest", "-q", f"--hypothesis-seed={options.seed}", "tests/proof"]
    environment = {**os.environ, "WAYPOST_SOAK": str(options.effort), "TEST_SEED": str(options.seed)}
    subprocess.run([*command, "tests/training/test_interrupts.py"], cwd=ROOT, env=environment, check=True)
    yield f"power cuts, histories, properties and interrupts pass at {options.effort} times the usual effort"


def fuzz(options: argparse.Namespace) -> Iterator[str]:
    (ROOT / "build").mkdir(exist_ok=True)
    for target in TARGETS:
        flags = [
            f"-max_total_time={options.fuzz_seconds}",
            f"-seed={options.seed}",
            f"-artifact_prefix=build/{target}-",
        ]
        with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as scratch:
            command = [sys.executable, "-m", "soak.fuzz", target, scratch, *flags]
            done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
            accepted = sum(path.stat().st_size for path in Path(scratch).glob("accepted"))
        output = done.stdout.decode(errors="replace")
        if done.returncode:
            sys.exit(f"{output[-6000:]}\nThe fuzzer broke the {target} target. The input is in build/.")
        if "INITED cov:" not in output:
            sys.exit(f"{output[:3000]}\nThe {target} target gives no coverage, so the fuzzer is blind.")
        runs = int(re.findall(r"Done (\d+) runs", output)[-1])
        yield f"{target}: {runs:,} inputs in {options.fuzz_seconds} s, {accepted:,} accepted, the rest refused cleanly"


PARTS = {
    part.__name__: part
    for part in (tests, optimizers, fuzz, flips, folder, minio, steps, differential, spares, partition, slurm)
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m soak", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--kills", type=int, default=100, help="on each of the folder and MinIO, and of DDP and FSDP2")
    parser.add_argument("--flips", type=int, default=1000)
    parser.add_argument("--draws", type=int, default=200, help="jobs to run with and without the defaults")
    parser.add_argument("--fuzz-seconds", type=int, default=60, help="for each target")
    parser.add_argument("--effort", type=int, default=10, help="a multiple of what `make test` does in tests/proof")
    parser.add_argument("--seed", type=int, default=random.randrange(1, 1 << 31))
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    if min(options.kills, options.flips, options.draws, options.fuzz_seconds, options.effort) < 1:
        parser.error("--kills, --flips, --draws, --fuzz-seconds and --effort must be at least 1")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # A rank that outlives the other prints its C++ stack.
    print(f"--seed {options.seed}", flush=True)
    for name in options.parts or PARTS:
        for line in PARTS[name](options):
            print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()
