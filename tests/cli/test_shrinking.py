import pytest
import torch
from command import command, fill, steps_of
from kit import assert_same, files_under, mlp, train

import waypost
from waypost import tools


def job(run, total, *, at_step=lambda step: None, **options):
    model = mlp()
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
    with waypost.Checkpointer(run, state, every=1, **options) as checkpointer:
        for step in checkpointer.steps(total):
            at_step(step)
            train(model, state["optim"], seed=step)
            checkpointer.observe(loss=abs(step - 2))
    return model


def thinned(run):
    return {each.step: each.thinned for each in waypost.checkpoints(run)}


def test_a_finished_run_keeps_its_models_its_best_and_what_is_pinned(run, tmp_path):
    model = job(run, 4, keep=waypost.Keep(last=4, lowest="loss"))
    tools.pin(f"{run}@1")
    before = files_under(run)
    assert "Would thin 3" in command("prune", run, "--weights-only", "--dry-run").out
    assert files_under(run) == before

    assert "Thinned 3" in command("prune", run, "--weights-only").out
    assert thinned(run) == {1: False, 2: True, 3: True, 4: True}
    assert [path.parent.name for path in run.glob("*/optim.*")] == ["step_00000001-a0001"]
    waypost.load(run, {"model": (loaded := mlp(seed=1))})
    assert_same(dict(loaded.state_dict()), dict(model.state_dict()))
    assert waypost.load(f"{run}@best", {"model": loaded}).step == 2
    command("verify", run)
    command("export", run, tmp_path / "out")
    assert "Thinned" not in command("prune", run, "--weights-only").out


def test_a_policy_applies_first_and_still_applies_later(run):
    fill(run, (10, 20, 30, 40))
    command("prune", run, "--weights-only", "--last", 2, "--lowest", "loss")
    assert thinned(run) == {20: True, 30: True, 40: True}
    command("prune", run, "--last", 1)
    assert steps_of(run) == [40]


def test_a_live_run_is_refused_whatever_the_flags(run):
    said = []
    job(
        run,
        3,
        at_step=lambda step: step == 3 and said.append(command("prune", run, "--weights-only", "--unfinished", code=4)),
    )
    assert "is running" in said[0].err and not any(thinned(run).values())


def test_a_run_that_has_not_finished_needs_a_word_more(run):
    with pytest.raises(ZeroDivisionError):
        job(run, 3, at_step=lambda step: 1 / (step - 3))
    assert "--unfinished" in command("prune", run, "--weights-only", code=2).err
    assert thinned(run) == {1: False, 2: False}
    command("prune", run, "--weights-only", "--unfinished")
    assert thinned(run) == {1: True, 2: True}


def test_a_job_that_is_started_again_on_a_shrunk_run_neither_trains_anew_nor_loses_a_model(run, tmp_path):
    model = job(run, 2)
    tools.shrink(run)
    before = files_under(run)
    with pytest.raises(waypost.CheckpointError, match="init_from"):
        job(run, 4)
    assert files_under(run) == before
    with waypost.Checkpointer(tmp_path / "next", {"model": (fresh := mlp(seed=1))}, init_from=run) as checkpointer:
        checkpointer.resume()
    assert_same(dict(fresh.state_dict()), dict(model.state_dict()))
