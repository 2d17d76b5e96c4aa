"""Under `waypost adopt`: the stock Transformers `Trainer`, and so each of its subclasses, also saves with Waypost."""

from __future__ import annotations

import logging
from functools import wraps
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from waypost.interop.transformers_saves import TransformersOptions

log = logging.getLogger("waypost")


def adopt(module: Any) -> None:
    """`module` is `transformers.trainer`. The rest of Waypost is imported only if the program trains."""
    stock_train, stock_push = module.Trainer.train, module.Trainer.push_to_hub

    @wraps(stock_train)
    def train(self: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (options := _options(self)) is None:
            return stock_train(self, resume_from_checkpoint, trial, *args, **kwargs)
        from waypost.interop.transformers_training import Training

        return Training(self, options, trial).train(stock_train.__get__(self), resume_from_checkpoint, *args, **kwargs)

    @wraps(stock_push)
    def push_to_hub(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (options := _options(self)) is None:
            return stock_push(self, *args, **kwargs)
        from waypost.interop.transformers_hub import runs_held_back

        with runs_held_back(options.location_of(self, None)):
            return stock_push(self, *args, **kwargs)

    module.Trainer.train, module.Trainer.push_to_hub = train, push_to_hub


def _options(trainer: Any) -> TransformersOptions | None:
    """None for a trainer that has Waypost already, or cannot have it."""
    if hasattr(trainer, "_waypost"):
        return None
    try:
        from waypost.interop import adopting
        from waypost.interop.transformers_saves import TransformersOptions
        from waypost.interop.transformers_training import check_seams

        check_seams()
    except ImportError as error:
        log.warning("%s is not adopted, and saves as it does without Waypost. %s", type(trainer).__name__, error)
        return None
    return TransformersOptions(adopting.location(), adopting.settings(), folders=True, is_adopted=True)
