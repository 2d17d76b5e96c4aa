"""What a first trainer imported, and the signs by which another process knows that it has imported the same."""

from __future__ import annotations

import importlib
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType, ModuleType
from typing import Any

import msgspec
import torch
import xxhash
from torch._C._dynamo.eval_frame import set_eval_frame

from waypost.launch.compiler import WarmUp

_STANDARD_LIBRARY = os.path.dirname(sysconfig.__file__) + os.sep
ALL = "="
"""It is no variable's name."""
_SHORT_TEXT, _SMALL_NUMBER = 16, 1000
_WORTHWHILE_S = 0.5
_machinery: Any = importlib.import_module("importlib._bootstrap")


class ImportStep(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One import of an installed module, with all that it imported in turn."""

    name: str
    is_gated: bool
    """Whether its modules stay hidden until the script asks. Those that torch or Python loads for itself do not."""
    changes: dict[str, str | None] = {}
    """What had been done to the environment by then."""
    effects: dict[str, str | None] = {}
    """What the import itself did to the environment."""
    search_path: list[str] | None = None
    """None if it was as at the script's start."""
    reads: list[str] = []
    may_read_any: bool = False
    """It goes through all variables, or has native code, which reads them unseen."""
    outcomes: dict[str, str] = {}
    """By module, a digest of its plain globals."""

    def would_see_the_same(self, changes: Mapping[str, str | None]) -> bool:
        """If the script had made those changes to the environment instead."""
        names = {*self.changes, *changes} if self.may_read_any else self.reads
        return all(changes.get(name, ...) == self.changes.get(name, ...) for name in names)


class ImportPlan(msgspec.Struct, kw_only=True):
    steps: list[ImportStep] = []
    importers: dict[str, str] = {}
    """A digest of each of the script's own files that was running during one of the steps."""
    seconds: float = 0.0
    warm_up: WarmUp | None = None

    @property
    def is_worth_a_process(self) -> bool:
        """Not for the few small modules that torch and Waypost load as they go."""
        has_libraries = any(step.is_gated and package_of(step.name) != "waypost" for step in self.steps)
        return has_libraries or self.warm_up is not None or (bool(self.steps) and self.seconds > _WORTHWHILE_S)

    def up_to(self, count: int) -> ImportPlan:
        """The compiler's warm-up would import what has been left out."""
        return msgspec.structs.replace(self, steps=self.steps[:count], warm_up=None)

    def is_of_todays_files(self) -> bool:
        return all(file_digest(path) == digest for path, digest in self.importers.items())


def _digest(value: object) -> str:
    return xxhash.xxh32_hexdigest(ascii(value).encode())


def file_digest(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return xxhash.xxh3_64_hexdigest(file.read())
    except OSError:
        return ""


def changes_to(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str | None]:
    return {name: after.get(name) for name in {*before, *after} if before.get(name) != after.get(name)}


def change_environment(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def set_environment(wanted: Mapping[str, str]) -> None:
    change_environment(changes_to(os.environ, wanted))


@contextmanager
def variables_read() -> Iterator[set[str]]:
    """The names that Python code looks up in `os.environ` during the block, with `ALL` if it goes through all."""
    names: set[str] = set()
    listed: set[str] = set()
    environment = os.environ
    usual: Any = type(environment)
    if usual is dict:  # A script has put that in its place.
        yield {ALL}
        return

    def get(self: object, name: str) -> str:
        if name in listed:
            listed.remove(name)
        else:
            names.add(name)
        return str(usual.__getitem__(self, name))

    def go_through(self: object) -> Iterator[str]:
        names.add(ALL)
        listed.update(found := list(usual.__iter__(self)))
        return iter(found)

    environment.__class__ = type(usual.__name__, (usual,), {"__getitem__": get, "__iter__": go_through})
    try:
        yield names
    finally:
        environment.__class__ = usual


def globals_of(module: object) -> dict[str, Any]:
    """Without waking a lazy module."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def package_of(name: str) -> str:
    return name.partition(".")[0]


def is_installed_at(place: str) -> bool:
    """An editable install is not, since its files may be edited while the job runs."""
    return "/site-packages/" in place or "/dist-packages/" in place or place.startswith(_STANDARD_LIBRARY)


def are_installed(names: Iterable[str]) -> bool:
    """Of modules that have been imported."""
    specs = [globals_of(sys.modules.get(name)).get("__spec__") for name in names if package_of(name) != "waypost"]
    return all(is_installed_at(spec.origin) for spec in specs if getattr(spec, "has_location", False) and spec)


def outcome_of(name: str) -> str:
    """What a module made of the process that imported it shows in its globals.

    Long texts, paths and large floats are left out, since random names and times differ between any two imports.
    """
    plain: list[tuple[str, object]] = []
    for key, value in list(globals_of(sys.modules.get(name)).items()):
        kind = type(value)
        if kind is FunctionType or kind is type:
            plain.append((key, getattr(value, "__module__", None)))
        elif kind is torch.Tensor:
            plain.append((key, (value.dtype, value.device)))
        elif (
            value is None
            or kind in (bool, int, torch.dtype, torch.device)
            or (kind is str and len(value) <= _SHORT_TEXT and os.sep not in value)
            or (kind is float and abs(value) < _SMALL_NUMBER)
        ):
            plain.append((key, value))
    return _digest(plain)


class ImportHook:
    """Runs `around(name)` around each import of a module that is not in `sys.modules`.

    A finder on `sys.meta_path` would also be asked by whoever only looks for a module, and would not see an import end.
    """

    def __init__(self, around: Callable[[str], AbstractContextManager[object]]) -> None:
        usual = self._usual = _machinery._find_and_load

        def find_and_load(name: str, import_: object) -> object:
            if name in sys.modules:
                return usual(name, import_)
            tracing = set_eval_frame(None)  # An import inside torch.compile would have `around` compiled too.
            try:
                with around(name):
                    return usual(name, import_)
            finally:
                set_eval_frame(tracing)

        # The compiler passes over the frames of that file. So do warnings, which then still name the importer.
        find_and_load.__code__ = find_and_load.__code__.replace(co_filename=usual.__code__.co_filename)
        self._hooked = find_and_load

    def install(self) -> None:
        if _machinery._find_and_load is self._usual:
            _machinery._find_and_load = self._hooked

    def remove(self) -> None:
        if _machinery._find_and_load is self._hooked:
            _machinery._find_and_load = self._usual
