import math
import os
import signal
import statistics

import pytest
import torch
import torch.distributed as dist
from kit import caught
from ranks import run_alone, run_ranks

import waypost
from waypost import Guard, Keep, OutlierDetector
from waypost.data import Batches


def steps_of(run):
    return [checkpoint.step for checkpoint in waypost.checkpoints(run)]


def test_a_value_is_scored_before_it_enters_a_full_window():
    detector, values = OutlierDetector(4), [1.0, 2.0, 4.0, 9.0]
    assert [detector.update(value) for value in values] == [0, 0, 0, 0]
    assert detector.update(math.nan) == detector.update(-math.inf) == math.inf
    restored = OutlierDetector(4)
    restored.load_state_dict(detector.state_dict())
    score = detector.update(1000)
    assert score == restored.score(1000) == pytest.approx((1000 - 4) / statistics.pstdev(values))


def test_rounding_in_a_constant_metric_is_no_spike():
    detector = OutlierDetector(3)
    for _ in range(3):
        detector.update(0.7)
    assert detector.score(0.7 + 6e-8) < 10 < detector.score(0.8)


def job(rank, run, poison, total=20, observer=0, die_after_rollback=False, **guard):
    """Each sample is its own index; the weights are the list of those trained on. Returns it, and the events."""
    data = Batches(range(1000), batch_size=1, shuffle=False)
    state, events = {"data": data, "seen": waypost.PerRank([])}, []

    def on_restore(event):
        events.append((event.reason, event.from_step, event.to_step))
        if die_after_rollback and event.reason == "rollback":
            os.kill(os.getpid(), signal.SIGKILL)

    options = {"every": 5, "keep": Keep(last=1), "guard": Guard(**{"window": 4, **guard}), "on_restore": on_restore}
    with waypost.Checkpointer(run, state, **options) as checkpointer:
        for step in checkpointer.steps(total):
            seen = state["seen"].obj
            seen.append(next(data).item())
            if rank == observer:
                checkpointer.observe(loss=torch.tensor(poison(seen) or 1 + step % 3 / 10))
    return state["seen"].obj, events


def sample(bad, loss=math.nan):
    return lambda seen: loss if seen[-1] in bad else None


@pytest.mark.parametrize("loss", [math.nan, math.inf, 50.0])
@pytest.mark.parametrize("bad", [7, 9, 19], ids=["between saves", "at a save", "at the end"])
def test_a_spike_is_rolled_back_and_its_batch_skipped(run, loss, bad):
    seen, events = job(0, run, sample({bad}, loss))
    assert seen == [n for n in range(21) if n != bad]
    assert events == [("rollback", bad + 1, bad // 5 * 5)]
    assert waypost.checkpoints(run)[-1].read("seen") == seen
    assert len(list(run.glob("step_*"))) == len(steps_of(run))


def test_a_drop_is_no_spike(run):
    assert job(0, run, sample({7}, -50.0)) == (list(range(20)), [])


def test_all_ranks_roll_back_on_what_one_observes(run):
    (first, events), (second, same) = run_ranks(2, job, run, sample({15}), 20, 1)
    assert sorted(first + second) == [n for n in range(42) if n not in (14, 15)]
    assert events == same == [("rollback", 8, 5)]


def test_a_second_rollback_keeps_the_first_ones_skip(run):
    seen, events = job(0, run, sample({6, 9}))
    assert seen == [n for n in range(22) if n not in (6, 9)] and len(events) == 2


def test_a_cause_before_the_spike_is_skipped_at_the_second_try(run):
    seen, events = job(0, run, lambda seen: math.nan if 6 in seen[:-1] else None)
    assert seen[:6] == [0, 1, 2, 3, 4, 9] and len(events) == 2


def test_a_checkpoint_that_is_itself_at_fault_is_left_behind(run):
    seen, events = job(0, run, lambda seen: math.nan if 9 in seen[:-1] else None)
    assert events == [("rollback", 11, 10), ("rollback", 11, 5)] and 9 not in seen and len(seen) == 20


def test_a_rollback_and_its_count_survive_a_kill(run):
    assert run_alone(job, run, sample({7}), 20, 0, True, may_die=True).code == -signal.SIGKILL
    with pytest.raises(waypost.SpikeError, match=r"At step 13, loss was nan.*used its 1 rollbacks"):
        job(0, run, sample({7, 13}), max_rollbacks=1)
    assert waypost.checkpoints(run)[-1].read("seen") == [0, 1, 2, 3, 4, 5, 6, 8, 9, 10]


def test_the_windows_are_saved_and_serve_another_world_size(run):
    run_ranks(2, job, run, sample(()), 10, 1)
    data = Batches(range(1000), batch_size=1, shuffle=False)
    state = {"data": data, "seen": waypost.PerRank([], on_resize="reset")}
    with pytest.raises(waypost.SpikeError, match=r"At step 11, loss was 50, .* deviations"):  # noqa: SIM117
        with waypost.Checkpointer(run, state, guard=Guard(window=4, action="stop")) as checkpointer:
            for _ in checkpointer.steps(12):
                checkpointer.observe(loss=50)


def test_stop_raises_on_every_rank_and_saves_nothing_after_the_spike(run):
    outcomes = run_ranks(2, lambda rank: caught(job, rank, run, sample({19}), 20, 1, action="stop"))
    assert outcomes == [("SpikeError", outcomes[0][1])] * 2 and "step 10, loss was nan on rank 1" in outcomes[0][1]
    assert steps_of(run) == [5]


def test_without_a_checkpoint_or_without_steps_a_rollback_is_an_error(run):
    with pytest.raises(waypost.SpikeError, match="no healthy checkpoint"):
        job(0, run, sample({2}))
    with waypost.Checkpointer(run, {}, guard=Guard()) as checkpointer:
        checkpointer.observe(loss=math.nan)
        with pytest.raises(waypost.SpikeError, match=r"needs the loop of steps\(\)"):
            checkpointer.maybe_save(1)


def test_state_from_after_a_warning_is_not_resumed_and_pushes_nothing_out(run, caplog):
    seen, _ = job(0, run, lambda seen: math.nan if len(seen) > 7 else None, total=30, action="warn")
    assert len(seen) == 30 and "At step 8, loss was nan" in caplog.text and steps_of(run) == [5, 30]
    assert job(0, run, sample(()), total=6)[1] == [("fallback", 30, 5)]


def test_a_warning_that_passes_leaves_the_run_healthy(run):
    job(0, run, sample({7}, 50.0), action="warn")
    assert job(0, run, sample(()))[1] == [("resume", None, 20)]


def test_a_save_by_hand_after_a_spike_is_not_resumed(run):
    with waypost.Checkpointer(run, {}, guard=Guard()) as checkpointer:
        checkpointer.save(1)
        checkpointer.observe(loss=math.nan)
        checkpointer.save(2)
    assert waypost.load(run, {}).step == 1 and waypost.load(run, {}, step=2).step == 2


def test_a_run_with_nothing_from_before_its_spike_says_how_to_go_on(run):
    with waypost.Checkpointer(run, {}, guard=Guard(action="warn")) as checkpointer:
        checkpointer.observe(loss=math.nan)
        checkpointer.save(1)
    with waypost.Checkpointer(run, {}, guard=Guard(action="warn")) as checkpointer:
        with pytest.raises(waypost.CorruptError, match=r"only step=1 loads it\.\nNothing was changed.*step="):
            checkpointer.resume()
        assert checkpointer.resume(step=1) == 1


@pytest.mark.parametrize("enabled", [True, False])
def test_an_infinite_norm_is_tolerated_only_where_a_scaler_skips_the_step(run, enabled):
    state = {"scaler": torch.amp.GradScaler("cpu", enabled=enabled)}
    with waypost.Checkpointer(run, state, guard=Guard(action="stop")) as checkpointer:
        checkpointer.observe(loss=1.0, grad_norm=torch.tensor(math.inf))
        assert caught(checkpointer.maybe_save, 1)[0] == (None if enabled else "SpikeError")


def test_a_sharded_norm_is_observed_without_the_other_ranks(run):
    def work(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        norm = distribute_tensor(torch.full((2,), 3.0), init_device_mesh("cpu", (2,)), [Shard(0)]).norm()
        with waypost.Checkpointer(run, {}, guard=Guard()) as checkpointer:
            for _ in checkpointer.steps(1):
                if dist.get_rank() == 0:
                    checkpointer.observe(grad_norm=norm)

    run_ranks(2, work)
    assert steps_of(run) == [1]


@pytest.mark.parametrize(
    "arguments", [{"window": 1}, {"threshold": 0}, {"action": "retry"}, {"metrics": ()}, {"max_rollbacks": -1}], ids=str
)
def test_a_bad_guard_is_refused_by_name(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        Guard(**arguments)


def test_metrics_given_with_a_save_reach_the_guard(run):
    with waypost.Checkpointer(run, {}, every=2, guard=Guard(action="stop")) as checkpointer:
        checkpointer.maybe_save(2, metrics={"loss": 1.0})
        with pytest.raises(waypost.SpikeError, match="At step 4"):
            checkpointer.maybe_save(4, metrics={"loss": math.nan})
    assert steps_of(run) == [2]


def test_a_checkpoint_saved_just_before_its_alarm_is_not_resumed(run):
    with pytest.raises(waypost.SpikeError), waypost.Checkpointer(run, {}, guard=Guard(action="stop")) as checkpointer:
        for step in checkpointer.steps(9):
            checkpointer.save(step)
            checkpointer.observe(loss=math.nan if step == 4 else 1.0)
    with waypost.Checkpointer(run, {}) as checkpointer:
        assert list(checkpointer.steps(5)) == [4, 5]


def test_batches_and_a_scaler_are_found_inside_containers(run):
    data, seen = Batches(range(100), batch_size=1, shuffle=False), []
    state = {"loop": {"data": [waypost.PerRank(data)], "scaler": torch.amp.GradScaler("cpu")}}
    with waypost.Checkpointer(run, state, every=2, guard=Guard()) as checkpointer:
        for _ in checkpointer.steps(4):
            seen.append(next(data).item())
            checkpointer.observe(loss=math.nan if seen[-1] == 2 else 1.0, grad_norm=math.inf)
    assert seen == [0, 1, 2, 3, 4]


def test_a_rollback_takes_away_the_groups_added_since(run):
    model, losses = torch.nn.Linear(1, 1), iter([1, 1, 1, math.nan, 1, 1])
    optimizer = torch.optim.Adam([model.weight])
    with waypost.Checkpointer(run, {"model": model, "optim": optimizer}, every=2, guard=Guard()) as checkpointer:
        for step in checkpointer.steps(4):
            if step == 3:
                optimizer.add_param_group({"params": [model.bias]})
            checkpointer.observe(loss=next(losses))
    assert len(optimizer.param_groups) == 2 and next(losses, None) is None
