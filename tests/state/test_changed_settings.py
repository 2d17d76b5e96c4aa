"""A job that is sent again with other optimizer or scheduler settings."""

import pytest
import torch
from kit import mlp
from torch.optim import lr_scheduler as schedulers

import waypost


def life(run, total, lr=0.1, schedule=None, each_step=None, **options):
    """Returns the first group as it stood in each step."""
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, **options)
    state, seen = {"model": model, "optim": optimizer}, []
    if schedule:
        state["sched"] = schedule(optimizer)
    with waypost.Checkpointer(run, state) as checkpointer:
        for step in checkpointer.steps(total):
            group = optimizer.param_groups[0]
            seen.append({"lr": float(group["lr"]), "decay": group["weight_decay"], "beta": group["betas"][0]})
            optimizer.step()
            if schedule:
                state["sched"].step(*[1.0] * isinstance(state["sched"], schedulers.ReduceLROnPlateau))
            if each_step:
                each_step(step, group)
    return seen


def sequence(optimizer, n):
    parts = [schedulers.LinearLR(optimizer, 0.1, total_iters=n // 4), schedulers.CosineAnnealingLR(optimizer, n)]
    return schedulers.SequentialLR(optimizer, parts, [n // 4])


class Linear:
    def __init__(self, n):
        self.n = n

    def __call__(self, step):
        return 1 - step / self.n


SCHEDULES = {
    "cosine": schedulers.CosineAnnealingLR,
    "step": lambda optimizer, n: schedulers.StepLR(optimizer, n // 5, 0.5),
    "milestones": lambda optimizer, n: schedulers.MultiStepLR(optimizer, [n // 3, n // 2]),
    "restarts": lambda optimizer, n: schedulers.CosineAnnealingWarmRestarts(optimizer, n // 3, 2),
    "one cycle": lambda optimizer, n: schedulers.OneCycleLR(optimizer, optimizer.defaults["lr"], n),
    "closure": lambda optimizer, n: schedulers.LambdaLR(optimizer, lambda step: min(step / 3, 1 - step / n)),
    "callable object": lambda optimizer, n: schedulers.LambdaLR(optimizer, Linear(n)),
    "sequence": sequence,
    "chain": lambda optimizer, n: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(optimizer, total_iters=n // 2), schedulers.ExponentialLR(optimizer, 0.9)]
    ),
    "plateau": lambda optimizer, n: schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=2, cooldown=0),
}


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize(("lr", "length"), [(0.001, 16), (0.1, 24), (0.001, 24)])
def test_the_job_goes_on_as_if_it_had_always_had_the_new_settings(tmp_path, caplog, name, lr, length):
    def scheduled(run, total, lr, length):
        return life(tmp_path / run, total, lr, lambda optimizer: SCHEDULES[name](optimizer, length))

    scheduled("changed", 10, 0.1, 16)
    got = scheduled("changed", 13, lr, length) + scheduled("changed", 15, lr, length)
    assert got == [pytest.approx(each, rel=1e-9) for each in scheduled("fresh", 15, lr, length)[10:]]
    assert caplog.text.count("constructs optim with other settings") == (lr != 0.1)


class Warmup:
    def __init__(self, optimizer):
        self.opt, self.peak, self.count = optimizer, optimizer.defaults["lr"], 0
        self.step()

    def step(self):
        self.count += 1
        self.opt.param_groups[0]["lr"] = self.peak * min(1, self.count / 6)

    def state_dict(self):
        return {"peak": self.peak, "count": self.count}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_new_rate_reaches_a_scheduler_that_is_written_by_hand(run):
    life(run, 3, 0.1, Warmup)
    assert [each["lr"] for each in life(run, 7, 0.6, Warmup)] == pytest.approx([0.4, 0.5, 0.6, 0.6])


def test_a_new_rate_reaches_an_optimizer_behind_a_trainer(run, caplog):
    class Trainer:
        def __init__(self, lr):
            self.optimizer = torch.optim.SGD(mlp().parameters(), lr)
            self.schedule = schedulers.ExponentialLR(self.optimizer, 0.5)

        def step(self):
            self.optimizer.step()
            self.schedule.step()

        def state_dict(self):
            return {"optim": self.optimizer.state_dict(), "sched": self.schedule.state_dict()}

        def load_state_dict(self, state):
            self.optimizer.load_state_dict(state["optim"])
            self.schedule.load_state_dict(state["sched"])

    for lr, total in ((0.1, 2), (8.0, 3)):
        with waypost.Checkpointer(run, {"trainer": (trainer := Trainer(lr))}) as checkpointer:
            for _ in checkpointer.steps(total):
                trainer.step()
    assert trainer.optimizer.param_groups[0]["lr"] == 1.0 and "lr 0.1 -> 8.0" in caplog.text


def test_another_optimizer_class_that_takes_the_same_state_is_logged(run, caplog):
    for total, kind in enumerate((torch.optim.Adam, torch.optim.RAdam), 1):
        with waypost.Checkpointer(run, {"optim": kind(mlp().parameters())}) as checkpointer:
            assert list(checkpointer.steps(total)) == [total]
    assert "constructs optim as a RAdam, which takes over Adam's state" in caplog.text


def test_unchanged_settings_say_nothing_and_what_training_changed_comes_back(run, caplog):
    life(run, 4, each_step=lambda step, group: group.update(lr=group["lr"] / 2))
    assert life(run, 5)[0]["lr"] == 0.1 / 16 and not caplog.text
    assert life(run, 6, weight_decay=0.5) == [{"lr": 0.1 / 16, "decay": 0.5, "beta": 0.9}]
    assert "weight_decay 0.01 -> 0.5" in caplog.text


def test_a_cut_that_training_made_stays_as_a_factor_of_the_new_rate(run):
    def cut(step, group):
        group["lr"] /= 10 if step == 2 else 1

    life(run, 4, 1.0, lambda optimizer: schedulers.ExponentialLR(optimizer, 0.5), cut)
    assert life(run, 5, 3.0, lambda optimizer: schedulers.ExponentialLR(optimizer, 0.5))[0]["lr"] == pytest.approx(
        0.3 / 16
    )


def test_a_new_rate_that_is_a_tensor_stays_the_scripts_own(run):
    life(run, 2, torch.tensor(0.5))
    assert life(run, 3, rate := torch.tensor(0.25))[0]["lr"] == rate == 0.25


def test_groups_in_another_order_are_no_change(run, caplog):
    for order in (1, -1):
        model = mlp()
        groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[3].parameters(), "lr": 0.2}][::order]
        with waypost.Checkpointer(run, {"model": model, "optim": torch.optim.SGD(groups)}) as checkpointer:
            for _ in checkpointer.steps(1):
                groups[0]["lr"] /= 2
    assert [group["lr"] for group in groups] == [0.2, 0.05] and not caplog.text


def test_a_second_checkpointer_over_the_same_objects_sees_no_change(run, caplog):
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 1.0)
    state = {"model": model, "optim": optimizer, "sched": schedulers.ExponentialLR(optimizer, 0.5)}
    for total in (2, 4):
        with waypost.Checkpointer(run, state) as checkpointer:
            for _ in checkpointer.steps(total):
                optimizer.step()
                state["sched"].step()
    assert optimizer.param_groups[0]["lr"] == 1 / 16 and not caplog.text


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"schedule": lambda each: schedulers.StepLR(each, 3)}, "sched is a StepLR, but was saved by a OneCycleLR"),
        ({"schedule": lambda each: schedulers.OneCycleLR(each, 0.1, 5)}, "do not reach the step.*lengthen"),
        ({"amsgrad": True}, "amsgrad=True, which needs state.*init_from="),
    ],
)
def test_a_change_with_no_sound_meaning_is_refused(run, change, told):
    settings = {"schedule": lambda optimizer: schedulers.OneCycleLR(optimizer, 0.1, 20)}
    life(run, 10, **settings)
    with pytest.raises(waypost.MismatchError, match=f"(?s){told}.*Nothing was overwritten"):
        life(run, 12, **settings | change)


def test_the_remedy_for_another_scheduler_begins_its_schedule(run):
    life(run, 10, schedule=lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 10))
    optimizer = torch.optim.AdamW((model := mlp()).parameters(), 0.1)
    state = {"model": model, "optim": optimizer, "decay": schedulers.ExponentialLR(optimizer, 0.5)}
    for total in (11, 12):
        with waypost.Checkpointer(run, state, allow_missing="decay", allow_extra="sched") as checkpointer:
            for _ in checkpointer.steps(total):
                optimizer.step()
                state["decay"].step()
    assert optimizer.param_groups[0]["lr"] == 0.025


def test_a_checkpoint_without_a_baseline_says_which_stored_values_win(run, caplog):
    optimizer = torch.optim.AdamW((model := mlp()).parameters(), 0.1)
    waypost.save(run, {"model": model, "optim": optimizer, "sched": schedulers.StepLR(optimizer, 5)}, step=1)
    with pytest.raises(waypost.MismatchError, match="sched is a CosineAnnealingLR, but was saved by another"):
        life(run, 2, schedule=lambda each: schedulers.CosineAnnealingLR(each, 7))
    assert life(run, 2, 0.5, lambda each: schedulers.StepLR(each, 7))[0]["lr"] == 0.1
    assert "lr is 0.1, not 0.5" in caplog.text and "step_size is 5, not 7" in caplog.text


def test_a_script_that_asks_for_fewer_steps_than_the_run_has_is_told(run, caplog):
    life(run, 5)
    assert life(run, 5) == [] and not caplog.text
    assert life(run, 3) == [] and "already at step 5, so nothing is trained in steps(3)" in caplog.text
