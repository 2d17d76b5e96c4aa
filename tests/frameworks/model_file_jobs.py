"""Models of the Hugging Face libraries on their way through a run, as those libraries then read them."""

import json
import os
import re

import diffusers
import peft
import sentence_transformers
import tokenizers
import torch
import transformers
from kit import assert_same, caught

import waypost
from waypost import tools
from waypost.interop.transformers import Trainer

transformers.logging.set_verbosity_error()
IDS = torch.tensor([[1, 2, 3]])


def _tokenizer(count=8):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(count)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")


def _gpt():
    sizes = {"vocab_size": 8, "n_embd": 4, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def _lora(folder):
    if not (folder / "base").exists():
        _gpt().save_pretrained(folder / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
    options = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "init_lora_weights": False}
    return peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **options))


def _unet():
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    return diffusers.UNet2DModel(8, block_out_channels=(8,), norm_num_groups=2, layers_per_block=1, **blocks)


def _embedder(folder):
    from sentence_transformers.sentence_transformer import modules

    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    transformers.BertModel(transformers.BertConfig(vocab_size=8, **sizes)).save_pretrained(folder / "base")
    _tokenizer().save_pretrained(folder / "base")
    chain = [modules.Transformer(str(folder / "base")), modules.Pooling(4), modules.Dense(4, 3)]
    return sentence_transformers.SentenceTransformer(modules=chain, device="cpu")


def _language_model(kind):
    def read(path):
        assert transformers.AutoTokenizer.from_pretrained(path)("w5 w6")["input_ids"] == [5, 6]
        return kind.from_pretrained(path)

    return read


LIBRARIES = {
    "transformers": (lambda _: _gpt(), _language_model(transformers.AutoModelForCausalLM), lambda m: m(IDS).logits),
    "peft": (_lora, _language_model(peft.AutoPeftModelForCausalLM), lambda model: model(IDS).logits),
    "diffusers": (
        lambda _: _unet(),
        diffusers.UNet2DModel.from_pretrained,
        lambda model: model(torch.ones(1, 3, 8, 8), 1).sample,
    ),
    "sentence-transformers": (
        _embedder,
        lambda path: sentence_transformers.SentenceTransformer(path, device="cpu"),
        lambda model: model.encode(["w5 w6"], convert_to_tensor=True),
    ),
}


def _save(run, state, steps, **options):
    with waypost.Checkpointer(run, state, every=1, **options) as checkpointer:
        for _ in checkpointer.steps(steps):
            pass


def by_every_route(folder, library):
    """Returns the routes by which the library has read back a model that computes the same."""
    build, read, compute = LIBRARIES[library]
    model = build(folder).eval()
    beside = {"tokenizer": _tokenizer()} if library in ("transformers", "peft") else {}
    for each in (model, *beside.values()):
        each.save_pretrained(str(folder / "own"))

    _save(folder / "saved", {"model": model, "optim": torch.optim.SGD(model.parameters()), **beside}, 2)
    tools.average(folder / "saved", folder / "averaged", last=2)
    fork = waypost.Fork(folder / "saved", without="optim")
    _save(folder / "forked", {"model": build(folder), **beside}, 3, init_from=fork)
    tools.copy(folder / "saved", folder / "shrunk")
    tools.shrink(folder / "shrunk")
    tools.import_checkpoint(folder / "own", folder / "imported", step=1)
    # An import names the transformer of a sentence-transformers model as its file does.
    inner = ("embeddings", "encoder", "pooler") * (library == "sentence-transformers")
    fork = waypost.Fork(folder / "imported", rename={f"model/{each}.*": f"model/0.model.{each}.*" for each in inner})
    _save(folder / "imported and forked", {"model": build(folder)}, 2, init_from=fork)
    waypost.load(folder / "own", {"model": (loaded := build(folder))})

    def assert_alike(other, route):
        assert_same(dict(other.state_dict()), dict(model.state_dict()), route)
        with torch.no_grad():  # Kernels round otherwise where a mapped file's tensors are aligned otherwise.
            torch.testing.assert_close(compute(other.eval()), compute(model))

    assert_alike(loaded, "loaded")
    for route in (routes := ["saved", "averaged", "forked", "shrunk", "imported", "imported and forked"]):
        exported = tools.export(folder / route, folder / "out" / route)
        assert not [note for note in exported.notes if "tokenizer" in note], (route, exported.notes)
        assert_alike(read(str(folder / "out" / route)), route)
    return routes


def without_a_tokenizer(folder):
    """The notes of an export, and those after the script has followed their advice."""
    _save(folder / "run", {"model": _gpt()}, 1)
    notes = tools.export(folder / "run", folder / "before").notes
    _save(folder / "run", {"model": _gpt(), "tokenizer": _tokenizer()}, 2)
    return notes, tools.export(folder / "run", folder / "after").notes


def with_a_tokenizer_that_grows(folder):
    """The sizes of the exported vocabularies, at each of three steps. The third is of a job with another tokenizer."""
    state = {"model": _gpt(), "tokenizer": _tokenizer()}
    with waypost.Checkpointer(folder / "run", state) as checkpointer:
        checkpointer.save(1)
        state["tokenizer"].add_tokens(["new"])
        checkpointer.save(2)
    _save(folder / "run", {"model": _gpt(), "tokenizer": _tokenizer(5)}, 3)
    for step in (1, 2, 3):
        tools.export(f"{folder}/run@{step}", folder / str(step))
    return [len(transformers.AutoTokenizer.from_pretrained(folder / step)) for step in "123"]


def with_two_tokenizers(folder, names):
    waypost.save(folder / "run", {"model_2": _gpt(), **{name: _tokenizer(5 + n) for n, name in enumerate(names)}})
    notes, file = tools.export(folder / "run", folder / "out").notes, folder / "out/tokenizer.json"
    return len(json.loads(file.read_text())["model"]["vocab"]) if file.exists() else notes[0]


def with_a_feature_extractor(folder):
    processor = transformers.Wav2Vec2FeatureExtractor(sampling_rate=123)
    waypost.save(folder / "run", {"model": _gpt(), "processor": processor})
    tools.export(folder / "run", folder / "out")
    return transformers.AutoFeatureExtractor.from_pretrained(folder / "out").sampling_rate


def opened_as_a_models_folder(folder):
    checkpoint = waypost.save(folder, {"model": _gpt()})
    return caught(transformers.AutoModelForCausalLM.from_pretrained, checkpoint.url)[1]


def with_a_secret_beside_the_model(folder):
    _gpt().save_pretrained(folder / "own")
    (folder / "own/args.json").write_text('{"hub_token": "hf_secret"}')
    notes = tools.import_checkpoint(folder / "own", folder / "run").notes
    return notes, any(b"hf_secret" in path.read_bytes() for path in (folder / "run").rglob("*") if path.is_file())


def shrunk_trainer_run(folder):
    """The best step before and after, and the files of its export."""
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "metric_for_best_model": "score"}
    args = transformers.TrainingArguments(str(folder / "run"), max_steps=3, use_cpu=True, report_to=[], **options)
    rows = [{"input_ids": [1, 2], "labels": [1, 2]}]
    scores = iter([1, 3, 2])
    more = {"processing_class": _tokenizer(), "compute_metrics": lambda _: {"score": next(scores)}}
    Trainer(_gpt(), args, train_dataset=rows, eval_dataset=rows, **more).train()
    before = tools.show(f"{folder}/run@best").step
    tools.shrink(folder / "run")
    tools.export(f"{folder}/run@best", folder / "out")
    return before, tools.show(f"{folder}/run@best").step, sorted(os.listdir(folder / "out"))


def from_a_pipelines_folder(folder):
    unet, loaded = _unet(), _unet()
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)
    _, text = caught(waypost.load, folder, {"model": loaded})
    waypost.load(re.search(r"as in (\S+):", text)[1], {"model": loaded})
    assert_same(dict(loaded.state_dict()), dict(unet.state_dict()))
    return text
