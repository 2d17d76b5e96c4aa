"""`waypost run` on one node: torchrun's agent, with supervisors as its workers."""

from __future__ import annotations

import argparse
import copy
import gc
import os
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure
from torch.distributed.elastic.utils.api import macros

from waypost.adoption import launching
from waypost.errors import CheckpointError
from waypost.host import oom_kills
from waypost.launch import checkup, journals
from waypost.launch.agent import (
    AgentEnd,
    await_rendezvous,
    can_be_joined,
    endpoint_of,
    hasten_regrouping,
    kind_of_target,
    new_parser,
    run_agent,
    scale_wait_for_replaced_workers,
    set_shutdown_timeout,
)
from waypost.launch.courier import Courier
from waypost.launch.node import LaunchSettings, Node, say
from waypost.launch.node_agent import NodeAgent
from waypost.launch.processes import STOP_SIGNALS, USER_SIGNALS, Reaper, exit_on_signals, handled, signal_name
from waypost.launch.reports import DRAINED, PREEMPTED, History
from waypost.parallel import Latch, Task
from waypost.recovery import environment
from waypost.recovery.identities import check_still_theirs
from waypost.recovery.tier.disk import Disk
from waypost.recovery.tier.handing_in import hand_in
from waypost.storage.locations import open_store

_DEFAULT_MAX_RESTARTS = 10
_COPY_S = 1800
_REUNION_S, _HEAD_START_S = 900, 3
_WAIT_SCALE = "_WAYPOST_WAIT_SCALE"


def _parser() -> argparse.ArgumentParser:
    parser = new_parser(
        "run",
        "Launch a training script through torchrun, and replace its processes when one fails, with their imports "
        "done: a small Transformers job trains again in 0.3 s instead of 6 s. Nodes beyond --nnodes wait as spares. "
        f"It takes torchrun's options; --max-restarts defaults to {_DEFAULT_MAX_RESTARTS} for a script that uses "
        "Waypost.",
    )
    if "PET_MAX_RESTARTS" not in os.environ:
        parser.set_defaults(max_restarts=None)
    ours = parser.add_argument_group("Waypost's options")
    ours.add_argument(
        "--hang-timeout",
        metavar="DURATION",
        help="Dump the stacks and restart when no step is made for this long, as in 300 or 5m. Off by default.",
    )
    ours.add_argument(
        "--preload",
        metavar="MODULE",
        action="append",
        default=[],
        help="Import this module before the script starts, and never again. Installed modules do not need that. "
        "Repeat it, or separate names with commas.",
    )
    ours.add_argument(
        "--node-check",
        metavar="COMMAND",
        help=f"Run this on each node before it joins. If it fails, the node stays out, and exits with {DRAINED}.",
    )
    ours.add_argument(
        "--adopt",
        action="store_true",
        help="Have the script's Transformers or Lightning trainer save with Waypost too, with no line edited.",
    )
    for flag, name, variable in (
        ("--location", "RUN", launching.LOCATION),
        ("--every", "INTERVAL", launching.EVERY),
        ("--keep-last", "N", launching.KEEP_LAST),
    ):
        ours.add_argument(flag, metavar=name, help=f"With --adopt. {launching.HELP[variable]}")
    return parser


def _adopt(options: argparse.Namespace) -> None:
    given = {name: getattr(options, name) for name in ("location", "every", "keep_last")}
    if options.adopt:
        launching.turn_on(**given)
    elif named := [name for name, value in given.items() if value is not None]:
        raise ValueError(f"--{named[0].replace('_', '-')} needs --adopt. Otherwise the script says how it saves.")


def _settings(options: argparse.Namespace) -> LaunchSettings:
    kind = kind_of_target(options)
    is_asked_to_restart = options.max_restarts is not None
    options.max_restarts = options.max_restarts if is_asked_to_restart else _DEFAULT_MAX_RESTARTS
    if options.max_restarts < 0:
        raise ValueError(f"--max-restarts={options.max_restarts} must be 0 or more.")
    nodes = options.nnodes.split(":")
    if len(nodes) > 2 or not all(map(str.isdecimal, nodes)) or not 0 < int(nodes[0]) <= int(nodes[-1]):
        raise ValueError(f"--nnodes={options.nnodes} must be a number of nodes, or a range such as 2:4.")
    named = (name.strip() for name in getattr(options, "signals_to_handle", "").split(","))
    timeout = options.hang_timeout
    return LaunchSettings(
        kind=kind,
        preload=[name.strip() for names in options.preload for name in names.split(",") if name.strip()],
        hang_timeout_s=None if timeout is None else environment.parse_seconds(timeout, name="--hang-timeout"),
        max_restarts=options.max_restarts,
        restarts_any_script=is_asked_to_restart,
        oom_kills=oom_kills(),
        min_nodes=int(nodes[0]),
        shutdown_timeout_s=_shutdown_timeout_s(options),
        wait_scale=float(os.environ.get(_WAIT_SCALE, 1)),
        stop_signals=sorted({*STOP_SIGNALS, *(signal.Signals[n] for n in named if n in signal.Signals.__members__)}),
    )


def _shutdown_timeout_s(options: argparse.Namespace) -> int:
    if (given := options.shutdown_timeout) is not None and given < 0:
        raise ValueError(f"--shutdown-timeout={given} must be 0 or more.")
    return environment.whole_number(("TORCH_ELASTIC_SHUTDOWN_TIMEOUT",), 30) if given is None else int(given)


def _turn_on_local_tier() -> Path | None:
    """Sets what the user has not. Returns the tier's folder if it is the default one."""
    if environment.local_settings(as_launched=True) is None:
        return None
    if not environment.lookup(environment.SWITCH):
        os.environ[environment.SWITCH[0]] = "1"
    if environment.lookup(environment.PATH):
        return None
    default = environment.default_tier_path()
    os.environ[environment.PATH[0]] = str(default)
    with suppress(OSError):
        default.mkdir(mode=0o700, exist_ok=True)
    if environment.is_own_folder(default):
        return default
    say(f"{default} is not a folder of yours, so there is no local tier. Name another in {environment.PATH[0]}.")
    os.environ[environment.SWITCH[0]] = "0"
    return None


def launch(arguments: Sequence[str], doctor: checkup.Doctor | None = None) -> int:
    """Run this node's part of the job, and return its exit code. It takes over the process's signals."""
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        settings = _settings(options)
        _adopt(options)
        check = [] if options.node_check is None else checkup.command_of(options.node_check)
        endpoint = endpoint_of(options) if can_be_joined(options) else None
        default_tier = _turn_on_local_tier()
    except (ValueError, OSError) as error:
        parser.error(str(error))
    ranks = int(options.nproc_per_node) if options.nproc_per_node.isdecimal() else None
    with exit_on_signals():
        unfit = checkup.why_unfit(doctor if endpoint else None, ranks, check)
    with tempfile.TemporaryDirectory(prefix="waypost-run-", ignore_cleanup_errors=True) as folder:
        node, settings.scratch = Node.create(), folder
        if unfit:
            node.leave_with(DRAINED, f"this node has failed its check, and stays out of the job: {unfit}")
        tier = environment.local_settings()
        courier = endpoint and Courier(node, tier and tier[0], endpoint[0])
        agent = NodeAgent(node, courier, endpoint[1] if endpoint else 0)
        _aim_at_supervisors(options, node, folder)
        scale_wait_for_replaced_workers(settings.wait_scale)
        hasten_regrouping(options, lambda: node.status(0).get("history", History) is not None)
        with _signals_recorded(node, settings):
            marking = Task("waypost-journal", partial(journals.mark_restarts, node, end := Latch()), daemon=True)
            with _nothing_left():
                marking.start()
                code, why, _ = _run_agents(options, node, settings, agent)
                end.set()
            if courier:
                courier.close()
            if agent.is_spare and code == 128 + signal.SIGTERM:  # As the nodes that train, for the scheduler's sake.
                code, why = PREEMPTED, f"this spare was preempted, and ends with code {PREEMPTED}."
            agreed = node.ending()
            # What a node without a seat holds, the job has gone on from.
            is_out = agent.is_spare or (node.is_leaving() and agreed is not None and agreed[0] == DRAINED)
            has_spoken = is_out or _hand_in(node)
            journals.complete(node, marking)
    if default_tier:
        with suppress(OSError):
            default_tier.rmdir()
    code, why = agreed or (code, why)
    if why and (has_spoken or agreed is None):  # The cause is the last line.
        say(why)
    return code


def _hand_in(node: Node) -> bool:
    """Copy what only this node's tier has to the locations, and return whether anything was said of that."""
    has_spoken = False
    for run, progress in node.runs().items():
        if progress.needs_script:
            continue
        if progress.is_ahead:
            has_spoken = True
            say(f"copying the newest local checkpoint to {run}. Another signal ends that.")
        try:
            with handled(_stop, ignored_too=True):
                check_still_theirs(node.statuses(), store := open_store(run))
                handed = hand_in(Disk(progress.tier, run), store)
        except (CheckpointError, OSError, SignalException) as error:
            why = "it was interrupted." if isinstance(error, SignalException) else error
            say(f"the newest local checkpoint may not have reached {run}, and stays on this node: {why}")
            if isinstance(error, SignalException):
                return True
            has_spoken = True
            continue
        if handed and handed.is_whole:
            say(f"{run} is up to date with the local tier, at step {handed.step}.")
        elif handed:
            say(f"{run} has this node's part of step {handed.step}, which counts once the other nodes add theirs.")
    return has_spoken


def _run_agents(options: argparse.Namespace, node: Node, settings: LaunchSettings, agent: NodeAgent) -> AgentEnd:
    """torchrun ends when it loses its rendezvous. A node that has trained holds checkpoints, so it starts it again."""
    generation, deadline, losses = None, 0.0, 0
    while True:
        end = run_agent(copy.deepcopy(options), _explain_supervisor)
        history = node.status(0).get("history", History) or (History() if agent.is_spare else None)
        if not end.has_lost_the_others or history is None or node.ending():
            return end
        if history.generation != generation:
            generation, deadline, losses = history.generation, time.monotonic() + _REUNION_S, losses + 1
            if losses <= settings.max_restarts:
                say(f"this node has lost the others. Waiting for them, or new ones, for {_REUNION_S // 60} minutes.")
        gc.collect()  # The old rendezvous, if this node hosted it, must give up its port and its state.
        try:
            if losses > settings.max_restarts or not await_rendezvous(options, deadline):
                return end
            time.sleep(_HEAD_START_S * agent.is_spare)  # A new rendezvous does not know who had the seats.
        except SignalException as stop:
            return AgentEnd.by_signal(stop.sigval)


def _aim_at_supervisors(options: argparse.Namespace, node: Node, folder: str) -> None:
    command = [options.training_script, *options.training_script_args]
    options.training_script = "waypost.launch.worker"
    options.training_script_args = [node.address, macros.local_rank, *command]
    options.module, options.no_python, options.run_path = True, False, False
    options.max_restarts += 1  # The supervisors keep count, and need one more turn to copy the local tier.
    # They also time the trainers' shutdown, and copy the local tier after it.
    set_shutdown_timeout(options, _shutdown_timeout_s(options) + _COPY_S)
    if not options.log_dir and options.redirects == options.tee == "0":
        options.log_dir = os.path.join(folder, "torchrun")  # It holds no log, and torchrun would leave it behind.
    # With a shared store, a node that joins later waits for an address that torchrun announces only once.
    os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")


def _explain_supervisor(rank: int, failure: ProcessFailure) -> str:
    return f"the supervisor of rank {rank} ended with code {failure.exitcode}, and no restart is left."


def _stop(number: int, _: object) -> None:
    raise SignalException(f"Got {signal_name(number)}", signal.Signals(number))


@contextmanager
def _signals_recorded(node: Node, settings: LaunchSettings) -> Iterator[None]:
    # Python writes there before it runs any handler, even one that torchrun has put in place of these.
    signal.set_wakeup_fd(record := node.set_up(settings))
    for number in {*USER_SIGNALS, *settings.stop_signals}:
        signal.signal(number, _stop if number in settings.stop_signals else lambda *_: None)
    try:
        yield
    finally:
        signal.set_wakeup_fd(-1)
        os.close(record)


@contextmanager
def _nothing_left() -> Iterator[None]:
    orphans = Reaper()
    try:
        yield
    finally:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        orphans.end_all()
