"""A supervisor's handle on its trainer."""

from __future__ import annotations

import os
import signal
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from waypost.launch import script
from waypost.launch.node import Kind
from waypost.launch.processes import kill_group
from waypost.launch.sidecar import Sidecar
from waypost.recovery.status import Phase, TrainerStatus

# The first step after a resume may compile the model and fill caches.
FIRST_STEP_ALLOWANCE = 10
_STALL_FACTOR, _SHORTEST_STALL_S = 10, 30.0
_WAIT_FACTOR, _SHORTEST_WAIT_S = 3, 2.0


class TrainerProcess:
    def __init__(self, pid: int, status: TrainerStatus) -> None:
        self.pid, self._status = pid, status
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
    """Starts trainers: as forks of this process or, if `cold`, as new interpreters."""

    def __init__(
        self, kind: Kind, command: Sequence[str], sidecar: Sidecar, status: TrainerStatus, *, cold: bool
    ) -> None:
        self._kind, self._command, self._sidecar, self._status, self._cold = kind, command, sidecar, status, cold

    def start(self, environment: Mapping[str, str], handlers: Mapping[int, Any]) -> TrainerProcess:
        """In the trainer, which gets back the signal `handlers`, this ends in `SystemExit`."""
        self._status.wipe()
        # Held back, so that none meant for the trainer runs one of the supervisor's handlers there.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, handlers)
        pid = os.fork()
        if pid == 0:
            self._become_trainer(environment, handlers, mask)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return TrainerProcess(pid, self._status)

    def _become_trainer(self, environment: Mapping[str, str], handlers: Mapping[int, Any], mask: set[int]) -> NoReturn:
        try:
            os.setpgid(0, 0)
            self._sidecar.guard_me()
            os.environ.update(environment)
            for number, handler in handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            if self._cold:
                self._exec()
        except KeyboardInterrupt:
            os._exit(128 + signal.SIGINT)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        script.run(self._kind, self._command)

    def _exec(self) -> NoReturn:
        python = [] if self._kind == "program" else [sys.executable, "-u", "-m", script.__name__, self._kind]
        command = [*python, *self._command]
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which a program would inherit.
        os.execvp(command[0], command)
