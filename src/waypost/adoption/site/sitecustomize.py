"""Python runs this as it starts, since `waypost adopt` has put this folder on PYTHONPATH.

It imports nothing but the standard library until a trainer is imported: the program may start any Python.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_ADOPTERS = {
    "transformers.trainer": "waypost.interop.transformers_adoption",
    "lightning.pytorch.trainer.trainer": "waypost.interop.lightning_adoption",
    "pytorch_lightning.trainer.trainer": "waypost.interop.lightning_adoption",
}


class _Finder:
    """Leaves the search to the other finders, and has the module adopted once its code has run."""

    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> Any:
        if name not in _ADOPTERS or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _adopt(module)


def _adopt(module: ModuleType) -> None:
    try:
        importlib.import_module(_ADOPTERS[module.__name__]).adopt(module)
    except ImportError as error:
        print(f"waypost: {module.__name__} is not adopted in {sys.executable}: {error}", file=sys.stderr)


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    rest = [each for each in sys.path if os.path.abspath(each) != here]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", rest)) and spec.loader:
        sys.modules["sitecustomize"] = hidden = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(hidden)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_the_one_that_this_hides()
