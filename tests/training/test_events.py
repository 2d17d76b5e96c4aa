"""The stream of events, as a plugin and a script see it."""

import math
import os
import signal
import subprocess
import sys
import threading

import pytest
from ranks import run_alone

import waypost
from waypost import events
from waypost.recovery.environment import STATUS
from waypost.recovery.status import Phase, TrainerStatus

PLUGIN = """
import dataclasses
from waypost import event_stream, options

def install():
    event_stream.subscribe(lambda event: print(type(event).__name__, getattr(event, "step", ""), sep="", flush=True))
    options.override(lambda given: dataclasses.replace(given, location="elsewhere"))
"""
SCRIPT = """
import waypost
for total in (1, 2):
    with waypost.Checkpointer("run", {"n": 0}, local=waypost.Local("tier")) as checkpointer:
        for _ in checkpointer.steps(total):
            pass
"""


def test_a_plugin_hears_a_job_from_its_resume_to_its_end(tmp_path):
    (tmp_path / "listening.py").write_text(PLUGIN)
    environment = os.environ | {"WAYPOST_PLUGINS": "listening"}
    heard = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, text=True).split()
    first = "RestoreBegan CheckpointAdoptedNone RestoreDone0 Started0"
    second = "RestoreBegan WeightsRead LoadDone CheckpointAdopted1 RestoreDone1 Resumed1"
    then = "LoopBegan StepDone{0} SaveDone{0} UploadDone{0} StepSettled{0} LoopEnded TierCleared Closed"
    expected = f"{first} {then.format(1)} {second} {then.format(2)}"
    assert [each for each in heard if each not in ("Waiting", "Stalled", "LoopLeft")] == expected.split()
    assert (tmp_path / "elsewhere").exists() and not (tmp_path / "run").exists()


def test_a_step_is_timed_again_once_it_has_waited_for_a_save(run):
    def phases(_):
        status, seen = TrainerStatus.create(), []
        os.environ[STATUS] = status.address
        with waypost.Checkpointer(run, {}, every=1) as checkpointer:
            for _ in checkpointer.steps(2):
                checkpointer.wait()
                seen.append(status.heartbeat().phase)
            checkpointer.wait()
            return [*seen, status.heartbeat().phase]

    assert run_alone(phases) == [Phase.FIRST_STEP, Phase.STEPPING, Phase.UNTIMED]


def test_the_supervisor_learns_how_far_each_of_a_scripts_runs_has_come(tmp_path):
    def reached(_):
        status = TrainerStatus.create()
        os.environ[STATUS] = status.address
        for name, total in (("first", 3), ("second", 2)):
            with waypost.Checkpointer(tmp_path / name, {}) as checkpointer:
                for _ in checkpointer.steps(total):
                    seen = status.reached()
        return seen

    assert run_alone(reached) == {str(tmp_path / "first"): 3, str(tmp_path / "second"): 1}


def told(heard):
    return [f"{type(each).__name__}{getattr(each, 'step', '')}" for each in heard]


def test_a_script_hears_of_a_failure_a_resume_an_alarm_a_rollback_and_a_preemption(run, monkeypatch):
    monkeypatch.setenv("WAYPOST_RECOVERY", "0")  # Or the exception would have a snapshot saved.

    def train(heard, faults):
        state, guard = {"n": 0}, waypost.Guard(metrics=["loss"])
        with waypost.Checkpointer(run, state, every=2, guard=guard, on_event=heard.append) as checkpointer:
            for state["n"] in checkpointer.steps(9):
                checkpointer.wait()
                checkpointer.observe(loss=faults.pop(state["n"], lambda: None)() or 1.0)

    with pytest.raises(ZeroDivisionError):
        train(first := [], {4: lambda: 1 / 0})
    assert told(first) == ["Started0", "Observed1", "Observed2", "SaveDone2", "Observed3"]
    with pytest.raises(waypost.Preempted):
        train(second := [], {4: lambda: math.inf, 5: lambda: signal.raise_signal(signal.SIGTERM)})
    (failed,) = [each for each in second if isinstance(each, events.Failed)]
    assert (failed.step, failed.failure.step, failed.failure.steps_redone) == (2, 3, 1)
    assert (failed.failure.rank, failed.failure.cause) == (0, "raised ZeroDivisionError: division by zero")
    second.remove(failed)
    expected = "Resumed2 Observed3 Observed4 AlarmRaised4 RolledBack Observed3 Observed4 SaveDone4 Observed5 SaveDone5"
    assert told(second) == [*expected.split(), "Stopping5"]
    assert all(isinstance(each, waypost.Event) and each.run == str(run) for each in second)
    assert second[2].metrics == {"loss": math.inf} and second[3].action == "rollback" and second[4].to_step == 2


def test_the_function_runs_on_the_training_thread_and_may_use_the_checkpoint(run):
    seen = []

    def on_event(event):
        if isinstance(event, events.SaveDone):
            checkpointer.wait()
            seen.append((waypost.load(run, loaded := {"n": None}).step, loaded["n"], threading.current_thread()))

    with waypost.Checkpointer(run, {"n": 7}, on_event=on_event) as checkpointer:
        checkpointer.save(1).wait()
        assert seen == [(1, 7, threading.current_thread())]


def test_a_function_that_raises_is_logged_once_and_costs_nothing(run, caplog):
    with pytest.raises(TypeError, match="on_event"):
        waypost.Checkpointer(run, {}, on_event="print")
    with waypost.Checkpointer(run, {}, every=1, on_event=lambda event: event.metrics) as checkpointer:
        assert list(checkpointer.steps(3)) == [1, 2, 3]
    assert caplog.text.count("on_event failed on SaveDone") == 1 and len(waypost.checkpoints(run)) == 3


STARTS = """
import logging, sys, waypost

def start(total):
    print("--", file=sys.stderr)
    with waypost.Checkpointer("run", {"n": 0}) as checkpointer:
        list(checkpointer.steps(total))

start(2), start(3), start(3), start(1)
logging.getLogger("waypost").setLevel(logging.ERROR)
start(4)
logging.getLogger("waypost").setLevel(logging.NOTSET)
logging.basicConfig(level=logging.INFO)
start(4)
"""


def test_a_script_without_logging_sees_one_line_when_it_resumes_or_has_nothing_to_do(tmp_path):
    done = subprocess.run([sys.executable, "-c", STARTS], cwd=tmp_path, capture_output=True, text=True, check=True)
    fresh, (resumed,), (finished,), (beyond,), silenced, (logged,) = map(str.splitlines, done.stderr.split("--\n")[1:])
    assert fresh == silenced == [] and done.stdout == ""
    assert resumed.startswith("waypost: Resumed step 2 from") and "nothing" not in resumed
    assert "Resumed step 3" in finished and "nothing left to do" in finished and "nothing is trained" in beyond
    assert logged.startswith("INFO:waypost:Resumed step 4")
