"""Trainers that push to a stand-in for the Hub's client, so that nothing leaves."""

import copy
import hashlib
import importlib
import shutil
import tempfile
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import transformers
from frameworks.transformers_jobs import _trainer, train  # noqa: F401
from huggingface_hub.utils import filter_repo_objects

import waypost
from waypost.storage import HexPrefixStrategy


class Hub:
    """Keeps each upload's files, with the digests of weights, and the repository as it stands."""

    def __init__(self, repository):
        self.repository, self.uploads = Path(repository), []
        module = importlib.import_module("transformers.trainer")
        if hasattr(module, "hf_api"):
            module.hf_api = lambda: self
        else:
            module.create_repo, module.upload_folder = self.create_repo, self.upload_folder

    def create_repo(self, *_, **__):
        return SimpleNamespace(repo_id="dummy/dummy")

    def upload_folder(self, *, folder_path, path_in_repo="", ignore_patterns=None, **_):
        names = [str(path.relative_to(folder_path)) for path in Path(folder_path).rglob("*") if path.is_file()]
        self.uploads.append(sent := {})
        for name in filter_repo_objects(names, ignore_patterns=ignore_patterns):
            (to := self.repository / path_in_repo / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(Path(folder_path, name), to)
            digest = name.endswith(".safetensors") and hashlib.sha256(to.read_bytes()).hexdigest()
            sent[str(Path(path_in_repo, name))] = digest
        (done := Future()).set_result(None)
        return done


class ThroughAStockTrainer(transformers.TrainerCallback):
    """As the callbacks of W&B and DVCLive save the last model."""

    def on_train_end(self, args, state, control, model, **_):
        with tempfile.TemporaryDirectory() as folder:
            transformers.Trainer(args=copy.deepcopy(args), model=model, eval_dataset=["fake"]).save_model(folder)


def push(folder, *, ours, strategy, under=None, folders=False, **options):
    """With no `strategy`, only the script's own call pushes."""
    hub, output = Hub(folder / "hub"), folder / "out [1]"
    (output / "journal").mkdir(parents=True, exist_ok=True)
    (output / "journal/mine.txt").write_text("The user's own.")
    settings = {"folders": folders}
    if under:
        settings |= {"location": output / under, "prefix_strategy": HexPrefixStrategy()}
        settings["local"] = waypost.Local(output / "tier")
    if ours and under:
        waypost.save(output / "earlier", {"x": 1}, step=1)
    options |= {"push_to_hub": True, "hub_strategy": strategy} if strategy else {}
    options |= {"max_steps": 4, "save_steps": 2, "callbacks": [ThroughAStockTrainer()]}
    trainer = _trainer(output, ours, waypost=settings if ours else None, **options)
    trainer.train()
    if ours and trainer.is_world_process_zero():
        assert waypost.tools.status(run := output / (under or "")).state == "finished"
        waypost.tools.pin(f"{run}@4")
    trainer.push_to_hub()
    return hub.uploads
