"""Running a function on several real processes, joined by gloo on loopback.

They are forked from a server that has imported torch and done nothing else, which keeps them quick and clean.
"""

import faulthandler
import multiprocessing
import os
import socket
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import cloudpickle

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["pytest", "torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"]
)


class Died:
    """In place of the result of a rank that did not return."""

    def __init__(self, code, stacks=""):
        self.code, self.stacks = code, stacks

    def __repr__(self):
        return f"Died({self.code})\n{self.stacks}".rstrip()


def _rank_main(payload, rank, world_size, port, listener, environment, stacks, pipe):
    import torch
    import torch.distributed as dist
    from gloo_race import avoid_gloo_race

    # To a file, since the fork server's stderr is not the running test's.
    faulthandler.enable(os.open(stacks, os.O_WRONLY | os.O_APPEND))
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(world_size))
    torch.set_num_threads(1)
    try:
        avoid_gloo_race()
        if port is not None:
            fd = listener.detach() if rank == 0 else None
            store = dist.TCPStore("127.0.0.1", port, world_size, rank == 0, timedelta(seconds=60), master_listen_fd=fd)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
        function, args = cloudpickle.loads(payload)
        pipe.send_bytes(cloudpickle.dumps((True, function(rank, *args))))
    except BaseException:
        pipe.send_bytes(cloudpickle.dumps((False, traceback.format_exc())))
    sys.stderr.flush()
    pipe.poll(120)  # A rank that left early would take its gloo connections away from the others.


def _send_tests_by_value():
    tests = Path(__file__).parent
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
        if isinstance(file, str) and Path(file).name.startswith("test_") and tests in Path(file).parents:
            cloudpickle.register_pickle_by_value(module)


def _crashes(stacks):
    """Of every rank: the first to be heard from may only have lost its connection to the one that crashed."""
    texts = [Path(file.name).read_text(errors="replace") for file in stacks]
    return "".join(f"rank {rank} crashed: {text}\n" for rank, text in enumerate(texts) if text)


def run_ranks(world_size, function, *args, may_die=False, group=True, timeout_s=120):
    """`function(rank, *args)` on each rank, and the list of what they return."""
    _send_tests_by_value()
    payload = cloudpickle.dumps((function, args))
    listener = socket.create_server(("127.0.0.1", 0))  # Rank 0 gets it open, so that nobody else can take the port.
    port = listener.getsockname()[1] if group else None
    processes, pipes = [], {}
    stacks = [tempfile.NamedTemporaryFile(prefix="stacks-") for _ in range(world_size)]  # noqa: SIM115
    try:
        for rank in range(world_size):
            ours, theirs = CONTEXT.Pipe()
            arguments = (payload, rank, world_size, port, listener if rank == 0 else None, dict(os.environ))
            processes.append(CONTEXT.Process(target=_rank_main, args=(*arguments, stacks[rank].name, theirs)))
            processes[-1].start()
            theirs.close()
            listener.close()
            pipes[ours] = rank
        results, waiting, deadline = [None] * world_size, dict(pipes), time.monotonic() + timeout_s
        while waiting:
            ready = wait(list(waiting), max(0, deadline - time.monotonic()))
            assert ready, f"ranks {sorted(waiting.values())} hang\n{_crashes(stacks)}"
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    returned, results[rank] = cloudpickle.loads(pipe.recv_bytes())
                except EOFError:
                    processes[rank].join()
                    results[rank] = Died(processes[rank].exitcode, _crashes(stacks))
                    assert may_die, f"rank {rank} failed:\n{results[rank]}"
                else:
                    assert returned, f"rank {rank} failed:\n{results[rank]}\n{_crashes(stacks)}"
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()
        for each in (*pipes, *stacks):
            each.close()


def run_alone(function, *args, **options):
    """`function(0, *args)` in a process without a process group."""
    return run_ranks(1, function, *args, group=False, **options)[0]
