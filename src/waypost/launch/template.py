"""A supervisor's template: a fork that makes the first trainer's imports beside training, and forks later trainers.

An import cannot be undone, and may take long or make forking unsafe. So the supervisor makes none of them itself.
"""

from __future__ import annotations

import gc
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from waypost.device import drivers_barred, drivers_left_alone
from waypost.host import available_bytes, ranks_on_node
from waypost.launch import compiler
from waypost.launch.import_plan import ImportPlan, set_environment
from waypost.launch.preload import Footprint
from waypost.launch.processes import STOP_SIGNALS, USER_SIGNALS, end_with_parent
from waypost.launch.rehearsal import Rehearsal, held_output

_LEAST_FREE_BYTES = 1 << 30
_PATIENCE_FACTOR, _PATIENCE_S, _FORK_S = 3, 5.0, 3.0
_OOM_SCORE = Path("/proc/self/oom_score_adj")


class Template:
    """The supervisor's end. It starts again with a shorter plan whenever a step of the plan turns out badly."""

    def __init__(
        self, command: Sequence[str], detach: Callable[[], None], train: Callable[[Rehearsal], NoReturn]
    ) -> None:
        """A new template calls `detach`, and each trainer that it forks calls `train`."""
        self._command, self._detach, self._train = command, detach, train
        self.plan: ImportPlan | None = None
        self.pid: int | None = None
        self._line: socket.socket | None = None
        self._is_ready, self._patient_until = False, 0.0
        self._environment: dict[str, str] = {}

    def prepare(self, plan: ImportPlan) -> None:
        """It does not wait. In a trainer, this ends in `SystemExit`."""
        self.dismiss()
        self.plan, self._environment = plan, dict(os.environ)
        if not plan.is_worth_a_process or available_bytes() < _LEAST_FREE_BYTES * ranks_on_node():
            return
        self._patient_until = time.monotonic() + _PATIENCE_S + _PATIENCE_FACTOR * plan.seconds
        ours, theirs = socket.socketpair()
        # Held back for good in the template, since a scheduler signals all of a job's processes.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*STOP_SIGNALS, *USER_SIGNALS))
        try:
            pid = os.fork()
        except OSError:
            pid = None
        if pid == 0:
            ours.close()
            rehearsal = _live(theirs, plan, self._command, self._detach)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            self._train(rehearsal)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
        self.pid, self._line = pid, ours

    def poll(self) -> None:
        if self.plan and self._line and select.select([self._line], [], [], 0)[0]:
            count = _receive(self._line)
            if count is None:
                self.dismiss()
            elif count < 0:
                self._is_ready = True
            else:
                self.prepare(self.plan.up_to(count))

    @property
    def is_worth_waiting_for(self) -> bool:
        """What it has left to import, a trainer would have to import too."""
        return self._line is not None and not self._is_ready and time.monotonic() < self._patient_until

    @property
    def is_outdated(self) -> bool:
        """Whether a file that led to the imports has been edited, or a variable that they read has changed."""
        read = {name for step in self.plan.steps for name in step.reads} if self.plan else ()
        has_moved = any(os.environ.get(name) != self._environment.get(name) for name in read)
        return self.plan is not None and (has_moved or not self.plan.is_of_todays_files())

    def fork(self, environment: Mapping[str, str]) -> int | None:
        """The process id of a new trainer, which is this process's child. None if the template cannot make one."""
        if not (self._is_ready and self._line):
            return None
        pid, request = None, msgspec.msgpack.encode(dict(environment))
        with suppress(OSError):
            self._line.settimeout(_FORK_S)
            socket.send_fds(self._line, [len(request).to_bytes(8)], [1, 2])
            self._line.sendall(request)
            pid = _receive(self._line)
        if pid is None:
            self.dismiss()
        return pid

    def dismiss(self) -> None:
        if self.pid:
            with suppress(OSError):
                if os.waitpid(self.pid, os.WNOHANG)[0] == 0:  # Otherwise its id may be a stranger's by now.
                    os.kill(self.pid, signal.SIGKILL)
                    os.waitpid(self.pid, 0)
        self.let_go()

    def let_go(self) -> None:
        if self._line:
            self._line.close()
        self.pid, self._line, self._is_ready = None, None, False


def _send(line: socket.socket, number: int) -> None:
    line.sendall(number.to_bytes(8, signed=True))


def _receive(line: socket.socket) -> int | None:
    with suppress(OSError):
        if len(data := line.recv(8, socket.MSG_WAITALL)) == 8:
            return int.from_bytes(data, signed=True)
    return None


def _live(line: socket.socket, plan: ImportPlan, command: Sequence[str], detach: Callable[[], None]) -> Rehearsal:
    """It returns only in a trainer."""
    try:
        supervisor, score = os.getppid(), _set_oom_score("1000")
        os.setpgid(0, 0)  # torchrun signals the supervisor's whole group.
        end_with_parent(signal.SIGKILL)
        detach()
        sys.argv = list(command)
        with _in_the_background():
            rehearsal = _rehearse(line, plan)
        gc.freeze()
        _send(line, -1)
        while not _fork_on_request(line, supervisor):
            pass
        line.close()
        _set_oom_score(score)
        return rehearsal
    except (EOFError, ConnectionError):
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _rehearse(line: socket.socket, plan: ImportPlan) -> Rehearsal:
    """If a step turns out badly, this tells the supervisor how many were good, and exits."""
    rehearsal, footprint = Rehearsal(), Footprint()

    def give_up() -> NoReturn:
        _send(line, count)
        os._exit(0)

    count = 0
    with drivers_barred(give_up):
        try:
            for step in plan.steps:
                if not rehearsal.make(step) or footprint.has_grown():
                    give_up()
                count += 1
            if plan.warm_up:
                with drivers_left_alone(), held_output():
                    compiler.warm_up(plan.warm_up)
                if footprint.has_grown():
                    give_up()
        except BaseException:
            give_up()
    rehearsal.hide()
    return rehearsal


def _fork_on_request(line: socket.socket, supervisor: int) -> bool:
    """True in the trainer. Its parent exits at once, so that the supervisor adopts it."""
    size, streams, _, _ = socket.recv_fds(line, 8, 2)
    if not size:
        raise EOFError
    environment = msgspec.msgpack.decode(line.recv(int.from_bytes(size), socket.MSG_WAITALL), type=dict[str, str])
    if between := os.fork():
        for stream in streams:
            os.close(stream)
        os.waitpid(between, 0)
        return False
    between = os.getpid()
    if os.fork():
        os._exit(0)
    os.setpgid(0, 0)
    while os.getppid() == between:
        time.sleep(0.0002)
    if os.getppid() != supervisor:
        raise EOFError
    _send(line, os.getpid())
    for target, stream in enumerate(streams, 1):
        os.dup2(stream, target)
        os.close(stream)
    set_environment(environment)
    return True


@contextmanager
def _in_the_background() -> Iterator[None]:
    """It then does not preempt training. A lower priority could not be raised again for the trainers."""
    is_usual = os.sched_getscheduler(0) == os.SCHED_OTHER
    with suppress(OSError):
        if is_usual:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    yield
    with suppress(OSError):
        if is_usual:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _set_oom_score(score: str) -> str:
    """Returns the one before. With the highest, the kernel kills this process first when memory runs out."""
    before = "0"
    with suppress(OSError):
        before = _OOM_SCORE.read_text()
        _OOM_SCORE.write_text(score)
    return before
