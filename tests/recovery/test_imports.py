"""A restart finds the script's libraries imported, and behaves as if it had imported them itself."""

import json
import os
import sys
import textwrap

import pytest
from jobs import Command, needs_proc, until
from ranks import run_alone

from waypost.launch.node import LaunchSettings, Node
from waypost.launch.processes import Reaper
from waypost.launch.sidecar import Sidecar
from waypost.launch.trainer import Starter
from waypost.recovery import environment

pytestmark = needs_proc
# A list, since a module's plain numbers must be the same at each import.
LIBRARY = "import os, sys\nimporter = [os.getpid()]\n"
END = """
import json, os, sys, waypost
for step in waypost.Checkpointer(f"run{os.getpid()}", {}).steps(1):
    ahead = [name for name in ("first", "second") if sys.modules[name].importer != [os.getpid()]]
    with open("starts", "a") as file:
        print(json.dumps({"ahead": ahead, "seen": seen}), file=file)
"""


def install(folder, **libraries):
    (site := folder / "site-packages").mkdir(exist_ok=True)
    for name, text in libraries.items():
        (site / f"{name}.py").write_text(LIBRARY + textwrap.dedent(text))
    return site


def starts(folder):
    return list(map(json.loads, (folder / "starts").read_text().splitlines()))


def start_twice(_, folder):
    """What a supervisor does, in a process that has torch already."""
    os.chdir(folder)
    sys.path[:0], _ = [str(folder), str(folder / "site-packages")], Reaper()
    status, own = Node.create().status(0), os.getpid()
    starter = Starter(LaunchSettings(max_restarts=1), ["train.py"], status, cold=False)
    starter.sidecar = Sidecar(print)
    try:
        for count in "01":
            variables = {environment.STATUS: status.address, "TORCHELASTIC_RESTART_COUNT": count}
            trainer = starter.start(variables, may_be_warm=True)
            until(lambda trainer=trainer: trainer.poll() or trainer.exit_code is not None, "the trainer")
            assert trainer.exit_code == 0
            starter.sidecar.stand_down()
            starter.review()
            until(lambda: starter.tend() or not starter.template.is_worth_waiting_for, "the template")
    finally:
        if os.getpid() != own:
            os._exit(int(not isinstance(sys.exception(), SystemExit) or sys.exception().code))
        starter.forget()


BOTH, FIRST = ["first", "second"], ["first"]
CASES = {
    "variables": (
        "mode = os.environ.get('MODE')",
        "mode = os.environ.get('MODE'); os.environ['SET'] = 'yes'",
        "import first; os.environ['MODE'] = 'b'; seen = [os.environ.get('SET')]; import second\n"
        "seen += [first.mode, second.mode, os.environ.get('SET')]",
        BOTH,
    ),
    "a variable that the template sets too": (
        "os.environ['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'",
        "",
        "import first, second; seen = os.environ.get('PYTORCH_NVML_BASED_CUDA_CHECK')",
        BOTH,
    ),
    "order": (
        "late = 'second' in sys.modules",
        "late = 'first' in sys.modules",
        "seen = ['first' in sys.modules]; import first; seen += ['second' in sys.modules]; import second\n"
        "seen += [first.late, second.late]",
        BOTH,
    ),
    "search path": (
        "sys.path.append('/a')",
        "",
        "seen = ['/a' in sys.path]; import first, second; seen += sys.path[-1:]",
        BOTH,
    ),
    "a missing library": (
        "",
        "",
        "import first\ntry: import absent\nexcept ImportError: seen = 1\nimport second",
        BOTH,
    ),
    "a setting of another library": (
        "flag = False",
        "from first import flag",
        "import first; first.flag = True; import second; seen = second.flag",
        FIRST,
    ),
    "a setting that it overrules": (
        "flag = 0",
        "import first; first.flag = 2",
        "import first; first.flag = 1; import second; seen = first.flag",
        FIRST,
    ),
    "the default dtype": (
        "",
        "import torch; one = torch.ones(1)",
        "import first, torch; torch.set_default_dtype(torch.float64); import second; seen = str(second.one.dtype)",
        FIRST,
    ),
    "random numbers": (
        "",
        "import torch; torch.rand(3)",
        "import first, torch; torch.manual_seed(0); import second; seen = torch.rand(1).item()",
        FIRST,
    ),
    "the restart count": (
        "",
        "count = [os.environ['TORCHELASTIC_RESTART_COUNT']]",
        "import first, second; seen = second.count == [os.environ['TORCHELASTIC_RESTART_COUNT']]",
        FIRST,
    ),
    "a copy of the environment": (
        "",
        "copy = dict(os.environ)",
        "import first, second; seen = second.copy == dict(os.environ)",
        FIRST,
    ),
    "a thread": (
        "",
        "import threading; thread = threading.Timer(600, print); thread.daemon = True; thread.start()",
        "import first, second; seen = second.thread.is_alive()",
        FIRST,
    ),
    "an open file": (
        "",
        "file = open('train.py', 'rb', 0)",
        "import first, second; seen = second.file.read(6).hex()",
        FIRST,
    ),
    "one of the script's own files": (
        "",
        "import own",
        "import first, second; seen = second.own.pid == [os.getpid()]",
        FIRST,
    ),
}


@pytest.mark.parametrize(("first", "second", "script", "ahead"), CASES.values(), ids=CASES)
def test_what_cannot_go_otherwise_is_imported_ahead_and_the_script_sees_the_same(
    tmp_path, first, second, script, ahead
):
    install(tmp_path, first=first, second=second)
    (tmp_path / "own.py").write_text("import os\npid = [os.getpid()]\n")
    (tmp_path / "train.py").write_text(f"import os, sys\n{script}\n{END}")
    run_alone(start_twice, tmp_path)
    before, after = starts(tmp_path)
    assert (before["ahead"], after["ahead"], after["seen"]) == ([], ahead, before["seen"])


SCRIPT = """
import json, os, pathlib, time
import own, first
count = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
os.environ["MODE"] = "ab"[count >= 2]
import second
import waypost
with waypost.Checkpointer("run", {}, every=1) as checkpointer:
    for step in checkpointer.steps(12):
        if step == 3 * count + 3:
            ahead = [each.__name__ for each in (first, second) if each.importer != [os.getpid()]]
            with open("starts", "a") as file:
                print(json.dumps([count, ahead, second.mode, own.version]), file=file)
            pathlib.Path("own.py").write_text(f"version = {10 ** step}")
            if count == 2:
                pathlib.Path(__file__).write_text(pathlib.Path(__file__).read_text() + "# Edited.")
            if count < 3:
                checkpointer.wait()
                os.kill(os.getpid(), 9)
"""


def test_a_job_restarts_warm_until_its_script_sets_another_variable_or_is_edited(tmp_path):
    site = install(tmp_path, first="print('first is here')", second="mode = os.environ['MODE']")
    (tmp_path / "own.py").write_text("version = 0")
    (tmp_path / "train.py").write_text(SCRIPT)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    line = ["run", "--standalone", "--local-addr=127.0.0.1", "--max-restarts=3", "train.py"]
    with Command(tmp_path, *line, PYTHONPATH=path, WAYPOST_RECOVERY=0) as job:
        assert job.wait() == 0, job.output
        assert job.pids() == []
    assert starts(tmp_path) == [[0, [], "a", 0], [1, BOTH, "a", 10**3], [2, FIRST, "b", 10**6], [3, [], "b", 10**9]]
    assert job.output.count("starts again without them") == 1 and job.output.count("first is here") == 5
