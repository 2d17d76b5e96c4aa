import io
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from frameworks.jobs import assert_killed_saving, damage, dying, run_example, steps
from kit import assert_same, files_under, flip, mlp, train, whole
from ranks import run_ranks
from safetensors.torch import load_file
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import waypost
from waypost.interop.dcp import Reader, Writer
from waypost.storage import HexPrefixStrategy
from waypost.storage.locations import open_store

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class App:
    """The wrapper from DCP's tutorial."""

    def __init__(self, seed=0):
        self.model = fully_shard(mlp(seed)) if dist.is_initialized() else mlp(seed)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.step = 0

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optim": optimizer, "step": self.step}

    def load_state_dict(self, state):
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
        self.step = state["step"]

    def train_to(self, step):
        train(self.model, self.optimizer, step - self.step, seed=self.step)
        self.step = step
        return self


def failure(function, *args, **options):
    """What DCP reports, which is no `Exception`."""
    with pytest.raises(CheckpointException) as raised:
        function(*args, **options)
    return {rank: f"{type(error).__name__}: {error}" for rank, (error, _) in raised.value.failures.items()}


@pytest.mark.parametrize("save", [dcp.save, dcp.async_save], ids=["save", "async_save"])
def test_a_kill_during_a_save_ends_in_the_weights_that_dcps_own_files_give(tmp_path, run, save):
    is_async = save is dcp.async_save

    def first(rank):
        app = App().train_to(2)
        dcp.save({"app": app}, checkpoint_id=tmp_path / "own")
        with suppress(CheckpointException, RuntimeError):
            for step in (2, 4):
                writer = Writer(dying(run, 4), step=step)
                done = (dcp.async_save if is_async else dcp.save)({"app": app.train_to(step)}, storage_writer=writer)
                for parameter in app.model.parameters() if is_async else ():
                    parameter.detach().add_(1)  # Training goes on, and must not reach the checkpoint.
                if is_async:
                    done.result()

    def second(rank):
        results = []
        for reader in (Reader(run), dcp.FileSystemReader(tmp_path / "own")):
            dcp.load({"app": (app := App(seed=1))}, storage_reader=reader)
            results.append((app.step, whole(app.train_to(6).state_dict())))
        dcp.save({"app": app}, storage_writer=Writer(run, step=4))
        return results

    assert_killed_saving(run_ranks(2, first, may_die=True)[0], run, 4)
    ours, own = run_ranks(3, second)[0]
    assert ours[0] == 2
    assert_same(ours, own)
    assert steps(run) == [2, 4] and len(list(run.glob("step_*"))) == 2


@pytest.mark.parametrize("harm", ["shard", "record"])
def test_damage_is_an_error_that_names_the_file(run, harm):
    for step in (1, 2):
        dcp.save({"w": torch.full((300,), step)}, storage_writer=Writer(run, step=step))
    damage(run, 2) if harm == "shard" else flip(run / "step_00000002-a0002/checkpoint.json", 100)
    state = {"w": torch.zeros(300, dtype=torch.int64)}
    for reader in (Reader(run), Reader(run, step=2)):
        assert "step_00000002-a0002/" in failure(dcp.load, state, storage_reader=reader)[0]
    dcp.load(state, storage_reader=(reader := Reader(waypost.checkpoints(run)[0])))
    assert reader.step == 1 and state["w"].eq(1).all()


def test_its_checkpoints_are_ordinary_ones(run):
    def save(rank):
        app = App().train_to(2)
        dcp.save({"model": app.model, "note": "hello"}, storage_writer=Writer(run, step=2))
        return whole(app.model.state_dict())

    weights = run_ranks(2, save)[0]
    (checkpoint,) = waypost.checkpoints(run)
    checkpoint.verify()
    assert checkpoint.keys() == [*(f"model/{name}" for name in weights), "note"]
    assert "varied" not in (run / "step_00000002-a0001/checkpoint.json").read_text()
    waypost.load(run, {"model": (model := mlp(1))})
    assert_same(dict(model.state_dict()), weights)


def test_it_reads_what_waypost_saved_itself(run):
    app = App().train_to(2)
    waypost.save(run, {"model": app.model, "optim": app.optimizer, "step": 2})
    state = App(seed=1).state_dict()
    dcp.load(state, storage_reader=Reader(run))
    assert_same(state, app.state_dict())


def test_odd_values_come_back_as_from_dcps_own_files(tmp_path, run):
    def state(n):
        np.random.seed(n)
        return {
            "rng": np.random.get_state(),
            "array": np.arange(3) + n,
            "nested": {"a.b/c": [torch.tensor(n), {"deep": (n, torch.tensor([n]))}, n], 7: None, "list": [n, "x"]},
            "strided": (torch.arange(6.0).view(2, 3) * n).t(),
            "empty": torch.zeros(0, 3),
            "buffer": bytes([n]),
        }

    dcp.save(state(1), storage_writer=Writer(run))
    dcp.save(state(1), checkpoint_id=tmp_path / "own")
    dcp.load(ours := state(2), storage_reader=Reader(run))
    dcp.load(own := state(2), checkpoint_id=tmp_path / "own")
    assert_same(ours, own)
    assert (
        Reader(run).read_metadata().planner_data == dcp.FileSystemReader(tmp_path / "own").read_metadata().planner_data
    )


def test_a_value_that_needs_pickle_is_refused_by_key_on_all_ranks(run):
    def save(rank):
        state = {"w": torch.ones(2), "config": {"hook": len if rank else 1}}
        return failure(dcp.save, state, storage_writer=Writer(run))

    for failures in run_ranks(2, save):
        assert all("config/hook" in failures[rank] for rank in (0, 1))
    assert steps(run) == []


def test_a_planner_that_fails_on_one_rank_fails_all(run):
    class Failing(DefaultSavePlanner):
        def resolve_data(self, item):
            assert dist.get_rank() == 0, "no data here"
            return super().resolve_data(item)

    failures = run_ranks(2, lambda _: failure(dcp.save, {"w": 1}, storage_writer=Writer(run), planner=Failing()))[0]
    assert "no data here" in failures[0] and "rank 1" in failures[0]


def test_uneven_shards_on_a_2d_mesh_load_on_another_mesh(run):
    full = {"matrix": torch.arange(35.0).view(7, 5), "short": torch.ones(1, 3), "scalar": torch.tensor(3.0)}

    def save(rank):
        mesh = init_device_mesh("cpu", (2, 2))
        cuts = {"matrix": [Shard(0), Shard(1)], "short": [Replicate(), Shard(0)], "scalar": [Replicate()] * 2}
        dcp.save({n: distribute_tensor(t, mesh, cuts[n]) for n, t in full.items()}, storage_writer=Writer(run))

    def load(rank):
        mesh = init_device_mesh("cpu", (3,))
        state = {n: distribute_tensor(t * 0, mesh, [Shard(1) if t.dim() else Replicate()]) for n, t in full.items()}
        dcp.load(state, storage_reader=Reader(run))
        return whole(state)

    run_ranks(4, save)
    assert_same(run_ranks(3, load)[2], full)


def test_ranks_may_hold_different_keys_and_values(run):
    def save_and_load(rank):
        state = {"stages": {f"layer{rank}": torch.full((2,), rank)}, "seed": rank, f"only{rank}": [rank]}
        dcp.save(state, storage_writer=Writer(run))
        other = 1 - rank
        state = {"stages": {f"layer{other}": torch.full((2,), 9)}, "seed": None, f"only{other}": None}
        dcp.load(state, storage_reader=Reader(run))
        return state

    assert_same(run_ranks(2, save_and_load)[1], {"stages": {"layer0": torch.full((2,), 0)}, "seed": 1, "only0": [0]})


def test_planners_may_cache_transform_or_not_flatten(tmp_path, run):
    class Halving(DefaultSavePlanner):
        def transform_object(self, item, value):
            return io.BytesIO(json.dumps(value).encode()) if item.type == WriteItemType.BYTE_IO else value / 2

    class Doubling(DefaultLoadPlanner):
        def load_bytes(self, item, value):
            self.original_state_dict[item.dest_index.fqn] = json.load(value)

        def resolve_tensor(self, item):
            return torch.empty(item.lengths)

        def commit_tensor(self, item, tensor):
            self.lookup_tensor(item.dest_index).copy_(tensor * 2)

    def cached(rank):
        for step in (1, 2):
            state = {"a": torch.full((2,), step), "b": torch.full((2,), -step)}
            dcp.save(state, storage_writer=Writer(run, step=step), planner=DefaultSavePlanner(enable_plan_caching=True))

    run_ranks(2, cached)
    assert waypost.checkpoints(run)[1].read("b").tolist() == [-2, -2]

    dcp.save({"w": torch.ones(2), "n": [3]}, storage_writer=Writer(run, step=3), planner=Halving())
    dcp.load(state := {"w": torch.zeros(2), "n": None}, storage_reader=Reader(run), planner=Doubling())
    assert_same(state, {"w": torch.ones(2), "n": [3]})
    assert waypost.checkpoints(run)[-1].read("w").tolist() == [0.5, 0.5]

    nested = {"d": {"w": torch.ones(1), "n": 1}}
    dcp.save(nested, storage_writer=Writer(run, step=4), planner=DefaultSavePlanner(flatten_state_dict=False))
    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    dcp.load(state := {"d": None}, storage_reader=Reader(run), planner=planner)
    assert_same(state, nested)


def test_a_load_may_be_partial_and_casts_as_dcp_does(run):
    dcp.save({"w": torch.tensor([1.5]), "unwanted": 1}, storage_writer=Writer(run))
    state = {"w": torch.zeros(1, dtype=torch.bfloat16), "new": 2}
    assert "Missing key" in failure(dcp.load, state, storage_reader=Reader(run))[0]
    dcp.load(state, storage_reader=Reader(run), planner=DefaultLoadPlanner(allow_partial_load=True))
    assert_same(state, {"w": torch.tensor([1.5], dtype=torch.bfloat16), "new": 2})


def test_fewer_ranks_than_the_job_has_may_save(run):
    def save(rank):
        pair = dist.new_group([1, 2])
        dcp.save({"w": 5}, storage_writer=Writer(run / "all"), use_collectives=False)
        if rank == 0:
            dcp.save({"w": 1}, storage_writer=Writer(run / "alone"), no_dist=True)
            return None
        forgotten = failure(dcp.save, {"w": 2}, storage_writer=Writer(run / "pair"), process_group=pair)
        dcp.save({"w": 2}, storage_writer=Writer(run / "pair", group=pair), process_group=pair)
        return forgotten[0]

    assert all("group=" in text for text in run_ranks(3, save)[1:])
    saved = [waypost.checkpoints(run / name)[0] for name in ("alone", "pair", "all")]
    assert [(each.read("w"), each.world_size) for each in saved] == [(1, 1), (2, 2), (5, 3)]


def test_the_command_line_lists_verifies_and_exports_them(tmp_path, run):
    weights = {"weight": torch.arange(300.0)}
    dcp.save({"model": weights}, storage_writer=Writer(run, step=7))

    def command(*args):
        return subprocess.run([Path(sys.executable).with_name("waypost"), *args], capture_output=True, text=True)

    assert "7" in command("list", run).stdout.split()
    assert command("export", run, tmp_path / "model.safetensors").returncode == 0
    assert_same(list(load_file(tmp_path / "model.safetensors").values()), list(weights.values()))
    assert command("verify", run).returncode == 0
    damage(run, 7)
    assert command("verify", run).returncode != 0


def test_a_step_is_never_overwritten_and_an_empty_run_is_an_error(run):
    assert "There is no checkpoint" in failure(dcp.load, {"w": 0}, storage_reader=Reader(run))[0]
    dcp.save({"w": 1}, storage_writer=Writer("elsewhere", step=3), checkpoint_id=run)
    before = files_under(run)
    assert "AlreadyExistsError" in failure(dcp.save, {"w": 2}, storage_writer=Writer(run, step=3))[0]
    assert files_under(run) == before


@pytest.mark.parametrize("options", [{"step": -1}, {"step": "3"}, {"prefix_strategy": HexPrefixStrategy}, {"group": 1}])
def test_bad_arguments_are_refused_at_construction(run, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Writer(run, **options)


def test_a_prefix_strategy_spreads_the_shards_over_a_bucket(moto, no_cloud):
    url, options = moto.new_url(), moto.options()

    def save_and_load(rank):
        app = App().train_to(1)
        writer = Writer(url, step=1, prefix_strategy=HexPrefixStrategy(), storage_options=options)
        dcp.save({"app": app}, storage_writer=writer)
        dcp.load({"app": (again := App(seed=1))}, storage_reader=Reader(url, storage_options=options))
        assert_same(whole(again.state_dict()), whole(app.state_dict()))
        return open_store(url, options).list("").folders

    assert {"0000000000", "1000000000"} <= set(run_ranks(2, save_and_load)[0])


def test_the_example_resumes(run):
    def example(rank, *args):
        return whole(run_example("dcp_loop.py", *args)["model"].state_dict())

    run_ranks(2, example, run, "--steps", 20)
    assert_same(run_ranks(2, example, run, "--steps", 30)[0], run_ranks(2, example, run / "whole", "--steps", 30)[0])
    assert [(each.step, each.attempt) for each in waypost.checkpoints(run)] == [(10, 1), (20, 2), (30, 3)]
