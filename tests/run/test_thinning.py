"""`Keep(weights_every=...)`."""

import errno
import itertools
import os
import shutil

import pytest
import torch
from command import command, fill, shard_of, sharded, steps_of
from kit import assert_same, flip, mlp, scripted, train, whole
from ranks import run_ranks

import waypost
from waypost import Keep, tools
from waypost.storage import register_store
from waypost.storage.local import LocalStore

KEEP = Keep(last=1, weights_every=2)


def go(run, total, keep=KEEP, every=1, model=None, **options):
    """The weights after each step."""
    model, weights = model or mlp(), {}
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters()), "tokens": torch.ones(9)}
    with waypost.Checkpointer(run, state, every=every, keep=keep, **options) as checkpointer:
        for step in checkpointer.steps(total):
            train(model, state["optim"], seed=step)
            weights[step] = whole(model.state_dict())
    return weights


def kinds(run, **options):
    return {each.step: "thin" if each.thinned else "whole" for each in waypost.checkpoints(run, **options)}


@pytest.mark.parametrize("place", ["local", "moto", "minio", "gcs", "azurite", "msc-s3"], indirect=True)
def test_a_thinned_checkpoint_serves_all_readers(place, tmp_path):
    options = {"storage_options": place.options}
    weights = go(place.url, 3, model=mlp(width=999), **options)
    thin, full = tools.list_checkpoints(place.url, **options)
    assert (thin.step, thin.thinned, full.thinned) == (2, True, False) and thin.size_bytes < full.size_bytes / 3
    assert [each.step for each in waypost.follow(place.url, timeout=0, **options)] == [2, 3]
    assert [each.faults for each in tools.verify(place.url, **options)] == [[], []]
    waypost.load(f"{place.url}@2", {"model": (model := mlp(1, 999))}, **options)
    assert_same(dict(model.state_dict()), weights[2])
    tools.export(f"{place.url}@2", tmp_path / "out.pt", **options)
    assert_same(dict(torch.load(tmp_path / "out.pt")["model"]), dict(weights[2]))


def test_sharded_and_spread_files_are_thinned(run):
    def work(rank):
        return go(run, 3, model=sharded(mlp()), prefix_strategy=waypost.storage.HexPrefixStrategy())

    weights = run_ranks(2, work)[0]
    assert {file.name.split(".")[1] for file in run.rglob("*step_00000002*.safetensors")} == {"model"}
    waypost.load(run, {"model": (model := mlp(1))}, step=2)
    assert_same(dict(model.state_dict()), weights[2])


def test_other_rules_and_pins_keep_a_checkpoint_whole_and_a_thinned_one_uses_up_no_place(run):
    go(run, 2)
    tools.pin(run)
    go(run, 9, Keep(last=2, every=6, weights_every=2))
    assert kinds(run) == {2: "whole", 4: "thin", 6: "whole", 8: "whole", 9: "whole"}
    assert command("list", run).row(4)[-2:] == ["weights", "only"]
    tools.unpin(f"{run}@2")
    said = command("prune", run, "--last", 4, "--weights-every", 4)
    assert "Deleted 0" in said.out and steps_of(run) == [2, 4, 6, 8, 9]
    assert command("prune", run, "--weights-every", 4, "--dry-run").row(8)[4:6] == ["would", "thin"]
    command("prune", run, "--weights-every", 4)
    assert kinds(run) == {4: "thin", 8: "thin", 9: "whole"}


def test_training_never_goes_on_from_a_thinned_checkpoint(run, tmp_path):
    go(run, 5, Keep(last=1, every=3, weights_every=2))
    with pytest.raises(waypost.NotFoundError, match=f'thinned.*init_from="{run}@4"'):
        waypost.Checkpointer(run, {"model": mlp()}, stop_on=()).resume(step=4)
    with pytest.raises(waypost.MismatchError, match="thinned to its models"):
        go(tmp_path / "fork", 6, init_from=waypost.Fork(f"{run}@4"))
    flip(shard_of(run, 5))
    assert waypost.load(run, {"model": mlp()}).step == 3
    assert list(go(shutil.copytree(run, tmp_path / "copy"), 4)) == [4]
    for step in (3, 5):
        shutil.rmtree(shard_of(run, step).parent)
    with pytest.raises(waypost.NotFoundError, match="has been thinned"):
        go(run, 6)
    assert kinds(run) == {2: "thin", 4: "thin"}


class Killed(BaseException):
    pass


def test_a_kill_at_any_moment_leaves_it_whole_or_thinned_and_the_next_job_finishes(tmp_path):
    weights, seen = go(tmp_path / "base", 3, Keep(last=2)), set()
    for at in itertools.count():
        run, changes = shutil.copytree(tmp_path / "base", tmp_path / str(at)), itertools.count()

        def script(operation, key, at=at, changes=changes):
            if operation in ("create", "replace", "delete") and next(changes) >= at:
                raise Killed

        try:
            tools.prune(scripted(run, script), KEEP)
            break
        except Killed:
            seen.add(kinds(run)[2])
        assert [each.faults for each in tools.verify(run)] == [[], []]
        waypost.load(run, {"model": (model := mlp(1))}, step=2)
        assert_same(dict(model.state_dict()), weights[2])
        go(run, 4)
        names = {file.name.partition(".")[0] for file in shard_of(run, 2).parent.iterdir()}
        assert (kinds(run), names) == ({2: "thin", 4: "whole"}, {"checkpoint", "intent", "model"})
    assert seen == {"whole", "thin"}


def test_thinning_under_a_reader_is_not_taken_for_damage(run, tmp_path):
    go(run, 3, Keep(last=2))
    tools.copy(run, tmp_path / "copy")

    def without_a_lease(operation, key):
        if operation == "write":
            raise waypost.StorageError("Access was denied.", is_outage=False)
        if operation == "open" and "optim" in key:
            tools.prune(run, KEEP)

    location = scripted(run, without_a_lease)
    assert [(each.url[-7:], each.faults) for each in tools.verify(location)] == [("3-a0001", [])]
    assert [each.health for each in tools.list_checkpoints(run)] == ["ok", "ok"] and kinds(run)[2] == "thin"
    assert [each.outcome for each in tools.copy(run, tmp_path / "copy")] == ["present", "present"]


def test_what_cannot_be_thinned_stays_whole(run, tmp_path, caplog):
    with waypost.Checkpointer(run, {"x": torch.ones(2)}, every=1, keep=KEEP) as checkpointer:
        list(checkpointer.steps(5))
    assert kinds(run) == {2: "whole", 4: "whole", 5: "whole"}
    assert caplog.text.count("none of its items is a model") == 2
    methods = ("url", "hints", "read", "open", "write", "create", "list", "delete", "remove_folder")
    plain = type(
        "Plain", (), {name: staticmethod(getattr(LocalStore(str(tmp_path / "own")), name)) for name in methods}
    )
    register_store("plain", lambda url: plain())
    fill("plain://own", [2, 3])
    assert "no replace()" in tools.prune("plain://own", KEEP)[0].reasons[-1]


def test_a_filesystem_without_rename_keeps_it_whole_and_is_still_pruned(run, monkeypatch, caplog):
    def refuse(*paths):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "replace", refuse)
    go(run, 5)
    assert kinds(run) == {2: "whole", 4: "whole", 5: "whole"} and "could not be replaced" in caplog.text
    assert len(os.listdir(shard_of(run, 2).parent)) == len(os.listdir(shard_of(run, 5).parent))


@pytest.mark.parametrize("has_location", [True, False])
def test_a_job_with_a_local_tier_thins_and_forks(run, tmp_path, has_location):
    go(tmp_path / "base", 2)
    options = {"local": waypost.Local(tmp_path / "tier", every=1), "init_from": waypost.Fork(tmp_path / "base")}
    location, every = (run, "10h") if has_location else (None, 1)
    assert [list(go(location, total, every=every, **options)) for total in (5, 7)] == [[3, 4, 5], [6, 7]]
    (folder,) = [run] if has_location else [each.parent for each in (tmp_path / "tier").rglob("attempts")]
    assert kinds(folder) == {4: "thin", 6: "thin", 7: "whole"}


@pytest.mark.parametrize("every", ["10h", "auto"])
def test_a_timed_schedule_saves_the_steps_that_keep_names(run, every):
    go(run, 13, Keep(every=6, weights_every=4), every)
    assert kinds(run) == {4: "thin", 6: "whole", 8: "thin", 12: "whole", 13: "whole"}
