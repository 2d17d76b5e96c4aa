"""Every optimizer of pytorch_optimizer, resumed by Waypost and by `torch.save`, beside a run that never stopped."""

import inspect
import io
import random
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytorch_optimizer as library
import torch
import torch.distributed as dist
from kit import bits
from torch import nn

import waypost

STOPS, TOTAL = (1, 7), 14
OPTIONS = {"num_data": 100, "num_iterations": TOTAL, "hessian_distribution": "rademacher"}
LOW_RANK = {"rank": 2, "update_proj_gap": 4, "scale": 1.0, "projection_type": "std"}
SECOND_ORDER = ("AdaHessian", "SophiaH")
TWO_PASSES = ("SAM", "FriendlySAM", "LookSAM", "WSAM", "BSAM")


def make(kind, model):
    wanted = inspect.signature(kind).parameters
    options = {name: value for name, value in OPTIONS.items() if name in wanted}
    if "optimizer" in wanted:
        return kind(torch.optim.AdamW(model.parameters(), 0.01))
    if "base_optimizer" in wanted:
        return kind(*[model] * ("model" in wanted), model.parameters(), torch.optim.AdamW, lr=0.01)
    if "model" in wanted:
        return kind(model, **options)
    group = {"params": list(model.parameters())}
    if "Muon" in kind.__name__ or kind.__name__ == "AdaGO":
        group["use_muon"] = True
    if kind.__name__ in ("GaLore", "Fira", "APOLLO"):
        group |= LOW_RANK
    return kind([group], **options)


def build(kind):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Tanh(), nn.Linear(8, 4, bias=False))
    optimizer = make(kind, model)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return {"model": model, "optim": optimizer}


def step(state):
    (model, optimizer), batch = state.values(), torch.randn(6, 8)
    name = type(optimizer).__name__
    if hasattr(optimizer, "fused_backward"):
        return optimizer.fused_backward(model(batch).square().mean(), 0.01)

    def closure():
        model.zero_grad()
        with torch.enable_grad():
            (loss := model(batch).square().mean()).backward(create_graph=name in SECOND_ORDER)
        return loss

    loss = closure()
    return optimizer.step(*[closure] if name in ("LBFGS", *TWO_PASSES) else [loss.item] * (name == "AliG"))


def unbroken(kind):
    state = build(kind)
    for _ in range(TOTAL):
        step(state)
    return state


def by_torch_save(kind):
    state = build(kind)
    for number in range(1, TOTAL + 1):
        step(state)
        if number in STOPS:
            rngs = torch.get_rng_state(), random.getstate(), np.random.get_state()
            torch.save({name: each.state_dict() for name, each in state.items()}, file := io.BytesIO())
            state = build(kind)
            for name, saved in torch.load(io.BytesIO(file.getvalue()), weights_only=False).items():
                state[name].load_state_dict(saved)
            torch.set_rng_state(rngs[0]), random.setstate(rngs[1]), np.random.set_state(rngs[2])
    return state


def by_waypost(kind):
    with tempfile.TemporaryDirectory() as run:
        for total in (*STOPS, TOTAL):
            with waypost.Checkpointer(run, state := build(kind)) as checkpointer:
                for _ in checkpointer.steps(total):
                    step(state)
    return state


def weights(train):
    try:
        return [bits(parameter) for parameter in train()["model"].parameters()]
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def run():
    warnings.simplefilter("ignore")
    wrappers = ("Lookahead", "OrthoGrad", "ScheduleFreeWrapper", "TRAC", *TWO_PASSES)
    kinds = {*library.optimizer.OPTIMIZERS.values(), *(getattr(library, name) for name in wrappers)}
    outcomes = {"both": [], "Waypost alone": [], "neither": [], "torch.save alone": [], "did not train": []}
    with tempfile.TemporaryDirectory() as folder:  # Some need a process group.
        dist.init_process_group("gloo", init_method=Path(folder, "store").as_uri(), rank=0, world_size=1)
        for kind in sorted(kinds, key=lambda kind: kind.__name__):
            expected, theirs, ours = (weights(partial(way, kind)) for way in (unbroken, by_torch_save, by_waypost))
            if isinstance(expected, str):
                outcomes["did not train"].append(f"{kind.__name__} ({expected[:80]})")
                continue
            names = ["neither", "torch.save alone", "Waypost alone", "both"]
            outcome = names[2 * (ours == expected) + (theirs == expected)]
            outcomes[outcome].append(kind.__name__ + (f" ({ours[:300]})" if isinstance(ours, str) else ""))
        dist.destroy_process_group()
    if failed := outcomes.pop("torch.save alone"):
        raise SystemExit(f"torch.save resumes these exactly, and Waypost does not: {', '.join(failed)}")
    others = "".join(f"; {name}: {', '.join(each)}" for name, each in outcomes.items() if each and name != "both")
    return f"of {len(kinds)}, Waypost and torch.save both resume {len(outcomes['both'])} exactly{others}"
