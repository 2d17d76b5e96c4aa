"""Snapshots in a tier in RAM: what survives a kill, and what they ask of the other ranks, the store and the disk."""

import fcntl
import logging
import os
import shutil
import signal
import threading
import time
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from kit import assert_same, caught, flip, mlp, scripted, train, whole
from ranks import Died, run_alone, run_ranks
from small_disk import on_a_small_disk
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import waypost
from waypost import Local
from waypost.cluster import channel
from waypost.journal import keeper
from waypost.recovery.tier import slot_pool, slots
from waypost.recovery.tier.disk import Disk
from waypost.recovery.tier.handing_in import hand_in
from waypost.saving import replicas, staging
from waypost.saving.schedule import Budget
from waypost.storage.locations import open_store
from waypost.training import exchange


def steps_of(run):
    return [checkpoint.step for checkpoint in waypost.checkpoints(run)]


def snapshots_in(tier):
    return sorted({int(path.parent.name[5:13]) for path in tier.rglob("snapshot_*.json")})


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def build(rank, layout):
    model = mlp(width=9, dropout=0.3)
    if layout == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = DistributedDataParallel(model)
    torch.manual_seed(1 + rank)
    return {"model": model, "optim": torch.optim.AdamW(model.parameters())}


def job(rank, run, tiers, layout, total, kill=None, **local):
    """`kill` is a step and a moment in it. Returns the step resumed from, and the weights then and at the end."""
    state, now, copied = build(rank, layout), [0], [0]

    def reach(moment):
        if moment == "_copy_on_host":
            copied[0] = now[0]
        if kill == (now[0] if moment == "step" else copied[0], moment):
            if moment == "step":
                checkpointer.wait()
                dist.barrier()
            elif rank == 0:
                return
            die()

    for owner, name in ((staging, "_copy_on_host"), (slots.Slot, "seal"), (slots.Slot, "publish")):
        call = getattr(owner, name)
        setattr(owner, name, lambda *arguments, call=call, name=name: (reach(name), call(*arguments))[1])
    options = {"local": Local(tiers[rank], **{"every": 1, **local}), "every": 4, "config": {"rate": 1}}
    try:
        with waypost.Checkpointer(run, state, **options) as checkpointer:
            resumed, then = checkpointer.resume(), whole(state["model"].state_dict())
            for now[0] in checkpointer.steps(total):
                reach("step")
                if now[0] == 5:
                    checkpointer.wait()
                train(state["model"], state["optim"])
    except (RuntimeError, waypost.RankError):
        assert kill
        return None
    return resumed, then, whole(state["model"].state_dict())


def unbroken(rank, layout, total):
    state = build(rank, layout)
    train(state["model"], state["optim"], total)
    return whole(state["model"].state_dict())


def killed(run, tiers, layout, kill, **local):
    results = run_ranks(len(tiers), lambda rank: job(rank, run, tiers, layout, 9, kill, **local), may_die=True)
    assert isinstance(results[-1], Died) and results[-1].code == -signal.SIGKILL, results


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@pytest.mark.parametrize("moment", ["step", "_copy_on_host", "seal", "publish"])
def test_a_kill_at_any_moment_of_a_snapshot_leaves_the_one_before(run, ram, layout, moment):
    killed(run, [ram] * 2, layout, (7, moment))
    (resumed, _, ended), _ = run_ranks(2, job, run, [ram] * 2, layout, 9)
    assert resumed == 6 and steps_of(run) == [4, 8, 9]
    assert_same(ended, run_ranks(2, unbroken, layout, 9)[0])
    assert [path for path in ram.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_snapshot_loads_on_another_number_of_ranks(run, ram, layout):
    killed(run, [ram] * 2, layout, (7, "step"))
    resumed, then, _ = run_ranks(3, job, run, [ram] * 3, layout, 6)[0]
    assert resumed == 6 and steps_of(run) == [4, 6] and waypost.checkpoints(run)[-1].config == {"rate": 1}
    assert_same(then, run_ranks(2, unbroken, layout, 6)[0])
    waypost.checkpoints(run)[-1].verify()


@pytest.mark.parametrize(("at", "name", "expected"), [(7, "model.*", 5), (7, "snapshot_*", 5), (5, "model.*", 4)])
def test_every_byte_of_a_snapshot_is_verified(run, ram, at, name, expected):
    killed(run, [ram] * 2, "fsdp", (at, "step"))
    path = min(ram.rglob(f"step_{at - 1:08}-*/{name}"))
    flip(path, 200 if path.suffix == ".json" else None)
    resumed, then, _ = run_ranks(2, job, run, [ram] * 2, "fsdp", 9)[0]
    assert resumed == expected
    assert_same(then, run_ranks(2, unbroken, "fsdp", expected)[0])


@pytest.mark.parametrize(("count", "expected"), [(0, 4), (1, 6)])
def test_a_lost_node_costs_nothing_with_a_replica_and_says_what_it_costs_without(run, ram, count, expected):
    tiers = [ram / "a", ram / "b"]

    def again(rank):
        said = []
        logging.getLogger("waypost").addFilter(lambda record: said.append(record.getMessage()))
        return job(rank, run, tiers, "fsdp", 9, replicas=count)[0], said

    killed(run, tiers, "fsdp", (7, "step"), replicas=count)
    shutil.rmtree(tiers[0])
    resumed, said = run_ranks(2, again)[0]
    assert resumed == expected
    assert said == ["Going on from step 4, though the job had come to step 6: 2 steps are lost."] * (not count)


@pytest.mark.parametrize(("every", "count", "nodes"), [(1, 0, "ab"), (1, 1, "b"), (2, 0, "ba")])
def test_nodes_copy_what_they_hold_to_the_location_each_by_itself(run, ram, tmp_path, every, count, nodes):
    tiers = {name: (ram if every == 1 else tmp_path) / name for name in "ab"}
    killed(run, list(tiers.values()), "fsdp", (7, "step"), replicas=count, every=every)
    handed = [hand_in(Disk(str(tiers[name]), str(run)), open_store(run)) for name in nodes]
    assert handed == [(6, False), (6, True)][-len(nodes) :] and steps_of(run) == [4, 6]
    assert not list(tiers[nodes[-1]].rglob("*.safetensors")) and not list(run.glob("step_*6-*/snapshot_*"))
    (resumed, _, ended), _ = run_ranks(2, job, run, [ram / "new"] * 2, "fsdp", 9)
    assert resumed == 6
    assert_same(ended, run_ranks(2, unbroken, "fsdp", 9)[0])
    assert sorted(path.name[5:13] for path in run.glob("step_*")) == [f"{step:08}" for step in (4, 6, 8, 9)]


def test_a_slot_that_a_neighbour_sweeps_before_it_is_locked_costs_no_snapshot(run, ram, monkeypatch):
    flock, swept = fcntl.flock, []

    def sweeping_first(file, how):
        if how == fcntl.LOCK_EX and not swept:
            swept.extend(ram.glob("*/slots/*"))
            checkpointer._core.tier._disk.remove_dead_slots()
        flock(file, how)

    with waypost.Checkpointer(run, {"x": torch.ones(9)}, local=Local(ram, every=1)) as checkpointer:
        monkeypatch.setattr(fcntl, "flock", sweeping_first)
        checkpointer.maybe_save(1)
        checkpointer.wait()
        assert swept and not swept[0].exists() and snapshots_in(ram) == [1]


def test_a_snapshot_takes_no_round_no_sync_and_a_few_requests(run, ram):
    def work(rank):
        counts, state = Counter(), {"x": torch.full((1000,), rank)}

        def counting(name, call):
            return lambda *arguments, **options: (counts.update([name]), call(*arguments, **options))[1]

        exchange._EVERY_S = keeper.FIRST_WRITE_S = 3600  # Their requests and syncs go by the clock.
        os.fsync, channel.Operation.agree = counting("sync", os.fsync), counting("round", channel.Operation.agree)
        with waypost.Checkpointer(run, state, local=Local(ram, every="auto")) as checkpointer:
            Budget.interval_s = -float("inf")
            for step in checkpointer.steps(30):
                checkpointer.wait()
                dist.barrier()
                if step == 5:
                    counts.clear()
                    values = checkpointer._core.ranks.job().channel.values
                    keys = values.num_keys()
                    for name in ("add", "compare_set", "check", "get", "set", "delete_key"):
                        setattr(type(values), name, counting("request", getattr(type(values), name)))
                if step == 25:
                    seen = counts.copy(), values.num_keys() - keys, snapshots_in(ram)
                dist.barrier()
        return seen

    for counts, more_keys, held in run_ranks(3, work):
        assert counts.keys() == {"request"} and counts["request"] <= 20 * 5
        assert more_keys <= 2 and held == [23, 24]


def test_ranks_that_drift_apart_are_not_held_up_and_keep_a_step_in_common(run, ram):
    def work(rank):
        with waypost.Checkpointer(run, state := {"n": 0}, local=Local(ram, every="auto")) as checkpointer:
            Budget.interval_s = -float("inf")
            for state["n"] in checkpointer.steps(None):
                if (rank, state["n"]) == (0, 300):
                    (ram / "far").touch()
                    return dist.barrier()
                while (rank, state["n"]) == (1, 20) and not (ram / "far").exists():
                    time.sleep(0.01)
                if (rank, state["n"]) == (1, 21):
                    die()
                time.sleep(0.002)
        return None

    def again(_):
        return waypost.Checkpointer(run, state := {"n": 0}, local=Local(ram, every="auto")).resume(), state["n"]

    assert run_ranks(2, lambda rank: caught(work, rank), may_die=True)[1].code == -signal.SIGKILL
    ((step, n),) = set(run_ranks(2, again))
    assert 0 < step == n <= 20


def test_replicas_are_dealt_out_with_no_round_and_one_that_begins_to_differ_is_not_lost(run, ram):
    def work(rank, last):
        replicas._WORTH_BYTES = 1 << 20
        state = {name: torch.zeros(1 << 18) for name in "abcdef"}
        with waypost.Checkpointer(run, state, local=Local(ram, every=1)) as checkpointer:
            resumed = checkpointer.resume(), state["a"][0].item()
            for step in checkpointer.steps(9):
                if step == last:
                    checkpointer.wait()
                    dist.barrier()
                    size = sum(path.stat().st_size for path in ram.rglob("step_*/*.safetensors"))
                    (ram / f"{rank}-{last}").write_text(repr((*resumed, size >> 20)))
                    dist.barrier()
                    die()
                for tensor in state.values():
                    tensor += 1
                state["a"] += rank * (step == 4)

    for last in (4, 5, 6, 7):
        run_ranks(2, work, last, may_die=True)
    told = [eval((ram / f"1-{last}").read_text()) for last in (4, 5, 6, 7)]
    assert told[0] == (0, 0, 12), "two snapshots of 6 MiB, between both ranks"
    assert [each[:2] for each in told[1:]] == [(3, 3), (4, 5), (5, 6)]


def test_a_snapshot_whose_replicas_differed_unseen_is_passed_over(run, ram):
    def work(rank, last):
        replicas._WORTH_BYTES = 1 << 20
        state = {name: torch.zeros(1 << 18) for name in "abcdef"}
        checkpointer = waypost.Checkpointer(run, state, local=Local(ram, every=1))
        if resumed := checkpointer.resume():
            return resumed, state["a"][0].item()
        for step in range(1, last + 1):
            state["a"] += 1 + rank * (step == 4)
            checkpointer.maybe_save(step)
        return checkpointer.wait()

    for last, expected in ((4, [(3, 3), (3, 3)]), (5, [(5, 5), (5, 6)])):
        run_ranks(2, work, last)
        assert run_ranks(2, work, last) == expected
        shutil.rmtree(run)


def test_a_tie_that_only_one_rank_has_comes_back(run, ram):
    def work(rank):
        state = {"a": torch.zeros(4)}
        state["b"] = state["a"] if rank else torch.zeros(4)
        checkpointer = waypost.Checkpointer(run, state, local=Local(ram, every=1))
        if not checkpointer.resume():
            state["b"] += 1 + rank
            checkpointer.maybe_save(1).wait()
        return [each[0].item() for each in state.values()]

    assert run_ranks(2, work) == run_ranks(2, work) == [[0, 1], [2, 2]]


def test_a_slow_upload_holds_up_no_snapshot_and_stores_its_own_step(run, ram):
    gate, x = threading.Event(), torch.zeros(1000)
    location = scripted(run, lambda operation, key: operation == "write" and gate.wait(60))
    with waypost.Checkpointer(location, {"x": x}, every=50, local=Local(ram, every=1)) as checkpointer:
        for step in range(50, 60 + slot_pool._OLDER_FOR + 3):
            x.fill_(step)
            save = checkpointer.maybe_save(step)
            if step > 50:
                assert save.wait().read("x")[0] == step
            if step == 59:
                assert snapshots_in(ram) == [50, 58, 59] and not gate.set()
                checkpointer.wait()
        assert len(list(ram.glob("*/slots/*"))) == 2
    assert [(each.step, each.read("x")[0]) for each in waypost.checkpoints(run)] == [(50, 50), (step, step)]


@pytest.mark.parametrize("shows_at", [0, 1])
def test_a_rollback_has_a_healthy_snapshot_from_before_the_spike(run, ram, shows_at):
    def work(rank):
        state, restores, spikes = {"x": torch.zeros(())}, [], [10]  # A single number is not searched for NaN.
        options = {"guard": waypost.Guard(metrics=["loss"]), "on_restore": lambda event: restores.append(event.to_step)}
        with waypost.Checkpointer(run, state, local=Local(ram, every=1), **options) as checkpointer:
            for step in checkpointer.steps(14):
                before = state["x"].item()
                state["x"] += float("nan") if step in spikes and spikes.pop() and rank else 1
                checkpointer.observe(loss=before if shows_at else state["x"].item())
                dist.barrier()
        return restores, state["x"].item()

    # Step 9's slot is overwritten unless the ranks learn of the spike first.
    assert run_ranks(2, work) in [[(each, 14)] * 2 for each in ([[10, 1], [10, 9]] if shows_at else [[9]])]


def test_a_spike_that_shows_late_and_comes_again_goes_back_to_the_location(run, ram):
    batches = waypost.data.Batches(torch.arange(100), batch_size=1, shuffle=False)
    state, restores = {"batches": batches, "sick": 0}, []
    options = {"guard": waypost.Guard(metrics=["loss"]), "on_restore": lambda event: restores.append(event.to_step)}
    with waypost.Checkpointer(run, state, every=10, local=Local(ram, every=1), **options) as checkpointer:
        for _ in checkpointer.steps(19):
            checkpointer.wait()
            state["sick"] += bool(next(batches).item() == 14 or state["sick"])
            checkpointer.observe(loss=float("nan") if state["sick"] > 2 else 1.0)
    assert (restores, state["sick"]) == ([16, 10], 0)


@pytest.mark.parametrize("dies_at", [4, 7])
def test_a_milestone_whose_upload_a_kill_cuts_short_is_uploaded_after_the_resume(run, ram, dies_at):
    def work(_, is_first):
        x, keep = torch.zeros(1000), waypost.Keep(last=1, every=4)
        location = scripted(run, lambda operation, key: is_first and operation == "write" and time.sleep(60))
        with waypost.Checkpointer(location, {"x": x}, every=4, keep=keep, local=Local(ram, every=1)) as checkpointer:
            resumed = checkpointer.resume()
            for step in range(resumed + 1, 11):
                x.fill_(step)
                checkpointer.maybe_save(step)
                if is_first and step == dies_at:
                    while step not in snapshots_in(ram):
                        time.sleep(0.01)
                    die()
        return resumed

    assert run_alone(work, True, may_die=True).code == -signal.SIGKILL and steps_of(run) == []
    assert run_alone(work, False) == dies_at
    assert [(each.step, each.read("x")[0]) for each in waypost.checkpoints(run)] == [(4, 4), (8, 8), (10, 10)]


@pytest.mark.parametrize("has_tier", [False, True])
def test_checkpointers_that_share_a_loop_resume_at_one_step(tmp_path, ram, monkeypatch, has_tier):
    monkeypatch.setattr(Budget, "interval_s", -float("inf"))
    options = {"every": 4, "local": Local(ram, every="auto") if has_tier else None}
    for expected in (0, 7 if has_tier else 4):
        states = [{"x": torch.zeros(1)} for _ in range(2)]
        first, second = (waypost.Checkpointer(tmp_path / str(n), states[n], **options) for n in range(2))
        with pytest.raises(CrashError), first, second:
            assert (first.resume(), second.resume()) == (expected, expected)
            for step in range(expected + 1, 8):
                for each in (first, second):
                    each.maybe_save(step)
                    each.wait()
            raise CrashError


@pytest.mark.parametrize(("room", "warned"), [(1, "has no snapshot"), (3, "overwrites the last")])
def test_a_ram_disk_that_is_too_small_costs_no_save(run, tmp_path, room, warned):
    def work():
        said, x = [], torch.zeros(1 << 19)
        logging.getLogger("waypost").addFilter(lambda record: said.append(record.getMessage()))
        with waypost.Checkpointer(run, {"x": x}, every=3, local=Local(tmp_path / "tier", every=1)) as checkpointer:
            for _ in checkpointer.steps(7):
                x += 1
                checkpointer.wait()
        assert len(said) == 1 and warned in said[0] and "WAYPOST_RECOVERY_PATH" in said[0], said

    on_a_small_disk(tmp_path / "tier", room, work)
    assert [(each.step, each.read("x")[0]) for each in waypost.checkpoints(run)] == [(3, 3), (6, 6), (7, 7)]


def test_a_tier_that_is_emptied_under_a_job_is_filled_again(run, ram):
    def work(_):
        with waypost.Checkpointer(run, state := {"n": 0}, local=Local(ram / "tier", every=1)) as checkpointer:
            if resumed := checkpointer.resume():
                return resumed
            for state["n"] in checkpointer.steps(20):
                checkpointer.wait()
                if state["n"] == 4:
                    shutil.rmtree(ram / "tier")
                if state["n"] == 9:
                    die()
        return None

    assert run_alone(work, may_die=True).code == -signal.SIGKILL and run_alone(work) == 8


@pytest.mark.parametrize(
    ("cost_s", "step_s", "gap"), [(0.001, 0.1, 1), (0.0049, 0.1, 3), (0.5, 1.0, 25), (5.0, 4.0, 7), (5.0, 60.0, 1)]
)
def test_the_budget_is_two_percent_and_at_most_thirty_seconds(cost_s, step_s, gap):
    now, taken, is_due = [0.0], [], True
    budget = Budget(lambda: now[0])
    for step in range(200):
        now[0] += step_s
        budget.stepped()
        if is_due:
            taken.append(step)
            budget.saving()
            budget.charge(cost_s * (100 if len(taken) in (1, 2, 7) else 1))
        is_due = budget.is_time_next()
    assert taken[:3] == [0, 1, 2] and taken[-1] - taken[-2] == gap


class CrashError(Exception):
    pass


@pytest.mark.parametrize("error", [CrashError, KeyboardInterrupt, SystemExit])
def test_a_lone_process_saves_its_last_step_when_an_exception_ends_it_and_deletes_nothing(run, monkeypatch, error):
    monkeypatch.setattr(Budget, "interval_s", -float("inf"))
    x = torch.zeros(3)
    with pytest.raises(error), waypost.Checkpointer(run, {"x": x}, every=4, keep=waypost.Keep(last=1)) as checkpointer:
        for step in checkpointer.steps(9):
            checkpointer.wait()
            x += 1
            checkpointer.observe(loss=step)
            if step == 7:
                raise error
    assert [(each.step, each.read("x")[0]) for each in waypost.checkpoints(run)] == [(4, 4), (6, 6)]
    assert waypost.checkpoints(run)[-1].metrics == {"loss": 6}


def test_ctrl_c_after_resuming_an_older_step_leaves_the_later_ones_on_the_line(run, monkeypatch):
    monkeypatch.setattr(Budget, "interval_s", -float("inf"))
    with waypost.Checkpointer(run, {"x": torch.zeros(1)}, every=5) as checkpointer:
        list(checkpointer.steps(10))
    with pytest.raises(KeyboardInterrupt), waypost.Checkpointer(run, {"x": torch.zeros(1)}, every=5) as checkpointer:
        for step in range(checkpointer.resume(step=5) + 1, 9):
            checkpointer.maybe_save(step)
        raise KeyboardInterrupt
    assert steps_of(run) == [5, 10]


def test_ctrl_c_in_the_middle_of_a_lone_snapshot_still_saves_a_whole_one(run, monkeypatch):
    state, copy, fired = {"a": torch.zeros(3), "b": torch.zeros(3)}, staging._copy_on_host, []

    def interrupted(targets, sources):
        if sources[0][0] == 3 and not fired:
            fired.append(copy(targets[:1], sources[:1]))
            raise KeyboardInterrupt
        copy(targets, sources)

    monkeypatch.setattr(staging, "_copy_on_host", interrupted)
    with pytest.raises(KeyboardInterrupt), waypost.Checkpointer(run, state) as checkpointer:
        for _ in checkpointer.steps(9):
            torch._foreach_add_(list(state.values()), 1)
    (saved,) = waypost.checkpoints(run)
    assert fired and (saved.step, saved.read("a")[0], saved.read("b")[0]) == (3, 3, 3)


def test_a_lone_process_saves_no_snapshot_from_after_a_spike(run):
    guard = waypost.Guard(metrics=["loss"], action="stop")
    with pytest.raises(waypost.SpikeError), waypost.Checkpointer(run, {}, guard=guard) as checkpointer:
        for step in checkpointer.steps(9):
            checkpointer.observe(loss=float("nan") if step == 3 else 1.0)
    assert steps_of(run) == [2]


def test_a_snapshot_that_the_script_was_handed_loads_again_until_it_is_overwritten(run, ram):
    state, loaded = {"x": torch.ones(3)}, {"x": torch.zeros(3)}
    with waypost.Checkpointer(run, state, every=None, local=Local(ram, every=1)) as checkpointer:
        snapshot = checkpointer.maybe_save(1).wait()
        for _ in range(2):
            loaded["x"].zero_()
            waypost.load(snapshot, loaded)
            assert_same(loaded, state)
        for step in (2, 3):
            checkpointer.maybe_save(step).wait()
        with pytest.raises(waypost.NotFoundError):
            waypost.load(snapshot, loaded)
