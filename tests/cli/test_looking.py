import dataclasses
import math
import shutil

import pytest
import torch
from command import command, eventful, fill, sharded
from kit import flip, mlp, train
from ranks import run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import waypost
from waypost import tools


def test_list_gives_step_size_ranks_metrics_pins_and_health(run):
    fill(run)
    command("pin", f"{run}@20")
    said = command("list", run)
    assert said.row("step") == ["step", "age", "size", "ranks", "loss", "pinned", "health"]
    assert said.row(20)[-4:] == ["1", "1.5", "yes", "ok"]
    listed = command("list", run, "--json").json
    assert [(each["step"], each["pinned"]) for each in listed] == [(10, False), (20, True), (30, False)]
    assert listed[0]["size_bytes"] == sum(f.stat().st_size for f in run.glob("step_00000010-*/*.safetensors"))


def test_list_all_adds_unfinished_damaged_and_off_line_saves(run):
    model, optimizer = fill(run, (10, 20, 30, 40))
    with waypost.Checkpointer(run, {"model": model, "optim": optimizer}) as checkpointer:
        checkpointer.resume(step=30)
        checkpointer.save(35)
    (run / "step_00000010-a0001/checkpoint.json").unlink()
    flip(run / "step_00000020-a0002/checkpoint.json", at=60)
    said = command("list", run, "--json")
    assert [each["step"] for each in said.json] == [30, 35]
    assert "3 saves not listed, 1 of them damaged" in said.err
    assert [(each.step, each.health, each.on_line) for each in tools.list_checkpoints(run, all=True)] == [
        (10, "unfinished", True),
        (20, "damaged", True),
        (30, "ok", True),
        (35, "ok", True),
        (40, "ok", False),
    ]
    assert " ".join(command("list", run, "--all").row(40)).endswith("ok, off the line")


def test_a_run_with_only_damage_does_not_list_as_fine(run):
    fill(run, [10])
    flip(run / "step_00000010-a0001/checkpoint.json", at=60)
    assert "damaged" in command("list", run, code=1).err


def test_a_checkpoint_is_named_by_step_by_folder_or_as_the_newest(run, tmp_path):
    fill(run)
    shutil.copytree(run / "step_00000020-a0002", tmp_path / "best@7")
    for where in (
        f"{run}@20",
        f"{run}/@020",
        run / "step_00000020-a0002",
        tmp_path / "best@7",
        f"{tmp_path}/best@7@20",
    ):
        assert command("show", where, "--json").json["step"] == 20
        assert [each["step"] for each in command("list", where, "--json").json] == [20]
    assert tools.show(run).step == 30
    assert tools.show(waypost.checkpoints(run)[0]).step == 10
    assert "It has 10, 20, 30." in command("show", f"{run}@25", code=3).err


def test_show_gives_config_and_data_position_and_filters_by_glob(run):
    eventful(run, config={"optim": {"lr": 0.01}})
    said = command("show", f"{run}@20")
    assert said.row("model/0.weight") == ["model/0.weight", "float32", "[7,", "5]", "140", "B", "whole"]
    assert said.row("optim.lr") == ["optim.lr", "0.01"]
    assert "position of data: position 40, length 1000" in said.out
    assert [each["key"] for each in command("show", run, "*.bias", "--json").json["tensors"]] == [
        "model/0.bias",
        "model/3.bias",
    ]
    assert "Keys look like model/0.weight" in command("show", run, "nothing*", code=3).err


def test_show_and_diff_read_objects_whose_classes_they_do_not_have(run):
    @dataclasses.dataclass
    class Tally:
        seen: int

    waypost.save(run, {"tally": Tally(3), "dtype": torch.bfloat16, "rng": torch.Generator()}, step=1)
    waypost.save(run, {"tally": Tally(4), "dtype": torch.bfloat16, "rng": torch.Generator()}, step=2)
    assert tools.show(run, keys=["tally", "dtype"]).values == {"tally/seen": 4, "dtype": "bfloat16"}
    assert command("diff", f"{run}@1", run, "--values", code=1).row("value") == ["value", "tally/seen", "3", "4"]


def test_diff_measures_changes_across_different_shardings(tmp_path):
    before = torch.arange(35.0).view(5, 7)
    after = before.clone()
    after[4, 0] += 3
    after[0, 6] -= 4

    def save(rank):
        mesh = init_device_mesh("cpu", (2,))
        for name, tensor, dim in (("rows", before, 0), ("columns", before, 1), ("changed", after, 1)):
            own = torch.tensor([rank + (name == "changed" and rank == 1)])
            state = {"w": distribute_tensor(tensor, mesh, [Shard(dim)]), "own": own, "seen": int(own)}
            waypost.save(tmp_path / name, state)

    run_ranks(2, save)
    shown = command("show", tmp_path / "columns")
    assert shown.row("w")[-4:] == ["dim", "1", "in", "2"] and shown.row("own")[-2:] == ["per", "rank"]
    command("diff", tmp_path / "rows", tmp_path / "columns", "--values")
    assert "not compared" in command("diff", tmp_path / "rows", tmp_path / "changed").out
    found = command("diff", tmp_path / "rows", tmp_path / "changed", "--values", "--json", code=1).json
    by_key = {each["key"]: each for each in found["differences"]}
    assert by_key.keys() == {"w", "own@1", "seen@1"}
    assert (by_key["w"]["changed"], by_key["w"]["elements"], by_key["w"]["max_abs"]) == (2, 35, 4)
    assert by_key["w"]["relative"] == pytest.approx(5 / before.norm().item())


def test_diff_finds_no_change_in_a_resharded_model_and_optimizer(tmp_path):
    def save(rank):
        model = sharded(mlp())
        state = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
        train(*state.values(), seed=1)
        waypost.save(tmp_path / "two", state)

    run_ranks(2, save)
    model = mlp(seed=5)
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
    waypost.load(tmp_path / "two", state)
    waypost.save(tmp_path / "one", state)
    command("diff", tmp_path / "one", tmp_path / "two", "--values")


def test_diff_names_keys_shapes_dtypes_and_config(tmp_path):
    old = {"gone": torch.ones(1), "grown": torch.ones(2), "cast": torch.ones(2)}
    new = {"grown": torch.ones(3), "cast": torch.ones(2).half(), "come": 1}
    for name, state, config in (("a", old, {"o": {"lr": 1}, "x": None}), ("b", new, {"o": {"lr": 2}, "y": [1]})):
        with waypost.Checkpointer(tmp_path / name, state, config=config) as checkpointer:
            checkpointer.save(1)
    found = tools.diff(tmp_path / "a", tmp_path / "b", values=True).differences
    assert {(each.kind, each.key) for each in found} == {
        *(("config", "o.lr"), ("config", "x"), ("config", "y")),
        *(("removed", "gone"), ("shape", "grown"), ("dtype", "cast"), ("added", "come")),
    }
    assert command("diff", tmp_path / "a", tmp_path / "b", "grown", code=1).row("shape")[2:] == ["[2]", "[3]"]


def test_diff_is_exact_for_nan_infinity_and_large_integers(run):
    odd = torch.tensor([math.nan, -math.inf, 3.0])
    common = {"same": odd, "empty": torch.ones(0, 2), "flag": torch.tensor(True), "z": torch.ones(2).cfloat()}
    waypost.save(run, {**common, "mask": odd.clone(), "big": torch.tensor(2**62), "lost": torch.ones(1)}, step=1)
    changed = {"mask": odd + 3, "big": torch.tensor(2**62 + 1), "lost": torch.tensor([math.nan])}
    waypost.save(run, {**common, **changed}, step=2)
    found = {d["key"]: d for d in command("diff", f"{run}@1", run, "--values", "--json", code=1).json["differences"]}
    assert {key: each["changed"] for key, each in found.items()} == {"mask": 1, "big": 1, "lost": 1}
    assert (found["mask"]["max_abs"], found["mask"]["relative"], found["lost"]["max_abs"]) == (3, 1, None)
