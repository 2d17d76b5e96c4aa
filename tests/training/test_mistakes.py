"""Orders of calls that users fall into either work, or are pointed out."""

import signal

import pytest
import torch
from kit import caught, mlp
from ranks import run_ranks

import waypost


def test_steps_goes_on_after_steps_that_were_done_by_hand(run):
    with waypost.Checkpointer(run, {}) as checkpointer:
        checkpointer.resume()
        checkpointer.maybe_save(2)
        for step in checkpointer.steps(9):
            checkpointer.save(step)
            break
        assert step == 3 and list(checkpointer.steps(5)) == [4, 5]


def test_a_parameter_that_trains_only_between_two_saves_is_saved(run):
    model = mlp().requires_grad_(False)
    with waypost.Checkpointer(run, {"model": waypost.Trainable(model)}) as checkpointer:
        for step in checkpointer.steps(5):
            model[0].weight.requires_grad_(step == 3)
    assert waypost.checkpoints(run)[0].keys() == ["model/0.weight"]


def test_a_ranked_metric_that_comes_after_its_save_is_pointed_out(run, caplog):
    with waypost.Checkpointer(run, {}, every=1, keep=waypost.Keep(lowest="val")) as checkpointer:
        checkpointer.maybe_save(1, metrics={"val": 1.0})
        checkpointer.save(1, metrics={"val": 1.0})
        assert not caplog.text
        checkpointer.maybe_save(2)
        checkpointer.save(2, metrics={"val": 0.5})
    assert "Step 2 was saved before val was given" in caplog.text


@pytest.mark.parametrize("misspelt", [False, True])
def test_metrics_that_never_come_are_pointed_out(run, caplog, misspelt):
    with waypost.Checkpointer(
        run, {}, every=1, guard=waypost.Guard(), keep=waypost.Keep(lowest="loss")
    ) as checkpointer:
        for _ in checkpointer.steps(3):
            checkpointer.observe(**{"los" if misspelt else "loss": 1.0})
    assert [caplog.text.count(text) for text in ("The guard watches loss", "Keep ranks by loss")] == [misspelt] * 2


@pytest.mark.parametrize(
    ("state", "init_from", "warning"),
    [
        ({"model": waypost.Trainable(mlp())}, print, "at every start"),
        ({"model": mlp(), "more": {"critic": mlp()}}, "base", "so not more/critic"),
    ],
)
def test_a_state_that_would_not_come_back_as_meant_is_pointed_out(run, caplog, state, init_from, warning):
    waypost.Checkpointer(run, state, init_from=init_from).close()
    assert warning in caplog.text


def test_two_checkpointers_cannot_stop_on_one_signal(run):
    with waypost.Checkpointer(run, {}, stop_on=signal.SIGUSR1), pytest.raises(ValueError, match="Another open"):
        waypost.Checkpointer(run / "other", {}, stop_on=signal.SIGUSR1)
    waypost.Checkpointer(run / "other", {}, stop_on=signal.SIGUSR1).close()


def test_a_save_without_the_process_group_that_resumed_is_refused(run):
    def work(rank):
        with waypost.Checkpointer(run, {}) as checkpointer:
            checkpointer.save(1).wait()
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()
            return caught(checkpointer.save, 2)

    assert all(kind == "ValueError" and "one of 2 ranks" in text for kind, text in run_ranks(2, work))
    assert [checkpoint.step for checkpoint in waypost.checkpoints(run)] == [1]
