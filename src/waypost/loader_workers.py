"""Keeping the workers of any `DataLoader` alive through a signal that asks their trainer for a last save.

torchrun and Slurm signal every process of a job. A worker that died of that would make torch raise in the trainer,
before the step that is to be saved has ended. Loaders often start before there is a Checkpointer, so this is set up
when Waypost is imported. It changes nothing but workers, their fork server, and the server of a
`multiprocessing.Manager`, in which datasets keep their caches. Workers outlive a signal only while it is `shielded`.
"""

from __future__ import annotations

import importlib
import inspect
import multiprocessing
import multiprocessing.util
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from types import TracebackType
from typing import Any

_TORCH_HANDLERS = "torch.utils.data._utils.signal_handling"
_MANAGERS = "multiprocessing.managers"
_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")
_BLOCKED = [getattr(signal, name) for name in _SIGNALS if name != "SIGINT" and hasattr(signal, name)]


def _address(pid: int | None, number: int) -> str:
    return f"\0waypost-stops-{pid}-{number}"  # It is in no folder, and ends with its socket.


def shielded(number: int) -> socket.socket | None:
    """Until the result is closed, this process's workers ignore the signal. That needs Linux."""
    if sys.platform != "linux":
        return None
    sign = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    with suppress(OSError):
        sign.bind(_address(os.getpid(), number))
    return sign


def set_up() -> None:
    if sys.platform == "linux":
        os.register_at_fork(after_in_child=_prepare)
        process: Any = multiprocessing.current_process()
        process._config["waypost"] = _Stowaway()  # multiprocessing pickles this into each process that it spawns.
        multiprocessing.util.register_after_fork(_Stowaway, _listen_if_manager)
        _shield_the_fork_server()


def _shield_the_fork_server() -> None:
    """Its workers count as dead once it is. It ends by itself with the last of its clients, so it needs no signal."""
    server: Any = importlib.import_module("multiprocessing.forkserver")._forkserver
    start = server.ensure_running

    def ensure_running() -> None:
        importlib.import_module("multiprocessing.resource_tracker").ensure_running()  # It would lift the block.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        try:
            start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    server.ensure_running = ensure_running


class _Stowaway:
    def __reduce__(self) -> tuple[Any, ...]:
        frame, callers = inspect.currentframe(), []
        while frame:
            callers.append(frame.f_globals.get("__name__", ""))
            frame = frame.f_back
        is_worker = any(name.endswith("dataloader") for name in callers)
        return _arrive, (is_worker, os.getpid() if _MANAGERS in callers else None)


def _arrive(is_worker: bool, manager_of: int | None) -> _Stowaway:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _BLOCKED)  # A fork server has passed its block on.
    if manager_of:
        _listen(manager_of)
    elif is_worker:
        importlib.import_module(_TORCH_HANDLERS)
        _prepare()
    return _Stowaway()


def _listen_if_manager(_: object) -> None:
    target = getattr(multiprocessing.current_process(), "_target", None)
    if getattr(target, "__module__", None) == _MANAGERS and signal.getsignal(signal.SIGTERM) is not _carry_on:
        _listen()


def _prepare() -> None:
    """In a new process: should it become a worker, follow torch's set-up of its signals with ours."""
    module: Any = sys.modules.get(_TORCH_HANDLERS)
    torchs = getattr(module, "_set_worker_signal_handlers", None)
    if torchs is not None and getattr(torchs, "__module__", None) != __name__:

        def set_handlers() -> None:
            torchs()
            _listen()

        module._set_worker_signal_handlers = set_handlers


def _carry_on(number: int, frame: object) -> None:
    """Do nothing. Unlike SIG_IGN, this is not inherited by programs that a dataset runs."""


def _listen(trainer: int | None = None) -> None:
    parent = multiprocessing.parent_process()
    read, write = os.pipe()
    os.set_blocking(write, False)
    signal.set_wakeup_fd(write, warn_on_full_buffer=False)
    for number in map(signal.Signals.__getitem__, _SIGNALS):
        if number == signal.SIGTERM or signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
            signal.signal(number, _carry_on)
    # On a thread, since the worker that torch ends with SIGTERM is one that is stuck.
    trainer = trainer or (parent.pid if parent else None)
    threading.Thread(target=_decide, args=(read, trainer), name="waypost-signals", daemon=True).start()


def _decide(signals: int, trainer: int | None) -> None:
    for (number,) in iter(lambda: os.read(signals, 1), b""):
        if signal.getsignal(number) is _carry_on:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
                if probe.connect_ex(_address(trainer, number)):
                    os._exit(0)  # As torch's own worker does on its parent's SIGTERM.


def silence_broken_handovers() -> None:
    """A worker hands over each batch through a socket, and prints a traceback if the taker is killed meanwhile.

    That would stand in the log beside the real cause, and look like it. Forks of this process inherit the silence.
    """
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        is_handover = frames and frames.tb_frame.f_globals.get("__name__") == "multiprocessing.resource_sharer"
        if not (is_handover and isinstance(error, EOFError | ConnectionError)):
            report(kind, error, frames)

    sys.excepthook = hook
