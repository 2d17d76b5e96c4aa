"""Runs on real FUSE mounts that lack what NFS 4.1 and Mountpoint for S3 lack."""

import os
import threading
import time

import pytest
import torch
from command import command
from ranks import run_ranks
from storage.faulty import half
from storage.mounts import mounted

import waypost
from waypost import Keep
from waypost.journal import keeper
from waypost.storage.files import allocate

on_buckets = pytest.mark.parametrize("mount", ["Bucket", "DefaultBucket"], indirect=True)
on_a_bucket = pytest.mark.parametrize("mount", ["Bucket"], indirect=True)


@pytest.fixture
def mount(request, tmp_path):
    with mounted(tmp_path, request.param) as found:
        yield found


def until(is_so):
    while not is_so():
        time.sleep(0.02)


@pytest.mark.parametrize("mount", ["OldNfs", "Bucket"], indirect=True)
def test_a_large_shard_takes_few_writes_and_all_in_order(mount):
    point, log = mount
    waypost.save(point / "run", {"w": (weights := torch.rand(3 << 20))}, step=1)
    waypost.load(point / "run", loaded := {"w": None})
    assert torch.equal(loaded["w"], weights)
    assert 0 < log.read_text().count("write") < 200 and "refused" not in log.read_text()


@pytest.mark.parametrize("mount", ["OldNfs"], indirect=True)
def test_room_is_taken_in_few_writes_and_what_the_file_held_stays(mount):
    point, log = mount
    with open(point / "slot", "w+b", buffering=0) as file:
        file.write(b"held")
        allocate(file.fileno(), 0, 8 << 20)
    assert (point / "slot").read_bytes() == b"held".ljust(8 << 20, b"\0") and log.read_text().count("write") < 100


@on_buckets
def test_a_job_trains_resumes_and_is_reported_rightly(mount, monkeypatch, request):
    (point, log), state = mount, {"w": torch.zeros(4)}
    run, may_delete = point / "run", request.node.callspec.id == "Bucket"
    monkeypatch.setattr(keeper, "FIRST_WRITE_S", 0)
    monkeypatch.setattr(keeper, "WRITE_EVERY_S", 0.02)
    for start in (0, 3):
        refusals, state["w"] = log.read_text().count("refused overwrite"), torch.zeros(4)
        with waypost.Checkpointer(run, state, every=1, keep=Keep(last=1)) as checkpointer:
            for step in checkpointer.steps(start + 3):
                state["w"] += 1
                if step == start + 2:  # The journal has come round to its first file again.
                    until(lambda seen=refusals: log.read_text().count("refused overwrite") > seen + 1)
        assert state["w"].tolist() == [start + 3] * 4
        # As on another node, which has no spool of the job's.
        status = command("status", point.with_name("behind") / "run", "--json").json
        assert (status["state"], status["step"], status["failure_count"]) == ("finished", start + 3, 0)
        waypost.checkpoints(run)[-1].pin()
    assert [each.step for each in waypost.checkpoints(run)] == ([3, 6] if may_delete else [1, 2, 3, 4, 5, 6])
    assert command("status", run, "--json").json["state"] == "finished"
    command("verify", run)
    assert may_delete == ("--allow-delete" not in command("doctor", run, code=int(not may_delete)).out)


@on_a_bucket
def test_ranks_save_through_a_tier_and_a_follower_holds_a_lease(mount, tmp_path):
    run = mount[0] / "run"

    def train(rank):
        with waypost.Checkpointer(run, half(rank, 1), local=waypost.Local(tmp_path / "tier")) as checkpointer:
            checkpointer.save(1)

    run_ranks(2, train)
    for checkpoint in waypost.follow(run):
        waypost.save(run, {"x": 2}, step=2)
        waypost.save(run, {"x": 3}, step=3)
        command("prune", run, "--last", "1")
        assert waypost.checkpoints(run)[0].step == 1
        assert checkpoint.read("weights").tolist() == [10.0] * 4 + [11.0] * 4
        break


@on_a_bucket
def test_files_are_replaced_and_runs_copied_without_a_rename(mount, tmp_path):
    point, log = mount
    for text in ("first", "second"):
        with waypost.storage.open(point / "notes.txt", "w") as file:
            file.write(text)
    assert os.listdir(point) == ["notes.txt"] and (point / "notes.txt").read_text() == "second"
    assert "refused overwrite" in log.read_text()
    waypost.save(tmp_path / "run", {"model": torch.nn.Linear(2, 2)}, step=1)
    command("copy", tmp_path / "run", point / "run")
    for flags in ([], ["--overwrite"]):
        command("export", point / "run", point / "export", *flags)
    assert os.listdir(point / "export") == ["model.safetensors"]


@on_a_bucket
def test_a_reader_waits_for_a_file_that_is_being_uploaded(mount):
    point, log = mount
    waypost.save(point / "run", {"x": 1}, step=1)
    (record,) = point.glob("run/*/checkpoint.json")
    data = record.read_bytes()
    record.unlink()
    with open(record, "wb", buffering=0) as file:
        file.write(data)
        finish = threading.Thread(
            target=lambda: (until(lambda: "early read" in log.read_text()), os.fsync(file)), daemon=True
        )
        finish.start()
        assert waypost.load(point / "run", {"x": None}).step == 1
        finish.join()


@on_a_bucket
@pytest.mark.parametrize("torn", ["checkpoint.json", "attempt"])
def test_a_kill_that_tears_the_first_record_or_claim_costs_nothing(mount, torn):
    def save_and_die():
        writev = os.writev

        def dying(fd, buffers):
            if torn in (name := os.readlink(f"/proc/self/fd/{fd}")) and name.endswith(".json"):
                writev(fd, [buffers[0][:50]])
                os._exit(9)
            return writev(fd, buffers)

        os.writev = dying
        waypost.save(run, {"x": 1}, step=1)

    run = mount[0] / "run"
    if not (child := os.fork()):
        try:
            save_and_die()
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert [path.stat().st_size for path in run.rglob("*.json") if torn in str(path.relative_to(run))] == [50]
    with waypost.Checkpointer(run, state := {"x": 0}, keep=Keep(last=1)) as checkpointer:
        assert checkpointer.resume() == state["x"] == (torn != "attempt")
        checkpointer.save(2)
    assert [path.name[:13] for path in run.glob("step_*")] == ["step_00000002"]
