import json
import shutil
from pathlib import Path

import pytest
import torch
from command import command
from kit import assert_same, mlp, train

import waypost

MEGATRON = Path(__file__).parent / "fixtures/megatron"


def test_a_folder_that_megatron_core_wrote_on_two_ranks_is_imported_whole(run):
    assert command("import", MEGATRON, run, "--json").json["format"] == "megatron"
    (checkpoint,) = waypost.checkpoints(run)
    layers = torch.arange(48.0).view(2, 4, 6)
    assert (checkpoint.step, checkpoint.config["num_layers"]) == (20, 2)
    assert_same(checkpoint.read("model/decoder.layers.mlp.weight"), layers.bfloat16())
    assert_same(checkpoint.read("model/embedding.weight"), torch.arange(32).view(8, 4).bfloat16())
    assert_same(checkpoint.read("optimizer_tensors/optimizer.state.fp32_param.decoder.layers.mlp.weight"), layers)
    assert checkpoint.read("common/opt_param_scheduler") == {"num_steps": 640, "max_lr": 0.001}
    assert checkpoint.read("objects")["decoder.layers.mlp._extra_state/shard_1_2"] == b"fp8"

    def holding(*shape):
        return torch.nn.ParameterDict({"weight": torch.zeros(shape)})

    stack = torch.nn.ModuleDict({"mlp": holding(2, 4, 6)})
    decoder = torch.nn.ModuleDict({"norm": holding(4), "layers": stack})
    model = torch.nn.ModuleDict({"embedding": holding(8, 4), "decoder": decoder})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
    waypost.load(run, {"model": model, "optim": optimizer}, cast=True)
    expected = {"step": torch.tensor(19.0), "exp_avg": layers + 100, "exp_avg_sq": layers + 200}
    assert_same(dict(sorted(optimizer.state[stack["mlp"]["weight"]].items())), dict(sorted(expected.items())))
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    assert optimizer.param_groups[0]["lr"] == 0.5 and not torch.equal(stack["mlp"]["weight"], layers)


@pytest.mark.parametrize("name", ["common.pt", "metadata.json", ".metadata", "__1_1.distcp"])
def test_a_megatron_folder_that_lacks_a_file_is_named(tmp_path, run, name):
    shutil.copytree(MEGATRON, tmp_path / "source")
    (tmp_path / "source/iter_0000020" / name).unlink()
    assert f"{name} is missing" in command("import", f"{tmp_path}/source@20", run, code=1).err
    assert not run.exists()


def write_llmq(folder, kinds, world=2, step=3):
    """As llmq lays a checkpoint out, with headers that are not padded."""
    folder.mkdir(parents=True)
    spellings = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float8_e4m3fn: "F8_E4M3"}
    for kind, tensors in kinds.items():
        for rank in range(world):
            header, data = {}, b""
            for name, tensor in tensors.items():
                part = tensor.detach().chunk(world)[rank].contiguous()
                offsets = [len(data), len(data) + part.nbytes]
                header[name] = {"dtype": spellings[part.dtype], "shape": part.shape, "data_offsets": offsets}
                data += part.view(torch.uint8).numpy().tobytes()
            text = json.dumps(header).encode()
            text += b" " * (len(text) % 2 == 0)
            path = folder / f"{kind}.shard_{rank:03}_of_{world:03}.safetensors"
            path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    described = {
        "version": 20260120,
        "distributed": {"world": world},
        "data-loader": {"seed": 1, "epoch": 0, "file_index": 2, "chunk_index": 96, "file_name": "train-2.bin"},
        "run": {"step": step, "rng": [0, 255], "past_losses.values": [2.5], "past_losses.index": 1},
    }
    (folder / "checkpoint.json").write_text(json.dumps(described))


def trained(steps):
    model = torch.nn.Sequential(*mlp(width=8)[:3], torch.nn.Linear(8, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    train(model, optimizer, steps, seed=0)
    return model, optimizer


def kinds_of(model, optimizer, dtype=torch.float32):
    named = dict(model.named_parameters())
    moments = {"adam.m": "exp_avg", "adam.v": "exp_avg_sq"}
    states = {kind: {n: optimizer.state[p][key].to(dtype) for n, p in named.items()} for kind, key in moments.items()}
    return {"weights": named, **states}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_llmq_checkpoint_resumes_training(tmp_path, run, dtype):
    write_llmq(tmp_path / "llmq/step_00000003", kinds_of(*trained(3), dtype))
    command("import", tmp_path / "llmq", run)
    assert "chunk_index 96" in command("show", run).out
    assert waypost.checkpoints(run)[0].read("run/rng") == b"\0\xff"
    model, optimizer = trained(0)
    with waypost.Checkpointer(run, {"model": model, "optim": optimizer}, allow_extra=["data", "run"]) as checkpointer:
        assert checkpointer.resume() == 3
    train(model, optimizer, 2, seed=3)
    tolerance = 0 if dtype is torch.float32 else 0.01
    torch.testing.assert_close(model.state_dict(), trained(5)[0].state_dict(), rtol=0, atol=tolerance)


def test_llmq_momentum_in_fp8_is_multiplied_by_its_scales(tmp_path, run):
    stored, scales = torch.randn(8, 96).to(torch.float8_e4m3fn), torch.rand(6)
    others = {kind: {"w": torch.rand(8, 96)} for kind in ("weights", "adam.v")}
    write_llmq(tmp_path / "source", {**others, "adam.m": {"w": stored}, "adam.m.scales": {"w": scales}})
    command("import", tmp_path / "source", run)
    expected = stored.float() * scales.repeat_interleave(128).view(8, 96)
    assert_same(waypost.checkpoints(run)[0].read("optim/state/model/w/exp_avg"), expected)
    for path in tmp_path.glob("source/*scales*"):
        path.unlink()
    assert "adam.m.scales.shard_" in command("import", tmp_path / "source", tmp_path / "b", code=1).err


@pytest.mark.parametrize("name", ["checkpoint.json", "adam.v.shard_001_of_002.safetensors"])
def test_a_half_written_llmq_folder_is_named_and_an_earlier_one_can_be_chosen(tmp_path, run, name):
    for step in (3, 4):
        write_llmq(tmp_path / f"llmq/step_{step:08}", kinds_of(*trained(1)), step=step)
    path = tmp_path / "llmq/step_00000004" / name
    path.write_bytes(path.read_bytes()[:-1])
    assert str(path) in command("import", tmp_path / "llmq", run, code=1).err
    path.unlink()
    assert f"{path} is missing" in command("import", tmp_path / "llmq", run, code=1).err
    assert not run.exists()
    assert command("import", f"{tmp_path}/llmq@3", run, "--json").json["step"] == 3
