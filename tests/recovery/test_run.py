"""`waypost run` on one node, with real trainers."""

import os
import random
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import faulty_job
import pytest
import torch
from faulty_job import events, write_plan
from jobs import Command, needs_proc, until
from ranks import run_ranks
from servers import free_port

import waypost
from waypost.device import bad_fork_checks
from waypost.launch.launcher import _parser, launch

pytestmark = needs_proc
SEED = int(os.environ.get("TEST_SEED", "0"))
# The waits of 30 s then take 9 s, which is still more than a busy machine needs for a step or an exit.
SHORT_WAITS = {"_WAYPOST_WAIT_SCALE": 0.3}


def one_node(folder, *arguments, **environment):
    environment = {"WAYPOST_RECOVERY_PATH": folder / "tier", **environment}
    return Command(folder, "run", "--standalone", "--local-addr=127.0.0.1", *arguments, **environment)


def two_ranks(folder, *options, **environment):
    return one_node(folder, "--nproc-per-node", "2", *options, faulty_job.__file__, folder, **environment)


def assert_nothing_left(command):
    assert command.pids() == []
    assert list(command.temporary.glob("waypost-*")) == []


def test_a_job_ends_with_the_same_bits_whatever_befalls_its_trainers(tmp_path):
    draw = random.Random(SEED)
    kinds = [("kill", "step"), ("kill", "save"), ("kill", "resume"), ("raise", "step"), ("exit", "step")]
    kinds += [("kill", "fetch"), ("stop", "step"), ("hang", "step")]
    faults = [
        {"do": do, "at": at, "on": draw.randrange(2), "step": 0 if at == "resume" else 8 * n + draw.randint(12, 14)}
        for n, (do, at) in enumerate(kinds)
    ]
    write_plan(tmp_path, steps=80, every=10, local={"every": 2}, faults=faults)
    expected = run_ranks(2, faulty_job.unbroken, 80)[0]
    with two_ranks(tmp_path, "--hang-timeout=8", **SHORT_WAITS) as job:
        assert job.wait() == 0, job.output
        assert_nothing_left(job)
    fired = events(tmp_path, "fault")
    assert [(each["do"], each["at"]) for each in fired] == kinds
    assert [each["state"] for each in events(tmp_path, "end")] == [expected[80]] * 2
    assert [path for path in (tmp_path / "tier").rglob("*") if path.is_file()] == []

    told = [line for line in job.output.splitlines() if "Restart " in line]
    causes = ["was killed by SIGKILL"] * 3 + ["raised ValueError", "exited with code 3"]
    causes += ["was killed by SIGKILL", "was stopped by a signal"]
    assert len(told) == len(kinds), job.output
    for line, cause, fault in zip(told, causes, fired, strict=False):
        assert f"rank {fault['rank']} on " in line and cause in line, job.output
    assert f"after step {fired[3]['step'] - 1}: the batch is poisoned." in told[3]
    assert job.output.count("Traceback") == 1, f"lost connections are not the cause:\n{job.output}"
    assert job.output.index("in hang_in_plain_sight") < job.output.index("made no step within --hang-timeout")

    failures = waypost.tools.status(tmp_path / "run").failures
    assert [each.rank for each in failures] == [each["rank"] for each in fired]
    assert all(each.cause.startswith(cause) for each, cause in zip(failures, [*causes, "made no step"], strict=True))

    starts = events(tmp_path, "start", rank=1)
    assert len({each["supervisor"] for each in starts}) == 1, "torchrun restarted nothing"
    assert [(each["restarts"], each["need_reset"]) for each in starts] == [(n, n > 0) for n in range(9)]
    assert [each["checkpoint_path"] for each in starts] == [None] + [str(tmp_path / "run")] * 8
    assert not any(each["need_reset"] for each in events(tmp_path, "resumed"))


def test_a_failure_that_keeps_coming_ends_the_job_with_that_error_and_its_work_saved(tmp_path):
    write_plan(tmp_path, steps=50, every=100, faults=[{"do": "raise", "on": 1, "step": 18}] * 9)
    with two_ranks(tmp_path, WAYPOST_RECOVERY_INTERVAL="0.001", **SHORT_WAITS) as job:
        assert job.wait() == 1, job.output
        assert_nothing_left(job)
    assert len(events(tmp_path, "fault")) == 4 and len(events(tmp_path, "start")) == 8, "no start only to copy"
    assert job.output.count("goes back to its location's checkpoint") == 1
    assert "raised ValueError after step 17: the batch is poisoned" in job.output.splitlines()[-1]
    assert job.output.count("Traceback") == 1
    (rescued,) = waypost.checkpoints(tmp_path / "run")
    resumed = [each["step"] for each in events(tmp_path, "resumed", rank=1)]
    assert resumed[2] > 0 == resumed[3] and rescued.step > 0
    rescued.verify()
    status = waypost.tools.status(tmp_path / "run")
    assert status.state == "failed" and [(each.rank, each.step) for each in status.failures] == [(1, 17)] * 4


def test_by_default_a_failure_costs_one_step_and_a_hang_is_reported(tmp_path, ram):
    faults = [{"do": "kill", "on": 0, "step": 4}, {"do": "raise", "on": 1, "step": 7}]
    write_plan(tmp_path, steps=12, every=100, pause=0.6, faults=[*faults, {"do": "hang", "on": 1, "step": 10}])
    with two_ranks(tmp_path, "--shutdown-timeout=1", WAYPOST_RECOVERY_PATH=ram, **SHORT_WAITS) as job:
        job.reach(lambda: "seems to hang" in job.output)
        assert re.search("seems to hang after step 9: rank 1 on [^ ]+ is behind", job.output), job.output
        assert "in hang_in_plain_sight" in job.output and "the stacks of rank 0" in job.output
        job.process.terminate()
        assert job.wait() == 128 + signal.SIGTERM, job.output
    assert [each["step"] for each in events(tmp_path, "resumed", rank=0)] in (
        [0, 3, 6],
        [0, 2, 6],
        [0, 3, 5],
        [0, 2, 5],
    )
    assert job.output.count("seems to hang") == 1 and [each.step for each in waypost.checkpoints(tmp_path / "run")] == [
        9
    ]
    assert [path for path in ram.rglob("*") if path.is_file() and path.suffix != ".json"] == []


def test_a_watchdog_that_aborts_the_waiting_rank_has_the_other_one_blamed(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, resource, threading, time, torch, torch.distributed as dist, waypost\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "dist.init_process_group('gloo')\n"
        "with waypost.Checkpointer('run', {}) as checkpointer:\n"
        "    for step in checkpointer.steps(6):\n"
        "        time.sleep(0.1)\n"
        "        if step == 5 and not waypost.recovery.context().restart_count:\n"
        "            time.sleep(600) if dist.get_rank() else threading.Timer(5, os.abort).start()\n"
        "        dist.all_reduce(torch.ones(1))\n"
    )
    with one_node(tmp_path, "--nproc-per-node=2", "train.py") as job:
        assert job.wait() == 0, job.output
    assert "Fatal Python error: Aborted" in job.output
    assert re.search("rank 1 on [^ ]+ made no step until another rank gave up waiting after step 4", job.output)
    assert [(each.rank, each.step) for each in waypost.tools.status(tmp_path / "run").failures] == [(1, 4)]


def test_a_supervisor_that_stands_still_is_replaced(tmp_path):
    write_plan(tmp_path, steps=20, every=5, faults=[{"do": "stop supervisor", "on": 1, "step": 13}])
    with two_ranks(tmp_path, **SHORT_WAITS) as job:
        assert job.wait() == 0, job.output
        assert_nothing_left(job)
    assert "the supervisor of rank 1 has been silent" in job.output
    assert [each.rank for each in waypost.tools.status(tmp_path / "run").failures] == [1]
    assert [each["state"] for each in events(tmp_path, "end")] == [run_ranks(2, faulty_job.unbroken, 20)[0][20]] * 2


def test_signals_reach_the_trainers_and_preemption_is_not_retried(tmp_path):
    write_plan(tmp_path, steps=10**6, every=10**6, stop_on=["SIGTERM"], faults=[{"do": "nothing", "on": 0, "step": 3}])
    with two_ranks(tmp_path) as job:
        job.reach(lambda: events(tmp_path, "fault"))
        job.process.send_signal(signal.SIGUSR2)
        job.reach(lambda: len(events(tmp_path, "signal")) == 2)
        job.process.send_signal(signal.SIGTERM)
        assert job.wait() == 75, job.output
        assert_nothing_left(job)
    assert len(events(tmp_path, "start")) == 2
    assert waypost.checkpoints(tmp_path / "run")[-1].step >= 3
    assert (status := waypost.tools.status(tmp_path / "run")).state == "preempted" and status.failures == []
    assert "Traceback" not in job.output


SLEEPER = """
import os, pathlib, subprocess, sys, time

log = open(f"log-{os.environ['TORCHELASTIC_RESTART_COUNT']}", "w")
log.write(f"{'torch' in sys.modules} {sys.argv[1:]} {__name__}")
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    raise KeyError("once")
subprocess.Popen(["sleep", "600"])
pathlib.Path("asleep").touch()
time.sleep(600)
"""


def test_trainers_start_cold_where_forking_is_unsafe_and_ctrl_c_is_not_retried(tmp_path):
    (tmp_path / "sleeper.py").write_text(SLEEPER)
    (tmp_path / "busy.py").write_text("import threading\nthreading.Timer(600, print).start()\n")
    with one_node(
        tmp_path, "--max-restarts=9", "--preload", "json,busy", "-m", "sleeper", "--help", "--", "a b"
    ) as job:
        job.reach((tmp_path / "asleep").exists)
        job.process.send_signal(signal.SIGINT)
        assert job.wait() == 130, job.output
        assert_nothing_left(job)
    assert "has started threads, so forking is unsafe: trainers start cold" in job.output
    assert [log.read_text() for log in tmp_path.glob("log-*")] == ["False ['--help', '--', 'a b'] __main__"] * 2


def test_nothing_outlives_a_killed_launcher(tmp_path):
    (tmp_path / "sleeper.py").write_text(SLEEPER)
    with one_node(tmp_path, "--max-restarts=9", "sleeper.py") as job:
        job.reach((tmp_path / "asleep").exists)
        assert len(job.pids()) == 5, "the launcher, a supervisor, its sidecar, the trainer and its child"
        job.process.kill()
        until(lambda: not job.pids(), "the others to end")
        assert_nothing_left(job)
    assert (tmp_path / "log-0").read_text() == "True [] __main__", "a warm trainer flushes its files as it fails"


@pytest.mark.parametrize(
    ("arguments", "environment", "named"),
    [
        (["missing.py"], {}, "There is no script missing.py"),
        (["--no-python", "missing"], {}, "There is no program missing"),
        (["--hang-timeout", "soon", __file__], {}, "--hang-timeout='soon'"),
        (["--hang-timeout", "0", __file__], {}, "--hang-timeout='0'"),
        (["--max-restarts=-1", __file__], {}, "--max-restarts=-1"),
        (["--node-check", "missing --quick", __file__], {}, "--node-check='missing --quick' must begin with a program"),
        (["--node-check", "true 'open", __file__], {}, "cannot be split into words"),
        (["--nnodes", "3:2", __file__], {}, "--nnodes=3:2"),
        (["--nproc-per-nod3", "2", __file__], {}, "--nproc-per-nod3"),
        ([__file__], {"WAYPOST_RECOVERY": "yes"}, "WAYPOST_RECOVERY='yes'"),
    ],
)
def test_bad_options_are_refused_by_name_before_anything_starts(arguments, environment, named, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", environment)
    with pytest.raises(SystemExit, match="2"):
        launch(arguments)
    assert named in capsys.readouterr().err


def test_torch_still_tells_whether_a_fork_lost_its_accelerator():
    assert torch.cuda._is_in_bad_fork in bad_fork_checks()


HANDOVER = """
import multiprocessing.connection, multiprocessing.resource_sharer as sharer

handle = sharer.DupFd(0)
multiprocessing.connection.SocketClient(handle._id[0]).close()  # As a trainer does that is killed just then.
handle.detach()  # Served by the same thread, so after the other.
"""


def test_a_handover_that_breaks_off_leaves_no_traceback_to_be_taken_for_the_cause(tmp_path):
    (tmp_path / "handover.py").write_text(HANDOVER)
    assert (
        "Traceback" in subprocess.run([sys.executable, tmp_path / "handover.py"], capture_output=True, text=True).stderr
    )
    with one_node(tmp_path, "handover.py") as job:
        assert job.wait() == 0, job.output
    assert "Traceback" not in job.output


COUNTER = """
import os, pathlib, signal, sys, time
import waypost
from waypost.storage import register_store
from waypost.storage.local import LocalStore


class Bucket(LocalStore):
    def list(self, folder):
        if os.path.exists("outage"):
            with open("refused", "a") as file:
                file.write(".")
            raise waypost.StorageError("the bucket is down")
        return super().list(folder)


register_store("bucket", lambda url: Bucket(os.path.abspath(url[9:]), url=url))
restarts, state, local = waypost.recovery.context().restart_count, {"n": 0}, waypost.Local("tier", every=1)


def reach(name):
    pathlib.Path(name).touch()
    while not os.path.exists("go"):
        time.sleep(0.01)
"""


def counter(folder, body, *options, **environment):
    script = folder / f"counter-{len(list(folder.glob('counter-*')))}.py"
    script.write_text(COUNTER + textwrap.dedent(body))
    return one_node(folder, *options, script, **environment)


@pytest.mark.parametrize(
    ("number", "options", "code"), [(signal.SIGINT, [], 130), (signal.SIGTERM, ["--shutdown-timeout=1"], 143)]
)
def test_the_tier_is_uploaded_before_a_signal_ends_the_job(tmp_path, number, options, code):
    body = """
    with waypost.Checkpointer("run", state, local=local) as checkpointer:
        for state["n"] in checkpointer.steps(9):
            if state["n"] == 6:
                checkpointer.wait()
                reach("stuck")
    """
    with counter(tmp_path, body, *options) as job:
        job.reach((tmp_path / "stuck").exists)
        job.process.send_signal(number)
        assert job.wait() == code, job.output
        assert_nothing_left(job)
    assert [each.read("n") for each in waypost.checkpoints(tmp_path / "run")] == [5]
    assert "is up to date with the local tier, at step 5" in job.output


def test_the_script_is_started_to_save_its_runs_where_only_it_can_reach_one(tmp_path):
    body = """
    first = waypost.Checkpointer("bucket://first", state, local=local)
    second = waypost.Checkpointer("second", {}, local=local)
    done = first.resume()
    assert done == 0 or waypost.recovery.context().checkpoint_path.endswith(("first", "second"))
    third = waypost.Checkpointer("third", {}, local=waypost.Local("tier", every=100))
    second.resume(), third.resume()
    for state["n"] in first.steps(9):
        if state["n"] == 4:
            first.wait(), second.wait()
            raise ValueError("the batch is poisoned")
        second.maybe_save(state["n"]), third.maybe_save(state["n"])
    """
    with counter(tmp_path, body, "--max-restarts=0") as job:
        assert job.wait() == 1, job.output
    assert [[each.step for each in waypost.checkpoints(tmp_path / name)] for name in ("first", "second")] == [[3], [3]]
    assert job.output.count("is up to date") == 2 and "third has no checkpoint" in job.output


@pytest.mark.parametrize("then", ["pass", "os.kill(os.getpid(), signal.SIGKILL)"], ids=["saves", "crashes"])
def test_a_job_whose_run_has_been_taken_ends_for_good(tmp_path, then):
    body = f"""
    with waypost.Checkpointer("run", state, every=2) as checkpointer:
        for state["n"] in checkpointer.steps(9):
            if state["n"] == 3 and not restarts:
                checkpointer.wait()
                reach("waiting")
                {then}
    """
    with counter(tmp_path, body) as job:
        job.reach((tmp_path / "waiting").exists)
        theirs = waypost.save(tmp_path / "run", {"n": 3}, step=3)
        (tmp_path / "go").touch()
        assert job.wait() == 1, job.output
    assert "Another job has taken over" in job.output and waypost.checkpoints(tmp_path / "run")[-1] == theirs


def test_a_crash_during_an_outage_costs_one_restart(tmp_path):
    body = """
    with waypost.Checkpointer("bucket://run", state, every=2) as checkpointer:
        for state["n"] in checkpointer.steps(9):
            if state["n"] == 3 and not restarts:
                checkpointer.wait()
                pathlib.Path("outage").touch()
                os.kill(os.getpid(), signal.SIGKILL)
    """
    with counter(tmp_path, body, "--max-restarts=1", **SHORT_WAITS) as job:
        job.reach(lambda: job.output.count("uses up no restart") >= 3)
        (tmp_path / "outage").unlink()
        assert job.wait() == 0, job.output
    assert len((tmp_path / "refused").read_text()) >= 3 and waypost.checkpoints(tmp_path / "run")[-1].step == 9


def test_a_restart_knows_its_own_run_though_another_job_has_used_the_tier(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, pathlib, sys, time, waypost\n"
        "print('path:', waypost.recovery.context().checkpoint_path)\n"
        "if not waypost.recovery.context().restart_count:\n"
        "    waypost.Checkpointer(sys.argv[1], {}).save(1).wait()\n"
        "    while not os.path.exists('second'):\n"
        "        time.sleep(0.01)\n"
        "    time.sleep(0.3)\n"
        "    os._exit(1)\n"
    )

    def start(name):
        line = ["run", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "train.py", name]
        return Command(tmp_path, *line, WAYPOST_RECOVERY_PATH=tmp_path / "tier")

    with start("first") as first:
        first.reach(lambda: list(tmp_path.glob("first/*/checkpoint.json")))
        with start("second") as second:
            assert (first.wait(), second.wait()) == (0, 0), first.output + second.output
    for name, job in (("first", first), ("second", second)):
        assert re.findall("path: (.*)", job.output) == ["None", str(tmp_path / name)]


@pytest.mark.parametrize("safe_path", ["", "1"])
@pytest.mark.parametrize("start", [[], ["-m"], ["--preload=threaded"]], ids=["script", "module", "cold"])
def test_a_script_sees_the_search_path_that_python_gives_it(tmp_path, start, safe_path):
    (library := tmp_path / "library").mkdir()
    (scripts := tmp_path / "scripts").mkdir()
    for folder in (library, scripts):
        # Importing torch 2.9 adds a temporary folder, under any launcher.
        (folder / "shows.py").write_text(
            "import re, sys; print([p for p in sys.path if not re.search(r'/tmp\\w+$', p)])"
        )
    (library / "threaded.py").write_text("import threading; threading.Timer(60, print).start()")
    target = "shows" if start == ["-m"] else scripts / "shows.py"
    paths = os.pathsep.join(filter(None, [str(library), os.environ.get("PYTHONPATH")]))
    with one_node(tmp_path, *start, target, PYTHONSAFEPATH=safe_path, PYTHONPATH=paths) as job:
        assert job.wait() == 0, job.output
    plain = subprocess.check_output(
        [sys.executable, *(start if start == ["-m"] else []), target],
        env={**os.environ, "PYTHONSAFEPATH": safe_path, "PYTHONPATH": paths},
        cwd=tmp_path,
        text=True,
    )
    assert plain.strip() in job.output.splitlines()
    assert ("start cold" in job.output) == (start == ["--preload=threaded"])


def test_the_options_of_the_recipes_for_slurm_and_kubernetes_are_taken():
    page = (Path(__file__).parents[2] / "docs" / "launching.md").read_text(encoding="utf-8")
    recipes = re.findall(r"(?:waypost run(?= --nnodes)|\[waypost, run,)(.*?train\.py)", page, re.DOTALL)
    assert len(recipes) == 2
    for recipe in recipes:
        options = _parser().parse_args(re.findall(r'[^\s,"\\]+', re.sub(r"\$\(?\w+\)?", "1", recipe)))
        assert (options.shutdown_timeout, options.hang_timeout, options.training_script) == (120, "10m", "train.py")


@pytest.mark.skipif(torch.__version__ >= "2.12", reason="This torchrun has a --shutdown-timeout of its own.")
def test_trainers_get_more_than_an_old_torchruns_30_seconds_to_end(tmp_path):
    (script := tmp_path / "slow.py").write_text(
        "import pathlib, signal, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(33), pathlib.Path('ended').touch(), exit(75)))\n"
        "pathlib.Path('began').touch()\n"
        "time.sleep(100)\n"
    )
    with one_node(tmp_path, "--shutdown-timeout=60", script) as job:
        job.reach((tmp_path / "began").exists)
        job.process.terminate()
        assert job.wait() == 75, job.output
    assert (tmp_path / "ended").exists()
