"""Nothing that differs between ranks is dropped on an assumption."""

import random

import numpy as np
import pytest
import torch
from kit import Box, assert_same, caught, train, whole
from ranks import run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import waypost
from waypost import PerRank


def test_each_rank_gets_its_own_values_back_and_equality_is_judged_at_every_save(run):
    def values(rank):
        return {"n": rank, "t": torch.full((2,), rank // 2), "ragged": [torch.ones(rank)], "o": Box({rank: rank})}

    def work(rank):
        state = values(0)
        with waypost.Checkpointer(run, state) as checkpointer:
            checkpointer.save(1)
            state.update(values(rank))
            checkpointer.save(2)
        for step, expected in ((1, values(0)), (2, values(rank))):
            waypost.load(run, live := {"n": None, "t": torch.zeros(2).long(), "ragged": [], "o": Box()}, step=step)
            assert_same({**live, "o": live["o"].state}, {**expected, "o": expected["o"].state})

    run_ranks(3, work)
    first, second = waypost.checkpoints(run)
    assert first.read("n") == 0 and second.read("n", rank=2) == 2
    with pytest.raises(waypost.MismatchError, match="rank="):
        second.read("n")
    with pytest.raises(waypost.MismatchError, match=r"(?s)n differed.*PerRank.*t differed"):
        waypost.load(run, {"n": 0, "t": torch.zeros(2).long()})


def test_dtensors_on_separate_meshes_are_compared_too(run):
    def work(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("expert", "tp"))["tp"]
        waypost.save(run, {"x": DTensor.from_local(torch.full((2,), rank), mesh, [Shard(0)])})
        waypost.load(run, {"x": (live := DTensor.from_local(torch.full((2,), -1), mesh, [Shard(0)]))})
        return live.to_local().tolist()

    assert run_ranks(4, work) == [[rank, rank] for rank in range(4)]
    assert waypost.checkpoints(run)[0].read("x", rank=3).tolist() == [2, 2, 3, 3]


def test_batch_norm_statistics_stay_with_their_rank_and_rank_0s_serve_a_new_world(run):
    def save(rank):
        model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(5))
        train(model, torch.optim.SGD(model.parameters()), seed=rank)
        waypost.save(run, {"model": model})
        return whole(model.module.state_dict())

    def load(rank):
        report = waypost.load(run, {"model": (model := nn.BatchNorm1d(5))})
        return whole(model.state_dict()), report.from_first_rank

    saved = run_ranks(2, save)
    assert not torch.equal(saved[0]["running_mean"], saved[1]["running_mean"])
    assert_same(run_ranks(2, load), [(each, ()) for each in saved])
    assert_same(run_ranks(3, load), [(saved[0], ("model/running_mean", "model/running_var"))] * 3)


def test_parameters_that_differed_are_not_taken_from_rank_0(run):
    def save(rank):
        torch.manual_seed(rank)
        waypost.save(run, {"model": nn.Linear(2, 2)})

    run_ranks(2, save)
    with pytest.raises(waypost.MismatchError, match="model/weight differed"):
        waypost.load(run, {"model": nn.Linear(2, 2)})


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def seed_all(seed):
    for seed_one in (random.seed, np.random.seed, torch.manual_seed):
        seed_one(seed)


def resume_and_draw(rank, run):
    seed_all(99)
    with waypost.Checkpointer(run, {}) as checkpointer:
        checkpointer.resume()
    return draws()


def save_and_draw(rank, run, seeds):
    seed_all(seeds[rank])
    with waypost.Checkpointer(run, {}) as checkpointer:
        checkpointer.save(1)
    return draws()


@pytest.mark.parametrize("seeds", [[1], [1, 2]])
def test_global_rngs_go_on_exactly_or_are_derived_anew(run, seeds):
    expected = run_ranks(len(seeds), save_and_draw, run, seeds)
    assert run_ranks(len(seeds), resume_and_draw, run) == expected
    derived = run_ranks(3, resume_and_draw, run)
    assert derived == run_ranks(3, resume_and_draw, run)
    numbers = [number for each in derived + expected for number in each]
    assert len(set(numbers)) == len(numbers)


def test_a_stream_that_all_ranks_shared_stays_shared(run):
    expected = run_ranks(2, save_and_draw, run, [5, 5])
    assert run_ranks(3, resume_and_draw, run) == [expected[0]] * 3


def test_generators_that_differed_are_derived_anew_and_reported(run):
    def load(rank):
        state = {"g": np.random.default_rng(0), "grown": []}
        return waypost.load(run, state).derived_rngs, state["g"].random(), state["grown"][0].random()

    run_ranks(
        2, lambda rank: waypost.save(run, {"g": np.random.default_rng(rank), "grown": [random.Random(rank)]}).step
    )
    reports, *numbers = zip(*run_ranks(3, load), strict=True)
    assert set(reports) == {("g", "grown/0")} and [len(set(each)) for each in numbers] == [3, 3]


def test_rngs_are_restored_after_everything_else(run):
    class Drawing(Box):
        def load_state_dict(self, state):
            draws()

    with waypost.Checkpointer(run, {"o": Drawing()}) as checkpointer:
        checkpointer.save(1)
        expected = draws()
        checkpointer.resume()
    assert draws() == expected


@pytest.fixture
def per_rank_run(run):
    def save(rank):
        state = {"n": PerRank(rank + 1), "o": PerRank(Box({"t": torch.tensor([rank + 1])})), "same": PerRank(7)}
        waypost.save(run, {**state, "bare": rank + 1})

    run_ranks(2, save)
    return run


def test_per_rank_values_return_to_their_rank(per_rank_run):
    def load(rank):
        waypost.load(per_rank_run, state := {"n": PerRank(0), "o": PerRank(Box())})
        return state["n"].obj, state["o"].obj.state["t"].item()

    assert run_ranks(2, load) == [(1, 1), (2, 2)]


def test_a_new_world_size_follows_the_rule(per_rank_run):
    with pytest.raises(waypost.MismatchError, match=r"same is a PerRank.*on_resize"):
        waypost.load(per_rank_run, {"same": PerRank(0)})
    state = {
        "n": PerRank(-1, on_resize="reset"),
        "o": PerRank(Box(), on_resize=lambda states: {"t": torch.cat([state["t"] for state in states])}),
        "bare": PerRank(0, on_resize=sum),
    }
    report = waypost.load(per_rank_run, state)
    assert (state["n"].obj, state["o"].obj.state["t"].tolist(), state["bare"].obj) == (-1, [1, 2], 3)
    assert (report.reset, report.merged) == (("n",), ("o", "bare"))


def test_a_key_carries_a_value_to_whichever_rank_has_it_now(run):
    def load(rank, keys, on_resize="error"):
        state = {"data": PerRank(None, key=keys[rank], on_resize=on_resize)}
        return caught(waypost.load, run, state)[0] or state["data"].obj

    run_ranks(4, lambda rank: waypost.save(run, {"data": PerRank([rank // 2], key=rank // 2)}).step)
    assert run_ranks(2, load, [1, 0]) == [[1], [0]]
    assert run_ranks(4, load, [0, 1, 0, 1]) == [[0], [1], [0], [1]]
    assert run_ranks(2, load, [0, 0]) == ["MismatchError"] * 2
    assert run_ranks(3, load, [0, 1, 2], list) == [[[0], [1]]] * 3


def test_ranks_that_shared_a_key_but_not_its_value_are_not_folded_into_one(run):
    run_ranks(2, lambda rank: waypost.save(run, {"data": PerRank(rank, key=0)}).step)
    with pytest.raises(waypost.MismatchError, match="data differed"):
        waypost.load(run, {"data": PerRank(None, key=0)})


def test_an_item_that_one_rank_has_is_saved_and_resumed(run):
    def work(rank):
        waypost.save(run, {"log": ["line"]} if rank else {})
        with waypost.Checkpointer(run, state := {"log": []} if rank else {}) as checkpointer:
            checkpointer.resume()
        return state

    assert run_ranks(2, work) == [{}, {"log": ["line"]}]


def test_a_merge_function_loads_into_the_objects_of_a_list(run):
    run_ranks(2, lambda rank: waypost.save(run, {"sched": PerRank([Box({"epoch": 7})])}).step)
    boxes = [Box(), Box()]
    waypost.load(run, {"sched": PerRank(boxes, on_resize=lambda saved: [saved[0][0]] * 2)})
    assert [box.state for box in boxes] == [{"epoch": 7}] * 2
