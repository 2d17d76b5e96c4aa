"""Exports in a framework's own form: a Hugging Face model's folder, and Lightning's file."""

from __future__ import annotations

import io
import json
import tempfile
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

import torch

from waypost.convert import hugging_face, lightning_files
from waypost.errors import CorruptError, MismatchError
from waypost.format import sealed
from waypost.format.keys import OWN_ITEM
from waypost.format.record import stays_inside
from waypost.loading.checkpoint import Checkpoint, stored_of
from waypost.run.models import FILES, PRETRAINED, files_beside
from waypost.run.stored import RecordReader, Stored
from waypost.state import memory
from waypost.state.hub_forms import WEIGHTS_NAME, Pretrained
from waypost.storage.replacing import NewFile
from waypost.tools.outputs import ExportPlan, small_file

_START = f"{OWN_ITEM}/{PRETRAINED}/"


def framework_outputs(
    stored: Stored,
    only: list[str],
    dtype: str | None,
    format: str,
    file_name: str | None,
    max_bytes: int,
    *,
    merge: bool,
) -> tuple[list[NewFile], list[str]] | None:
    """The files and the notes; None if neither form is called for."""
    checkpoint = Checkpoint(stored)
    models = [key.removeprefix(_START) for key in stored.record().entries if key.startswith(_START)]
    models = [key for key in models if only in ([], [key])] if format == "safetensors" and not file_name else []
    if len(models) == 1:
        return _Folder(stored, models[0], dtype, max_bytes).outputs(merge=merge)
    if merge:
        raise MismatchError("--merge takes one PEFT model, and a folder to export it to. Choose the model with --only.")
    if file_name and file_name.endswith(".ckpt") and not only and lightning_files.is_lightning(checkpoint):
        dumped = lightning_files.from_items(checkpoint, optimizers=True)
        for name, tensor in dumped["state_dict"].items() if dtype else ():
            if torch.is_tensor(tensor) and tensor.is_floating_point():
                dumped["state_dict"][name] = tensor.to(memory.DTYPES[dtype or ""])
        torch.save(dumped, file := io.BytesIO())
        return [NewFile(file_name, file.tell(), [file.getbuffer()])], []
    return None


def files_for(stored: Stored, model: str, notes: list[str], *, but: Container[str] = ()) -> list[NewFile]:
    """Those of the tokenizer or the processor, and whatever else belongs beside the model at the key `model`."""
    keys, unclear = files_beside(RecordReader(stored), model)
    if unclear:
        names = ", ".join(key.removeprefix(f"{OWN_ITEM}/{FILES}/") for key in unclear)
        notes.append(f"Nothing says which of {names} belongs to {model}, so their files are left out.")
    files = {name: data for key in keys for name, data in Checkpoint(stored).read(key, rank=0).items()}
    _check_inside(stored.url, files)
    return [small_file(name, data.tobytes()) for name, data in files.items() if name not in but]


def _check_inside(url: str, names: Iterable[str]) -> None:
    if bad := [name for name in names if not stays_inside(name)]:
        raise CorruptError(f"{url} is malformed: the file {bad[0][:200]!r} points outside.")


def _has_vocabulary(described: Pretrained) -> bool:
    return '"vocab_size"' in described.files.get(hugging_face.CONFIG_NAME, "")


class _Folder:
    def __init__(self, stored: Stored, key: str, dtype: str | None, max_bytes: int) -> None:
        self._checkpoint, self._key, self._dtype, self._max_bytes = Checkpoint(stored), key, dtype, max_bytes
        self._entries, self._plan = stored.record().entries, ExportPlan(stored, [key], dtype, "safetensors")
        text = self._checkpoint.read(_START + key, rank=0)
        self._described: Pretrained = sealed.parse(str(text).encode(), Pretrained, stored.url)
        self._notes: list[str] = []

    def outputs(self, *, merge: bool) -> tuple[list[NewFile], list[str]]:
        described = self._described
        small = files_for(stored_of(self._checkpoint), self._key, self._notes, but=described.files)
        _check_inside(self._checkpoint.url, [*described.files, *described.weights])
        if _has_vocabulary(described) and not any("token" in each.name for each in small):
            self._notes.append(
                "The checkpoint has no tokenizer, and AutoTokenizer would make an empty one from this folder. "
                "Save yours into the folder, or put it in the state."
            )
        own = [small_file(name, self._with_dtype(name, text)) for name, text in described.files.items()]
        for name, sources in described.weights.items():
            if lacking := [each for each, _ in sources.values() if f"{self._key}/{each}" not in self._entries]:
                self._notes.append(f"{len(lacking)} frozen tensors were not saved, and are left out: {lacking[0]}, ...")
            tensors = {
                each: self._plan.stand_in(f"{self._key}/{source}", dtype)
                for each, (source, dtype) in sources.items()
                if source not in lacking
            }
            if name == WEIGHTS_NAME:
                own += self._plan.weights_files(tensors | self._converted(), None, self._max_bytes)
            else:
                own += self._plan.weights_files(tensors, name, None)
        return small + (self._merged(own) if merge else own), self._notes

    def _with_dtype(self, name: str, text: str) -> bytes:
        if self._dtype and name == hugging_face.CONFIG_NAME and '"_diffusers_version"' not in text:
            return hugging_face.as_json(json.loads(text) | {"dtype": self._dtype})
        return text.encode()

    def _converted(self) -> dict[str, torch.Tensor]:
        """Such as experts, which the model holds as one tensor and its files one by one. They are read whole."""
        if not self._described.converted:
            return {}
        kind, config = _model_class(self._described.files[hugging_face.CONFIG_NAME])
        from transformers.core_model_loading import revert_weight_conversion

        with torch.device("meta"):
            model = kind(config)
        whole = {name: self._checkpoint.read(f"{self._key}/{name}", rank=0) for name in self._described.converted}
        dtype = memory.DTYPE_NAMES[config.dtype]
        return {name: self._plan.stand_in(each, dtype) for name, each in revert_weight_conversion(model, whole).items()}

    def _merged(self, adapters: list[NewFile]) -> list[NewFile]:
        if "adapter_config.json" not in self._described.files:
            raise MismatchError(f"{self._key} has no adapter called default to merge. Export it without --merge.")
        if self._described.base_config is None:
            raise MismatchError("An imported adapter does not say how its base is built. Merge it with peft itself.")
        kind, config = _model_class(self._described.base_config)
        from peft import PeftModel

        if not (base := json.loads(self._described.files["adapter_config.json"])["base_model_name_or_path"]):
            raise MismatchError("The base model was not loaded with from_pretrained, so nothing says where it is.")
        with tempfile.TemporaryDirectory(prefix="waypost-") as folder:
            for file in adapters:
                Path(folder, file.name).parent.mkdir(exist_ok=True)
                with open(Path(folder, file.name), "wb") as target:
                    target.writelines(file.chunks)
            try:
                model = kind.from_pretrained(base, dtype=config.dtype)
            except OSError as error:
                raise MismatchError(f"The base model {base} cannot be loaded here: {error}") from None
            if (size := config.get_text_config().vocab_size) != model.config.get_text_config().vocab_size:
                model.resize_token_embeddings(size, mean_resizing=False)
            model = PeftModel.from_pretrained(model, folder).merge_and_unload()
            model = model.to(memory.DTYPES[self._dtype]) if self._dtype else model
            model.save_pretrained(merged := Path(folder, "merged"), max_shard_size=self._max_bytes)
            del model
            paths = sorted(merged.iterdir(), key=lambda path: ".safetensors" in path.name)
            return [small_file(path.name, path.read_bytes()) for path in paths]


def _model_class(config_text: str) -> tuple[Any, Any]:
    """One of transformers' own, and its config. Code that a config points to is never loaded."""
    fields = json.loads(config_text)
    (name,) = fields["architectures"]
    try:
        import transformers

        kind = getattr(transformers, name)
    except (ImportError, AttributeError):
        raise MismatchError(
            f"This export needs a transformers that has {name}. Install the one it was trained with."
        ) from None
    return kind, kind.config_class.from_dict(fields)
