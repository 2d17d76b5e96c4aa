"""`waypost status` and the report, against what jobs have logged themselves."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from command import command
from jobs import Command, needs_proc
from kit import scripted
from ranks import run_alone, run_ranks

import waypost
from waypost import tools
from waypost.journal import files
from waypost.journal.entries import CONFESSED, Blame
from waypost.storage.locations import open_store

SCRIPT = """
import json, os, signal, time
import torch, torch.distributed as dist, waypost

dist.init_process_group("gloo")
rank, start = dist.get_rank(), waypost.recovery.context().restart_count


def log(**fields):
    if rank == 0:
        with open("log", "a") as file:
            print(json.dumps({"start": start, "time": time.time(), **fields}), file=file)


with waypost.Checkpointer("run", {"x": torch.ones(9)}, every=10, keep=waypost.Keep(last=1)) as ckpt:
    log(step=ckpt.resume(), is_resume=True)
    for step in ckpt.steps(40):
        if (start, step) in ((0, 17), (1, 28), (2, 23)):
            ckpt.wait()
            dist.barrier()
            if (start, rank) in ((0, 1), (2, 0)):
                os.kill(os.getpid(), signal.SIGKILL)
            if (start, rank) == (1, 1):
                raise ValueError("uncorrectable ECC error")
        time.sleep(0.08)
        dist.all_reduce(torch.ones(1))
        ckpt.observe(loss=1 / step)
        log(step=step)
"""


@needs_proc
def test_the_accounts_agree_with_the_scripts_own_log(tmp_path, run):
    (tmp_path / "train.py").write_text(SCRIPT)
    line = ["run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py"]
    with Command(tmp_path, *line, WAYPOST_RECOVERY=0) as job:
        assert job.wait() == 0, job.output
    log, status = (
        list(map(json.loads, (tmp_path / "log").read_text().splitlines())),
        command("status", run, "--json").json,
    )
    seconds, last = {"training": 0, "redone": 0, "restart": 0}, {each["step"]: each for each in log if len(each) == 3}
    for before, each in itertools.pairwise(log):
        kind = "restart" if "is_resume" in each else "training" if last[each["step"]] is each else "redone"
        seconds[kind] += each["time"] - before["time"]
    assert status["steps_redone"] == sum(len(each) == 3 for each in log) - 40 == 15
    assert [(each["rank"], each["step"], each["steps_redone"], each["cause"]) for each in status["failures"]] == [
        (1, 16, 6, "was killed by SIGKILL"),
        (1, 27, 7, "raised ValueError: uncorrectable ECC error"),
        (0, 22, 2, "was killed by SIGKILL"),
    ]
    assert status["repeated_hosts"] == [{"host": socket.gethostname(), "failures": 3}]
    # The script cannot tell a stall or a warm-up from the step around it, and logs no end of its last save.
    slack = status["stall_seconds"] + status["restart_phases"]["first_step"] + 0.25
    for kind, logged in seconds.items():
        assert status[f"{kind}_seconds"] == pytest.approx(logged, abs=slack), (kind, status)
    assert status["goodput"] == pytest.approx(status["training_seconds"] / status["wall_seconds"])
    assert status["wall_seconds"] == pytest.approx(log[-1]["time"] - log[0]["time"], abs=slack)
    assert (status["state"], status["alive"], status["step"], status["restarts"]) == ("finished", False, 40, 3)
    said, page = command("status", run).out, tools.report(run)
    assert f"{status['goodput']:.1%}" in said and "ECC error" in said and "slow first step" in said
    assert "Failures repeat on" not in said + page, "one machine has all failures, whatever their cause"
    assert sum(status["restart_phases"].values()) == pytest.approx(status["restart_seconds"])
    assert all(status["restart_phases"][name] > 0 for name in ("noticing", "relaunch", "set_up", "load"))
    assert f"{status['goodput']:.1%}" in page and "6 steps after step 10, which were redone" in page
    assert page.split('<polyline points="')[1].partition('"')[0].count(",") == 40, "one checkpoint is left"


def test_a_job_is_alive_until_it_is_killed_and_its_unsaved_work_is_at_risk(run, tmp_path):
    def work(_):
        with waypost.Checkpointer(run, {}, every=10) as checkpointer:
            for step in checkpointer.steps(20):
                time.sleep(0.01)
                if step in (4, 15):
                    checkpointer.wait()
                    (tmp_path / f"at-{step}").write_text(command("status", run, "--json").out)
                if step == 15:
                    os.kill(os.getpid(), signal.SIGKILL)

    assert run_alone(work, may_die=True).code == -signal.SIGKILL
    early, live = (json.loads((tmp_path / f"at-{step}").read_text()) for step in (4, 15))
    assert (early["alive"], early["saved_step"], early["steps_at_risk"]) == (True, None, 3)
    assert (live["alive"], live["step"], live["steps_at_risk"], live["failures"]) == (True, 14, 4, [])
    assert live["seconds_at_risk"] >= 0.04
    dead = tools.status(run)
    assert (dead.alive, dead.state) == (False, "failed") and "Unsaved: 4 steps" in command("status", run).out
    assert [(each.rank, each.host, each.steps_redone) for each in dead.failures] == [(0, socket.gethostname(), 4)]


def test_from_another_machine_a_job_counts_as_dead_once_it_is_silent(run, monkeypatch):
    with waypost.Checkpointer(run, {}) as checkpointer:
        checkpointer.save(1).wait()
        monkeypatch.setattr("waypost.journal.accounts.process_space", lambda: "elsewhere")
        assert tools.status(run).alive
        later = time.time() + 100
        monkeypatch.setattr("time.time", lambda: later)
        assert tools.status(run).state == "failed"
        monkeypatch.undo()


@pytest.mark.parametrize("victim", [0, 2])
def test_without_a_supervisor_the_survivors_name_the_rank_that_died(run, victim):
    def work(rank):
        try:
            with waypost.Checkpointer(run, {}, every=5) as checkpointer:
                for step in checkpointer.steps(20):
                    if step == 8:
                        checkpointer.wait()
                        dist.barrier()
                        if rank == victim:
                            os.kill(os.getpid(), signal.SIGKILL)
                    dist.all_reduce(torch.ones(1))
        except RuntimeError:
            dist.destroy_process_group()

    assert run_ranks(3, work, may_die=True)[victim].code == -signal.SIGKILL
    assert [(each.rank, each.step, each.steps_redone) for each in tools.status(run).failures] == [(victim, 7, 2)]


def test_an_end_that_was_asked_for_is_no_failure_and_a_finished_run_waits_for_nobody(run):
    def start(total, at=None, do=None):
        with waypost.Checkpointer(run, {}, every=2, guard=waypost.Guard()) as checkpointer:
            for step in checkpointer.steps(total):
                checkpointer.observe(loss=do.pop()() if step == at and do else 1.0)
        return tools.status(run)

    start(4)
    assert (again := start(9, 7, [lambda: float("nan")])).restart_seconds < again.wall_seconds
    time.sleep(0.3)
    assert start(10).restart_seconds == again.restart_seconds
    for number, error, state in (
        (signal.SIGTERM, waypost.Preempted, "preempted"),
        (signal.SIGINT, KeyboardInterrupt, "interrupted"),
    ):
        with pytest.raises(error):
            before = signal.signal(signal.SIGINT, signal.default_int_handler)
            start(20, tools.status(run).step + 2, [lambda number=number: signal.raise_signal(number)])
        signal.signal(signal.SIGINT, before)
        assert tools.status(run).state == state
    status = start(20)
    assert (status.failures, status.preemptions, status.rollbacks, status.restarts) == ([], 1, 1, 2)


def test_a_job_between_two_epochs_is_running_and_a_kill_there_is_a_failure(run):
    def work(_):
        with waypost.Checkpointer(run, {}) as checkpointer:
            list(checkpointer.steps(5))
            assert tools.status(run).state == "running"
            os.kill(os.getpid(), signal.SIGKILL)

    assert run_alone(work, may_die=True).code == -signal.SIGKILL
    assert (status := tools.status(run)).state == "failed" and [each.step for each in status.failures] == [5]


@pytest.mark.parametrize(("last", "state"), [(3, "interrupted"), (9, "finished")])
def test_a_script_that_exits_without_closing_has_finished_only_if_its_loop_has(run, last, state):
    script = "import sys, waypost\nckpt = waypost.Checkpointer(sys.argv[1], {})\n"
    script += f"for step in ckpt.steps(5):\n    if step == {last}:\n        sys.exit(3)"
    subprocess.run([sys.executable, "-c", script, run], capture_output=True)
    assert tools.status(run).state == state


def test_a_cause_keeps_a_loader_workers_own_words_and_place(run, tmp_path):
    class Missing(list):
        def __getitem__(self, _):
            raise OSError(f"no {tmp_path}/x.bin")

    with pytest.raises(OSError), waypost.Checkpointer(run, {}) as checkpointer:
        for _ in checkpointer.steps(1):
            next(iter(torch.utils.data.DataLoader(Missing([1]), num_workers=1)))
    cause = tools.status(run).failures[0].cause
    assert cause.startswith("raised OSError: no ... (at test_status.py:") and cause.endswith(" in __getitem__)")


def test_a_wait_for_a_save_is_a_stall(run):
    url = scripted(run, lambda action, key: action == "write" and "step_" in key and time.sleep(0.1))
    with waypost.Checkpointer(url, {"x": torch.ones(1)}) as checkpointer:
        for step in (10, 20, 30):
            checkpointer.save(step).wait()
    assert tools.status(run).stall_seconds >= 0.3


def test_a_run_without_a_journal_tells_its_newest_step():
    run = Path(__file__).parents[1] / "fixtures" / "version-1"
    status = command("status", run, "--json").json
    assert (status["state"], status["step"], status["goodput"], status["failures"]) == ("unknown", 2, None, [])
    assert "no journal" in command("status", run).out and "Where the time went" not in tools.report(run)


def test_a_cause_stays_text(run):
    with waypost.Checkpointer(run, {}) as checkpointer:
        list(checkpointer.steps(1))
    files.leave_note(open_store(run), Blame(launch="other", time=1.0, certainty=CONFESSED, cause="<script>\x1b[2J"))
    assert "<script>\\x1b[2J" in command("status", run).out and "<script>" not in tools.report(run)


def launched(folder, script, *options):
    (folder / "train.py").write_text("import os, signal, time, waypost\n" + textwrap.dedent(script))
    return Command(folder, "run", "--standalone", "--local-addr=127.0.0.1", *options, "train.py", WAYPOST_RECOVERY=0)


@needs_proc
def test_a_job_that_is_slow_to_start_again_is_restarting_until_its_launcher_gives_up(tmp_path, run):
    script = """
    while waypost.recovery.context().restart_count:
        if os.path.exists("go"):
            raise OSError("the data set is gone")
        time.sleep(0.01)
    for step in waypost.Checkpointer("run", {}, every=1).steps(9):
        if step == 5:
            os.kill(os.getpid(), signal.SIGKILL)
    """
    with launched(tmp_path, script, "--max-restarts=1") as job:
        job.reach(lambda: "Restart 1" in job.output)
        job.reach(lambda: tools.status(run).state == "restarting")
        assert (status := tools.status(run)).alive and "restarting." in command("status", run).out
        assert [(each.step, each.cause) for each in status.failures] == [(4, "was killed by SIGKILL")]
        (tmp_path / "go").touch()
        assert job.wait() == 1, job.output
    assert (status := tools.status(run)).state == "failed" and "data set is gone" in status.failures[1].cause


@needs_proc
def test_a_run_that_has_finished_is_not_charged_for_later_failures_and_one_that_failed_at_its_end_finishes(tmp_path):
    script = """
    for name in ("first", "second"):
        with waypost.Checkpointer(name, {}) as checkpointer:
            for step in checkpointer.steps(3):
                pass
            if name == "second" and not waypost.recovery.context().restart_count:
                raise OSError("the evaluation has failed")
    """
    with launched(tmp_path, script) as job:
        assert job.wait() == 0, job.output
    found = [tools.status(tmp_path / name) for name in ("first", "second")]
    assert [(each.state, each.restarts, each.failure_count) for each in found] == [
        ("finished", 0, 0),
        ("finished", 1, 1),
    ]
