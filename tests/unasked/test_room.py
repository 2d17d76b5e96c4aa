"""Snapshots that nobody asked for leave the job its RAM disk and its memory."""

import os
import shutil

import psutil
import pytest
import torch
from command import command, steps_of
from hurry import die, settle, snapshot_every_step, snapshots_in
from jobs import until
from ranks import run_alone, run_ranks
from small_disk import on_a_small_disk

import waypost
from waypost import host

MIB = 1 << 20


def state_of(mib):
    return {"x": torch.zeros(mib * MIB, dtype=torch.uint8)}


def train(run, mib, look, **options):
    """What `look` returns in the fifth step of six."""
    with waypost.Checkpointer(run, state := state_of(mib), **options) as checkpointer:
        for step in checkpointer.steps(6):
            settle(checkpointer)
            if step == 5:
                seen = look()
            state["x"] += 1
            settle()
    assert waypost.checkpoints(run)[-1].read("x")[-1] == 6
    return seen


def leave_memory(folder, mib):
    """For a process of the test's own: the machine seems to have so much left."""
    (draft := folder / f"meminfo.{os.getpid()}").write_text(f"MemAvailable: {mib << 10} kB\n")
    draft.replace(folder / "meminfo")
    host.available_bytes.__defaults__ = (folder,)


@pytest.mark.parametrize(
    ("mib", "launcher", "slots"),
    [
        (6, {}, 2),
        (11, {}, 1),
        (19, {}, 0),
        (3, {"LOCAL_WORLD_SIZE": "4"}, 1),
        (3, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 1),
        (3, {"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, 0),
    ],
)
def test_all_ranks_of_a_node_take_a_quarter_of_a_small_ram_disk_at_most(run, tmp_path, mib, launcher, slots):
    def work():
        del os.environ["LOCAL_WORLD_SIZE"]
        os.environ.update(launcher)
        snapshot_every_step(disk)
        used, held = train(run, mib, lambda: (shutil.disk_usage(disk).used, snapshots_in(disk)))
        assert (used // MIB, held) == (slots * mib, [3, 4][2 - slots :])

    on_a_small_disk(disk := tmp_path / "disk", 64, work)


def test_a_tier_that_was_asked_for_takes_the_room_that_it_needs(run, tmp_path):
    def work():
        assert train(run, 19, lambda: snapshots_in(disk), local=waypost.Local(disk, every=1)) == [3, 4]

    on_a_small_disk(disk := tmp_path / "disk", 64, work)


def test_the_doctor_passes_the_states_that_get_two_slots(run, tmp_path):
    def work():
        snapshot_every_step(disk)
        command("doctor", run, "--state-size=6MiB")
        assert "two snapshots take" in " ".join(command("doctor", run, "--state-size=11MiB", code=1).out.split())

    on_a_small_disk(disk := tmp_path / "disk", 64, work)


def test_slots_are_given_back_in_the_middle_of_a_step_that_needs_their_room(run, tmp_path):
    def grow():
        assert snapshots_in(disk) == [3, 4]
        for mib, left in ((40, [4]), (16, [])):
            (disk / f"batch-{mib}").write_bytes(bytes(mib * MIB))
            until(lambda left=left: snapshots_in(disk) == left, f"only {left} to be held", 30)
            until(lambda left=left: shutil.disk_usage(disk).free > (17 if left else 7) * MIB, "the room", 30)
        (disk / "last").write_bytes(bytes(7 * MIB))

    def work():
        snapshot_every_step(disk)
        train(run, 6, grow)

    on_a_small_disk(disk := tmp_path / "disk", 64, work)


def test_ranks_that_no_launcher_has_counted_share_the_memory(run, ram, tmp_path):
    def work(_):
        del os.environ["LOCAL_WORLD_SIZE"]
        snapshot_every_step(ram)
        leave_memory(tmp_path, 320)
        return train(run, 24, lambda: snapshots_in(ram))

    assert run_ranks(2, work) == [[4], [4]]


@pytest.mark.parametrize(("free_mib", "peak_mib", "saved"), [(400, 0, [3]), (100, 0, []), (400, 390, [])])
def test_a_lone_process_keeps_no_snapshot_in_memory_that_its_steps_need(run, tmp_path, free_mib, peak_mib, saved):
    def work(_):
        snapshot_every_step()
        leave_memory(tmp_path, free_mib)
        with pytest.raises(ZeroDivisionError), waypost.Checkpointer(run, state_of(32)) as checkpointer:
            for step in checkpointer.steps(9):
                torch.ones(peak_mib * MIB * (step == 1), dtype=torch.uint8)
                1 / (4 - step)

    run_alone(work)
    assert steps_of(run) == saved


def test_a_lone_process_gives_its_snapshot_back_in_the_middle_of_a_step(run, tmp_path):
    def work(_):
        def resident_mib():
            return psutil.Process().memory_info().rss // MIB

        def grow():
            before = resident_mib()
            leave_memory(tmp_path, 4)
            until(lambda: resident_mib() < before - 40, "the snapshot's memory", 30)
            leave_memory(tmp_path, 2000)

        snapshot_every_step()
        leave_memory(tmp_path, 2000)
        train(run, 48, grow)

    run_alone(work)


def test_after_the_oom_killer_the_snapshot_is_resumed_and_then_leaves_the_memory(run, ram):
    def work(_, is_short):
        snapshot_every_step(ram)
        os.environ["WAYPOST_SHORT_OF_MEMORY"] = str(is_short)
        with waypost.Checkpointer(run, state := state_of(2)) as checkpointer:
            resumed = checkpointer.resume()
            for step in checkpointer.steps(9):
                settle(checkpointer)
                if step == 4 and not is_short:
                    die()
                if step == 7:
                    held = [path.name for path in ram.rglob("*") if path.stat().st_size > MIB]
                state["x"] += 1
        return resumed, held, int(state["x"][0])

    assert run_alone(work, 0, may_die=True).code == -9 and snapshots_in(ram) == [2, 3]
    assert run_alone(work, 1) == (3, [], 9) and steps_of(run) == [3, 9]


def test_two_checkpointers_have_one_share_between_them(tmp_path):
    def work():
        snapshot_every_step(disk)
        a, b = (waypost.Checkpointer(tmp_path / name, state_of(6)) for name in "ab")
        with a, b:
            a.resume(), b.resume()
            for step in range(1, 6):
                a.maybe_save(step), b.maybe_save(step)
                settle(a, b)
                assert snapshots_in(disk) and shutil.disk_usage(disk).used <= 16 * MIB

    on_a_small_disk(disk := tmp_path / "disk", 64, work)
