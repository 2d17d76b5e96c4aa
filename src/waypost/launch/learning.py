"""In a trainer that imports for itself: noting what a restart could find imported already.

The plan ends before the first import that might go otherwise in a process that has not run the script up to there.
"""

from __future__ import annotations

import ctypes
import importlib.util
import inspect
import logging
import os
import random
import signal
import sys
import threading
import time
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ExtensionFileLoader
from types import FrameType

import numpy
import torch

from waypost.launch import compiler, script
from waypost.launch.import_plan import (
    ALL,
    ImportHook,
    ImportPlan,
    ImportStep,
    are_installed,
    changes_to,
    file_digest,
    globals_of,
    is_installed_at,
    outcome_of,
    package_of,
    variables_read,
)
from waypost.launch.processes import STOP_SIGNALS, USER_SIGNALS
from waypost.recovery.status import TrainerStatus


class Learner:
    def __init__(self, status: TrainerStatus, own_package: str, passing: Collection[str]) -> None:
        """`passing` names the variables that differ from one trainer to the next."""
        self._status, self._own_package, self._passing = status, own_package, set(passing)
        self._start, self._search_path = dict(os.environ), list(sys.path)
        self._ready = set(map(package_of, sys.modules))
        self._plan, self._hook = ImportPlan(), ImportHook(self._around)
        self._is_cut_short = self._has_ended = False
        self._entries: set[str] = set()
        self._settings, self._touched = self._shared_settings(), set[object]()
        self.import_s = 0.0
        self._hook.install()

    def end(self) -> None:
        """After the first step."""
        self._has_ended = True
        self._hook.remove()
        if not self._is_cut_short and (warm_up := compiler.warm_up_so_far()):
            warm_up.sources = list(filter(is_installed_at, warm_up.sources))  # The script's own are read anew.
            self._plan.warm_up = warm_up
        self._status.put("imports", self._plan)

    @contextmanager
    def _around(self, name: str) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        began = time.monotonic()
        self._hook.remove()
        is_installed = self._is_installed(package_of(name))
        try:
            if not is_installed:  # What one of the script's own modules imports is a step each.
                self._hook.install()
                yield
            elif self._is_cut_short or name == "waypost":
                yield
            else:
                with self._noted(name):
                    yield
        finally:
            seconds = (time.monotonic() - began) * is_installed
            self.import_s += seconds
            self._plan.seconds += seconds * (not self._is_cut_short)
            if not self._has_ended:
                self._hook.install()

    def _is_installed(self, package: str) -> bool:
        if package == "waypost" or package == self._own_package:
            return package == "waypost"
        with suppress(Exception):
            if spec := importlib.util.find_spec(package):
                places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
                return all(is_installed_at(f"{place}/") for place in places)
        return False

    @contextmanager
    def _noted(self, name: str) -> Iterator[None]:
        known, environment, search_path = set(sys.modules), dict(os.environ), list(sys.path)
        with self._at_no_risk():
            self._touched |= self._changed_settings()
        try:
            with variables_read() as reads:
                yield
        finally:
            with self._at_no_risk():
                new = [each for each in list(sys.modules) if each not in known and each != "waypost"]
                self._is_cut_short |= not self._can_be_made_ahead(new, reads)
                if new and not self._is_cut_short:
                    step = self._step(name, new, sorted(reads))
                    step.changes = changes_to(self._start, environment)
                    step.effects = changes_to(environment, os.environ)
                    step.search_path = None if search_path == self._search_path else search_path
                    self._plan.steps.append(step)

    @contextmanager
    def _at_no_risk(self) -> Iterator[None]:
        """An import can come anywhere, as while the compiler traces. What goes wrong here only ends the plan."""
        try:
            with torch._C.DisableTorchFunction():
                yield
        except Exception:
            self._is_cut_short = True

    def _can_be_made_ahead(self, new: list[str], reads: set[str]) -> bool:
        # At a restart the import would come before what the script did to the same thing.
        is_in_order = not self._touched & self._changed_settings()
        is_tied_to_this_trainer = reads & self._passing or (ALL in reads and self._keep_a_copy(new))
        return is_in_order and not is_tied_to_this_trainer and self._own_package not in new and are_installed(new)

    def _keep_a_copy(self, modules: list[str]) -> bool:
        """Of the environment."""
        values = [value for name in modules for _, value in _items(name)]
        return any(type(value) is dict and self._passing <= value.keys() for value in values)

    def _step(self, name: str, new: list[str], reads: list[str]) -> ImportStep:
        callers = list(_callers())
        caller = package_of(callers[0].f_globals.get("__name__") or "")
        is_for_itself = caller in self._ready and caller != "__main__"
        is_of_the_base = package_of(name) != "waypost" and package_of(name) in {*self._ready, *sys.stdlib_module_names}
        is_gated = not (is_for_itself or is_of_the_base)
        if is_gated:
            self._entries |= {name, package_of(name)}
            self._settings = self._shared_settings()
            for path in {frame.f_code.co_filename for frame in callers} - self._plan.importers.keys():
                if os.path.isfile(path) and not is_installed_at(path):
                    self._plan.importers[path] = file_digest(path)
        loaders = [globals_of(sys.modules.get(each)).get("__loader__") for each in new if not _is_standard(each)]
        return ImportStep(
            name=name,
            is_gated=is_gated,
            reads=reads,
            may_read_any=ALL in reads or any(isinstance(each, ExtensionFileLoader) for each in loaders),
            outcomes={each: outcome_of(each) for each in new},
        )

    def _changed_settings(self) -> set[object]:
        """Since the last call. A lazy module's new attribute is no change."""
        before, now = self._settings, self._shared_settings()
        self._settings = now
        changed = {key for key, value in now.items() if before.get(key, None if type(key) is str else value) != value}
        return changed | (before.keys() - now.keys())

    def _shared_settings(self) -> dict[object, object]:
        """What both a script and an import may change, so that it matters which comes first."""
        _, words, position, *_ = numpy.random.get_state()
        state = torch.default_generator.get_state()
        return {
            **{f"variable {name}": value for name, value in os.environ.items()},
            **{(name, key): id(each) for name in self._entries for key, each in _items(name)},
            **{f"signal {number}": signal.getsignal(number) for number in (*STOP_SIGNALS, *USER_SIGNALS)},
            "Python's generator": random.getstate(),
            "NumPy's generator": (numpy.asarray(words).tobytes(), position),
            "torch's generator": ctypes.string_at(state.data_ptr(), state.numel()),
            "default dtype": torch.get_default_dtype(),
            "gradients": torch.is_grad_enabled(),
            "determinism": torch.are_deterministic_algorithms_enabled(),
            "logging": (logging.root.level, *map(id, logging.root.handlers)),
            "warnings": warnings.showwarning,
            "streams": (id(sys.stdout), id(sys.stderr), id(sys.excepthook)),
        }


def _items(name: str) -> list[tuple[str, object]]:
    return list(globals_of(sys.modules.get(name)).items())


def _is_standard(name: str) -> bool:
    return package_of(name) in sys.stdlib_module_names


def _callers() -> Iterator[FrameType]:
    """Innermost first, up to the script, without the machinery of imports."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not script.run.__code__:
        module = frame.f_globals.get("__name__") or ""
        if not module.startswith(("waypost.launch.", "importlib", "_frozen_importlib", "contextlib")):
            yield frame
        frame = frame.f_back
