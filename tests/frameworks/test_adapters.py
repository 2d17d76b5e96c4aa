import pytest
import torch
from frameworks.jobs import APART, jobs_from, require

from waypost import tools


@pytest.fixture(scope="module")
def job():
    require("transformers", "accelerate", "peft", APART)
    yield from jobs_from("frameworks.adapter_jobs", str(APART))


@pytest.fixture(scope="module")
def bases(job, tmp_path_factory):
    folders = [tmp_path_factory.mktemp(name) for name in ("base", "other")]
    for seed, folder in enumerate(folders):
        job("write_base", folder, seed)
    return folders


@pytest.mark.parametrize(("loop", "bits"), [("with_trainer", 4), ("with_trainer", 8), ("with_whole_model", 4)])
def test_lora_on_a_quantized_base_resumes_exactly_and_only_on_that_base(job, run, bases, loop, bits):
    job(loop, run, 2, bases[0], bits)
    assert "model/base_model.model." in job("refusal", loop, run, 4, bases[1], bits)
    assert torch.equal(job(loop, run, 4, bases[0], bits), job(loop, run.with_name("unbroken"), 4, bases[0], bits))


@pytest.mark.parametrize("loop", ["with_trainer", "with_whole_model"])
def test_another_alpha_is_refused_unless_it_is_meant(job, run, bases, loop):
    saved = job(loop, run, 2, bases[0])
    assert 'allow_missing="model/(scaling)"' in job("refusal", loop, run, 2, bases[0], lora_alpha=64)
    assert torch.equal(job(loop, run, 2, bases[0], lora_alpha=64, allow_missing="model/(scaling)"), saved)


def test_an_adapters_folder_is_refused_with_another_scaling_or_base(job, tmp_path, run, bases):
    saved = job("write_adapter", folder := tmp_path / "adapter", bases[0], lora_alpha=64)
    tools.import_checkpoint(folder, run)
    for source in (folder, run):
        assert torch.equal(job("load_adapter", source, bases[0], lora_alpha=64), saved)
        assert "lora_alpha is 8, but was 64" in job("refusal", "load_adapter", source, bases[0])
    assert "use_rslora" in job("refusal", "load_adapter", folder, bases[0], lora_alpha=64, use_rslora=True)
    assert "another frozen base" in job("refusal", "load_adapter", folder, bases[1], lora_alpha=64)
    assert torch.equal(job("load_adapter", folder, bases[1], ["model/(base)", "model/(scaling)"]), saved)
