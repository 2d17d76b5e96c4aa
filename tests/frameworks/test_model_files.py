import pytest
from frameworks.jobs import READERS, jobs_from, require


@pytest.fixture(scope="module")
def job():
    require("transformers", "accelerate", "peft", READERS)
    yield from jobs_from("frameworks.model_file_jobs", str(READERS))


@pytest.mark.parametrize("library", ["transformers", "peft", "diffusers", "sentence-transformers"])
def test_a_library_reads_the_export_of_a_save_an_average_a_fork_a_shrunk_run_and_an_import(job, tmp_path, library):
    assert len(job("by_every_route", tmp_path, library)) == 6


def test_an_export_without_a_tokenizer_says_so(job, tmp_path):
    (note,), after = job("without_a_tokenizer", tmp_path)
    assert "no tokenizer" in note and after == []


def test_each_checkpoint_has_the_tokenizer_as_the_script_had_it_then(job, tmp_path):
    assert job("with_a_tokenizer_that_grows", tmp_path) == [8, 9, 5]


def test_of_two_tokenizers_a_model_gets_the_one_of_its_number_or_none(job, tmp_path):
    assert job("with_two_tokenizers", tmp_path / "a", ["tokenizer", "tokenizer_2"]) == 6
    assert "which of source, target" in job("with_two_tokenizers", tmp_path / "b", ["source", "target"])


def test_a_feature_extractor_goes_into_the_export(job, tmp_path):
    assert job("with_a_feature_extractor", tmp_path) == 123


def test_from_pretrained_on_a_checkpoints_folder_points_to_export(job, run):
    assert "waypost export THIS_FOLDER NEW_FOLDER" in job("opened_as_a_models_folder", run)


def test_an_import_keeps_no_file_that_the_libraries_do_not_read(job, tmp_path):
    notes, has_leaked = job("with_a_secret_beside_the_model", tmp_path)
    assert not has_leaked and "args.json" in " ".join(notes)


def test_a_trainers_run_that_is_shrunk_keeps_its_best_and_its_tokenizer(job, tmp_path):
    before, after, files = job("shrunk_trainer_run", tmp_path)
    assert before == after == 2 and {"config.json", "model.safetensors", "tokenizer.json"} <= set(files)


def test_the_error_for_a_pipelines_folder_names_a_model_that_loads(job, tmp_path):
    assert job("from_a_pipelines_folder", tmp_path).endswith("/unet: unet.")
