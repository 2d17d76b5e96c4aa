"""Other programs' files, loaded with no import and imported with no flags."""

import ast
import json
import os
import re
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from command import command, needs, sharded, steps_of
from kit import assert_same, flip, mlp, train, whole
from ranks import run_ranks
from safetensors.torch import load_file, save_file
from torch import nn

import waypost
from waypost import tools
from waypost.convert.foreign import ForeignTensor, in_memory
from waypost.convert.transformers_rules import _Conversion, _Workbench
from waypost.format.layout import Box

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def trained(seed):
    train(model := mlp(seed), optim := torch.optim.AdamW(model.parameters()))
    return {"model": model, "optim": optim}


def same_weights(model, expected):
    torch.testing.assert_close(dict(model.state_dict()), dict(expected.state_dict()), rtol=0, atol=0)


def test_each_model_of_an_accelerate_folder_gets_its_own_weights(tmp_path, run):
    needs("accelerate")

    def save(rank):
        import accelerate

        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.prepare(*trained(1).values(), *trained(2).values())
        accelerator.save_state(tmp_path / "saved")

    run_ranks(1, save, group=False)
    assert "Not imported: random_states_0.pkl" in command("import", tmp_path / "saved", run).out
    for source in (tmp_path / "saved", run):
        first, second = trained(3), trained(4)
        waypost.load(source, {**first, "model_1": second["model"], "optim_1": second["optim"]})
        for got, seed in ((first, 1), (second, 2)):
            same_weights(got["model"], (expected := trained(seed))["model"])
            assert_same(got["optim"].state_dict()["state"], expected["optim"].state_dict()["state"])
    with pytest.raises(waypost.MismatchError, match="critic/0.weight is wanted"):
        waypost.load(tmp_path / "saved", {"model": mlp(), "critic": mlp()})


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod."])
def test_a_nanogpt_file_gives_its_step_and_needs_no_flag(tmp_path, run, prefix):
    old = trained(1)
    weights = {prefix + name: each for name, each in old["model"].state_dict().items()}
    torch.save({"model": weights, "optim": old["optim"].state_dict(), "iter_num": 2000}, file := tmp_path / "ckpt.pt")
    assert "is now 0.weight" in command("import", file, run).out
    for source in (file, run):
        fork, state = waypost.Fork(source, without="iter_num"), trained(2)
        with waypost.Checkpointer(tmp_path / "fork", state, init_from=fork) as checkpointer:
            assert checkpointer.resume() == 2000
        same_weights(state["model"], old["model"])
        assert_same(state["optim"].state_dict(), old["optim"].state_dict())


def test_a_child_that_is_called_module_keeps_its_name(tmp_path, run):
    for number, others in enumerate([{}, {"head": nn.Linear(2, 2)}]):
        torch.save((saved := nn.ModuleDict({"module": mlp(1), **others})).state_dict(), file := tmp_path / "own.pt")
        command("import", file, run, "--step", number, *([] if others else ["--strip-prefix", ""]))
        for source in (file, run):
            waypost.load(source, {"model": (model := nn.ModuleDict({"module": mlp(), **others}))})
            same_weights(model, saved)


def test_the_step_of_a_trainers_folder_is_in_its_state(tmp_path, run):
    (folder := tmp_path / "last").mkdir()
    torch.save(mlp(1).state_dict(), folder / "pytorch_model.bin")
    (folder / "trainer_state.json").write_text('{"global_step": 40, "best_metric": NaN}')
    command("import", folder, run)
    assert steps_of(run) == [waypost.load(folder, {"net": (model := mlp())}).step] == [40]
    same_weights(model, mlp(1))


def test_ranks_load_a_step_of_numbered_dcp_folders(tmp_path):
    for step in (10, 20):
        dcp.save({"model": mlp(step).state_dict()}, checkpoint_id=tmp_path / f"step_{step}", no_dist=True)

    def load(rank, where):
        return waypost.load(where, {"model": (model := sharded(mlp()))}).step, whole(model.state_dict())

    results = run_ranks(2, lambda rank: [load(rank, tmp_path), load(rank, f"{tmp_path}@10")])
    assert_same(results, [[(step, whole(mlp(step).state_dict())) for step in (20, 10)]] * 2)


def test_a_direct_load_checks_the_sums_of_torch_save(tmp_path):
    torch.save({"w": (ones := torch.ones(99))}, file := tmp_path / "w.pt")
    flip(file, at=file.read_bytes().index(ones.numpy().tobytes()))
    with pytest.raises(waypost.CorruptError, match="CRC"):
        waypost.load(file, {"model": {"w": torch.zeros(99)}})


def architecture(name):
    import transformers

    settings = {
        "BertForPreTraining": {"vocab_size": 32},
        "ViTModel": {"image_size": 16},
        "GPTNeoXForCausalLM": {"vocab_size": 32},
        "MixtralForCausalLM": {"vocab_size": 32, "num_key_value_heads": 2, "num_local_experts": 11},
    }
    kind = getattr(transformers, name)
    return kind, kind.config_class(**SMALL, **settings[name])


def write(name, folder):
    """With the names of early releases."""
    kind, config = architecture(name)
    for parameter in (model := kind(config)).parameters():
        nn.init.normal_(parameter)
    model.save_pretrained(folder)
    weights = {n: each.clone() for n, each in load_file(folder / "model.safetensors").items()}
    for now, then in {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}.items():
        weights = {n.replace(now, then): each for n, each in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return kind, config


@pytest.mark.parametrize("name", ["BertForPreTraining", "ViTModel", "GPTNeoXForCausalLM", "MixtralForCausalLM"])
def test_weights_that_transformers_converts_load_and_import_as_it_loads_them(tmp_path, run, name):
    needs("transformers")
    kind, config = write(name, folder := tmp_path / "hf")
    expected = kind.from_pretrained(folder)
    assert load_file(folder / "model.safetensors").keys() - expected.state_dict().keys()
    command("import", folder, run)
    for source in (folder, run):
        report = waypost.load(source, {"model": (model := kind(config))})
        same_weights(model, expected)
        assert (report.missing, report.extra) == ((), ())


def test_fused_experts_load_into_shards(tmp_path):
    needs("transformers")
    kind, config = write("MixtralForCausalLM", tmp_path)

    def load(rank):
        waypost.load(tmp_path, {"model": (model := sharded(kind(config)))})
        return whole(model.state_dict())

    assert_same(run_ranks(2, load), [whole(kind.from_pretrained(tmp_path).state_dict())] * 2)


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_rule_that_only_moves_elements_reads_only_the_box_that_is_wanted(is_traced):
    needs("transformers")
    from transformers import core_model_loading as rules

    stored, reads = torch.randn(2, 6, 4, 2), []

    def tensor_of(values):
        def fill(box, target):
            reads.append(box.size)
            in_memory(values).fill(box, target)

        return ForeignTensor("float32", tuple(values.shape), fill)

    class Doubled(rules.ConversionOps):
        def convert(self, tensors, **_):
            return {name: each.mul_(2) for name, each in tensors.items()}

    def made(sources, targets, steps, box):
        rule = rules.WeightConverter(sorted({pattern for pattern, _ in sources}), targets, steps + last)
        conversion = _Conversion(SimpleNamespace(config=None), rule, targets[0], _Workbench())
        conversion.sources = {str(at): (pattern, tensor_of(each)) for at, (pattern, each) in enumerate(sources)}
        conversion.results()[targets[-1]].value.fill(box, got := torch.empty(box.size))
        return got / (2 - is_traced)

    last = [] if is_traced else [Doubled()]
    experts = [(pattern, each) for pattern, part in zip(["e.*.a", "e.*.b"], stored, strict=True) for each in part]
    steps = [rules.MergeModulelist(0), rules.Concatenate(1), rules.Transpose(1, 2)]
    fused = made(experts, ["fused"], steps, Box((2, 1, 3), (1, 1, 3)))
    assert torch.equal(fused, torch.cat(list(stored), 1).transpose(1, 2)[2:3, 1:, 3:6])
    split = made([("qk", stored[0, 0])], ["q", "k"], [rules.Chunk(0)], Box((1, 0), (1, 2)))
    assert torch.equal(split, stored[0, 0, 3:])
    assert reads == ([(1, 1), (2, 1), (1, 2)] if is_traced else [(4, 2)] * 13)


def test_another_head_is_passed_by_with_a_warning_but_another_depth_is_refused(tmp_path, caplog):
    needs("transformers")
    from transformers import BertConfig, BertForSequenceClassification, BertModel

    _, config = write("BertForPreTraining", tmp_path)
    report = waypost.load(tmp_path, {"model": (model := BertForSequenceClassification(config))})
    same_weights(model.bert, BertModel.from_pretrained(tmp_path))
    assert report.missing == ("model/classifier.weight", "model/classifier.bias")
    assert all(key.startswith("model/cls.") for key in report.extra) and "model/classifier.weight" in caplog.text
    for depth in (0, 2):
        other = BertModel(BertConfig(**SMALL | {"num_hidden_layers": depth}, vocab_size=32))
        with pytest.raises(waypost.MismatchError, match=r"encoder\.layer\.\d"):
            waypost.load(tmp_path, {"model": other})
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict() | {"num_hidden_layers": 2}))
    with pytest.raises(waypost.MismatchError, match=r"encoder\.layer\.1"):
        waypost.load(tmp_path, {"model": other})


@pytest.mark.parametrize("method", ["lora", "ia3", "prompt"])
def test_an_adapter_loads_and_its_import_resumes(tmp_path, run, method):
    needs("peft")
    import peft

    def make(seed):
        kind, config = architecture("GPTNeoXForCausalLM")
        torch.manual_seed(0)
        settings = {
            "lora": peft.LoraConfig(r=2, target_modules=["dense"], modules_to_save=["final_layer_norm"]),
            "ia3": peft.IA3Config(target_modules=["dense"], feedforward_modules=[]),
            "prompt": peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
        }
        model = peft.get_peft_model(kind(config), settings[method])
        torch.manual_seed(seed)
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            nn.init.normal_(parameter)
        return model

    (saved := make(1)).save_pretrained(folder := tmp_path / "adapter", safe_serialization=method != "ia3")
    for wrap in (waypost.Trainable, lambda model: model):
        assert waypost.load(folder, {"model": wrap(model := make(2))}).missing == ()
        same_weights(model, saved)
    command("import", folder, run)
    with waypost.Checkpointer(run, {"model": waypost.Trainable(model := make(3))}) as checkpointer:
        checkpointer.resume()
    same_weights(model, saved)


def test_the_error_for_a_folder_of_torch_files_names_them(tmp_path):
    for epoch in (9, 10):
        torch.save(mlp(seed=epoch).state_dict(), tmp_path / f"epoch_{epoch}.pth")
    with pytest.raises(waypost.NotFoundError, match=rf"as in {tmp_path}/epoch_10.pth: epoch_9.pth, epoch_10.pth\."):
        waypost.load(tmp_path, {"model": mlp()})


def test_the_remedy_for_an_import_with_other_names_renames_and_drops_nothing(tmp_path, run):
    def build():
        optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1, momentum=0.9)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)

    model, optimizer, scheduler = saved = build()
    train(model, optimizer)
    scheduler.step()
    names = ("state_dict", "optimizer", "scheduler")
    torch.save({name: each.state_dict() for name, each in zip(names, saved, strict=True)}, tmp_path / "last.pth.tar")
    tools.import_checkpoint(tmp_path / "last.pth.tar", run)
    state = dict(zip(("model", "optim", "sched"), build(), strict=True))
    with pytest.raises(waypost.MismatchError) as refusal, waypost.Checkpointer(run, state) as checkpointer:
        checkpointer.resume()
    rename = ast.literal_eval(re.search(r"rename=(\{.*?\})", str(refusal.value))[1])
    assert rename == {"state_dict": "model", "optimizer": "optim", "scheduler": "sched"}
    with waypost.Checkpointer(tmp_path / "next", state, init_from=waypost.Fork(run, rename=rename)) as checkpointer:
        checkpointer.resume()
    assert_same(state["optim"].state_dict()["state"], optimizer.state_dict()["state"])
    assert state["sched"].last_epoch == 1


def test_init_from_finds_a_model_behind_a_wrapper_and_leaves_the_optimizer(tmp_path, run):
    class Wrapper:
        def __init__(self, inner):
            self.inner = [inner]

        def state_dict(self):
            return self.inner[0].state_dict()

        def load_state_dict(self, state):
            self.inner[0].load_state_dict(state)

    saved, live = mlp(seed=1), mlp(seed=2)
    train(saved, optimizer := torch.optim.AdamW(saved.parameters()))
    waypost.save(tmp_path / "base", {"model": Wrapper(saved), "optim": Wrapper(optimizer)}, step=5)
    state = {"model": Wrapper(live), "optim": Wrapper(fresh := torch.optim.AdamW(live.parameters()))}
    with waypost.Checkpointer(run, state, init_from=tmp_path / "base") as checkpointer:
        assert checkpointer.resume() == 0
    assert_same(dict(live.state_dict()), dict(saved.state_dict()))
    assert not fresh.state


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_a_files_small_tensors_share_their_reads(tmp_path, name, monkeypatch):
    saved, live = (nn.Sequential(*(nn.Linear(8, 8) for _ in range(200))) for _ in range(2))
    (torch.save if name == "model.pt" else save_file)(saved.state_dict(), tmp_path / name)
    reads, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: reads.append(1) or preadv(*arguments))
    waypost.load(tmp_path / name, {"model": live})
    assert_same(live.state_dict(), saved.state_dict())
    assert 0 < len(reads) < 40


def test_damage_to_one_of_many_small_tensors_in_a_torch_file_is_found(tmp_path):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(20)))
    torch.save(model.state_dict(), file := tmp_path / "model.pt")
    flip(file, file.read_bytes().index(model[10].weight.detach().numpy().tobytes()))
    with pytest.raises(waypost.CorruptError, match="do not match their CRC"):
        waypost.load(file, {"model": model})


def test_live_tensors_that_overlap_do_not_make_a_torch_file_look_damaged(tmp_path):
    torch.save({"d": {"a": torch.ones(2, 3), "b": torch.full((6,), 2.0)}}, file := tmp_path / "d.pt")
    waypost.load(file, {"d": {"a": (flat := torch.zeros(6)).view(2, 3), "b": flat}})
    assert flat.tolist() == [2.0] * 6
