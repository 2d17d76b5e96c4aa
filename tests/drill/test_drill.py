import importlib
import json
import os
import re
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from command import command, steps_of
from jobs import Command, needs_proc, until
from ranks import run_alone

import waypost
from waypost.drill.options import parse
from waypost.journal import spool

pytestmark = needs_proc
SCRIPT = str(Path(__file__).with_name("script.py"))


def drill(folder, *quirks, code, options=(), steps=3, **environment):
    """What it printed. torchrun forks the ranks here, which spares each start the import of torch."""
    line = ["drill", "--run-path", "--start-method=fork", "--steps", steps, "--seed=1", *options, SCRIPT, *quirks]

    def run(_):
        with tempfile.TemporaryDirectory() as temporary:
            for module in ("drill.plugin", "training.checkpointer"):
                importlib.import_module(f"waypost.{module}")
            os.chdir(folder)
            os.environ.update(environment, TMPDIR=temporary)
            tempfile.tempdir = None
            said = command(*line, code=code)
            assert os.listdir(temporary) == []
        return said.err + said.out

    printed = run_alone(run)
    assert ("resumes exactly" in printed) == (code == 0)
    return printed


def files_in(*folders):
    paths = [path for folder in folders for path in (folder, *folder.rglob("*"))]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def starts(folder):
    return len((folder / "starts").read_text())


def test_a_sound_script_resumes_exactly_and_nothing_real_is_touched(tmp_path, run):
    for location in (run, run / "base", tmp_path / "side"):
        for step in (100, 200):
            waypost.save(location, {"model": torch.nn.Linear(4, 1)}, step=step)
    (run / "notes.txt").write_text("mine")
    before = files_in(run, tmp_path / "side")
    real_job = ["--max-restarts=3", "--log-dir=logs", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:1"]
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    (temporary / "staged").write_text("data")
    variables = {"WAYPOST_RECOVERY": 1, "WAYPOST_RECOVERY_PATH": tmp_path / "tier", "TMPDIR": temporary}
    with Command(tmp_path, "drill", "--nproc-per-node", 2, "--steps", 3, *real_job, SCRIPT, "busy", **variables) as job:
        assert job.wait() == 0, job.output
        assert job.pids() == [] and os.listdir(temporary) == ["staged"]
    assert [heading.run for _, heading, _, _ in spool._files(spool._stem(None)) if str(temporary) in heading.run] == []
    assert "resumes exactly: after 2 kills, all 3 checkpoints of data, model, momentum, seen" in job.output
    assert "after step 2, before its save" in job.output and "during the save of step 2" in job.output
    assert files_in(run, tmp_path / "side") == before
    made = {path.name for path in tmp_path.iterdir() if not path.name.startswith("output-")}
    assert made == {"run", "side", "tmp", "starts", "init-0", "resume-1"} and starts(tmp_path) == 4


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_job_ends_with_the_drill(tmp_path, run, number):
    with Command(tmp_path, "drill", "--run-path", "--start-method=fork", SCRIPT, "hangs") as job:
        job.reach((tmp_path / "hanging").exists)
        assert len(job.pids()) >= 3 and os.listdir(job.temporary)
        job.process.send_signal(number)
        if number == signal.SIGINT:
            assert job.wait() == 130
            assert job.pids() == os.listdir(job.temporary) == []
        else:
            until(lambda: not job.pids(), "the job to end")
    assert not run.exists()


def test_a_run_in_a_bucket_is_left_alone(tmp_path, minio, no_cloud):
    url, options = minio.new_url(), minio.options()
    waypost.save(url, {"n": 1}, step=7, storage_options=options)
    drill(tmp_path, "bucket", code=0, BUCKET_RUN=url, BUCKET_OPTIONS=json.dumps(options))
    assert [
        (each.step, each.attempt) for each in waypost.tools.list_checkpoints(url, all=True, storage_options=options)
    ] == [(7, 1)]


def test_a_script_that_first_looks_at_its_real_run_is_drilled_from_the_start_to_its_end(tmp_path, run):
    waypost.save(run, {"n": 1}, step=100)
    assert "all 2 checkpoints" in drill(tmp_path, "peeks", "short", code=0, steps=12)
    assert starts(tmp_path) == 5 and steps_of(run) == [100] and (tmp_path / "ended").exists()


def test_state_left_out_is_named_by_step_and_key(tmp_path):
    printed = drill(tmp_path, "forgets", "counts-outside", code=1, steps=6)
    resumed = int(re.search(r"Resumed from step (\d)", printed)[1])
    assert f"at step {resumed + 1}, after resuming from step {resumed}" in printed and "state left out" in printed
    assert re.search(rf"seen +{resumed + 1} +1\n  model/weight\nLikely", printed)


def test_a_difference_on_one_rank_is_found(tmp_path):
    printed = drill(tmp_path, "last-rank-counts", code=1, options=["--nproc-per-node=2"])
    assert re.search(r"seen +2 +by rank \[2, 1\]", printed)


def test_training_that_is_not_deterministic_is_told_from_state_left_out(tmp_path):
    printed = drill(tmp_path, "unseeded", code=1)
    assert "at step 1, with no kill" in printed and "not deterministic" in printed and "left out" not in printed


def test_a_loop_that_counts_from_zero_gets_a_hint(tmp_path):
    assert "if it counts from 0" in drill(tmp_path, "from-zero", code=1)


def test_a_clock_and_ignored_keys_raise_no_alarm(tmp_path):
    printed = drill(tmp_path, "clock", "counts-outside", code=0, options=["--ignore", "se*"])
    assert "of data, model, momentum are equal" in printed and "as clocks do: now." in printed


def test_a_script_that_saves_by_hand_is_killed_at_its_own_saves(tmp_path):
    printed = drill(tmp_path, "by-hand", code=0, steps=6)
    assert "all 3 checkpoints" in printed and "Resumed from step 2; killed rank 0 during the save of step 4" in printed


@pytest.mark.parametrize(
    ("quirk", "code", "said"),
    [
        ("save-only", 2, "Let a waypost.Checkpointer save"),
        ("two-runs", 2, "a drill follows one run"),
        ("fails", 5, r"(?s)with no kill, after step 1.*a bug of the script's"),
        ("fails-later", 5, r"(?s)started again after a kill.*a bug of the script's"),
        ("no-every", 6, "never saved up to step 3.*every="),
        ("idle", 6, "all its checkpoints hold the same"),
        ("no-resume", 7, "without loading a checkpoint"),
        ("from-one", 7, "counted from step 1"),
        ("new-location", 7, "the same location at every start"),
    ],
)
def test_a_script_that_cannot_be_judged_is_told_why(tmp_path, quirk, code, said):
    assert re.search(said, drill(tmp_path, quirk, code=code, steps=6 if quirk == "from-one" else 3))
    assert os.listdir(tmp_path) == ["starts"]


def test_a_program_without_waypost_never_saves():
    printed = run_alone(lambda _: command("drill", "--no-python", "echo", "hello", code=6).err)
    assert "without making a waypost.Checkpointer" in printed and "hello" in printed


def test_a_kill_that_does_not_fire_is_no_pass(tmp_path):
    assert "never killed as planned" in drill(tmp_path, "quits", code=5)


def test_a_script_that_hangs_is_given_up(tmp_path):
    assert "raise --hang-timeout" in drill(tmp_path, "hangs", code=5, options=["--hang-timeout=1"])


@pytest.mark.parametrize(("glob", "said"), [("modle", "matches no key"), ("*", "Ignore less")])
def test_ignoring_nothing_or_everything_is_refused(tmp_path, glob, said):
    assert said in drill(tmp_path, code=2, options=["--ignore", glob])


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (["absent.py"], "There is no script absent.py"),
        (["--nnodes=2", SCRIPT], "this machine alone"),
        (["--steps=1", SCRIPT], "Give 2 or more"),
        (["--hang-timeout=soon", SCRIPT], "--hang-timeout"),
    ],
)
def test_a_bad_option_is_refused(line, said):
    assert said in command("drill", *line, code=2).err


def test_an_option_that_torchrun_refuses_is_not_blamed_on_the_script(tmp_path):
    assert "torchrun refused its options" in drill(tmp_path, code=2, options=["--nproc-per-node=lots"])


def test_options_after_the_script_are_its_own():
    options = parse(["--steps", "5", "--nproc-per-node", "2", "--ignore", SCRIPT, SCRIPT, "--steps", "9", "--seed=1"])
    assert (options.steps, options.line) == (5, ["--nproc-per-node", "2", SCRIPT, "--steps", "9", "--seed=1"])
