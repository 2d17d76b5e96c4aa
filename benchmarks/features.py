"""Each feature beside what a user would do without Waypost, on a small and a large input, in one process."""

import os
import shutil
import subprocess
import time
import zipfile
from functools import partial

import safetensors.torch
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import waypost
from benchmarks.command import COMMAND, python
from benchmarks.harness import interleaved, scratch, show, warm_pages
from benchmarks.results import SHRINK
from benchmarks.workloads import gpt2_small, resnet50, with_moments
from waypost import tools

CLOCK = time.process_time if os.environ.get("BENCH_CLOCK") == "cpu" else time.perf_counter
"""On a busy machine, this process's CPU time is the steadier measure. It leaves out waits and other processes."""
BATCHES = 400
MODELS = {"ResNet-50": resnet50, "GPT-2 small": gpt2_small}


def _timed(work, *, output=None, size=0):
    """A measure of `work`, which writes about `size` bytes to `output` anew each time."""

    def measure():
        if output:
            shutil.rmtree(output, ignore_errors=True)
            output.mkdir()
        if size:
            warm_pages(size)
        start = CLOCK()
        work()
        return CLOCK() - start

    return measure


def _size(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())


def _torch_save(state, path):
    with open(path, "wb") as file:
        torch.save({name: item.state_dict() for name, item in state.items()}, file)
        os.fsync(file.fileno())


def _torch_load(state, path, **options):
    for name, item in torch.load(path, **options).items():
        state[name].load_state_dict(item)


def _states():
    return ((name, with_moments(build())) for name, build in MODELS.items())


def saving(folder):
    for name, state in _states():
        size, ours, theirs = 3 * _size(state["model"]), folder / "ours", folder / "theirs"
        yield (
            f"save {name} with AdamW",
            "torch.save",
            _timed(partial(waypost.save, ours, state), output=ours, size=size),
            _timed(partial(_torch_save, state, theirs / "state.pt"), output=theirs, size=size),
        )
        by_torch = _timed(partial(_torch_load, state, theirs / "state.pt"), size=size)
        yield f"load {name} with AdamW", "torch.load", _timed(partial(waypost.load, ours, state)), by_torch


def foreign_files(folder):
    for name, state in _states():
        model, file = state["model"], folder / "model.pt"
        weights, size = {"model": model}, _size(model)
        _torch_save(weights, file)
        by_torch = _timed(partial(_torch_load, weights, file), size=size)
        yield f"load a .pt file of {name}", "torch.load", _timed(partial(waypost.load, file, weights)), by_torch
        safetensors.torch.save_model(model, file := folder / "model.safetensors")
        by_library = _timed(partial(safetensors.torch.load_model, model, file), size=size)
        yield f"load safetensors of {name}", "load_model", _timed(partial(waypost.load, file, weights)), by_library


def exporting(folder):
    from transformers import GPT2Config, GPT2LMHeadModel

    for layers, width in ((4, 192), (12 // min(SHRINK, 12), 768)):
        model = GPT2LMHeadModel(GPT2Config(n_layer=layers, n_embd=width))
        run, out, size = folder / f"run-{width}", folder / "out", _size(model)
        waypost.save(run, {"model": model})
        yield (
            f"export a GPT-2 of {size / 1e6:.0f} MB",
            "save_pretrained",
            _timed(partial(tools.export, run, out), output=out, size=size),
            _timed(partial(model.save_pretrained, out), output=out, size=size),
        )


def converting(folder):
    """The peer is a few lines of torch, on files of `torch.save` that hold the same two models."""

    def weights(file, **options):
        return torch.load(file, **options)["model"]

    def in_bfloat16():
        halved = {name: each.bfloat16() for name, each in weights(files[0], mmap=True).items()}
        safetensors.torch.save_file(halved, out / "model.safetensors")

    def mean():
        first, second = map(weights, files)
        torch.save({name: (each + second[name]) / 2 for name, each in first.items()}, out / "mean.pt")

    def changes():
        first, second = map(weights, files)
        for name, each in first.items():
            change = (second[name] - each).float()
            change.count_nonzero(), change.abs().max(), change.norm() / each.float().norm()

    def rewrite():
        torch.save(torch.load(files[0], mmap=True), out / "model.pt")

    runs, files, out = [folder / "a", folder / "b"], [folder / "a.pt", folder / "b.pt"], folder / "out"
    for name, build in MODELS.items():
        for run, file in zip(runs, files, strict=True):
            shutil.rmtree(run, ignore_errors=True)
            waypost.save(run, state := {"model": build()})
            _torch_save(state, file)
        timed, key = partial(_timed, output=out, size=3 * _size(state["model"])), list(state["model"].state_dict())[-2]
        uses = {
            "export {} in bfloat16": (partial(tools.export, runs[0], out, dtype="bfloat16"), in_bfloat16),
            "export {} as a .pt file": (partial(tools.export, runs[0], out / "model.pt"), rewrite),
            "import a .pt file of {}": (partial(tools.import_checkpoint, files[0], out), rewrite),
            "average two of {}": (partial(tools.average, runs, out), mean),
            "diff the values of two of {}": (partial(tools.diff, *runs, values=True), changes),
            "verify {}": (partial(tools.verify, runs[0]), lambda: zipfile.ZipFile(files[0]).testzip()),
            "read one tensor of {}": (
                lambda key=key: waypost.checkpoints(runs[1])[-1].read(f"model/{key}"),
                lambda key=key: weights(files[1], mmap=True)[key].clone(),
            ),
        }
        for use, (ours, theirs) in uses.items():
            yield use.format(name), "zipfile" if use.startswith("verify") else "torch", timed(ours), timed(theirs)


def copying(folder):
    for name, state in _states():
        run, out, size = folder / name, folder / "out", 3 * _size(state["model"])
        waypost.save(run, state)
        timed = partial(_timed, output=out, size=size)
        if CLOCK is time.process_time:
            yield (
                f"copy {name}",
                "copytree",
                timed(partial(tools.copy, run, out)),
                timed(partial(shutil.copytree, run, out / "run")),
            )
        else:
            by_cp = timed(partial(subprocess.run, ["cp", "-r", run, out], check=True))
            yield f"copy {name}", "cp -r", timed(partial(tools.copy, run, out)), by_cp
            yield "the same, by the command", "cp -r", timed(partial(python, COMMAND, "copy", run, out)), by_cp
        shutil.rmtree(run)


class Rows(Dataset):
    def __init__(self, inputs, labels):
        self.inputs, self.labels = inputs, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


class Wrapped(Rows):
    """It calls other code, so `Batches` cannot know that it draws nothing."""

    def __getitem__(self, index):
        return super().__getitem__(index)


def batching(folder):
    def take(batches):
        for _ in zip(range(BATCHES), batches, strict=False):
            pass

    for kind, label in ((TensorDataset, "a TensorDataset"), (Rows, "a class that indexes"), (Wrapped, "any class")):
        for size in (8, 128):
            rows = kind(torch.rand(BATCHES * size, 16), torch.arange(BATCHES * size))
            yield (
                f"Batches of {size} from {label}",
                "DataLoader",
                _timed(partial(take, waypost.data.Batches(rows, batch_size=size))),
                _timed(partial(take, DataLoader(rows, size, shuffle=True))),
            )


def long_runs(folder):
    """The peer is Waypost itself, on a run of ten checkpoints."""
    state, runs, count = {"weight": torch.zeros(4)}, [folder / "long", folder / "short"], 2000 // SHRINK
    for run, length in zip(runs, (count, 10), strict=True):
        with waypost.Checkpointer(run, state) as checkpointer:
            for step in range(length):
                checkpointer.save(step)

    def restart(run):
        with waypost.Checkpointer(run, state, keep=waypost.Keep(every=1)) as checkpointer:
            checkpointer.save(checkpointer.resume() + 1)

    uses = {
        "resume and save with a Keep": restart,
        "load RUN@1": lambda run: waypost.load(f"{run}@1", state),
        "pin RUN@1": lambda run: tools.pin(f"{run}@1"),
    }
    for name, use in uses.items():
        yield f"{name}, of {count:,} checkpoints", "of 10", *(_timed(partial(use, run)) for run in runs)


FEATURES = [saving, foreign_files, exporting, converting, copying, batching, long_runs]


def main(features=FEATURES):
    torch.set_num_threads(1)
    rows = []
    for feature in features:
        with scratch() as folder:
            for name, peer, *measures in feature(folder):
                ours, theirs = interleaved(dict(enumerate(measures))).values()
                rows.append((name, ours, peer, theirs, f"{ours / theirs:.2f}x"))
    show("Seconds, on tmpfs", ["", "Waypost", "beside", "which takes", "Waypost takes"], rows)
