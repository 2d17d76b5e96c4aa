"""Making a plan's imports ahead of the script, and handing each over when the script comes to it.

Until then its modules are not in `sys.modules`, and what it did to the environment is undone.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from waypost.device import drivers_left_alone
from waypost.launch.import_plan import (
    ImportHook,
    ImportStep,
    are_installed,
    change_environment,
    changes_to,
    globals_of,
    outcome_of,
    package_of,
    set_environment,
)
from waypost.recovery.status import TrainerStatus

_OF_A_SEAT = frozenset({"RANK", "GROUP_RANK", "ROLE_RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE", "MASTER_ADDR"})
"""Variables that a spare does not have yet."""


@dataclass
class _Result:
    number: int
    step: ImportStep
    modules: dict[str, ModuleType]
    attributes: list[tuple[dict[str, Any], str, object]]
    """Of modules that were there before, through which the script would get at these without an import."""
    changes: dict[str, str | None]
    search_path: tuple[list[str], list[str]]
    """What it put at the front, and elsewhere."""
    output: list[tuple[str, str]]


class Rehearsal:
    def __init__(self) -> None:
        self._start, self._search_path = dict(os.environ), list(sys.path)
        self._base = {*map(package_of, sys.modules), *sys.stdlib_module_names} - {"waypost"}
        self.results: deque[_Result] = deque()

    def make(self, step: ImportStep) -> bool:
        """Whether it went as in the first trainer. If not, this process is of no more use."""
        set_environment(self._start)
        change_environment(step.changes)
        environment, search_path = dict(os.environ), step.search_path or self._search_path
        if _OF_A_SEAT.intersection(step.reads) and "RANK" not in self._start:
            return False
        sys.path[:] = search_path
        known = {name: len(globals_of(module)) for name, module in list(sys.modules.items())}
        # The script may have caught an error here. The outcomes tell whether it met the same.
        with drivers_left_alone(), held_output() as output, suppress(Exception):
            importlib.import_module(step.name)
        # Lightning sets the very variable that `drivers_left_alone` has just taken back.
        change_environment({name: value for name, value in step.effects.items() if name not in os.environ})
        new = {name: module for name, module in list(sys.modules.items()) if name not in known}
        hidden = {name: module for name, module in new.items() if step.is_gated and package_of(name) not in self._base}
        added = [each for each in sys.path if each not in search_path]
        front = [each for each in added if sys.path.index(each) < len(added)]
        self.results.append(
            _Result(
                number=len(self.results),
                step=step,
                modules=hidden,
                attributes=list(self._shortcuts(known, hidden)),
                changes=changes_to(environment, os.environ),
                search_path=(front, added[len(front) :]),
                output=output,
            )
        )
        is_there = (step.name in sys.modules) == (step.name in step.outcomes)
        return (
            is_there
            and are_installed(new)
            and all(outcome_of(n) == step.outcomes[n] for n in new.keys() & step.outcomes)
        )

    def _shortcuts(
        self, sizes: dict[str, int], hidden: dict[str, ModuleType]
    ) -> Iterator[tuple[dict[str, Any], str, object]]:
        """A package's attributes for its new submodules, and whatever a lazy module has come to remember."""
        for name, size in sizes.items():
            module = sys.modules.get(name)
            if package_of(name) not in self._base and len(values := globals_of(module)) > size:
                is_lazy = "__getattr__" in values or hasattr(type(module), "__getattr__")
                for key, value in list(values.items())[size:]:
                    if f"{name}.{key}" in hidden or (is_lazy and hidden):
                        yield values, key, value

    def hide(self) -> None:
        """After the last import."""
        sys.path[:] = self._search_path
        for result in self.results:
            for name in result.modules:
                sys.modules.pop(name, None)
            for values, key, _ in result.attributes:
                values.pop(key, None)


@contextmanager
def held_output() -> Iterator[list[tuple[str, str]]]:
    """What Python code prints in the block. The streams stay the same objects, since libraries keep them."""
    held: list[tuple[str, str]] = []
    streams, is_holding = {"stdout": sys.stdout, "stderr": sys.stderr}, True

    def holder(name: str, usual: Callable[[str], int]) -> Callable[[str], int]:
        def write(text: str) -> int:
            if not is_holding:
                return usual(text)
            held.append((name, text))
            return len(text)

        return write

    for name, stream in streams.items():
        vars(stream)["write"] = holder(name, stream.write)
    try:
        yield held
    finally:
        is_holding = False
        for stream in streams.values():
            vars(stream).pop("write", None)


class Handover:
    """In a trainer that was forked after a rehearsal.

    If the script comes to an import in other conditions than the first time, the trainer ends, and its supervisor
    starts one that imports for itself. After the first step, that would cost more than the difference can.
    """

    def __init__(self, status: TrainerStatus, rehearsal: Rehearsal) -> None:
        self._status, self._waiting, self._start = status, rehearsal.results, dict(os.environ)
        self._hidden = {name: result for result in self._waiting for name in result.modules}
        self._trainer: int | None = os.getpid()
        self._hook, self._lock = ImportHook(self._around), threading.RLock()
        self._is_timing, self.import_s = False, 0.0
        self._hand_over(-1)
        self._hook.install()

    def end(self) -> None:
        """After the first step."""
        self._trainer = None
        if not self._waiting:
            self._hook.remove()

    @contextmanager
    def _around(self, name: str) -> Iterator[None]:
        is_outermost, self._is_timing, began = not self._is_timing, True, time.monotonic()
        try:
            if name in self._hidden:
                with self._lock:
                    if result := self._hidden.get(name):
                        self._hand_over(result.number)
            yield
        finally:
            if is_outermost:
                self._is_timing, self.import_s = False, self.import_s + time.monotonic() - began

    def _hand_over(self, last: int) -> None:
        """In the first trainer's order: all up to `last`, and the next ones that have nothing hidden."""
        while self._waiting and (self._waiting[0].number <= last or not self._waiting[0].modules):
            result = self._waiting.popleft()
            if result.modules and self._trainer == os.getpid() and not self._is_as_before(result):
                self._status.put("stale_import", result.number)
                os._exit(1)
            for name, module in result.modules.items():
                sys.modules.setdefault(name, module)
                self._hidden.pop(name, None)
            for values, key, value in result.attributes:
                values.setdefault(key, value)
            change_environment(result.changes)
            front, back = ([each for each in part if each not in sys.path] for part in result.search_path)
            sys.path[:] = [*front, *sys.path, *back]
            for stream, text in result.output:
                getattr(sys, stream).write(text)

    def _is_as_before(self, result: _Result) -> bool:
        step, package = result.step, package_of(result.step.name)
        if not step.would_see_the_same(changes_to(self._start, os.environ)) or result.modules.keys() & sys.modules:
            return False
        found = importlib.machinery.PathFinder.find_spec(package) if package in result.modules else None
        return found is None or found.origin == globals_of(result.modules[package]).get("__file__", found.origin)
