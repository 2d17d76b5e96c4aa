"""What `waypost adopt` does to any program. The trainers' tests have what it does to a trainer."""

import os
import signal
import subprocess
import sys

import pytest

ADOPT = [sys.executable, "-m", "waypost", "adopt"]


def test_the_exit_code_and_signals_are_the_programs_own():
    assert subprocess.run([*ADOPT, "sh", "-c", "exit 7"]).returncode == 7
    script = "trap 'exit 9' USR1; echo ready; while :; do sleep 0.1; done"
    with subprocess.Popen([*ADOPT, "sh", "-c", script], stdout=subprocess.PIPE) as program:
        program.stdout.readline()
        program.send_signal(signal.SIGUSR1)
        assert program.wait(30) == 9


def test_a_program_without_a_trainer_imports_no_waypost_and_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("WHOSE = 'own'")
    code = "import os, sys, sitecustomize as s; print(s.WHOSE, 'waypost' in sys.modules, os.getenv('WAYPOST_LOCATION'))"
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    line = [*ADOPT, "--location", "run", sys.executable, "-c", code]
    said = subprocess.check_output(line, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, text=True)
    assert said.split() == ["own", "False", str(tmp_path / "run")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (["--every", "often", "touch", "ran"], "often"),
        (["--keep-last", "all", "touch", "ran"], "number of checkpoints"),
        (["--location", "ftp://nowhere/run", "touch", "ran"], "ftp"),
        (["train.py"], "waypost adopt python train.py"),
    ],
)
def test_a_mistake_is_named_before_the_program_starts(tmp_path, line, cause):
    done = subprocess.run([*ADOPT, *line], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and cause in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "ran").exists()
