"""Any layout loads into any other."""

import json

import pytest
import torch
import torch.distributed as dist
from kit import Box, assert_same, caught, mlp, train, whole
from ranks import run_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import waypost


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "3": RowwiseParallel()})


def two_dimensional(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return fully_shard(tensor_parallel(model, mesh["tp"]), mesh=mesh["dp"])


def hybrid(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))


def parallel_on_each_half(model):
    return tensor_parallel(model, init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["tp"])


LAYOUTS = {
    "plain": (1, lambda model: model),
    "ddp": (2, nn.parallel.DistributedDataParallel),
    "zero": (3, nn.parallel.DistributedDataParallel),
    "fsdp 2": (2, fully_shard),
    "fsdp 3": (3, fully_shard),
    "tp": (2, lambda model: tensor_parallel(model, init_device_mesh("cpu", (2,)))),
    "tp twice": (4, parallel_on_each_half),
    "hsdp": (4, hybrid),
    "fsdp over tp": (4, two_dimensional),
}


# torch 2.9's full_tensor(), with which the tests gather, misplaces rows of 14 under FSDP2 over tensor parallelism.
WIDTH = 14 if torch.__version__ >= "2.10" else 16


def build(name, seed):
    model = LAYOUTS[name][1](mlp(seed, width=WIDTH))
    if name == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return {"model": model, "optim": ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.3)}
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), lr=0.3)}


def contents(state):
    """Every weight and moment, whole, gathered without Waypost."""
    optimizer = getattr(state["optim"], "optim", state["optim"])
    parameters = list(state["model"].parameters())
    own = {index: whole(optimizer.state[p]) for index, p in enumerate(parameters) if p in optimizer.state}
    dist.all_gather_object(everyones := [None] * dist.get_world_size(), own)
    moments = dict(sorted(pair for each in everyones for pair in each.items() if each is own or pair[0] not in own))
    weights = [whole(parameter) for parameter in parameters]
    return weights, dict(sorted({**moments, **own}.items())), state["optim"].param_groups[0]["lr"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def work(rank, name, run):
        state = build(name, 0)
        with waypost.Checkpointer(run, state) as checkpointer:
            state["optim"].param_groups[0]["lr"] = 0.1
            train(*state.values(), steps=2, seed=0)
            checkpointer.save(2)
            at_save = contents(state)
            train(*state.values(), steps=2, seed=2)
        return run, at_save, contents(state)

    folder = tmp_path_factory.mktemp("layouts")
    return {name: run_ranks(size, work, name, folder / name)[0] for name, (size, _) in LAYOUTS.items()}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_loads_every_other_and_its_own_resumes_exactly(saved, name):
    def work(rank):
        for source, (run, at_save, later) in saved.items():
            state = build(name, 1)
            with waypost.Checkpointer(run, state) as checkpointer:
                assert checkpointer.resume() == 2
            assert_same(contents(state), at_save, source)
            train(*state.values(), steps=2, seed=2)
            if source == name:
                assert_same(contents(state), later, source)

    run_ranks(LAYOUTS[name][0], work)


def test_uneven_rows_under_fsdp_over_tensor_parallelism_are_stored_in_their_places(run):
    def work(rank):
        for width in (5, 6, 10, 14):
            checkpoint = waypost.save(run, {"model": two_dimensional(mlp(width=width))}, step=width)
            for name, tensor in mlp(width=width).state_dict().items():
                assert torch.equal(checkpoint.read(f"model/{name}"), tensor)

    run_ranks(4, work)


def stored_tensor_bytes(run):
    """By rank, without the values and hashes."""
    sizes = {}
    for path in run.rglob("*.safetensors"):
        data = path.read_bytes()
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        names = [name for name in header if not name.startswith("__") and not name.endswith("@value")]
        rank = int(path.name.split("_")[1])
        sizes[rank] = sizes.get(rank, 0) + sum(
            header[n]["data_offsets"][1] - header[n]["data_offsets"][0] for n in names
        )
    return sizes


def test_every_layout_stores_each_byte_once(saved):
    totals = {name: sum(stored_tensor_bytes(run).values()) for name, (run, _, _) in saved.items()}
    assert set(totals.values()) == {3 * 4 * sum(p.numel() for p in mlp(width=WIDTH).parameters()) + 4 * 4}


@pytest.mark.parametrize("kind", ["plain", "one huge", "dtensor", "piece"])
def test_replicas_share_the_writing(run, kind):
    def tensors():
        return [torch.arange(4e6)] if kind == "one huge" else [torch.arange(1000.0 + n) for n in range(30)]

    def work(rank):
        mesh = init_device_mesh("cpu", (3,))
        wrap = {
            "dtensor": lambda t: DTensor.from_local(t, mesh, [Replicate()]),
            "piece": lambda t: waypost.Piece(t, offset=[0], global_shape=t.shape),
        }.get(kind, lambda t: t)
        waypost.save(run, {"x": {n: wrap(tensor) for n, tensor in enumerate(tensors())}})

    run_ranks(3, work)
    sizes = stored_tensor_bytes(run)
    assert sum(sizes.values()) == sum(tensor.nbytes for tensor in tensors())
    assert len(sizes) == 3 and max(sizes.values()) < 1.05 * min(sizes.values())
    assert_same(list(waypost.checkpoints(run)[0].read("x").values()), tensors())


def test_a_resharded_load_reads_little_more_than_it_needs(run):
    full = torch.arange(3e6).view(3000, 1000)

    def sharded(tensor):
        return distribute_tensor(tensor, init_device_mesh("cpu", (dist.get_world_size(),)), [Shard(0)])

    def load(rank):
        report = waypost.load(run, {"x": (live := sharded(torch.zeros_like(full)))})
        assert torch.equal(live.full_tensor(), full)
        return report.bytes_read

    run_ranks(2, lambda rank: waypost.save(run, {"x": sharded(full), "unwanted": sharded(-full)}).step)
    assert full.nbytes <= run_ranks(3, load)[0] < 1.05 * full.nbytes


def test_odd_placements_load_into_each_other(tmp_path):
    def work(rank):
        square, line = init_device_mesh("cpu", (2, 2)), DeviceMesh("cpu", [3, 1, 0])
        full = torch.arange(12 * 6 * 2.0).view(12, 6, 2)
        places = [
            (square, [Shard(1), Shard(0)]),
            (square, [Shard(0), Shard(0)]),
            (square, [_StridedShard(0, split_factor=3), Shard(2)]),
            (line, [Shard(2)]),
        ]
        for number, place in enumerate(places):
            checkpoint = waypost.save(
                tmp_path / str(number), {"x": distribute_tensor(full, *place, src_data_rank=None)}
            )
            assert torch.equal(checkpoint.read("x"), full)
            for other in places:
                live, expected = (distribute_tensor(t, *other, src_data_rank=None) for t in (full * 0, full))
                waypost.load(checkpoint, {"x": live})
                assert torch.equal(live.to_local(), expected.to_local())

    run_ranks(4, work)


def test_optimizer_state_of_another_shape_than_its_parameter_is_placed_again(run):
    def save(rank):
        model = fully_shard(mlp())
        weight, optimizer = model[0].weight, torch.optim.Adafactor(model.parameters())
        rows = weight.detach().sum(1, keepdim=True)
        optimizer.state[weight] = {"row_var": rows, "col_var": rows.new_ones(1, 5)}
        waypost.save(run, {"model": model, "optim": optimizer})
        return whole(optimizer.state[weight]), [each.placements for each in optimizer.state[weight].values()]

    def load(rank):
        model = fully_shard(mlp())
        waypost.load(run, {"model": model, "optim": (optimizer := torch.optim.Adafactor(model.parameters()))})
        state = optimizer.state[model[0].weight]
        return whole(state), [each.placements for each in state.values()]

    expected = run_ranks(2, save)[0]
    assert_same(run_ranks(3, load)[2], expected)


def test_a_dtensor_in_a_container_that_grew_comes_back_sharded(run):
    def work(rank):
        model = fully_shard(mlp())
        average = model[0].weight.detach() * 2
        waypost.save(run, {"model": model, "ema": Box({"w": average})})
        waypost.load(run, {"ema": (ema := Box({})), "model": model})
        assert ema.state["w"].placements == average.placements
        assert torch.equal(ema.state["w"].to_local(), average.to_local())

    run_ranks(2, work)


def stage(layers):
    """Some layers of a model of four, under their names in the whole."""
    return nn.ModuleDict({"layers": nn.ModuleDict({str(n): mlp(n) for n in layers})})


def pipeline(split, trained):
    stages = [stage(layers) for layers in split]
    groups = [
        [{"params": [p for p in s.parameters() if p.dim() == dim], "lr": dim / 10} for dim in (1, 2)] for s in stages
    ]
    optimizers = [torch.optim.Adam(each) for each in groups]
    for module, optimizer in zip(stages, optimizers, strict=True):
        if trained:
            sum(layer(torch.ones(5)) for layer in module.layers.values()).backward()
            optimizer.step()
    return {"model": stages, "optim": optimizers}


@pytest.mark.parametrize("splits", [[[[0, 1, 2, 3]]], [[[0]], [[1, 2], [3]]], [[[3]], [[0, 1]], [[2]]]], ids=str)
def test_pipeline_stages_are_split_anew(run, splits):
    def load(rank):
        state, expected = pipeline(splits[rank], False), pipeline(splits[rank], True)
        as_dict = {name: torch.zeros_like(t) for s in state["model"] for name, t in s.state_dict().items()}
        waypost.load(run, {**state, "raw": as_dict})
        for name in state:
            assert_same([each.state_dict() for each in state[name]], [each.state_dict() for each in expected[name]])
        assert_same(dict(sorted(as_dict.items())), dict(sorted(raw(expected).items())))

    def raw(state):
        return {name: tensor.clone() for each in state["model"] for name, tensor in each.state_dict().items()}

    def save(rank):
        state = pipeline([[rank], [rank + 2]], True)
        waypost.save(run, {**state, "raw": raw(state)})

    run_ranks(2, save)
    run_ranks(len(splits), load)


def test_a_layer_that_no_rank_wants_is_refused_on_every_rank(run):
    waypost.save(run, {"model": stage([0, 1, 2])})
    for kind, text in run_ranks(2, lambda rank: caught(waypost.load, run, {"model": stage([rank])})):
        assert kind == "MismatchError" and "model/layers.2.0.weight was saved" in text and "layers.1" not in text


FULL = torch.arange(48.0).view(6, 8)


def piece(row, column, rows, columns, of=FULL):
    return waypost.Piece(
        of[row : row + rows, column : column + columns].clone(), offset=(row, column), global_shape=(6, 8)
    )


def test_pieces_of_any_shape_load_into_others(run):
    held = [[piece(0, 0, 4, 3), piece(4, 0, 2, 8)], piece(0, 3, 4, 5), []]
    run_ranks(3, lambda rank: waypost.save(run, {"x": held[rank]}).step)

    def load(rank):
        wanted = [[(1, 2, 4, 4), (0, 0, 6, 3)], []][rank]
        waypost.load(run, state := {"x": [piece(*box, of=FULL * 0) for box in wanted]})
        assert_same([each.tensor for each in state["x"]], [piece(*box).tensor for box in wanted])

    run_ranks(2, load)
    assert torch.equal(waypost.checkpoints(run)[0].read("x"), FULL)


def test_the_optimizer_state_of_a_piece_is_resharded_with_it(run):
    def make(rank):
        rows = 6 // dist.get_world_size()
        weight = nn.Parameter(FULL[rank * rows : (rank + 1) * rows].clone())
        return weight, {
            "w": waypost.Piece(weight, offset=(rank * rows, 0), global_shape=(6, 8)),
            "optim": torch.optim.SGD([weight], lr=0.0, momentum=0.5),
        }

    def save(rank):
        weight, state = make(rank)
        weight.grad = weight.detach() * 2
        state["optim"].step()
        waypost.save(run, state)

    def load(rank):
        weight, state = make(rank)
        waypost.load(run, state)
        assert torch.equal(state["optim"].state[weight]["momentum_buffer"], weight * 2)

    run_ranks(2, save)
    run_ranks(3, load)


BAD_LAYOUTS = {
    "gap": (lambda rank: piece(rank * 3, 0, 2, 8), "leave a gap or overlap"),
    "an overlap as large as the gap": (lambda rank: piece(rank * 2, 0, 3, 8), "leave a gap or overlap"),
    "shapes": (lambda rank: waypost.Piece(torch.ones(1), offset=[rank], global_shape=[2 + rank]), "disagree about x"),
    "partial": (lambda rank: DTensor.from_local(FULL, init_device_mesh("cpu", (2,)), [Partial()]), "Redistribute"),
    "uneven": (lambda rank: DTensor.from_local(FULL[rank:], init_device_mesh("cpu", (2,)), [Shard(0)]), "same shape"),
}


@pytest.mark.parametrize(("make", "message"), BAD_LAYOUTS.values(), ids=BAD_LAYOUTS)
def test_a_layout_that_could_not_be_loaded_is_refused_on_every_rank(run, make, message):
    for kind, text in run_ranks(2, lambda rank: caught(waypost.save, run, {"x": make(rank)})):
        assert kind == "UnsavableError" and message in text and " x" in text
    assert waypost.checkpoints(run) == []


def test_two_groups_save_apart(tmp_path):
    def work(rank):
        group = [dist.new_group(ranks) for ranks in ([0], [1, 2])][rank > 0]
        waypost.save(tmp_path / str(rank > 0), {"rank": rank}, group=group)
        report = waypost.load(tmp_path / str(rank > 0), state := {"rank": None}, group=group)
        return state["rank"], report.world_size

    assert run_ranks(3, work) == [(0, 1), (1, 2), (2, 2)]


@pytest.mark.parametrize("hook", [None, "that does nothing", "that hands out copies"])
def test_a_sharded_model_is_copied_into_only_where_it_was_not_read_in_place(run, hook):
    def work(rank):
        from waypost.state import in_place

        def on_state_dict(_, state, *__):
            state.update({name: tensor.clone() for name, tensor in state.items() if "copies" in hook})

        saved, loaded, are_one, skipped = fully_shard(mlp(0)), fully_shard(mlp(1)), in_place._are_one, []
        in_place._are_one = lambda *pair: skipped.append(are_one(*pair)) or skipped[-1]
        if hook:
            loaded.register_state_dict_post_hook(on_state_dict)
        waypost.save(run, {"model": saved})
        version = loaded[0].weight._version
        waypost.load(run, {"model": loaded})
        assert_same(whole(dict(loaded.state_dict())), whole(dict(saved.state_dict())))
        assert loaded[0].weight._version > version
        return skipped

    assert run_ranks(2, work)[0] == [hook != "that hands out copies"] * 4
