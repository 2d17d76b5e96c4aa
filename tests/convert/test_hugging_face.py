import json
import os

import pytest
import torch
from command import command, fill, needs, sharded
from kit import assert_same, caught, mlp, train, whole
from ranks import run_ranks
from safetensors import safe_open
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import waypost
from waypost import tools


def tied(seed):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"embed": nn.Embedding(9, 4), "head": nn.Linear(4, 9), "norm": nn.BatchNorm1d(3)})
    model["head"].weight = model["embed"].weight
    return model


def weights_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def test_an_export_is_split_with_an_index_cast_and_replaced_without_leftovers(run, tmp_path):
    waypost.save(run, {"model": (model := tied(0)), "other": torch.ones(1)})
    (out := tmp_path / "out").mkdir()
    (out / "tokenizer.json").write_text("mine")
    command("export", run, out, "--only", "model", "--dtype", "bf16", "--max-shard-size", "40B")
    expected = {n: t.bfloat16() if t.dim() else t for n, t in model.state_dict().items() if n != "head.weight"}
    torch.testing.assert_close(weights_in(out), expected, rtol=0, atol=0)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in expected.values())
    assert index["weight_map"] == {n: f.name for f in out.glob("*.safetensors") for n in load_file(f)}
    assert len(set(index["weight_map"].values())) == 3
    command("import", out, tmp_path / "back")
    assert tools.show(tmp_path / "back", keys="model/head.weight").tensors[0].tied_to == "model/embed.weight"
    command("export", run, out, "--only", "model", "--overwrite")
    assert sorted(os.listdir(out)) == ["model.safetensors", "tokenizer.json"]
    load_model(fresh := tied(1), out / "model.safetensors")
    assert_same(fresh.state_dict(), model.state_dict())


def test_an_export_of_several_items_keeps_their_names_and_step_counts(run, tmp_path):
    fill(run, [10])
    assert "--only" in command("export", run, tmp_path / "all.safetensors", "--dtype", "float16").out
    with safe_open(tmp_path / "all.safetensors", "pt") as file:
        assert file.get_tensor("model/0.weight").dtype is torch.float16
        assert file.get_tensor("optim/state/0.weight/step").dtype is torch.float32
    assert "it has: model, optim" in command("export", run, tmp_path / "x", "--only", "modle", code=3).err
    for flags in (["--dtype", "int8"], ["--format", "onnx"], ["--max-shard-size", "big"]):
        assert flags[1] in command("export", run, tmp_path / "x", *flags, code=2).err


def test_pipeline_stages_are_exported_as_one_model_and_optimizer(run, tmp_path):
    def save(rank):
        model = mlp()
        optimizer = torch.optim.AdamW(model[3 * rank].parameters())
        train(model, optimizer, seed=0)
        stage = nn.ModuleDict({str(3 * rank): model[3 * rank]})
        waypost.save(run, {"model": stage, "optim": optimizer, "plain": stage.state_dict(), "own": torch.tensor(rank)})
        return stage.state_dict()

    first, second = run_ranks(2, save)
    assert "differed in 1 of the keys, such as own" in command("export", run, tmp_path / "out.pt").out
    out = torch.load(tmp_path / "out.pt", weights_only=True)
    for item in ("model", "plain"):
        torch.testing.assert_close(dict(out[item]), {**first, **second}, rtol=0, atol=0)
    assert [group["param_names"] for group in out["optim"]["param_groups"]] == [list(first), list(second)]
    assert len(out["optim"]["state"]) == 4


def test_each_rank_loads_only_its_pieces_of_a_safetensors_file(tmp_path):
    model, big = mlp(), torch.randn(6, 10)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    save_file({"w": big}, tmp_path / "big.safetensors")

    def load(rank):
        live = sharded(mlp(seed=1))
        report = waypost.load(tmp_path, {"model": live})
        columns = distribute_tensor(torch.zeros(6, 10).double(), init_device_mesh("cpu", (2,)), [Shard(1)])
        waypost.load(tmp_path / "big.safetensors", {"model": {"w": columns}}, cast=True)
        started = sharded(mlp(seed=2))
        state = {"model": started, "optim": torch.optim.AdamW(started.parameters())}
        with waypost.Checkpointer(tmp_path / "run", state, init_from=tmp_path) as checkpointer:
            assert checkpointer.resume() == 0
        misfit = caught(waypost.load, tmp_path, {"model": mlp(width=7 + rank)})
        return whole([live.state_dict(), started.state_dict(), columns]), report.bytes_read, misfit[0]

    for got, bytes_read, error in run_ranks(2, load):
        assert_same(got, whole([model.state_dict(), model.state_dict(), big.double()]))
        assert (bytes_read, error) == (sum(p.nbytes for p in model.parameters()), "MismatchError")


def test_load_fills_tied_weights_that_the_file_leaves_out(tmp_path):
    model = tied(0)
    save_model(model, tmp_path / "noted.safetensors")
    save_file({n: t for n, t in model.state_dict().items() if n != "embed.weight"}, tmp_path / "bare.safetensors")
    for name in ("noted", "bare"):
        report = waypost.load(tmp_path / f"{name}.safetensors", {"model": (fresh := tied(1))})
        assert_same(fresh.state_dict(), model.state_dict())
        assert (report.missing, report.extra) == ((), ())


def test_load_lists_every_mismatch_before_it_overwrites_anything(tmp_path):
    weights = {**mlp().state_dict(), "spare": torch.ones(1)}
    del weights["3.bias"]
    save_file(weights, tmp_path / "model.safetensors")
    live = mlp(seed=1)
    with pytest.raises(waypost.MismatchError, match=r"(?s)model/3\.bias is wanted.*model/spare was saved"):
        waypost.load(tmp_path, {"model": live})
    assert_same(live.state_dict(), mlp(seed=1).state_dict())
    report = waypost.load(tmp_path, {"model": live}, allow_missing="*.bias", allow_extra="model/spare")
    assert (report.missing, report.extra) == (("model/3.bias",), ("model/spare",))
    with pytest.raises(waypost.NotFoundError):
        waypost.load(tmp_path / "absent.safetensors", {"model": live})


@pytest.mark.parametrize("fault", ["short", "missing", "no index", "pointer", "outside"])
def test_an_incomplete_folder_is_named_by_import_and_load(run, tmp_path, fault):
    fill(tmp_path / "source", [1])
    command("export", tmp_path / "source", out := tmp_path / "out", "--only", "model", "--max-shard-size", 140)
    named, index = out / "model-00002-of-00002.safetensors", out / "model.safetensors.index.json"
    if fault == "short":
        named.write_bytes(named.read_bytes()[:-1])
    elif fault == "pointer":
        named.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    elif fault == "outside":
        (named := index).write_text(index.read_text().replace('"model-', '"../out/model-'))
    else:
        (named := index if fault == "no index" else named).unlink()
    assert named.name in command("import", out, run, code=1).err
    assert not run.exists()
    with pytest.raises(waypost.CorruptError, match=named.name):
        waypost.load(out, {"model": mlp()})


def test_a_base_models_folder_loads_and_imports_into_the_model_with_a_head(tmp_path, run):
    needs("transformers")
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Model

    config = GPT2Config(vocab_size=11, n_positions=4, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    (base := GPT2Model(config)).save_pretrained(tmp_path / "base", max_shard_size=500)
    waypost.load(tmp_path / "base", {"model": (headed := GPT2LMHeadModel(config))})
    assert_same(headed.transformer.state_dict(), base.state_dict())
    headed.save_pretrained(tmp_path / "headed")
    waypost.load(tmp_path / "headed", {"model": (fresh := GPT2Model(config))})
    assert_same(fresh.state_dict(), base.state_dict())

    (tmp_path / "headed/model.safetensors").unlink()
    torch.save(base.state_dict(), tmp_path / "headed/pytorch_model.bin")
    command("import", tmp_path / "headed", run)
    waypost.load(run, {"model": (fresh := GPT2LMHeadModel(config))})
    assert_same(fresh.state_dict(), headed.state_dict())


def test_distilgpt2_is_imported_resharded_and_exported_with_equal_logits(tmp_path):
    needs("transformers")
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM

    source = snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])
    command("import", source, tmp_path / "run")

    def reshard(rank):
        from transformers import AutoConfig, GPT2LMHeadModel

        with torch.device("meta"):
            model = sharded(GPT2LMHeadModel(AutoConfig.from_pretrained(source)))
        model.to_empty(device="cpu")
        waypost.load(source, {"model": model})
        waypost.save(tmp_path / "direct", {"model": model})
        for parameter in model.parameters():
            parameter.detach().zero_()
        config = waypost.checkpoints(tmp_path / "run")[0].config
        with waypost.Checkpointer(tmp_path / "run", {"model": model}, config=config) as checkpointer:
            checkpointer.resume()
            checkpointer.save(1)

    run_ranks(2, reshard)
    assert tools.show(tmp_path / "run", keys="model/transformer.wte.weight").tensors[0].split == (2, 1)
    command("diff", tmp_path / "run", tmp_path / "direct", "model", "--values")
    command("export", tmp_path / "run", tmp_path / "out", "--only", "model", "--max-shard-size", "200MB")
    exported, loading = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(loading.values()) and (tmp_path / "out/model.safetensors.index.json").exists()
    tokens = torch.tensor([[15496, 11, 616, 1438, 318]])
    assert torch.equal(exported(tokens).logits, AutoModelForCausalLM.from_pretrained(source)(tokens).logits)
