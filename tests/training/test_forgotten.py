"""A scheduler, a scaler or an optimizer that is left out of the state is refused, and a complete state never is."""

import pytest
import torch
from torch.optim import lr_scheduler

import waypost

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler")


def build(kind=lr_scheduler.StepLR):
    model = torch.nn.Linear(2, 1)
    optim = torch.optim.AdamW(model.parameters())
    sched = kind(optim, 5) if kind is lr_scheduler.StepLR else kind(optim)
    return {"model": model, "optim": optim, "sched": sched, "scaler": torch.amp.GradScaler("cpu")}


def train(run, objects, state, total=4, **options):
    with waypost.Checkpointer(run, state, every=1, **options) as ckpt:
        for _ in ckpt.steps(total):
            objects["scaler"].scale(objects["model"](torch.ones(2)).sum() / 1e6).backward()
            objects["scaler"].step(objects["optim"]), objects["scaler"].update()
    return waypost.checkpoints(run)[-1].step


@pytest.mark.parametrize(
    ("left_out", "kind", "name"),
    [
        ("sched", lr_scheduler.StepLR, "StepLR"),
        ("sched", lr_scheduler.ReduceLROnPlateau, "ReduceLROnPlateau"),
        ("scaler", lr_scheduler.StepLR, "GradScaler"),
        ("optim", lr_scheduler.StepLR, "AdamW"),
    ],
)
def test_what_is_left_out_is_refused_by_name_and_both_remedies_work(ram, left_out, kind, name):
    def job(total, *, is_complete=False, **options):
        objects = build(kind)
        return train(
            ram, objects, {key: objects[key] for key in objects if is_complete or key != left_out}, total, **options
        )

    assert job(4, allow_unsaved=name) == 4
    remedies = rf'{name} acts.*state\["{left_out}"\].*allow_missing="{left_out}".*allow_unsaved="{name}"'
    with pytest.raises(waypost.CheckpointError, match=remedies):
        job(100)
    assert waypost.checkpoints(ram)[-1].step <= 5
    assert job(8, is_complete=True, allow_missing=left_out) == 8


class Trainer:
    def __init__(self, **objects):
        vars(self).update(objects)

    def state_dict(self):
        return {name: each.state_dict() for name, each in vars(self).items()}

    def load_state_dict(self, state):
        for name, each in vars(self).items():
            each.load_state_dict(state[name])


def test_a_complete_state_is_not_refused(ram):
    objects = build()
    assert train(ram / "behind", objects, {"trainer": Trainer(**objects)}) == 4
    parts = [lr_scheduler.LinearLR(objects["optim"]), objects["sched"]]
    objects["sched"] = lr_scheduler.SequentialLR(objects["optim"], parts, [2])
    dropped = [lr_scheduler.StepLR(objects["optim"], 1)]
    dropped.append(dropped)
    del dropped
    unrelated = build()
    assert train(ram / "chained", objects, objects) == 4
    with waypost.Checkpointer(ram / "rest", {name: objects[name] for name in ("optim", "sched", "scaler")}):
        assert train(ram / "split", objects, {"model": objects["model"]}) == 4
    with waypost.Checkpointer(ram / "no state", {"model": (model := torch.nn.Linear(2, 1))}) as ckpt:
        plain = torch.optim.SGD(model.parameters())
        for _ in ckpt.steps(4):
            model(torch.ones(2)).backward(), plain.step(), (each := torch.optim.Adam(model.parameters())).step()
            unrelated["model"](torch.ones(2)).backward(), unrelated["optim"].step()
    assert each.state
