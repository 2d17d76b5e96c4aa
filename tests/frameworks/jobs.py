"""Jobs run in forks of one process that has imported the frameworks, so that pytest's own never has to."""

import importlib
import multiprocessing
import os
import runpy
import signal
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import cloudpickle
import pytest
import ranks
from kit import flip, scripted
from servers import free_port

import waypost
from waypost.journal import files as journal
from waypost.storage.locations import open_store

EXAMPLES = Path(__file__).parents[2] / "examples/frameworks"

OLDEST = Path(sys.prefix, "oldest")
"""Has the oldest release of Transformers that Waypost allows."""
APART = Path(sys.prefix, "apart")
"""Has what other libraries would import if they found it: bitsandbytes and torchrl, or for a GPU Megatron-Core."""
READERS = Path(sys.prefix, "readers")
"""Has diffusers and sentence-transformers."""


def require(*packages):
    if missing := [
        str(each) for each in packages if not (each.exists() if isinstance(each, Path) else find_spec(each))
    ]:
        give_up = pytest.fail if os.environ.get("WAYPOST_REQUIRE_FRAMEWORKS") else pytest.skip
        give_up(f"{', '.join(missing)} not installed: run `make frameworks`")


def _as_rank(rank, module, name, world_size, args, options):
    """What a launcher such as torchrun would have told the process."""
    if world_size > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), OMP_NUM_THREADS="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    return getattr(importlib.import_module(module), name)(*args, **options)


def _serve(module, pipe, first_path):
    sys.path[:0] = first_path
    if set(first_path) - {str(READERS)}:
        sys.modules["kernels"] = None  # That optional package is too new for what is there.
    importlib.import_module(module)
    ranks.CONTEXT = multiprocessing.get_context("fork")
    while True:
        try:
            environment, may_die, name, world_size, args, options = cloudpickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        os.environ.clear()
        os.environ.update(environment, HF_HUB_OFFLINE="1")
        try:
            job = module, name, world_size, args, options
            reply = True, ranks.run_ranks(world_size, _as_rank, *job, group=world_size > 1, may_die=may_die)
        except AssertionError:
            reply = False, traceback.format_exc()
        pipe.send_bytes(cloudpickle.dumps(reply))


def jobs_from(module, *first_path):
    """The body of a fixture that runs the functions of `module` as jobs."""
    ours, theirs = ranks.CONTEXT.Pipe()
    server = ranks.CONTEXT.Process(target=_serve, args=(module, theirs, first_path))
    server.start()
    theirs.close()

    def job(name, *args, world_size=1, may_die=False, **options):
        """What the function `name` of the module returns on the first rank."""
        ours.send_bytes(cloudpickle.dumps((dict(os.environ), may_die, name, world_size, args, options)))
        returned, results = cloudpickle.loads(ours.recv_bytes())
        assert returned, results
        return results[0]

    yield job
    ours.close()
    server.kill()
    server.join()


def dying(run, step, *, at="checkpoint.json", others=()):
    """A location for `run` that kills the process which is about to write the file `at` of `step`, after `others`."""

    def script(operation, key):
        if operation in ("write", "create") and key.startswith(f"step_{step:08}") and at in key:
            for process in (*others, os.getpid()):
                os.kill(process, signal.SIGKILL)

    return scripted(run, script)


def assert_killed_saving(result, run, step):
    assert isinstance(result, ranks.Died) and result.code == -signal.SIGKILL, result
    (folder,) = run.glob(f"step_{step:08}-*")
    assert (folder / "intent.json").exists() and not (folder / "checkpoint.json").exists()


def assert_journal_tells(run, heard, cause, last_step, metric):
    """Of a job that failed after step 7, and went on from step 4."""
    assert heard[0] == ("Resumed", 4) and {("Failed", 4), ("SaveDone", 12)} <= set(heard), heard
    status = waypost.tools.status(run)
    assert (status.state, status.step, status.restarts) == ("finished", last_step, 1)
    assert [(each.cause, each.step, each.steps_redone) for each in status.failures] == [(cause, 7, 3)]
    assert journal.read(open_store(run)).journal.metrics[metric].points


def damage(run, step):
    """Flip a bit in the middle of the largest shard of `step`."""
    (checkpoint,) = [each for each in waypost.checkpoints(run) if each.step == step]
    shard = max(Path(checkpoint.url).glob("*.safetensors"), key=lambda path: path.stat().st_size)
    header = 8 + int.from_bytes(shard.read_bytes()[:8], "little")
    flip(shard, (header + shard.stat().st_size) // 2)


def steps(run, **options):
    return [each.step for each in waypost.checkpoints(run, **options)]


def run_example(name, *args):
    """The script's variables, once it has run as a program."""
    sys.argv = [name, *map(str, args)]
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def with_power_sgd(job, *args, **options):
    """`job`, with the hook on every DDP that it builds. Lightning itself registers hooks only on a GPU."""
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
    from torch.nn.parallel import DistributedDataParallel

    construct, state = DistributedDataParallel.__init__, PowerSGDState(None, 1, 2, 0.5)

    def hooked(self, *given, **named):
        construct(self, *given, **named | {"find_unused_parameters": False})
        self.register_comm_hook(state, powerSGD_hook)

    with mock.patch.object(DistributedDataParallel, "__init__", hooked):
        result = job(*args, **options)
    return result | {"hook_steps": state.iter} if isinstance(result, dict) else result


def reads_of_a_restart(run, train):
    """How many files `train(location)` reads until its first claim, which is its resume, and how many from then on."""
    reads = [0]

    def script(operation, key):
        if operation == "create" and key.startswith("attempts/"):
            reads.append(0)
        reads[-1] += operation in ("read", "open")

    train(scripted(run, script))
    return reads
