"""The stream of events, as a plugin sees it."""

import os
import subprocess
import sys

from ranks import run_alone

import waypost
from waypost.recovery.environment import STATUS
from waypost.recovery.status import Phase, TrainerStatus

PLUGIN = """
import dataclasses
from waypost import events, options

def install():
    events.subscribe(lambda event: print(type(event).__name__, getattr(event, "step", ""), sep="", flush=True))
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
    first = "RestoreBegan CheckpointAdoptedNone RestoreDone0 StepDone1 SaveDone1 UploadDone1 StepSettled1 TierCleared"
    second = "RestoreBegan WeightsRead LoadDone CheckpointAdopted1 RestoreDone1 StepDone2 SaveDone2 UploadDone2"
    assert [each for each in heard if each != "Waiting"] == f"{first} {second} StepSettled2 TierCleared".split()
    assert (tmp_path / "elsewhere").exists() and not (tmp_path / "run").exists()


def test_a_step_is_timed_again_once_it_has_waited_for_a_save(run, tmp_path):
    def phases(_):
        os.environ[STATUS] = str(tmp_path / "status")
        status, seen = TrainerStatus(tmp_path / "status"), []
        with waypost.Checkpointer(run, {}, every=1) as checkpointer:
            for _ in checkpointer.steps(2):
                checkpointer.wait()
                seen.append(status.heartbeat().phase)
            checkpointer.wait()
            return [*seen, status.heartbeat().phase]

    assert run_alone(phases) == [Phase.FIRST_STEP, Phase.STEPPING, Phase.UNTIMED]
