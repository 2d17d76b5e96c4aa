"""A metric that comes after `maybe_save` labels the weights that it was measured on. `RUN@best` names those."""

import pytest
import torch
from command import command
from kit import caught, mlp, train
from ranks import run_ranks

import waypost
from waypost.training import late_metrics


def job(run, every=None, observes=True):
    model, validated = mlp(), {}
    optim = torch.optim.SGD(model.parameters(), 0.1)
    with waypost.Checkpointer(
        run, {"model": model, "optim": optim}, every=every, keep=waypost.Keep(lowest="val")
    ) as ckpt:
        for step in range(ckpt.resume() + 1, 13):
            train(model, optim, seed=step)
            ckpt.maybe_save(step)
            if step % 3 == 0 and observes:
                validated[step] = model[0].weight.tolist()
                ckpt.observe(val=abs(step - 6))
    return validated


@pytest.mark.parametrize(("ranks", "every", "observers"), [(1, None, 1), (2, None, 2), (2, 3, 1)])
def test_the_best_has_the_weights_that_were_validated(ram, ranks, every, observers):
    validated = run_ranks(ranks, lambda rank: job(ram, every, rank < observers))[0]
    assert waypost.load(f"{ram}@best", {"model": (model := mlp(1))}).step == 6
    assert model[0].weight.tolist() == validated[6]


def test_a_late_metric_of_one_rank_for_a_step_that_was_not_saved_is_refused(ram):
    def one_observes(rank):
        late_metrics._WAIT_S = 0.1
        return str(caught(job, ram, None, rank == 0))

    assert all("val came after step 3" in each for each in run_ranks(2, one_observes))


def test_a_training_loss_belongs_to_its_own_step(ram):
    model = mlp()
    optim = torch.optim.SGD(model.parameters(), 0.1)
    with waypost.Checkpointer(ram, {"model": model, "optim": optim}, keep=waypost.Keep(lowest="loss")) as ckpt:
        for step in range(ckpt.resume() + 1, 5):
            output = model(torch.ones(5))
            ckpt.observe(loss=abs(step - 3))
            output.backward(), optim.step(), ckpt.maybe_save(step)
    assert waypost.load(f"{ram}@best", {"model": model}).step == 3


def test_best_names_a_checkpoint_wherever_a_step_does(ram):
    job(run := ram / "run")
    assert "step_00000006" in command("show", f"{run}@best").out.replace("\n", "")
    command("verify", f"{run}@best"), command("pin", f"{run}@best"), command("export", f"{run}@best", ram / "best.pt")
    command("diff", f"{run}@best", f"{run}@6"), command("copy", f"{run}@best", ram / "copy")
    assert [each.step for each in waypost.checkpoints(ram / "copy")] == [6]
    for name, source, step in (("fork", waypost.Fork(f"{run}@best", without="optim"), 6), ("init", f"{run}@best", 0)):
        with waypost.Checkpointer(ram / name, state := {"model": mlp(1)}, init_from=source) as ckpt:
            assert ckpt.resume() == step
        assert torch.equal(state["model"][0].weight, waypost.checkpoints(ram / "copy")[0].read("model/0.weight"))
    with pytest.raises(ValueError, match="names the best checkpoint"):
        waypost.Checkpointer(f"{run}@best", {})
    waypost.save(ram / "unranked", {"x": 1})
    with pytest.raises(waypost.NotFoundError, match="has no best checkpoint"):
        waypost.load(f"{ram}/unranked@best", {"x": 1})
