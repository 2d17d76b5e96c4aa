"""What Lightning's built-in callbacks leave out of their state, or cannot take back."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from waypost.data.torch_loaders import is_called

_UNSAVED = {
    "ModelCheckpoint": (
        "_last_global_step_saved",
        "_last_checkpoint_saved",
        "_defer_save_until_validation",
        "current_score",
    ),
    "BatchSizeFinder": ("optimal_batch_size",),
    "BaseFinetuning": ("_restarting",),
    "StochasticWeightAveraging": ("_accumulate_grad_batches",),
    "WeightAveraging": ("_latest_update_epoch",),
}
FINDERS = {"LearningRateFinder": "lr_find", "BatchSizeFinder": "scale_batch_size"}
"""By class, the method that runs the trials."""


def of_kind(trainer: Any, kind: str) -> list[Any]:
    return [each for each in trainer.callbacks if is_called(each, kind)]


def _unsaved(trainer: Any) -> Iterator[tuple[str, Any, str]]:
    for kind, names in _UNSAVED.items():
        for callback in of_kind(trainer, kind):
            yield from ((f"{callback.state_key}.{name}", callback, name) for name in names)


def state(trainer: Any) -> dict[str, Any]:
    return {key: vars(owner)[name] for key, owner, name in _unsaved(trainer) if name in vars(owner)}


def put(trainer: Any, stored: dict[str, Any]) -> None:
    for key, owner, name in _unsaved(trainer):
        if key in stored:
            setattr(owner, name, stored[key])


def mend(trainer: Any, *, is_restart: bool) -> None:
    """Before a resume, which these callbacks would make fail."""
    for callback in of_kind(trainer, "SpikeDetection"):
        vars(callback).setdefault("running", callback.running_mean)  # The name that its load_state_dict() uses.
    for callback in of_kind(trainer, "SaveConfigCallback") if is_restart else ():
        callback.overwrite = True  # LightningCLI refuses the config.yaml that the first start wrote.


def metrics(trainer: Any) -> dict[str, Any]:
    """The torchmetrics that callbacks hold."""
    kind: Any = getattr(sys.modules.get("torchmetrics.metric"), "Metric", ())
    held = ((each, name, value) for each in trainer.callbacks for name, value in vars(each).items())
    return {
        f"{each.state_key}.{name}": value for each, name, value in held if isinstance(value, kind) and name != "running"
    }


def found(trainer: Any) -> dict[str, Any]:
    """What the finders have set in the module, and the curve of the learning rate's."""
    module, names, curves = trainer.lightning_module, [], []
    for finder in of_kind(trainer, "LearningRateFinder"):
        names += ([finder._attr_name] if finder._attr_name else ["lr", "learning_rate"]) * finder._update_attr
        curves.append(finder.optimal_lr and finder.optimal_lr.results)
    names += [finder._batch_arg_name for finder in of_kind(trainer, "BatchSizeFinder")]
    has, get = (trainer._lightning(f"utilities.parsing.lightning_{each}attr") for each in ("has", "get"))
    return {"values": {name: get(module, name) for name in names if has(module, name)}, "curves": curves}


def put_found(trainer: Any, stored: dict[str, Any]) -> None:
    """In place of the trials, which would begin from trained weights. Without a finder, the script's values stand."""
    for name in stored["values"].keys() & found(trainer)["values"].keys():
        trainer._lightning("utilities.parsing.lightning_setattr")(
            trainer.lightning_module, name, stored["values"][name]
        )
    for finder, curve in zip(of_kind(trainer, "LearningRateFinder"), stored["curves"], strict=False):
        if curve:
            settings = finder._mode, finder._min_lr, finder._max_lr, finder._num_training_steps
            finder.optimal_lr = trainer._lightning("tuner.lr_finder._LRFinder")(*settings)
            finder.optimal_lr.results = curve
