"""One drawn job, run with the defaults and with everything unasked turned off. The first must never end worse.

`python -m soak differential --draws 1 --seed SEED` runs one seed again.
"""

import ctypes
import multiprocessing
import os
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from jobs import Command
from ranks import run_alone
from unasked import drawn_job
from unasked.drawn_job import DURATION_STEPS, STATE_BYTES, TOTAL, Job, heard

import waypost

_STARTS, _PATIENCE_S = 2, 120
_OVERHEAD_BYTES = 128 << 10
"""For a checkpoint's records and generators, or for a run's journal."""


class CannotMount(Exception):
    pass


class Outcome(NamedTuple):
    digests: dict[str, str]
    """Of each rank's final state. Empty if the job never came to its end."""
    steps_begun: int
    saved: dict[str, set[int]]
    kept: dict[str, set[int]]
    """For each run, the steps that were reported as saved, and those that it has at the end."""
    has_fault_fired: bool
    story: str


def _disk_bytes(drawn):
    """For the checkpoints that are asked for and two more, since the newest stays until the next is committed."""
    asked = len(drawn.asked_steps)
    if drawn.fault == "SIGTERM":  # Between two Checkpointers' calls, the second saves this step, and both the next.
        asked += 2 if drawn.moment == "between" else 1
    if drawn.schedule == "duration":
        asked += TOTAL // DURATION_STEPS
    return (asked + 2) * (STATE_BYTES + _OVERHEAD_BYTES) + 2 * _OVERHEAD_BYTES


def _mount(folder, size_bytes):
    """A RAM disk that only this process and its children see. False if that is not allowed."""
    libc, new_namespace, all_private = ctypes.CDLL(None), 0x20000, 0x44000
    return sys.platform == "linux" and not (
        libc.unshare(new_namespace)
        or libc.mount(None, b"/", None, all_private, None)
        or libc.mount(b"tmpfs", os.fsencode(folder), b"tmpfs", 0, b"size=%d" % size_bytes)
    )


def _rank(drawn, folder, has_defaults, rank, meeting, output):
    sys.stdout = sys.stderr = open(output, "a", buffering=1)  # noqa: SIM115
    os.dup2(sys.stderr.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` ignores it.
    if drawn.ranks > 1:
        os.environ["LOCAL_WORLD_SIZE"] = str(drawn.ranks)
        dist.init_process_group("gloo", init_method=meeting.as_uri(), rank=rank, world_size=drawn.ranks)
    Job(drawn, folder, has_defaults=has_defaults).run()


def _start_plainly(drawn, folder, has_defaults, start):
    """Forked, which saves the imports. As under torchrun, one rank's failure sends SIGTERM to the other."""
    output, fork = folder / f"output-{start}", multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=_rank, args=(drawn, folder, has_defaults, rank, folder / f"meeting-{start}", output))
        for rank in range(drawn.ranks)
    ]
    try:
        for each in ranks:
            each.start()
        while alive := [each for each in ranks if each.is_alive()]:
            if any(each.exitcode for each in ranks):
                alive[0].terminate()
            assert wait([each.sentinel for each in alive], _PATIENCE_S), f"The job hangs.\n{output.read_text()}"
            for each in alive:
                if wait([each.sentinel], 0):
                    each.join()
        return [each.exitcode for each in ranks], output.read_text()
    finally:
        for each in ranks:
            each.kill()


def _launch(drawn, folder, has_defaults, _):
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={drawn.ranks}", "--preload=torch._dynamo"]
    settings = {name: value for name, value in os.environ.items() if name.startswith("WAYPOST_RECOVERY")}
    with Command(folder, "run", *options, drawn_job.__file__, drawn.seed, folder, has_defaults, **settings) as command:
        (folder / "launcher").write_text(str(command.process.pid))
        return [command.wait(_PATIENCE_S)], command.output


def _kept(run):
    with suppress(waypost.NotFoundError):
        for each in (found := waypost.checkpoints(run)):
            each.verify()
        return {each.step for each in found}
    return set()


def _run_to_the_end(_, drawn, folder, tier, has_defaults):
    """In a process of its own. None if the limit cannot be set."""
    (folder / "disk").mkdir()
    (folder / "said").touch()
    if drawn.limit == "disk" and not _mount(folder / "disk", _disk_bytes(drawn)):
        return None
    if drawn.limit == "shm" and not _mount("/dev/shm", drawn.shm_states * STATE_BYTES):
        return None
    if not has_defaults:
        os.environ["WAYPOST_RECOVERY"] = "0"
    elif drawn.is_launched and drawn.limit != "shm":
        os.environ["WAYPOST_RECOVERY_PATH"] = tier
    waypost.Checkpointer, waypost.checkpoints  # noqa: B018  Imported once, for all that are forked from here.
    story, digests = "", {}
    for start in range(_STARTS):
        codes, output = (_launch if drawn.is_launched else _start_plainly)(drawn, folder, has_defaults, start)
        story += f"A start ended with {codes}:\n{output[-2500:]}\n"
        if not any(codes) and (digests := dict(heard(folder, "digest"))):
            break
    resumed = [steps for rank, *steps in heard(folder, "resumed") if int(rank) == drawn.victim]
    kept = {run: _kept(folder / "disk" / run) for run in drawn.runs}
    return Outcome(
        digests=digests,
        # The victim's alone: how far the other rank gets is a matter of timing.
        steps_begun=sum(int(rank) == drawn.victim for rank, _ in heard(folder, "began")),
        saved={run: {int(step) for name, step in heard(folder, "saved") if name == run} for run in drawn.runs},
        kept=kept,
        has_fault_fired=heard(folder, "fault") == [[drawn.fault]] and (len(resumed) > 1 or not digests),
        story=f"{story}It resumed at {resumed}, and kept {kept}.",
    )


def outcome(drawn, has_defaults):
    shm = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir=shm) as tier:
        found = run_alone(_run_to_the_end, drawn, Path(folder), tier, has_defaults, timeout_s=3 * _PATIENCE_S)
    if found is None:
        raise CannotMount
    return found


def harms(drawn, ours, bare):
    """The ways in which the job with the defaults has ended worse than the bare one."""
    if not ours.digests:
        yield "It did not finish."
        return
    if ours.digests != bare.digests:
        yield "Its final state differs."
    for run in drawn.runs:
        asked = bare.kept[run] & drawn.asked_steps
        if drawn.schedule == "duration" and drawn.fault != "NaN":  # A restart cuts steps with a NaN off the line.
            asked |= ours.saved[run]
        if missing := asked - ours.kept[run]:
            yield f"Its {run} run lacks steps {sorted(missing)}, which were asked for."
    # Two ranks agree on a timed save at this step or the next, so either job may have been the luckier.
    luck = DURATION_STEPS + 1 if drawn.schedule == "duration" and drawn.ranks > 1 else 0
    if ours.steps_begun > bare.steps_begun + luck:
        yield f"It redid {ours.steps_begun - TOTAL} steps, not {bare.steps_begun - TOTAL}."


def compare(drawn):
    """Both outcomes, the defaults' first. Raises AssertionError if that is the worse, or if the fault never fired."""
    with ThreadPoolExecutor(2) as pool:
        ours, bare = pool.map(outcome, [drawn] * 2, [True, False])
    found = list(harms(drawn, ours, bare)) if bare.digests else []
    if drawn.fault != "none" and not (ours.has_fault_fired and bare.has_fault_fired):
        found.append("The fault did not fire.")
    if found:
        raise AssertionError(f"{drawn}\n{' '.join(found)}\n\nWITH THE DEFAULTS\n{ours.story}\n\nWITHOUT\n{bare.story}")
    return ours, bare
