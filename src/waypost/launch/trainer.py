"""A supervisor's handle on its trainer."""

from __future__ import annotations

import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from waypost.launch import script
from waypost.launch.compile_caches import CompileCaches
from waypost.launch.import_plan import ImportPlan, package_of
from waypost.launch.learning import Learner
from waypost.launch.node import LaunchSettings
from waypost.launch.processes import STOP_SIGNALS, USER_SIGNALS, kill_group
from waypost.launch.rehearsal import Handover, Rehearsal
from waypost.launch.sidecar import Sidecar
from waypost.launch.template import Template
from waypost.recovery.status import Phase, TrainerStatus

# The first step after a resume may compile the model and fill caches.
FIRST_STEP_ALLOWANCE = 10
_STALL_FACTOR, _SHORTEST_STALL_S = 10, 30.0
_WAIT_FACTOR, _SHORTEST_WAIT_S = 3, 2.0
_LOOK_EVERY_S = 0.1


class TrainerProcess:
    def __init__(self, pid: int, status: TrainerStatus, *, is_warm: bool) -> None:
        """One that `is_warm` is a fork of the template."""
        self.pid, self._status, self.is_warm = pid, status, is_warm
        self.exit_code: int | None = None
        """Negative for a signal."""
        self.is_stopped = False
        self._beats, self._quiet_s, self._looked = status.heartbeat().beats, 0.0, time.monotonic()
        self._longest_s, self._was_stepping = 0.0, False
        self.is_excused = False
        """Its standing still has been reported, and it has made no step since."""

    def stall_s(self, wait_scale: float) -> float:
        """Far longer than any step so far, the first one aside."""
        return max(wait_scale * _SHORTEST_STALL_S, _STALL_FACTOR * self._longest_s)

    @property
    def has_stood_still(self) -> bool:
        """For so long that the other ranks would have caught up with it, unless something holds one of them."""
        allowance = FIRST_STEP_ALLOWANCE if self._status.heartbeat().phase == Phase.FIRST_STEP else 1
        return self._quiet_s > allowance * max(_SHORTEST_WAIT_S, _WAIT_FACTOR * self._longest_s)

    def poll(self) -> None:
        """Reaps adopted processes too."""
        with suppress(ChildProcessError):
            while (waited := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status = waited
                if pid == self.pid:
                    self.is_stopped = os.WIFSTOPPED(status)
                    if not self.is_stopped and not os.WIFCONTINUED(status):
                        self.exit_code = os.waitstatus_to_exitcode(status)

    def is_hung(self, timeout_s: float) -> bool:
        """Call it often."""
        heartbeat, now = self._status.heartbeat(), time.monotonic()
        # A longer gap means that the supervisor did not run either, as when a scheduler suspends the job.
        elapsed, self._looked = min(now - self._looked, 1.0), now
        if heartbeat.beats != self._beats and self._was_stepping:
            self._longest_s = max(self._longest_s, self._quiet_s)
        self._was_stepping = heartbeat.phase == Phase.STEPPING
        if heartbeat.beats != self._beats or (heartbeat.phase == Phase.UNTIMED and not self.is_stopped):
            self._beats, self._quiet_s, self.is_excused = heartbeat.beats, 0.0, False
        else:
            self._quiet_s += elapsed
        is_first = heartbeat.phase == Phase.FIRST_STEP and not self.is_stopped
        return self._quiet_s > timeout_s * (FIRST_STEP_ALLOWANCE if is_first else 1)

    def send(self, number: int) -> None:
        """To the trainer alone: its loader workers would die of a signal that asks it for a save."""
        if self.exit_code is None:
            os.kill(self.pid, number)

    def kill(self) -> None:
        kill_group(self.pid)  # First, so that none of its processes lives to complain of another's death.
        self.send(signal.SIGKILL)
        kill_group(self.pid)  # A new trainer may have made its group in between.


class Starter:
    """Starts trainers: as forks of its template or of this process or, if `cold`, as new interpreters.

    In a trainer, each of its methods may end in `SystemExit`.
    """

    def __init__(self, settings: LaunchSettings, command: Sequence[str], status: TrainerStatus, *, cold: bool) -> None:
        self._kind, self._command, self._status, self._cold = settings.kind, command, status, cold
        self.sidecar: Sidecar | None = None
        caught = {*STOP_SIGNALS, *USER_SIGNALS, *settings.stop_signals, signal.SIGALRM}
        self._handlers: dict[int, Any] = {number: signal.getsignal(number) for number in caught}
        """The signal handlers that a trainer gets back."""
        self.template = Template(command, self._detach, self._train_after)
        self._next_look = 0.0

    def catch_signals(self, handler: Callable[[int, object], None]) -> None:
        """An alarm ends the process."""
        for number in self._handlers:
            signal.signal(number, signal.SIG_DFL if number == signal.SIGALRM else handler)

    def release_signals(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def tend(self) -> None:
        """Have the template prepared once a trainer has shown what to import. Call it often."""
        if time.monotonic() > self._next_look and not self._cold:
            self._next_look = time.monotonic() + _LOOK_EVERY_S
            if self.template.plan is None and (plan := self._status.get("imports", ImportPlan)):
                self.template.prepare(plan)
        self.template.poll()

    def review(self) -> None:
        """Between two trainers. If the template no longer fits the script, the next trainer learns anew."""
        self._next_look = 0.0
        self.tend()
        if self.template.is_outdated:
            self.forget()

    def forget(self) -> None:
        self.template.dismiss()
        self.template.plan = None
        self._status.delete("imports")

    def start(self, environment: Mapping[str, str], *, may_be_warm: bool) -> TrainerProcess:
        assert self.sidecar is not None
        self._status.wipe()
        if may_be_warm and (pid := self.template.fork({**os.environ, **environment})):
            self.sidecar.guard(pid)
            return TrainerProcess(pid, self._status, is_warm=True)
        # Held back, so that none meant for the trainer runs one of the supervisor's handlers there.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._handlers)
        pid = os.fork()
        if pid == 0:
            self._become_trainer(self.sidecar, environment, mask)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return TrainerProcess(pid, self._status, is_warm=False)

    def _detach(self) -> None:
        if self.sidecar:
            self.sidecar.let_go()
        self.release_signals()

    def _train_after(self, rehearsal: Rehearsal) -> NoReturn:
        self._run(lambda: Handover(self._status, rehearsal))

    def _become_trainer(self, sidecar: Sidecar, environment: Mapping[str, str], mask: set[int]) -> NoReturn:
        try:
            os.setpgid(0, 0)
            sidecar.guard(os.getpid())
            self._detach()
            self.template.let_go()
            os.environ.update(environment)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            if self._cold:
                self._exec()
        except KeyboardInterrupt:
            os._exit(128 + signal.SIGINT)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        own_package = package_of(self._command[0]) if self._kind == "module" else ""
        self._run(lambda: Learner(self._status, own_package, environment))

    def _run(self, follow: Callable[[], script.Imports]) -> NoReturn:
        if folder := self._status.get("compile_caches", str):
            CompileCaches(Path(folder))
        script.run(self._kind, self._command, follow)

    def _exec(self) -> NoReturn:
        python = [] if self._kind == "program" else [sys.executable, "-u", "-m", script.__name__, self._kind]
        command = [*python, *self._command]
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which a program would inherit.
        os.execvp(command[0], command)
