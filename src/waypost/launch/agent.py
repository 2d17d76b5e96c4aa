"""torchrun's agent, run inside our own process. `waypost run` and the drill start every job through here."""

from __future__ import annotations

import argparse
import logging
import math
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch.distributed import DistError
from torch.distributed import run as torchrun
from torch.distributed.argparse_util import env
from torch.distributed.elastic.multiprocessing.api import PContext, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import RendezvousTimeout
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from waypost import plugins
from waypost.launch.connections import expect_answers
from waypost.launch.node import Kind
from waypost.launch.processes import STOP_SIGNALS, end_with_parent, signal_name, uninterrupted
from waypost.parallel import Task

_C10D_PORT, _STATIC_PORT = 29400, 29500
_SMALL_JOB_NODES = 64
_LAST_CALL = timedelta(seconds=2)
BAD_OPTIONS = 2
"""A job's exit code if torchrun did not start it."""


def new_parser(command: str, description: str) -> argparse.ArgumentParser:
    """torchrun's own, for `waypost COMMAND`."""
    parser: argparse.ArgumentParser = torchrun.get_args_parser()
    parser.prog, parser.usage, parser.description = f"waypost {command}", "%(prog)s [options] train.py ...", description
    if not _has_shutdown_timeout():
        parser.add_argument(
            "--shutdown-timeout",
            "--shutdown_timeout",
            action=env,
            type=int,
            help="Seconds that the workers have to end after a signal, before they are killed. "
            "The default is TORCH_ELASTIC_SHUTDOWN_TIMEOUT, or 30.",
        )
    return parser


def _has_shutdown_timeout() -> bool:
    """torchrun has had the option since torch 2.12."""
    return hasattr(torchrun.get_args_parser().parse_args(["train.py"]), "shutdown_timeout")


def set_shutdown_timeout(options: argparse.Namespace, timeout_s: int) -> None:
    """How long an agent that is ending waits for its workers. A torchrun without the option would wait for 30 s."""
    options.shutdown_timeout = timeout_s
    if _has_shutdown_timeout():
        return
    close = PContext.close

    def close_patiently(self: PContext, death_sig: signal.Signals | None = None, timeout: int = 30) -> None:
        # An agent ends by an exception, also on a signal. Without one, it is only replacing its workers.
        close(self, death_sig, timeout if sys.exception() is None else timeout_s)

    PContext.close = close_patiently  # type: ignore[method-assign]


def scale_wait_for_replaced_workers(wait_scale: float) -> None:
    """torchrun gives the workers that it replaces 30 s to end, and has no option for that."""
    if wait_scale == 1:
        return
    close = PContext.close

    def close_sooner(self: PContext, death_sig: signal.Signals | None = None, timeout: int = 30) -> None:
        close(self, death_sig, math.ceil(timeout * wait_scale) if sys.exception() is None else timeout)

    PContext.close = close_sooner  # type: ignore[method-assign]


def kind_of_target(options: argparse.Namespace) -> Kind:
    """What the job is to run. Raises `ValueError` if that is not there."""
    target = options.training_script
    if options.module and options.no_python:
        raise ValueError("-m and --no-python do not go together.")
    kind: Kind = "script"
    if not options.run_path:
        kind = "module" if options.module else "program" if options.no_python else "script"
    if kind == "script" and not os.path.isfile(target):
        raise ValueError(f"There is no script {target}. Put options before it, and name a module with -m.")
    if kind == "program" and not shutil.which(target):
        raise ValueError(f"There is no program {target}. Check its path, and that it may be executed.")
    return kind


class AgentEnd(NamedTuple):
    exit_code: int
    why: str = ""
    has_lost_the_others: bool = False

    @classmethod
    def by_signal(cls, number: int) -> AgentEnd:
        return cls(128 + number, f"this node was stopped by {signal_name(number)}.")


def run_agent(options: argparse.Namespace, explain: Callable[[int, ProcessFailure], str]) -> AgentEnd:
    """`explain` says why the first worker to fail did, given its rank."""
    if "LOGLEVEL" not in os.environ:  # Their reports of a failure would bury its cause.
        logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
        logging.getLogger("torch.distributed.elastic.agent.server.api").setLevel(logging.ERROR)
    try:
        torchrun.run(options)
    except SignalException as stop:
        return AgentEnd.by_signal(stop.sigval)
    except ChildFailedError as failed:
        return AgentEnd(1, explain(*failed.get_first_failure()))
    except (RendezvousError, DistError) as error:
        return AgentEnd(1, f"the nodes could not meet, or lost each other: {type(error).__name__}: {error}", True)
    except ValueError as error:
        return AgentEnd(BAD_OPTIONS, f"torchrun refused its options: {error}")
    return AgentEnd(0)


def can_be_joined(options: argparse.Namespace) -> bool:
    """Whether the job has, or may come to have, another node."""
    is_lone = options.nnodes.rpartition(":")[2] == "1"
    has_a_door = options.rdzv_backend != "static" and options.rdzv_endpoint and not options.rdzv_endpoint.endswith(":0")
    return not options.standalone and bool(has_a_door or not is_lone)


def endpoint_of(options: argparse.Namespace) -> tuple[str, int]:
    """Raises `ValueError` if it is malformed."""
    given = argparse.Namespace(**vars(options) | {"master_port": options.master_port or _STATIC_PORT})
    return parse_rendezvous_endpoint(torchrun.get_rdzv_endpoint(given), default_port=_C10D_PORT)


def hasten_regrouping(options: argparse.Namespace, has_trained: Callable[[], bool]) -> None:
    """torchrun's defaults take 15 s to drop a lost node, and 30 s more to go on without it. The user's own stand."""
    given = {each.partition("=")[0].strip() for each in re.split("[,;]", options.rdzv_conf)}
    most = int(options.nnodes.rpartition(":")[2])
    if most == 1 or options.standalone:
        return
    # Each node's sign of life rewrites the whole rendezvous, so a large job cannot afford one a second.
    if most <= _SMALL_JOB_NODES and not given & {"keep_alive_interval", "keep_alive_max_attempt"}:
        options.rdzv_conf = ",".join(
            filter(None, [options.rdzv_conf, "keep_alive_interval=1,keep_alive_max_attempt=5"])
        )
    if "last_call_timeout" not in given:  # At the start, nodes may be late. Later, all that are left are there.
        at_first = RendezvousTimeout().last_call
        last_call = property(lambda _: _LAST_CALL if has_trained() else at_first)
        RendezvousTimeout.last_call = last_call  # type: ignore[method-assign, assignment]

    def watch(port: int) -> None:
        while True:
            time.sleep(1)
            expect_answers(port)

    with suppress(ValueError):  # torchrun says what is wrong with it.
        Task("waypost-rendezvous", partial(watch, endpoint_of(options)[1]), daemon=True).start()


def await_rendezvous(options: argparse.Namespace, deadline: float) -> bool:
    """Whether its host answers in time, or is this node. torchrun would wait too, but heed no signal meanwhile."""
    host, port = endpoint_of(options)
    while time.monotonic() < deadline:
        time.sleep(0.5)
        if options.rdzv_backend not in ("static", "c10d") or (options.rdzv_backend, options.node_rank) == ("static", 0):
            return True
        with suppress(OSError), socket.create_connection((host, port), timeout=2):
            return True
        with suppress(OSError):
            family, kind, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
            with socket.socket(family, kind) as probe:
                probe.bind(address)  # Only one of this node's own addresses allows that.
            return True
    return False


def start_alone(line: Sequence[str], environment: Mapping[str, str], folder: Path | None, output: Path) -> int:
    """Start a job on this machine alone and with no restart, and return the process id of its agent.

    The options in `line` for the rendezvous, restarts and logs are overruled, and torchrun's files go beside `output`.
    The agent is a fork, which spares it an import of torch. It is to be ended with a `Reaper`.
    """
    sys.stdout.flush()
    with uninterrupted():
        if pid := os.fork():
            return pid
        code = 1
        try:
            _detach(environment, output)
            os.chdir(folder or ".")
            code, why, _ = run_agent(_options_alone(line, output.with_name("torchrun")), _explain_rank)
            print(why, end="\n" * bool(why))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)


def _detach(environment: Mapping[str, str], output: Path) -> None:
    os.setsid()  # Ctrl-C then reaches the job only through its parent.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    end_with_parent()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(1, 2)
    sys.stdout = sys.stderr = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    logging.getLogger("torch.distributed.run").setLevel(logging.CRITICAL)
    plugins.install()  # With --start-method=fork, the ranks do not import Waypost anew.


def _options_alone(line: Sequence[str], log_folder: Path) -> argparse.Namespace:
    options = new_parser("drill", "").parse_args(line)
    # With a real job's rendezvous or log folder, this one would join it or write among its files.
    vars(options).update(standalone=True, nnodes="1", node_rank=0, rdzv_conf="", local_addr="127.0.0.1", max_restarts=0)
    vars(options).update(log_dir=str(log_folder), logs_specs=None, redirects="0", tee="0", local_ranks_filter="")
    return options


def _explain_rank(rank: int, failure: ProcessFailure) -> str:
    # Under --run-path, the rank has left its traceback to torchrun.
    stack = failure.message["extraInfo"]["py_callstack"].rstrip() + "\n" if isinstance(failure.message, dict) else ""
    how = failure.signal_name() if failure.exitcode < 0 else f"code {failure.exitcode}"
    return f"{stack}Rank {rank} ended with {how}."


def loopback() -> dict[str, str]:
    """The variables that keep a job's ranks off the network."""
    return {"GLOO_SOCKET_IFNAME": next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")}
