"""The `checkpoint-N` folder from which the stock Transformers `Trainer` trains on."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from waypost.errors import CorruptError, MismatchError
from waypost.format.record import stays_inside
from waypost.format.values import ENTRY
from waypost.loading.checkpoint import Checkpoint
from waypost.loading.contents import PlainDecoder
from waypost.loading.tensors import CheckpointReader
from waypost.run.stored import Stored
from waypost.state.hub_forms import WEIGHTS_NAME
from waypost.state.streams import GLOBAL_PREFIX
from waypost.storage.replacing import NewFile
from waypost.tools.framework_outputs import files_for, framework_outputs
from waypost.tools.outputs import ExportPlan, small_file

_TORCH_FILES = {"optim": "optimizer.pt", "sched": "scheduler.pt", "scaler": "scaler.pt"}


def trainer_outputs(stored: Stored, max_bytes: int, above: str) -> tuple[list[NewFile], list[str]]:
    """The files, with the Trainer's state last, and the notes. `above` is the folder that holds the new one."""
    checkpoint, entries = Checkpoint(stored), stored.record().entries
    if "trainer_state" not in entries:
        raise MismatchError(
            f"{stored.url} was not saved by a Transformers Trainer, so it has no trainer's folder. "
            "Export it without --format trainer."
        )
    planned = framework_outputs(stored, ["model"], None, "safetensors", None, max_bytes, merge=False)
    files, notes = planned or (ExportPlan(stored, ["model"], None, "safetensors").outputs(WEIGHTS_NAME, max_bytes), [])
    files += [] if planned else files_for(stored, "model", notes, but={file.name for file in files})
    for item in _TORCH_FILES.keys() & entries.keys():
        files += ExportPlan(stored, [item], None, "torch").outputs(_TORCH_FILES[item], max_bytes)
    if "optim" in entries:
        files += _generators(stored)
    else:
        notes.append("The checkpoint has only weights, so the Trainer will start its optimizer anew.")
    taken = {file.name for file in files}
    for name, data in checkpoint.read("folder", rank=0).items() if "folder" in entries else ():
        if not stays_inside(name):
            raise CorruptError(f"{stored.url} is malformed: the file {name[:200]!r} points outside its folder.")
        if name not in taken:
            files.append(small_file(name, data.tobytes()))
    state, best = checkpoint.read("trainer_state", rank=0), checkpoint.read("best_step", rank=0)
    if best is not None:
        state["best_model_checkpoint"] = f"{above}/checkpoint-{best}"
        if best != checkpoint.step:
            notes.append(f"The Trainer looks for its best model, of step {best}, in {state['best_model_checkpoint']}.")
    text = json.dumps(state, indent=2, sort_keys=True) + "\n"
    return [*files, small_file("trainer_state.json", text.encode())], notes


def _generators(stored: Stored) -> Iterator[NewFile]:
    reader, ranks = CheckpointReader(stored), stored.record().world_size
    names = reader.children.get(GLOBAL_PREFIX[:-1], ())
    for rank in range(ranks):
        streams = {name: PlainDecoder(reader, rank).decode(ENTRY, GLOBAL_PREFIX + name) for name in names}
        numpy = streams["numpy"]
        key, position = np.array(numpy["state"]["key"], np.uint32), numpy["state"]["pos"]
        states: dict[str, Any] = {
            "python": streams["python"],
            "numpy": (numpy["bit_generator"], key, position, numpy["has_gauss"], numpy["gauss"]),
            "cpu": _as_tensor(streams["torch"]),
        }
        for kind in [name.removesuffix("+0") for name in names if name.endswith("+0")]:
            # With several ranks the Trainer sets the generators of all devices, of which each rank uses its own.
            own, count = _as_tensor(streams[f"{kind}+0"]), sum(name.startswith(f"{kind}+") for name in names)
            states[kind] = own if ranks == 1 else [own] * count
        torch.save(states, file := io.BytesIO())
        yield small_file("rng_state.pth" if ranks == 1 else f"rng_state_{rank}.pth", file.getvalue())


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
