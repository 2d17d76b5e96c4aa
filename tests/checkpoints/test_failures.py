"""A rank that raises, dies or never calls: all learn who and why, nothing hangs, and the next save works."""

import itertools
import os
import resource
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from kit import Box, caught, scripted
from ranks import Died, run_alone, run_ranks

import waypost
from waypost.training import exchange


def steps_of(run):
    return [checkpoint.step for checkpoint in waypost.checkpoints(run)]


def save_and_wait(checkpointer, step):
    return caught(lambda: checkpointer.save(step).wait())


class Faulty(Box):
    broken = False

    def state_dict(self):
        if self.broken:
            raise KeyError("no such thing")
        return {}

    def load_state_dict(self, state):
        self.state_dict()


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_rank_that_raises_in_state_dict(run, culprit):
    def work(rank):
        with waypost.Checkpointer(run, {"o": (faulty := Faulty())}) as checkpointer:
            checkpointer.save(1).wait()
            faulty.broken = rank == culprit
            outcome = save_and_wait(checkpointer, 2)
            faulty.broken = False
            checkpointer.save(2)
        return outcome

    outcomes = run_ranks(3, work)
    assert outcomes.pop(culprit)[0] == "KeyError"
    for kind, text in outcomes:
        assert kind == "RankError" and f"rank {culprit} raised KeyError" in text and "no such thing" in text
        assert "Step 2 was not saved" in text and "Step 1 is intact" in text
    assert steps_of(run) == [1, 2]


def test_a_rank_that_raises_in_load_state_dict(run):
    class Refusing(Box):
        def load_state_dict(self, state):
            assert dist.get_rank() == 0, "not on this rank"

    waypost.save(run, {"o": Box({})})
    (kind, text), (own, _) = run_ranks(2, lambda rank: caught(waypost.load, run, {"o": Refusing()}))
    assert (kind, own) == ("RankError", "AssertionError") and "rank 1" in text and "not on this rank" in text


def test_an_unsupported_value_on_one_rank(run):
    for kind, text in run_ranks(2, lambda rank: caught(waypost.save, run, {"x": [object() if rank else 1]})):
        assert kind == "UnsavableError" and "x/0 is a builtins.object" in text


@pytest.mark.parametrize("absent", [0, 1])
@pytest.mark.parametrize("first", [True, False], ids=["at the first save", "at a later one"])
def test_a_rank_that_never_calls(run, absent, first):
    def work(rank):
        with waypost.Checkpointer(run, {"x": 1}, timeout="3500ms") as checkpointer:
            if not first:
                dist.barrier()
                checkpointer.save(1).wait()
            outcome = None if rank == absent else save_and_wait(checkpointer, 2)
            dist.barrier()
            checkpointer.save(3)
        return outcome

    kind, text = run_ranks(2, work)[1 - absent]
    assert kind == "RankError" and f"rank {absent} did not call save(step=2) within 3.5 s" in text
    assert steps_of(run) == [1, 3][first:]


def test_ranks_that_are_a_save_apart_are_told_and_come_together_again(run):
    def work(rank):
        with waypost.Checkpointer(run, {"x": 1}) as checkpointer:
            return {step: save_and_wait(checkpointer, step) for step in [1, 2, 3][rank:]}

    first, second = run_ranks(2, work)
    assert "rank 0 called save(step=1); rank 1 called save(step=2)" in first[1][1]
    assert [first[2][0], second[2][0], first[3][0], second[3][0]] == ["RankError", "RankError", None, None]
    assert steps_of(run) == [3]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_while_writing(run, victim):
    def work(rank):
        def script(operation, key):
            if rank == victim and operation == "write" and "step_00000002" in key:
                os.kill(os.getpid(), signal.SIGKILL)

        checkpointer = waypost.Checkpointer(scripted(run, script), {"x": torch.full((2,), rank)})
        checkpointer.save(1).wait()
        return save_and_wait(checkpointer, 2)

    outcomes = run_ranks(3, work, may_die=True, timeout_s=60)
    assert outcomes.pop(victim).code == -signal.SIGKILL
    assert all(kind == "RankError" and f"rank {victim}" in text for kind, text in outcomes)
    (checkpoint,) = waypost.checkpoints(run)
    checkpoint.verify()


def test_a_disk_that_fills_on_one_rank(run):
    def work(rank):
        with waypost.Checkpointer(run, {"x": torch.full((100_000,), rank)}) as checkpointer:
            checkpointer.save(1).wait()
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000 if rank else limits[0], limits[1]))
            outcome = save_and_wait(checkpointer, 2)
            dist.barrier()
            left = [path.name for path in run.glob("step_*2-*/*")]
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            checkpointer.save(2)
        return *outcome, left

    for kind, text, left in run_ranks(2, work):
        assert kind == "StorageError" and "state.shard_001_of_002.safetensors: File too large" in text
        assert left == ["intent.json"]
    assert sorted(path.name for path in run.glob("step_*")) == ["step_00000001-a0001", "step_00000002-a0002"]


def test_a_path_that_is_not_shared_is_explained(tmp_path):
    for kind, text in run_ranks(2, lambda rank: caught(waypost.save, tmp_path / f"node{rank}", {"x": rank})):
        assert kind == "StorageError" and "node1 is not shared with rank 0" in text
    waypost.save(tmp_path / "node0", {"x": 1})
    for kind, text in run_ranks(2, lambda rank: caught(waypost.load, tmp_path / f"node{rank}", {"x": 0})):
        assert kind == "NotFoundError" and "is not shared" in text


def test_saves_overlap_the_loops_collectives(run):
    def work(rank):
        with waypost.Checkpointer(run, {"x": (total := torch.zeros(1))}, every=1) as checkpointer:
            for _ in checkpointer.steps(20):
                for _ in range(5):
                    dist.all_reduce(one := torch.ones(1))
                    total += one
        return total.item()

    assert run_ranks(2, work) == [200, 200]
    assert [checkpoint.read("x").item() for checkpoint in waypost.checkpoints(run)] == list(range(10, 201, 10))


def test_a_kill_at_any_storage_operation_leaves_a_whole_checkpoint(tmp_path):
    def work(_, run, fatal):
        counter = itertools.count()

        def script(operation, key):
            if operation in ("write", "create", "delete", "remove_folder") and next(counter) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)

        state = {"model": torch.nn.Linear(2, 2), "n": 0}
        location = scripted(run, script, with_journal=True)
        with waypost.Checkpointer(location, state, every=1, keep=waypost.Keep(last=1), config={}) as checkpointer:
            for step in checkpointer.steps(3):
                state["n"] = step
                state["model"].bias.data.fill_(step)

    for fatal in itertools.count():
        run = tmp_path / str(fatal)
        waypost.save(run, {"model": torch.nn.Linear(2, 2), "n": 1}, step=1)
        (run / "notes.txt").write_text("mine")
        if not isinstance(run_alone(work, run, fatal, may_die=True), Died):
            break
        state = {"model": torch.nn.Linear(2, 2), "n": 0}
        with waypost.Checkpointer(run, state, keep=waypost.Keep(last=1)) as checkpointer:
            step = checkpointer.resume()
            assert state["n"] == step >= 1 and (step == 1 or state["model"].bias.tolist() == [step] * 2)
            for checkpoint in waypost.checkpoints(run):
                checkpoint.verify()
            checkpointer.save(9)
        left = sorted(path.name[:13] for path in run.iterdir())
        assert left == ["attempts", "journal", "marks", "notes.txt", "step_00000009"]
    assert fatal > 20


def test_a_script_that_ends_right_after_save_still_commits(run):
    script = f"import torch, waypost; waypost.Checkpointer({str(run)!r}, {{'x': torch.ones(10**7)}}).save(5)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert waypost.checkpoints(run)[0].read("x").sum() == 10**7


def test_the_store_is_left_as_it_was_found(run):
    def work(rank):
        exchange._EVERY_S = 3600  # Its posts come and go by the clock.
        store, counts = dist.group.WORLD.get_group_store(), []
        with waypost.Checkpointer(run, {"x": 1}, every=2, guard=waypost.Guard()) as checkpointer:
            for step in checkpointer.steps(21):
                if step in (5, 21):
                    checkpointer.wait()
                    dist.barrier()
                    counts.append(store.num_keys())
                    dist.barrier()
        return counts

    for early, late in run_ranks(2, work):
        assert early == late
