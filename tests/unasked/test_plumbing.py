"""Every snapshot loads, and a job outlives what befalls Waypost's own files and helpers."""

import os
import shutil
import tempfile
import textwrap

import psutil
import pytest
import torch
from command import command, steps_of
from hurry import die, settle, snapshot_every_step
from jobs import Command, needs_proc, until
from kit import caught, reseal
from ranks import run_ranks
from small_disk import fill, on_a_small_disk

import waypost
from waypost.host import has_exited


@pytest.mark.parametrize(
    ("begins_tied", "odd_rank", "last"), [(False, 0, 6), (False, 1, 3), (True, 0, 3), (True, 1, 6)]
)
def test_a_tie_that_appears_or_breaks_on_one_rank_costs_one_snapshot_at_most(run, ram, begins_tied, odd_rank, last):
    def state_at(step, rank):
        state = {"a": torch.full((4,), 10.0 * step + rank)}
        is_tied = begins_tied != (rank == odd_rank and step >= 3)
        return state | {"b": state["a"] if is_tied else -state["a"]}

    def killed(rank):
        snapshot_every_step(ram)
        with waypost.Checkpointer(run, state := state_at(0, rank)) as checkpointer:
            for step in checkpointer.steps(9):
                settle(checkpointer)
                if step > last:
                    die()
                state.update(state_at(step, rank))

    def again(rank):
        snapshot_every_step(ram)
        with waypost.Checkpointer(run, state := {"a": torch.zeros(4), "b": torch.zeros(4)}) as checkpointer:
            step = checkpointer.resume()
            assert all(torch.equal(state[key], value) for key, value in state_at(step, rank).items())
            list(checkpointer.steps(step))
        return step

    assert [each.code for each in run_ranks(2, killed, may_die=True)] == [-9, -9]
    (step,) = set(run_ranks(2, again))
    assert step in ([2, 3] if last == 3 else [6]) and steps_of(run) == [step]
    command("verify", run)


@pytest.mark.parametrize("flags", [[], ["--quick"]])
@pytest.mark.parametrize(
    "change",
    [
        lambda entries: entries.update(x=entries["x"] | {"shape": [2, 3]}),
        lambda entries: entries.update(x=entries["x"] | {"dtype": "int32"}),
        lambda entries: entries.update(x=entries["x"] | {"part": "optim"}),
        lambda entries: entries.update(tied=entries["x"]),
        lambda entries: entries.update(tied={"type": "alias", "of": "nothing"}),
    ],
    ids=["shape", "dtype", "part", "name", "alias"],
)
def test_verify_refuses_a_record_that_names_what_its_shard_lacks(run, change, flags):
    waypost.save(run, state := dict.fromkeys(["x", "tied"], torch.ones(6)), step=1)
    command("verify", run, *flags)
    reseal(next(run.glob("step_*/checkpoint.json")), lambda record: change(record["entries"]))
    assert caught(lambda: [waypost.checkpoints(run)[0].read(key) for key in state])[0]
    command("verify", run, *flags, code=1)


JOB = """
    import os, pathlib, time
    import torch, torch.distributed as dist
    import waypost

    dist.init_process_group("gloo")
    state, rank = {"x": torch.zeros(3)}, dist.get_rank()
    with waypost.Checkpointer("run", state) as checkpointer:
        for step in checkpointer.steps(12):
            if step % 3 == 0 and not os.path.exists(f"go-{step}"):
                checkpointer.wait()
                pathlib.Path(f"at-{step}-{rank}-{os.getpid()}").touch()
                while not os.path.exists(f"go-{step}"):
                    time.sleep(0.01)
            state["x"] += 1
            dist.barrier()
    dist.barrier()
    dist.destroy_process_group()
"""


def launch(folder, tier, ranks, **environment):
    (folder / "job.py").write_text(textwrap.dedent(JOB))
    options = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
    return Command(
        folder, "run", *options, "job.py", WAYPOST_RECOVERY_PATH=tier, _WAYPOST_WAIT_SCALE=0.1, **environment
    )


def trainer_at(job, folder, step, rank=0):
    job.reach(lambda: list(folder.glob(f"at-{step}-{rank}-*")))
    return psutil.Process(int(next(folder.glob(f"at-{step}-{rank}-*")).name.split("-")[-1]))


def go_on(folder, *steps):
    for step in steps:
        (folder / f"go-{step}").touch()


def assert_finishes(job, folder):
    assert job.wait() == 0, job.output
    assert [(each.step, each.read("x")[0]) for each in waypost.checkpoints(folder / "run")][-1] == (12, 12)


@needs_proc
def test_a_job_outlives_the_sidecar_of_any_rank(tmp_path, ram):
    with launch(tmp_path, ram, 2) as job:
        for step, rank in ((3, 1), (6, 0)):
            trainer = trainer_at(job, tmp_path, step, rank)
            helpers = [each for each in trainer.parent().children() if each != trainer]  # With any template.
            assert helpers
            for helper in helpers:
                helper.kill()
                until(lambda helper=helper: has_exited(helper.pid), "the helper's death")
            go_on(tmp_path, step)
        trainer_at(job, tmp_path, 9, 1).kill()
        go_on(tmp_path, 9, 12)
        assert_finishes(job, tmp_path)
        assert "rank 1 on" in job.output and "was killed by SIGKILL" in job.output and job.pids() == []


@needs_proc
def test_a_job_and_its_restarts_outlive_an_emptied_and_then_full_tmpdir(tmp_path, ram):
    def work():
        with launch(tmp_path, ram, 1, TMPDIR=disk) as job:
            trainer = trainer_at(job, tmp_path, 3)
            assert list(disk.iterdir())
            for path in disk.iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            trainer.kill()
            go_on(tmp_path, 3)
            trainer = trainer_at(job, tmp_path, 6)
            fill(disk)
            trainer.kill()
            go_on(tmp_path, 6)
            trainer_at(job, tmp_path, 9).parent().kill()
            go_on(tmp_path, 9, 12)
            assert_finishes(job, tmp_path)
            assert job.output.count("was killed by SIGKILL") == 2 and "new supervisors" in job.output

    on_a_small_disk(disk := tmp_path / "disk", 2, work)


def test_a_lone_job_outlives_a_full_tmpdir(run, tmp_path):
    def work():
        os.environ["TMPDIR"] = tempfile.tempdir = str(disk)
        fill(disk)
        with waypost.Checkpointer(run, {"x": torch.ones(3)}, every=2) as checkpointer:
            list(checkpointer.steps(4))

    on_a_small_disk(disk := tmp_path / "disk", 1, work)
    assert steps_of(run) == [2, 4]
