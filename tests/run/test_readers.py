"""Whoever reads a live run gets all of what was asked for, or an error."""

import itertools
import os
import signal
import threading
from functools import partial

import pytest
import torch
from command import command, steps_of
from kit import files_under, scripted
from ranks import Died, run_alone

import waypost
from waypost import Keep, tools
from waypost.run import holding, retiring


def model_at(step):
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.constant_(model.weight, step)
    return model


def live_job(run, keep, **options):
    """A function that saves steps, each with its number as the weights."""
    state = {"model": model_at(0), "moments": torch.zeros(2)}
    checkpointer = waypost.Checkpointer(run, state, keep=keep, stop_on=(), **options)
    checkpointer.resume()

    def save(*steps):
        for step in steps:
            torch.nn.init.constant_(state["model"].weight, step)
            checkpointer.save(step)
            checkpointer.wait()

    return save


def loaded(where, **options):
    waypost.load(where, {"model": (model := model_at(-1))}, **options)
    return model.weight[0, 0].item()


def started_from(init_from, out):
    with waypost.Checkpointer(out, {"model": (model := model_at(-1)), "moments": None}, init_from=init_from) as job:
        job.save(job.resume() + 1)
    return model.weight[0, 0].item()


def written(tool, source, out, **options):
    tool(source, out, **options)
    return loaded(out)


READERS = {
    "copy": (lambda run, out: tools.copy(run, out) and steps_of(out), [1, 2]),
    "copy of a step": (lambda run, out: written(tools.copy, f"{run}@1", out), 1),
    "export": (partial(written, tools.export, only="model"), 2),
    "average": (partial(written, tools.average, last=2), 1.5),
    "average of steps": (lambda run, out: written(tools.average, [f"{run}@1", run], out), 1.5),
    "diff": (lambda run, out: tools.diff(f"{run}@1", run, values=True).differences[0].max_abs, 1),
    "verify": (lambda run, out: [each.faults for each in tools.verify(run)], [[], []]),
    "seal": (lambda run, out: len(tools.seal(f"{run}@1").files), 4),
    "load": (lambda run, out: loaded(run, step=1), 1),
    "load of a folder": (lambda run, out: loaded(f"{run}/step_00000001-a0001"), 1),
    "init_from": (lambda run, out: started_from(f"{run}@1", out), 1),
    "fork": (lambda run, out: started_from(waypost.Fork(f"{run}@1"), out), 1),
    "Checkpoint.read": (lambda run, out: waypost.checkpoints(run)[0].read("model")["weight"][0, 0], 1),
    "Checkpoint.verify": (lambda run, out: waypost.checkpoints(run)[0].verify(), None),
}


def overtaken(run, save, *, may_write):
    """A location for `run`, whose job saves two more steps as soon as a reader opens a shard."""
    steps, lock = [3, 4], threading.Lock()

    def script(operation, key):
        if operation in ("write", "create", "delete") and not may_write:
            raise waypost.StorageError("Access was denied.", is_outage=False)
        with lock:
            while operation == "open" and steps:
                save(steps.pop(0))

    return scripted(run, script)


@pytest.mark.parametrize("reader", READERS)
def test_a_reader_outlasts_retention_and_then_lets_go(run, tmp_path, reader):
    (read, expected), save = READERS[reader], live_job(run, Keep(last=2))
    save(1, 2)
    assert read(overtaken(run, save, may_write=True), tmp_path / "out") == expected
    assert steps_of(run)[-1] == 4
    save(5)
    assert steps_of(run) == [4, 5] and not list(run.glob("marks/lease*"))


@pytest.mark.parametrize("reader", [name for name in READERS if name != "seal"])
def test_a_reader_that_may_not_write_works_and_raises_if_it_is_overtaken(run, tmp_path, reader):
    (read, expected), save = READERS[reader], live_job(run, Keep(last=2))
    save(1, 2)
    assert read(overtaken(run, lambda step: None, may_write=False), tmp_path / "quiet") == expected
    with pytest.raises(waypost.NotFoundError, match="deleted|incomplete"):
        read(overtaken(run, save, may_write=False), tmp_path / "out")


def test_a_copy_holds_every_checkpoint_that_it_found_and_no_later_one(run, tmp_path):
    save, steps = live_job(run, Keep(last=10)), [*range(11, 23)]
    save(*range(1, 11))

    def meanwhile(operation, key):
        while operation == "create" and steps:
            save(steps.pop(0))

    command("copy", run, scripted(tmp_path / "copy", meanwhile))
    assert steps_of(tmp_path / "copy") == [*range(1, 11)]
    assert steps_of(run) == [*range(1, 11), *range(13, 23)]


def test_a_copy_that_starts_at_any_moment_of_a_save_and_its_deletions_has_a_checkpoint(ram):
    seen = set()
    for at in itertools.count():
        run, out, operations = ram / str(at), ram / f"copy-{at}", itertools.count()
        live_job(run, Keep(last=1))(1)

        def script(operation, key, at=at, operations=operations, run=run, out=out):
            if operation in ("create", "delete") and next(operations) == at:
                tools.copy(run, out)

        live_job(scripted(run, script), Keep(last=1))(2)
        if not out.exists():
            break
        seen.add(step := loaded(out))
        assert steps_of(out)[-1] == step
    assert seen == {1, 2}


def test_on_a_bucket_only_a_long_read_takes_a_lease(moto, no_cloud, monkeypatch):
    url, options = moto.new_url(), {"storage_options": moto.options()}

    def save(step):
        waypost.save(url, {"model": model_at(step)}, step=step, **options)
        tools.prune(url, Keep(last=1), **options)

    save(1)
    monkeypatch.setattr(holding, "LONG_READ_SECONDS", 600)

    class Overtaken(torch.nn.Linear):
        def load_state_dict(self, *args, **kwargs):
            save(steps_of(url, **options)[-1] + 1)

    waypost.load(url, {"model": Overtaken(2, 1, bias=False)}, step=1, **options)
    assert steps_of(url, **options) == [2]
    monkeypatch.setattr(holding, "LONG_READ_BYTES", 1)
    waypost.load(url, {"model": Overtaken(2, 1, bias=False)}, **options)
    assert steps_of(url, **options) == [2, 3]


def test_a_resume_takes_no_lease_and_a_download_gets_no_files(run, tmp_path):
    live_job(run, Keep(last=1))(1)
    changes = []
    live_job(scripted(run, lambda operation, key: changes.append(operation)), Keep(last=1))
    assert "open" in changes and not {"write", "create", "delete"} & set(changes)
    (downloads := tmp_path / "downloads").mkdir()
    folder = (run / "step_00000001-a0001").rename(downloads / "step_00000001-a0001")
    tools.verify(folder)
    assert written(tools.export, folder, tmp_path / "out", only="model") == 1 and os.listdir(downloads) == [folder.name]


@pytest.mark.parametrize("how", ["kill", "ctrl-c"])
def test_a_prune_that_is_cut_short_at_any_change_hides_nothing(ram, how, monkeypatch):
    monkeypatch.setattr(retiring, "ABANDONED_AFTER_SECONDS", 0.01)
    live_job(ram / "whole", None)(1, 2, 3)
    abandoned = 0
    for at in itertools.count():
        run, operations = ram / str(at), itertools.count()
        tools.copy(ram / "whole", run)

        def prune(rank=0, at=at, run=run, operations=operations):
            def script(operation, key):
                if operation in ("create", "replace", "delete") and next(operations) == at:
                    os.kill(os.getpid(), signal.SIGKILL if how == "kill" else signal.SIGINT)

            try:
                tools.prune(scripted(run, script), Keep(last=1, weights_every=2))
            except KeyboardInterrupt:
                return Died(signal.SIGINT)
            return None

        if not isinstance(run_alone(prune, may_die=True) if how == "kill" else prune(), Died):
            break
        whole = [int(name[5:13]) for name in files_under(run) if name.endswith("checkpoint.json")]
        abandoned += any(run.glob("*/going.json"))
        tools.copy(run, copy := ram / f"copy-{at}")
        assert steps_of(run) == steps_of(copy) == [each.step for each in tools.list_checkpoints(run)] == whole
        assert [loaded(each) for each in waypost.follow(run, timeout=0)] == whole
        tools.pin(f"{run}@{whole[0]}").unpin()
        tools.prune(run, Keep(last=1))
        assert [path.name for path in run.glob("step_*")] == ["step_00000003-a0001"]
    assert abandoned >= 4


def test_a_pin_at_any_moment_of_a_deletion_holds_or_raises(ram):
    outcomes = set()
    live_job(ram / "whole", None)(1, 2)
    for at in itertools.count():
        run, operations, pinned = ram / str(at), itertools.count(), []
        tools.copy(ram / "whole", run)
        first = waypost.checkpoints(run)[0]

        def script(operation, key, at=at, operations=operations, pinned=pinned, first=first):
            if next(operations) == at:
                try:
                    pinned.append(first.pin() is None)
                except waypost.NotFoundError:
                    pinned.append(False)

        tools.prune(scripted(run, script), Keep(last=1))
        if not pinned:
            break
        assert steps_of(run) == [1] * pinned[0] + [2]
        outcomes.add(pinned[0])
    assert outcomes == {True, False}
