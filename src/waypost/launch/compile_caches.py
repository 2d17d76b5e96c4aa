"""In a trainer: packing what it has compiled into a bundle in the tier, and unpacking the bundles of other nodes.

A bundle is executable. It goes only to the job's own nodes, and a bundle that is missing or damaged only costs time.
"""

from __future__ import annotations

import importlib
import logging
import os
import re
import shutil
from pathlib import Path

import msgspec
import torch
import xxhash

from waypost import event_stream, events
from waypost.format.record import stays_inside
from waypost.launch.compiler import graphs_compiled, has_compiled
from waypost.recovery.status import replace_file

log = logging.getLogger("waypost")

OWN, RECEIVED = "own", "received-"
"""In a rank's folder: its bundle, and how the names of other nodes' begin."""
_SHARE_OF_ROOM = 1 / 32
_DIGEST_BYTES = 16


class _Bundle(msgspec.Struct):
    artifacts: bytes
    """torch's own bundle, which has its graphs, its tuning and Triton's kernels."""
    kernels: dict[str, bytes]
    """The compiled C++, which that lacks, by its path in Inductor's folder."""
    processor: str


def has_room(folder: Path, size_bytes: int) -> bool:
    """Snapshots and the job need the tier more."""
    return size_bytes <= shutil.disk_usage(folder).free * _SHARE_OF_ROOM


class CompileCaches:
    def __init__(self, folder: Path) -> None:
        self._folder, self._trainer, self._steps, self._packed = folder, os.getpid(), 0, 0
        # Not before the first compilation, since the script may yet name Inductor's folder.
        importlib.import_module("torch._dynamo").on_compile_start(self._unpack)
        event_stream.subscribe(self._listen)

    def _listen(self, event: events.Event) -> None:
        """After the steps 1, 2, 4, 8 and so on, since most compiling comes early."""
        if isinstance(event, events.StepDone | events.SaveRequested) and os.getpid() == self._trainer:
            self._steps += 1
            if self._steps.bit_count() == 1 and has_compiled() and graphs_compiled() != self._packed:
                self._packed = graphs_compiled()
                try:
                    self._pack()
                except Exception as error:
                    log.debug("The compile caches were not kept: %s", error)

    def _pack(self) -> None:
        saved, root = torch.compiler.save_cache_artifacts(), _inductors_folder()
        mapped = set(re.findall(r" (/.*\.so)$", os.fsdecode(Path("/proc/self/maps").read_bytes()), re.MULTILINE))
        own = [path for path in map(Path, mapped) if path.is_relative_to(root)]
        kernels = {str(path.relative_to(root)): path.read_bytes() for path in own}
        data = msgspec.msgpack.encode(_Bundle(saved[0] if saved else b"", kernels, _processor()))
        if has_room(self._folder, len(data)):
            replace_file(self._folder / OWN, xxhash.xxh3_128_digest(data) + data)

    def _unpack(self, *_: object) -> None:
        for path in sorted(self._folder.glob(f"{RECEIVED}*")):
            try:
                data = path.read_bytes()
                path.unlink()
                if xxhash.xxh3_128_digest(body := data[_DIGEST_BYTES:]) == data[:_DIGEST_BYTES]:
                    _install(msgspec.msgpack.decode(body, type=_Bundle))
            except Exception as error:
                log.debug("The compile caches in %s were not used: %s", path, error)


def _install(bundle: _Bundle) -> None:
    # C++ is compiled for the very processor, and its name in the cache does not say which.
    for name, kernel in bundle.kernels.items() if bundle.processor == _processor() else ():
        if stays_inside(name) and not (path := _inductors_folder() / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, kernel)
    if bundle.artifacts:
        torch.compiler.load_cache_artifacts(bundle.artifacts)


def _inductors_folder() -> Path:
    return Path(importlib.import_module("torch._inductor.runtime.cache_dir_utils").cache_dir()).resolve()


def _processor() -> str:
    found = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{os.uname().machine} {found[1] if found else ''}"
