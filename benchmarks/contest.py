"""Contenders take turns in one set of processes. If one fails or hangs, the others start again without it."""

import faulthandler
import gc
import logging
import os
import statistics
import sys
import traceback
from collections import defaultdict
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException

from benchmarks.contenders import CONTENDERS as LIBRARIES
from benchmarks.harness import REPEATS, on_ranks, scratch
from benchmarks.plain_files import PLAIN_FILES
from benchmarks.results import record
from benchmarks.workloads import fingerprint, local_tensors

PATIENCE_S = 180
CONTENDERS = LIBRARIES | PLAIN_FILES
ALL_PEERS = [name for name in CONTENDERS if name not in ("bare", "hashed", "direct", "waypost", "keeping")]
PEERS = os.environ.get("BENCH_PEERS", " ".join(ALL_PEERS)).split()
if unknown := set(PEERS) - set(ALL_PEERS):
    sys.exit(f"BENCH_PEERS names {unknown.pop()}, which is no peer. Choose from {', '.join(ALL_PEERS)}.")


def everyone(*rows, bare="bare"):
    """Those that take part in any of these kinds of row."""
    return [name for name in (bare, "waypost", *PEERS) if name and set(rows) & set(CONTENDERS[name].own_rows)]


class Contest:
    """What a job is given on each rank: who takes part, and where their files go."""

    def __init__(self, names, folder, note):
        self.names, self.folder, self._note = names, folder, note

    @contextmanager
    def turn_of(self, name):
        """Blame `name` if a rank dies in here, and die at once on an error, which other ranks may not have."""
        dist.barrier()
        if dist.get_rank() == 0:
            self._note.write_text(name)
        dist.barrier()
        logging.disable(logging.WARNING)  # torchsnapshot would be timed printing a warning for each tensor.
        faulthandler.dump_traceback_later(PATIENCE_S, exit=True)
        try:
            yield
            dist.barrier()
        except Exception:
            traceback.print_exc()
            os._exit(1)
        faulthandler.cancel_dump_traceback_later()
        if dist.get_rank() == 0:
            self._note.unlink()

    def enter(self, name, state, **options):
        return CONTENDERS[name](state, self.folder / name, **options)

    def turns(self, state, trial, measure, repeats=REPEATS, **options):
        """Samples by row and contender. Each has one `trial`, which does not count, and then they take turns."""
        contenders, samples = {}, defaultdict(dict)
        for name in self.names:
            with self.turn_of(name):
                contenders[name] = self.enter(name, state, **options)
                trial(contenders[name])
        for _ in range(repeats):
            for name, contender in contenders.items():
                with self.turn_of(name):
                    gc.collect()  # Nobody pays for another's garbage.
                    for row, figure in measure(contender).items():
                        samples[row].setdefault(name, []).append(figure)
        for name, contender in contenders.items():
            with self.turn_of(name):
                contender.close()
        return samples


def run(job, *args, names, world_size=2, in_memory=True, folder=None):
    """What `job(contest, *args)` returns on rank 0, and the names of those who lasted."""
    names = list(names)
    while True:
        with scratch(in_memory=in_memory) as fresh:
            note = fresh / "turn"
            try:
                return on_ranks(world_size, job, Contest(names, folder or fresh, note), *args), names
            except ProcessExitedException:
                if not note.exists():
                    raise
                names.remove(culprit := note.read_text())
                print(f"{culprit} failed. The others start again without it.", file=sys.stderr)


def record_medians(samples, entered, prefix=""):
    for row, figures in samples.items():
        # One that lasted has no figure only in a row that it takes no part in.
        lasted = {name for each in samples.values() for name in each}
        medians = {name: statistics.median(each) for name, each in figures.items()}
        medians |= dict.fromkeys(name for name in entered if name not in lasted)
        record(prefix + row, {"bare" if name == "direct" else name: median for name, median in medians.items()})


def compete(job, *args, names, prefix="", **options):
    """Run a job that returns samples, and record their medians."""
    samples, _ = run(job, *args, names=names, **options)
    record_medians(samples, names, prefix)


def wipe(contender):
    torch._foreach_zero_(local_tensors(contender.state_dict()))


def check_load(contender, expected):
    """Load into a wiped state, and raise unless the right values come back."""
    wipe(contender)
    contender.load()
    if fingerprint(contender.state_dict()) != expected:
        raise RuntimeError(f"{type(contender).__name__} did not load the values that were saved.")
