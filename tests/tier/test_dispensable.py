"""The tier never stands between a job and its location."""

import contextlib
import os
import shutil
import socket
import stat
import threading

import pytest
import torch
from command import steps_of
from kit import scripted
from ranks import run_ranks
from small_disk import fill, on_a_small_disk

import waypost
from waypost import Keep, Local
from waypost.recovery.tier.disk import Disk
from waypost.storage.local import LocalStore


def job(run, local, total, crash_at=None, size=1000, **options):
    """Returns the step that it resumed from."""
    state = {"x": torch.zeros(size)}
    with contextlib.suppress(KeyError), waypost.Checkpointer(run, state, local=local, **options) as checkpointer:
        resumed = checkpointer.resume()
        assert (state["x"] == resumed).all()
        for step in checkpointer.steps(total):
            if step == crash_at:
                raise KeyError
            state["x"] += 1
    return resumed


def assert_holds(run, steps):
    assert [(each.step, each.read("x").unique().item()) for each in waypost.checkpoints(run)] == [(n, n) for n in steps]


def test_a_tier_that_is_too_small(run, tmp_path):
    on_a_small_disk(
        tmp_path / "tier", 1, lambda: job(run, Local(tmp_path / "tier", every=1), 45, None, 10**6, every=20)
    )
    assert_holds(run, [20, 40, 45])
    assert len(os.listdir(run / "attempts")) < 15, "it is not tried at every step"


def test_a_tier_that_fills_after_it_has_taken_part_of_the_snapshot(run, tmp_path):
    tier, failed = tmp_path / "tier", []

    def work():
        write = LocalStore.write

        def crowded(store, key, chunks, size):
            def with_a_rival():
                for number, chunk in enumerate(chunks):
                    if number == 2 and store.url.startswith(str(tier)):
                        fill(tier)
                        failed.append(key)
                    yield chunk

            write(store, key, with_a_rival(), size)

        LocalStore.write, Disk.is_in_memory = crowded, lambda _: False
        with waypost.Checkpointer(run, {"x": torch.ones(10**7)}, local=Local(tier)) as checkpointer:
            assert checkpointer.save(1).wait().url.startswith(str(run)) and failed

    on_a_small_disk(tier, 100, work)
    assert_holds(run, [1])


def test_a_tier_that_can_be_neither_read_nor_written(run, tmp_path, caplog):
    job(run, None, 4)
    (tmp_path / "tier").write_text("a file")
    assert job(run, Local(tmp_path / "tier", every=1), 8, every=3) == 4
    assert_holds(run, [4, 6, 8])
    assert "The local tier is passed over" in caplog.text and "goes straight to" in caplog.text


@pytest.mark.parametrize("lost_step", [2, 5], ids=["scheduled", "last"])
def test_a_tier_that_loses_a_checkpoint_before_its_upload(run, tmp_path, lost_step):
    lost = []

    def script(operation, key):
        if operation == "create" and key.startswith(f"step_{lost_step:08}") and not lost:
            lost.extend((tmp_path / "tier").rglob("*.safetensors"))
            for path in lost:
                path.unlink(missing_ok=True)

    job(scripted(run, script), Local(tmp_path / "tier"), 5, every=2)
    assert lost and steps_of(run)[-2:] == [4, 5]
    assert_holds(run, steps_of(run))


@pytest.mark.parametrize("replicas", [0, 1])
def test_peers_that_cannot_be_reached(run, tmp_path, replicas):
    def work(rank, node, *arguments):
        connect, refused = socket.create_connection, []

        def firewall(address, *rest):
            if threading.current_thread().name != "MainThread" or rest != (1,):  # Not a server's own wake-up.
                refused.append(address)
                raise TimeoutError("timed out")
            return connect(address, *rest)

        socket.create_connection = firewall
        local = Local(tmp_path / f"node{node(rank)}", every=1, replicas=replicas)
        return job(run, local, *arguments, every=5), len(refused)

    assert [bool(refused) for _, refused in run_ranks(2, work, lambda rank: rank, 20, 8)] == [bool(replicas)] * 2
    for step, refused in run_ranks(2, work, lambda rank: 1 - rank, 10):
        assert step == 5 and refused
    assert_holds(run, [5, 10])


def test_save_after_a_local_save_of_that_step_stores_the_state_and_metrics_of_the_call(run, tmp_path):
    state, local = {"seen": 0}, Local(tmp_path / "tier", every=1)
    with waypost.Checkpointer(run, state, keep=Keep(last=1, lowest="val"), local=local) as checkpointer:
        for step, val in enumerate((0.1, 0.5, 0.9), 1):
            checkpointer.maybe_save(step)
            state["seen"] = step
            checkpointer.save(step, metrics={"val": val})
    kept = [(each.step, each.metrics["val"], each.read("seen")) for each in waypost.checkpoints(run)]
    assert kept == [(1, 0.1, 1), (3, 0.9, 3)]


def test_the_folders_of_dead_jobs_are_reclaimed_where_that_loses_nothing(tmp_path):
    tier = tmp_path / "tier"
    local = Local(tier, every=1)
    for name, crash_at in {"safe": 6, "gone": 8, "passed": 8, "ahead": 8}.items():
        job(tmp_path / name, local, 20, crash_at, every=5)
    shutil.rmtree(tmp_path / "gone")
    job(tmp_path / "passed", None, 9)
    with waypost.Checkpointer(tmp_path / "alive", {}, local=local) as alive:
        alive.save(1)
        alive.wait()
        job(tmp_path / "new", local, 1)
        assert sorted(path.name[:13] for path in tier.glob("*/*/step_*")) == ["step_00000001", "step_00000007"]
        assert len(list(tier.glob("run-*"))) == 2
    assert job(tmp_path / "ahead", local, 9) == 7


def test_a_run_on_a_volume_that_is_not_mounted_is_not_taken_for_gone(tmp_path):
    local = Local(tmp_path / "tier", every=1)
    on_a_small_disk(tmp_path / "volume", 4, lambda: job(tmp_path / "volume" / "run", local, 9, 4))
    job(tmp_path / "new", local, 1)
    assert [path.name[:13] for path in (tmp_path / "tier").glob("*/*/step_*")] == ["step_00000003"]


@pytest.mark.parametrize("has_location", [True, False])
@pytest.mark.parametrize("exists", [True, False])
def test_other_users_can_read_nothing_in_the_tier(run, tmp_path, has_location, exists):
    tier = tmp_path / "tier"
    if exists:
        tier.mkdir()
    job(run if has_location else None, Local(tier, every=1), 9, 3, config={"a": 1})
    made = [*tier.rglob("*"), *[tier] * (not exists)]
    assert any(path.suffix == ".safetensors" for path in made)
    assert [path for path in made if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)] == []
