"""Lightning's `Trainer` in a script that never names Waypost."""

from __future__ import annotations

import sys
from functools import cache, partial
from types import ModuleType
from typing import Any

from waypost.interop import adopting


def adopt(trainer_module: ModuleType) -> None:
    """`trainer_module` defines the stock `Trainer`. Its package may still be half imported."""
    stock = trainer_module.Trainer
    adopting.mix_into(stock, partial(_adopted, trainer_module.__name__.removesuffix(".trainer.trainer")))


@cache
def _adopted(package: str) -> type:
    from waypost.interop.lightning_trainer import TrainerMixin

    class Trainer(TrainerMixin, sys.modules[f"{package}.trainer.trainer"].Trainer):  # type: ignore[misc]
        _package_name = package

        def __init__(self, **kwargs: Any) -> None:
            if self._first_of_ours() is not Trainer:  # The script names Waypost after all.
                super().__init__(**kwargs)
                return
            super().__init__(location=adopting.location(), files=True, **vars(adopting.settings()), **kwargs)
            self._waypost.options.is_adopted = self._waypost.options.is_announced = True

    Trainer.__qualname__ = f"TrainerOf_{package.replace('.', '__')}"
    return Trainer


def __getattr__(name: str) -> type:
    """For the pickle of a launcher that spawns its ranks."""
    if not name.startswith("TrainerOf_"):
        raise AttributeError(name)
    __import__(package := name.removeprefix("TrainerOf_").replace("__", "."))
    return _adopted(package)
