"""Inside a trainer: running the user's script as Python would, and leaving word of how it ended."""

from __future__ import annotations

import faulthandler
import os
import runpy
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn, Protocol, cast

from waypost import event_stream, events
from waypost.errors import StorageError, SupersededError
from waypost.journal.causes import cause_of, is_echo, is_nobodys_fault, is_of_hardware
from waypost.loader_workers import silence_broken_handovers
from waypost.recovery import environment
from waypost.recovery.status import Raised, TrainerStatus

# A process that has no handler for it ignores it.
DUMP_STACKS = signal.SIGURG

_MOST_CHARACTERS = 20_000
_namespaces: list[object] = []


def set_search_path(kind: str, target: str) -> None:
    """In a process that was started with -m: put first on `sys.path` what Python would put there for the target."""
    if not sys.flags.safe_path:  # Under PYTHONSAFEPATH Python adds nothing, and the first entry is the user's own.
        sys.path[0] = os.getcwd() if kind == "module" else os.path.dirname(os.path.realpath(target))


class _ImportWatch:
    """Notes that the script imports Waypost, which is loaded already. Until then, this hides the package."""

    def __init__(self, status: TrainerStatus) -> None:
        self._status, self._package = status, sys.modules.pop("waypost")
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "waypost":
            return None
        return ModuleSpec(name, cast("Loader", self), origin=self._package.__file__, is_package=True)

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        self._status.put("uses_waypost", True)
        self.end()

    def end(self) -> None:
        """An import returns whatever stands in `sys.modules` once its loader is done."""
        sys.modules["waypost"] = self._package
        if self in sys.meta_path:
            sys.meta_path.remove(self)


class Imports(Protocol):
    """Follows the script's imports up to the end of its first step."""

    import_s: float

    def end(self) -> None: ...


def _follow_start(status: TrainerStatus, imports: Imports | None) -> None:
    began, trainer, is_starting = time.time(), os.getpid(), True
    status.put("script_start", (began, 0.0))

    def listen(event: events.Event) -> None:
        nonlocal is_starting
        if is_starting and imports and os.getpid() == trainer:
            if isinstance(event, events.RestoreBegan):
                status.put("script_start", (began, imports.import_s))
            elif isinstance(event, events.StepDone | events.SaveRequested):
                is_starting = False
                imports.end()

    event_stream.subscribe(listen)


def run(kind: str, command: Sequence[str], follow: Callable[[], Imports] | None = None) -> NoReturn:
    """Ends in `SystemExit`, so that threads are joined, `atexit` runs and files are flushed as usual."""
    status = TrainerStatus(os.environ[environment.STATUS])
    faulthandler.register(DUMP_STACKS, status.open_stream())
    faulthandler.enable()
    silence_broken_handovers()
    sys.argv = list(command)
    _follow_start(status, follow() if follow else None)
    trainer, watch = os.getpid(), _ImportWatch(status)
    try:
        # Kept, because a save in the background may still need the script's objects.
        if kind == "module":
            _namespaces.append(runpy.run_module(command[0], run_name="__main__", alter_sys=True))
        else:
            _namespaces.append(runpy.run_path(os.path.abspath(command[0]), run_name="__main__"))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if os.getpid() != trainer:
            raise
        watch.end()
        status.put("raised", describe(error))
        sys.exit(1)
    sys.exit(0)


def describe(error: BaseException) -> Raised:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__file__") in (runpy.__file__, __file__):
        frames = frames.tb_next
    text = _printable(str(error))
    lines = _printable("".join(traceback.format_exception(type(error), error, frames)))
    return Raised(
        type(error).__name__,
        text.strip().partition("\n")[0][:500],
        lines[-_MOST_CHARACTERS:],
        is_echo(error),
        is_outage=isinstance(error, StorageError) and error.is_outage,
        is_superseded=isinstance(error, SupersededError),
        for_journal=cause_of(error),
        is_nobodys_fault=is_nobodys_fault(error),
        is_of_hardware=is_of_hardware(error),
    )


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()


if __name__ == "__main__":
    set_search_path(sys.argv[1], sys.argv[2])
    run(sys.argv[1], sys.argv[2:])
