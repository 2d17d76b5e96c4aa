"""One turn of a supervisor: it starts one trainer after another, in step with the supervisors of the other ranks.

It starts no thread and touches no accelerator, because the trainers are forks of it.
"""

from __future__ import annotations

import math
import os
import shutil
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from waypost.host import oom_kills
from waypost.launch import restart_policy, script
from waypost.launch.blame import tell_of_stall
from waypost.launch.import_plan import ImportPlan
from waypost.launch.membership import BEAT_S, Membership, Regroup
from waypost.launch.node import Node, say
from waypost.launch.processes import STOP_SIGNALS, USER_SIGNALS, Reaper, signal_name
from waypost.launch.reports import DRAINED, HUNG, PREEMPTED, Directive, History, Loss, Report, TrainerFailure
from waypost.launch.sidecar import Sidecar
from waypost.launch.trainer import FIRST_STEP_ALLOWANCE, Starter, TrainerProcess
from waypost.recovery import environment
from waypost.recovery.status import Raised
from waypost.run.line import JOB_VARIABLE

_ECHO_GRACE_S = 2.0
_EXIT_GRACE_S = 2.0
_STOP_GRACE_S = 10.0
_DUMP_S = 2.0
_UNKILLABLE_S = 120.0
_RESCUE_S = 1800.0
_WEDGED_S = 120
_TIMED_OUT, _GIVEN_UP = "made no step within --hang-timeout", "made no step until another rank gave up waiting"


class Supervisor:
    def __init__(self, node: Node, local_rank: int, starter: Starter, start_failure: TrainerFailure | None) -> None:
        self._node, self._local_rank, self._starter, self._start_failure = node, local_rank, starter, start_failure
        self._settings, self._status = node.settings(), node.status(local_rank)
        self._rank, self._size = environment.place()
        self._launcher = os.getppid()
        self._poll_s = 0.008 + self._size * 2e-4
        self._trainer: TrainerProcess | None = None
        self._terminated_at: float | None = None
        self._stop_signal: int | None = None
        self._stopping_since: float | None = None
        self._forwarded: set[int] = set()
        self._has_told_of_no_steps = False
        self._signals_seen = self._status.get("signals_seen", int) or 0
        self._sidecar = Sidecar(self._note_own_death)
        if self._rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            self._sidecar.serve("supervisors", int(os.environ["MASTER_PORT"]))
        self._starter.sidecar = self._sidecar
        self._may_be_warm = True
        self._orphans = Reaper()

    def _note_own_death(self) -> None:
        """In the sidecar."""
        self._note_loss(Loss(self._rank, socket.gethostname(), "lost its supervisor", 0, time.time()))

    def _note_loss(self, loss: Loss | None) -> None:
        """For the supervisor that takes this one's place."""
        with suppress(OSError):
            if loss:
                self._status.put("loss", loss)

    def run(self) -> int | None:
        """The code to exit with, or None to stay for another turn. In a trainer, this ends in `SystemExit`."""
        try:
            self._membership = Membership(self._rank, self._size)
        except Regroup as regroup:
            return self._leave(regroup)
        self._starter.catch_signals(self._note_signal)
        try:
            code = self._supervise()
        except Regroup as regroup:
            self._membership.disband()
            return self._leave(regroup)
        self._sidecar.dismiss()
        return code

    def _supervise(self) -> int | None:
        history, loss = self._status.get("history", History), self._status.get("loss", Loss)
        arrival = self._report(failure=self._start_failure, history=history, loss=loss)
        order = self._confer(arrival, lambda reports: restart_policy.opening(reports, self._settings))
        while order.action in ("train", "rescue"):
            order = self._generation(order)
        if order.action == "regroup":
            return self._regroup(order)
        self._node.end_with(order.exit_code, order.message.partition("\n")[0])
        if order.message and self._local_rank == 0 and self._rank != 0:
            say(order.message.partition("\n")[0])  # Each node may have a log of its own.
        self._membership.part(timeout_s=10)
        if not order.is_clean and self._local_rank == 0 and not self._launcher_is_stopping():
            # torchrun would retry a failure, and after a success wait for nodes that a signal has taken away.
            with suppress(ProcessLookupError):
                os.kill(self._launcher, signal.SIGTERM)
        return 0

    def _regroup(self, order: Directive) -> int | None:
        """As all have agreed, so it uses up no restart."""
        ending = order.history.ending
        if ending and ending.unseated == environment.whole_number(("GROUP_RANK",), 0):
            self._node.leave_with(order.exit_code, ending.message)
        elif self._stop_signal:
            self._node.leave_with(order.exit_code if order.exit_code != DRAINED else 128 + self._stop_signal)
        self._node.put("regroups_by_plan", True)
        self._status.delete("loss")
        self._membership.part(timeout_s=2)
        return 1 if self._node.is_leaving() else None

    def _confer(self, report: Report, decide: Callable[[list[Report]], Directive]) -> Directive:
        membership, began = self._membership, time.monotonic()
        membership.post(report)
        while not (order := membership.take_order()):
            if self._rank == 0 and (reports := membership.reports()):
                decided = decide(reports)
                if decided.action in ("train", "rescue"):
                    # An empty store, or the new process groups would read the addresses of the dead ones.
                    decided.port = self._sidecar.serve("trainers")
                if decided.message:
                    say(decided.message)
                membership.publish(decided)
            else:
                self._tick(min(self._poll_s, self._poll_s / 20 + (time.monotonic() - began) / 50))
        self._status.put("history", order.history)
        self._status.put("reached", order.history.reached)
        self._status.put("incidents", order.history.incidents)
        return order

    def _generation(self, order: Directive) -> Directive:
        template = self._starter.template
        if order.history.is_short_of_memory:
            template.prepare(ImportPlan())
        self._starter.review()
        self._wait(lambda: self._stop_signal is not None, order.delay_s)
        self._wait(lambda: self._stop_signal is not None or not template.is_worth_waiting_for, math.inf)
        is_rescue = order.action == "rescue"
        if is_rescue:  # It is what a stop calls for, so only a further signal ends it.
            self._signals_seen, self._stopping_since = len(self._node.signals()), None
            self._status.put("runs", order.history.runs)
        if self._stop_signal and not is_rescue:
            self._membership.call_off()
            report = self._report(obeyed=True)
        else:
            signal.alarm(0)
            self._forwarded.clear()
            self._sidecar.revive()
            trainer = self._trainer = self._starter.start(self._environment(order), may_be_warm=self._may_be_warm)
            report = self._watch(trainer, self._deadline_s(order))
            if self._settings.hang_timeout_s:
                self._tell_if_unwatched()
            if not self._kill_trainer(self._tick):
                cause = "survives SIGKILL, as one stuck in a driver does"
                loss = Loss(self._rank, socket.gethostname(), cause, 0, time.time(), is_of_hardware=True)
                raise Regroup(f"rank {self._rank}'s trainer {cause}.", loss)
            report.step, report.reached = self._status.heartbeat().step, self._status.reached()  # They are final now.
            self._judge_template(trainer, report)

        def decide(reports: list[Report]) -> Directive:
            return restart_policy.repeating(order, reports) or restart_policy.following(
                reports, order.history, self._settings
            )

        return self._confer(report, decide)

    def _judge_template(self, trainer: TrainerProcess, report: Report) -> None:
        template, stale = self._starter.template, self._status.get("stale_import", int)
        if stale is not None and template.plan:
            report.is_stale, report.failure = True, None
            template.prepare(template.plan.up_to(stale))
        # In case the template was the cause, the job does not end without a try with plain imports.
        has_raised = report.failure is not None and report.failure.kind == "failed" and report.failure.exit_code == 1
        self._may_be_warm = not (trainer.is_warm and has_raised and not report.reached)

    def _environment(self, order: Directive) -> dict[str, str]:
        return {
            "MASTER_PORT": str(order.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_RESTART_COUNT": str(order.history.generation),
            "TORCHELASTIC_MAX_RESTARTS": str(self._settings.max_restarts),
            environment.STATUS: self._status.address,
            JOB_VARIABLE: order.history.job,
            **({environment.RESCUE: "1"} if order.action == "rescue" else {}),
            **({environment.FALL_BACK: "1"} if order.falls_back else {}),
            **({environment.SHORT_OF_MEMORY: "1"} if order.history.is_short_of_memory else {}),
        }

    def _deadline_s(self, order: Directive) -> float | None:
        if order.action != "rescue":
            return None
        return self._settings.hang_timeout_s * FIRST_STEP_ALLOWANCE if self._settings.hang_timeout_s else _RESCUE_S

    def _watch(self, trainer: TrainerProcess, deadline_s: float | None) -> Report:
        """Until the trainer has ended, or must."""
        timeout_s, began = self._settings.hang_timeout_s, time.monotonic()
        while True:
            self._tick(self._poll_s)
            if (raised := self._status.get("raised", Raised)) or trainer.exit_code is not None:
                self._status.delete("raised")
                return self._ended(trainer, raised)
            if deadline_s and time.monotonic() - began > deadline_s:
                return self._hung(trainer, f"did not finish within {deadline_s:g} s")
            if self._stopping_since and time.monotonic() - self._stopping_since > self._settings.shutdown_timeout_s:
                self._membership.call_off()
                return self._report(obeyed=True)
            if trainer.is_hung(timeout_s or trainer.stall_s(self._settings.wait_scale)):
                if timeout_s:
                    return self._hung(trainer, _TIMED_OUT)
                if not trainer.is_excused:
                    self._membership.report_stall()
            if timeout_s and time.monotonic() - began > timeout_s * FIRST_STEP_ALLOWANCE:
                self._tell_if_unwatched()
            if self._membership.is_stalled:
                self._describe_stall(trainer)
            if self._membership.is_called_off():
                if cause := self._membership.hang():
                    return self._hung(trainer, cause)
                # One that was told to stop may be waiting for its last save.
                if self._stop_signal and self._wait(lambda: trainer.exit_code is not None, _STOP_GRACE_S):
                    continue
                return self._report(obeyed=self._stop_signal is not None)

    def _tell_if_unwatched(self) -> None:
        if self._rank == 0 and not self._has_told_of_no_steps and not self._status.get("uses_waypost", bool):
            self._has_told_of_no_steps = True
            say(restart_policy.NOTHING_TO_WATCH)

    def _ended(self, trainer: TrainerProcess, raised: Raised | None) -> Report:
        code = 1 if raised else trainer.exit_code or 0
        if code in (0, PREEMPTED):
            return self._report(preempted=code != 0)
        number = -code if code < 0 else code - 128
        # A scheduler may signal the trainer a moment before the launcher.
        if number in (*STOP_SIGNALS, *USER_SIGNALS):
            self._wait(lambda: number in self._forwarded, BEAT_S)
        if number == signal.SIGINT or number in self._forwarded:
            self._stop_signal = self._stop_signal or number
            self._wait(self._membership.is_called_off, _ECHO_GRACE_S / 10)
            self._membership.call_off()
            return self._report(obeyed=True)
        failure = _failure(code, raised)
        is_echo = failure.kind == "echo"
        # NCCL's watchdog aborts a rank that waits, and leaves the one that it waits for alone.
        if (is_echo or number == signal.SIGABRT) and self._size > 1 and trainer.has_stood_still:
            failure.kind = "waited"
        if is_echo:
            # Its cause may be a moment from being reported, and must not be killed before that.
            self._wait(self._membership.is_called_off, _ECHO_GRACE_S)
        is_first_to_give_up = failure.kind == "waited" and not self._membership.is_called_off()
        failure.order = self._membership.call_off(hang=_GIVEN_UP if is_first_to_give_up else None)
        if not is_echo:
            self._wait(lambda: trainer.exit_code is not None, _EXIT_GRACE_S)  # For its logs to be flushed.
        return self._report(failure=failure, collectives=self._status.collectives(however_old=True))

    def _hung(self, trainer: TrainerProcess, cause: str) -> Report:
        order = self._membership.call_off(hang=cause)
        was_stopped, collectives = trainer.is_stopped, self._status.collectives()
        self._print_stacks(trainer, wake=True)
        if was_stopped:
            failure = TrainerFailure(kind="stopped", cause="was stopped by a signal", exit_code=HUNG)
        else:
            text = "it may be waiting for another rank; see the stacks" if self._size > 1 else "see its stacks"
            failure = TrainerFailure(kind="hung", cause=cause, text=text, exit_code=HUNG, order=order)
        return self._report(failure=failure, collectives=collectives, is_stopped=was_stopped)

    def _describe_stall(self, trainer: TrainerProcess) -> None:
        step, collectives = self._status.heartbeat().step, self._status.collectives()
        self._print_stacks(trainer, wake=False)
        trainer.is_excused = True
        report = self._report(step=step, collectives=collectives, is_stopped=trainer.is_stopped)
        if reports := self._membership.describe_stall(report):
            say(tell_of_stall(reports))

    def _print_stacks(self, trainer: TrainerProcess, *, wake: bool) -> None:
        if self._settings.kind != "program" and (wake or not trainer.is_stopped):
            known = len(self._status.stream())
            trainer.send(script.DUMP_STACKS)
            trainer.send(signal.SIGCONT)
            self._wait(lambda: len(self._status.stream()) > known, _DUMP_S)
            self._wait(lambda: False, 0.1)
            if stacks := self._status.stream()[known:].decode(errors="replace").rstrip():
                say(f"the stacks of rank {self._rank}:\n{stacks}")

    def _report(self, **fields: Any) -> Report:
        return Report(
            rank=self._rank,
            host=socket.gethostname(),
            node=environment.whole_number(("GROUP_RANK",), 0),
            node_name=environment.node_name(),
            spares=self._node.get("spares", int),
            has_replicas=bool(self._status.get("has_replicas", bool)),
            stop_signal=self._stop_signal,
            stops_by_default=bool(self._status.get("stops_by_default", bool)),
            is_final=bool(self._status.get("is_final", bool)),
            uses_waypost=bool(self._status.get("uses_waypost", bool)),
            has_met_the_oom_killer=oom_kills() > self._settings.oom_kills,
            runs=self._status.runs(),
            reached=self._status.reached(),
            opened=list(self._status.opened()),
            time_s=time.time(),
            cold_restarts=environment.restart_count(),
            **fields,
        )

    def _kill_trainer(self, pause: Callable[[float], None]) -> bool:
        """Whether it and all that it started are gone, with the memory and the devices that they held."""
        trainer, began = self._trainer, time.monotonic()
        if trainer:
            trainer.kill()
            while trainer.exit_code is None or not self._orphans.clear(spared=self._starter.template.pid):
                if time.monotonic() - began > _UNKILLABLE_S:
                    return False
                pause(0.002)
                trainer.poll()
            self._sidecar.stand_down()
            self._trainer = None
        return True

    def _leave(self, regroup: Regroup) -> int | None:
        self._note_loss(regroup.loss)
        if str(regroup):
            say(f"{regroup} torchrun starts all ranks anew.")
        is_clear = self._kill_trainer(time.sleep)
        # Time for the others to hear of it while the store stands, and for torchrun to notice a new node.
        time.sleep(2 * BEAT_S)
        self._sidecar.dismiss()
        if os.getppid() != self._launcher:
            shutil.rmtree(self._settings.scratch, ignore_errors=True)
        return None if is_clear else 1

    def _wait(self, condition: Callable[[], bool], timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while not (met := condition()) and time.monotonic() < deadline:
            self._tick(self._poll_s / 2)
        return met

    def _tick(self, seconds: float) -> None:
        """Every wait goes through here, so that none keeps the supervisor from its other duties."""
        # A store whose host vanishes never answers. This ends the process then, and torchrun takes over.
        signal.alarm(_WEDGED_S)
        time.sleep(seconds)
        if self._trainer:
            self._trainer.poll()
        if os.getppid() != self._launcher:
            raise Regroup
        self._starter.tend()
        self._forward_signals()
        if self._terminated_at and not self._stop_signal and time.monotonic() - self._terminated_at > BEAT_S:
            raise Regroup
        self._membership.beat()

    def _note_signal(self, number: int, _: object) -> None:
        """Only those that the launcher got are for the trainer. Any other SIGTERM is torchrun's, to regroup.

        Passed on, that one would look like a preemption, and end the whole job.
        """
        if number == signal.SIGTERM:
            self._terminated_at = self._terminated_at or time.monotonic()

    def _forward_signals(self) -> None:
        """One that comes between two trainers waits for the next, unless it ends the job."""
        fresh = self._node.signals()[self._signals_seen :]
        if stop := next((number for number in fresh if number in self._settings.stop_signals), None):
            self._stop_signal, self._stopping_since = (
                self._stop_signal or stop,
                self._stopping_since or time.monotonic(),
            )
        if fresh and self._trainer and self._trainer.exit_code is None:
            for number in fresh:
                self._trainer.send(number)
            self._signals_seen += len(fresh)
            self._status.put("signals_seen", self._signals_seen)
        self._forwarded.update(fresh)

    def _launcher_is_stopping(self) -> bool:
        return any(number in self._settings.stop_signals for number in self._node.signals())


def _failure(code: int, raised: Raised | None) -> TrainerFailure:
    if raised:
        return TrainerFailure(
            kind="echo" if raised.is_echo else "failed",
            cause=f"raised {raised.kind}",
            text=raised.text,
            traceback=raised.traceback,
            exit_code=1,
            is_outage=raised.is_outage,
            is_superseded=raised.is_superseded,
            for_journal=raised.for_journal,
            is_nobodys_fault=raised.is_nobodys_fault,
            is_of_hardware=raised.is_of_hardware,
        )
    if code < 0:
        return TrainerFailure(kind="failed", cause=f"was killed by {signal_name(-code)}", exit_code=128 - code)
    return TrainerFailure(kind="failed", cause=f"exited with code {code}", exit_code=code)
