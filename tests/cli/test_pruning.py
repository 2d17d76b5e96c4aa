import threading

import pytest
import torch
from command import command, fill, shard_of, steps_of
from kit import files_under, flip, scripted

import waypost
from waypost import tools

STEPS = (10, 20, 30, 40, 50, 60)


def test_prune_says_why_each_stays_and_a_dry_run_changes_nothing(run):
    fill(run, STEPS)
    (run / "step_00000010-a0001/notes.txt").write_text("mine")
    command("pin", f"{run}@30")
    before, policy = files_under(run), ["--last", 1, "--every", 40, "--lowest", "loss:1"]
    planned = command("prune", run, *policy, "--dry-run", "--json").json
    assert files_under(run) == before
    assert {each["step"]: each["reasons"] for each in planned} == {
        10: [],
        20: ["lowest loss"],
        30: ["pinned"],
        40: ["every 40"],
        50: [],
        60: ["newest", "last 1"],
    }
    assert command("prune", run, *policy).row(50)[-1] == "deleted"
    assert steps_of(run) == [20, 30, 40, 60]
    assert (run / "step_00000010-a0001/notes.txt").read_text() == "mine"
    command("unpin", f"{run}@30")
    command("prune", f"{run}@30", "--last", 1)
    assert steps_of(run) == [20, 40, 60]


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ([], "needs a policy"),
        (["--last", 0], "--last"),
        (["--lowest", "los"], "are: loss"),
        (["--lowest", "loss:0"], ""),
    ],
)
def test_without_a_sound_policy_nothing_is_deleted(run, flags, why):
    fill(run)
    assert why in command("prune", run, *flags, code=2).err
    assert steps_of(run) == [10, 20, 30]


def test_a_newest_checkpoint_that_lost_a_file_does_not_displace_the_last_whole_one(run):
    fill(run)
    shard_of(run, 30).unlink()
    command("prune", run, "--last", 1)
    assert steps_of(run) == [20, 30]
    shard_of(run, 20).unlink()
    assert "nothing was deleted" in command("prune", run, "--last", 1, "--damaged", code=1).err


def test_damaged_and_off_line_checkpoints_go_only_on_request(run):
    model, optimizer = fill(run, STEPS)
    command("pin", run)
    with waypost.Checkpointer(run, {"model": model, "optim": optimizer}) as checkpointer:
        checkpointer.resume(step=30)
        checkpointer.save(35)
    flip(run / "step_00000010-a0001/checkpoint.json", at=60)
    flip(shard_of(run, 20))
    command("verify", run, code=1)

    def left(*flags):
        command("prune", run, "--last", 1, *flags)
        return [each.step for each in tools.list_checkpoints(run, all=True)]

    assert left() == [10, 20, 35, 40, 50, 60]
    assert left("--damaged") == [35, 40, 50, 60]
    assert left("--off-line") == [35, 60]


@pytest.mark.parametrize("event", ["pin", "resume"])
def test_what_is_pinned_or_resumed_from_during_a_prune_stays(run, event):
    model, optimizer = fill(run)
    pending = [event]

    def meanwhile(operation, key):
        if operation == "delete" and pending and pending.pop():
            if event == "pin":
                tools.pin(f"{run}@20")
                return
            with waypost.Checkpointer(run, {"model": model, "optim": optimizer}) as checkpointer:
                checkpointer.resume(step=20)
                checkpointer.save(21)

    results = tools.prune(scripted(run, meanwhile), waypost.Keep(last=1))
    assert not pending and results[1].reasons
    assert steps_of(run)[0] == 20


def test_prune_leaves_a_save_that_is_being_written_and_the_job_goes_on(run):
    writing, pruned = threading.Event(), threading.Event()

    def hold(operation, key):
        if operation == "create" and key == "step_00000003-a0001/checkpoint.json":
            writing.set()
            assert pruned.wait(60)

    with waypost.Checkpointer(scripted(run, hold), {"w": torch.ones(3)}) as checkpointer:
        for step in (1, 2, 3):
            checkpointer.save(step)
        assert writing.wait(60)
        try:
            command("prune", run, "--last", 1, "--damaged", "--off-line")
        finally:
            pruned.set()
        checkpointer.save(4)
    assert steps_of(run) == [2, 3, 4]
    command("verify", run)


def test_a_flipped_bit_in_the_newest_checkpoint_does_not_cost_the_last_whole_one(tmp_path):
    for step in (1, 2):
        waypost.save(tmp_path, {"x": torch.ones(9)}, step=step)
    flip(next(tmp_path.glob("step_00000002-*/*.safetensors")))
    waypost.tools.prune(tmp_path, waypost.Keep(last=1))
    assert waypost.load(tmp_path, {"x": None}).step == 1
