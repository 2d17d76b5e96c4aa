import argparse
import collections
import itertools
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from command import command, fill, shard_of, sharded, steps_of
from kit import Box, assert_same, files_under, flip, mlp, train, whole
from ranks import run_ranks
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import waypost
from waypost import tools
from waypost.convert import foreign
from waypost.loading import slabs

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def trainer(seed=0, shard=False):
    """Two groups that interleave, with parameters of equal shapes, and a scheduler whose keys are numbers."""
    model = mlp(seed, width=5)
    model = sharded(model) if shard else model
    groups = [{"params": [p for p in model.parameters() if p.dim() == dim], "lr": 0.01 * dim} for dim in (2, 1)]
    optimizer = torch.optim.AdamW(groups)
    return {"model": model, "optim": optimizer, "sched": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])}


def advance(state, first, last):
    for step in range(first, last):
        train(state["model"], state["optim"], seed=step)
        state["sched"].step()
    return whole(state["model"].state_dict())


def resumed(run, **options):
    state = trainer(seed=9, **options)
    with waypost.Checkpointer(run, state) as checkpointer:
        assert checkpointer.resume() == 3
        weights = advance(state, 3, 6)
        checkpointer.save(6)
    return weights


def as_dcp(state):
    model, optimizer = get_state_dict(state["model"], state["optim"])
    return {"model": model, "optim": optimizer, "sched": state["sched"].state_dict()}


@pytest.fixture(scope="module")
def written_by_two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")

    def save(rank):
        state = trainer(shard=True)
        advance(state, 0, 3)
        dcp.save(as_dcp(state), checkpoint_id=folder / "step-3")
        dcp.save({"app": Box(as_dcp(state))}, checkpoint_id=folder / "nested")
        return advance(state, 3, 6)

    return folder, run_ranks(2, save)[0]


def test_a_dcp_folder_from_two_ranks_resumes_training_on_one_and_on_two(written_by_two_ranks, tmp_path):
    folder, expected = written_by_two_ranks
    for name in ("one", "two"):
        assert command("import", folder, tmp_path / name, "--json").json["format"] == "dcp"
    assert_same(run_ranks(2, lambda rank: resumed(tmp_path / "two", shard=True))[0], expected)
    torch.testing.assert_close(resumed(tmp_path / "one"), expected)


def test_parts_of_a_nested_dcp_state_become_items(written_by_two_ranks, run):
    folder, expected = written_by_two_ranks
    command("import", folder / "nested", run, "--step", 3, *(f"--rename=app/{n}={n}" for n in trainer()))
    torch.testing.assert_close(resumed(run), expected)


def test_an_incomplete_dcp_folder_is_named_and_leaves_no_checkpoint(written_by_two_ranks, tmp_path, run):
    files = files_under(written_by_two_ranks[0] / "step-3")
    for number, (name, keep) in enumerate(itertools.product(files, (None, 0, 200, -1))):
        (source := tmp_path / str(number)).mkdir()
        for each, data in files.items():
            if each != name or keep is not None:
                (source / each).write_bytes(data[:keep] if each == name else data)
        assert str(source / name) in command("import", source, run, code=1).err
        assert not run.exists()


def test_an_export_to_dcp_is_loaded_by_torch_on_two_ranks(run, tmp_path):
    state = trainer()
    advance(state, 0, 3)
    waypost.save(run, state, step=3)
    command("export", run, tmp_path / "out", "--format", "dcp")

    def load(rank):
        live = trainer(seed=9, shard=True)
        loaded = as_dcp(live)
        dcp.load(loaded, checkpoint_id=tmp_path / "out")
        set_state_dict(live["model"], live["optim"], model_state_dict=loaded["model"], optim_state_dict=loaded["optim"])
        live["sched"].load_state_dict(loaded["sched"])
        return advance(live, 3, 6)

    torch.testing.assert_close(run_ranks(2, load)[0], advance(state, 3, 6))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_torch_save_file_resumes_training_to_the_bit(tmp_path, run, zipped):
    state = trainer()
    advance(state, 0, 3)
    saved = {name: each.state_dict() for name, each in state.items()}
    saved["model"] = {f"module.{name}": tensor for name, tensor in saved["model"].items()}
    torch.save(saved, tmp_path / "ckpt_3.pt", _use_new_zipfile_serialization=zipped)
    command("import", tmp_path / "ckpt_3.pt", run, "--strip-prefix", "module.")
    assert_same(resumed(run), advance(state, 3, 6))


@pytest.mark.parametrize("mmap", [False, True])
def test_an_export_to_torch_resumes_training_without_waypost(run, tmp_path, mmap):
    state, live = trainer(), trainer(seed=9)
    advance(state, 0, 3)
    waypost.save(run, state, step=3)
    command("export", run, tmp_path / "state.pt")
    with zipfile.ZipFile(tmp_path / "state.pt") as archive:
        assert archive.testzip() is None
    for name, saved in torch.load(tmp_path / "state.pt", weights_only=True, mmap=mmap).items():
        live[name].load_state_dict(saved)
    assert_same(advance(live, 3, 6), advance(state, 3, 6))


def test_tensors_of_any_layout_and_plain_values_go_in_and_out_exactly(tmp_path, run, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 64)
    monkeypatch.setattr(foreign, "_SCRATCH_BYTES", 48)
    base = torch.randn(6, 5, 40)
    tensors = {
        "base": base,
        "tied": base,
        "turned": base.permute(2, 0, 1),
        "slice": base[1:, ::2, 3:9],
        "expanded": base[0, 0, :3].expand(4, 3),
        "scalar": base[1, 1, 1],
        "empty": torch.ones(0, 3),
        **{
            str(d): base[0].to(d) for d in (torch.bfloat16, torch.bool, torch.float8_e4m3fn, torch.cfloat, torch.uint16)
        },
    }
    values = {"n": (1, 2.5, None, b"\xff", {3}), "by/id": collections.OrderedDict({7: torch.bfloat16})}
    others = {"args": argparse.Namespace(lr=1), "np": [np.arange(6).reshape(2, 3).T, np.float32(2)], "step": 5}
    torch.save({"t": tensors, "v": values, **others}, tmp_path / "in.pt")
    command("import", tmp_path / "in.pt", run)
    (checkpoint,) = waypost.checkpoints(run)
    assert checkpoint.step == 5
    assert_same({name: checkpoint.read(name) for name in others}, others)
    command("export", run, tmp_path / "out.pt")
    out = torch.load(tmp_path / "out.pt", weights_only=True)
    assert_same([out["t"], out["v"]], [tensors, values])
    assert out["t"]["tied"] is out["t"]["base"]


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("where", ["file", "old file", "dcp value", "dcp metadata"])
def test_a_pickle_that_names_anything_else_is_refused_by_name_and_runs_no_code(tmp_path, run, where):
    source, trap = tmp_path / "source", Trap(tmp_path / "sprung")
    if "file" in where:
        torch.save({"w": torch.ones(1), "x": trap}, source, _use_new_zipfile_serialization=where == "file")
    else:
        dcp.save({"w": torch.ones(1), "x": trap if where == "dcp value" else 1}, checkpoint_id=source, no_dist=True)
        if where == "dcp metadata":
            (source / ".metadata").write_bytes(pickle.dumps(trap))
    assert "posix.mkdir, which is not on the allow-list" in command("import", source, run, code=2).err
    assert os.listdir(tmp_path) == ["source"]
    pickle.loads(pickle.dumps(trap))
    assert (tmp_path / "sprung").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_cut_short_anywhere_is_named(tmp_path, run, zipped):
    torch.save(mlp().state_dict(), file := tmp_path / "model.pt", _use_new_zipfile_serialization=zipped)
    data = file.read_bytes()
    for size in [*range(0, len(data), 37), len(data) - 1]:
        file.write_bytes(data[:size])
        with pytest.raises(waypost.CorruptError, match=r"model\.pt"):
            tools.import_checkpoint(file, run)
    assert not run.exists()


@pytest.mark.parametrize("turned", [False, True])
def test_a_flipped_bit_in_a_torch_file_leaves_the_run_as_it_was(tmp_path, run, turned):
    fill(run, [10])
    weight = torch.rand(50, 50)
    torch.save({"w": weight[1:].T if turned else weight}, file := tmp_path / "model.pt")
    flip(file, at=file.read_bytes().index(weight.numpy().tobytes()) + 5000)
    assert "CRC" in command("import", file, run, "--step", 20, code=1).err
    assert [each.step for each in tools.list_checkpoints(run, all=True)] == steps_of(run) == [10]


def test_an_import_buries_no_checkpoint(tmp_path, run):
    fill(run, [10])
    torch.save(mlp().state_dict(), tmp_path / "model.pt")
    before = files_under(run)
    assert "already at step 10" in command("import", tmp_path / "model.pt", run, code=2).err
    assert "it has: model" in command("import", tmp_path / "model.pt", run, "--only", "optim", code=3).err
    assert "waypost copy" in command("import", run, tmp_path / "other", code=2).err
    assert files_under(run) == before


@pytest.mark.parametrize("flags", [["out"], ["out", "--format", "dcp"], ["out.pt"], ["out.safetensors"]])
def test_an_export_overwrites_only_on_request_and_leaves_nothing_of_a_damaged_source(run, tmp_path, monkeypatch, flags):
    fill(run)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    flip(shard_of(run, 10, "optim"))
    assert shard_of(run, 10, "optim").name in command("export", f"{run}@10", *flags, code=1).err
    assert files_under(".") == {}
    command("export", f"{run}@20", *flags)
    before = files_under(".")
    assert "--overwrite" in command("export", run, *flags, code=2).err
    assert files_under(".") == before
    command("export", run, *flags, "--overwrite")
    assert files_under(".") != before
