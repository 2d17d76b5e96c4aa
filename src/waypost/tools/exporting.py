"""Writing a checkpoint out as whole tensors, in another format."""

from __future__ import annotations

import re
from collections.abc import Iterable

import msgspec

from waypost.errors import AlreadyExistsError, CorruptError
from waypost.format.record import RECORD_NAME
from waypost.storage.locations import Location, StorageOptions, open_store, split_location
from waypost.storage.replacing import replace_files
from waypost.tools.progress import Meter, Progress
from waypost.tools.targets import Where, held_one, options_for_dest, resolve

_SUFFIXES = {".safetensors": "safetensors", ".pt": "torch", ".pth": "torch", ".bin": "torch", ".ckpt": "torch"}
_DTYPES = {
    **dict.fromkeys(["bfloat16", "bf16"], "bfloat16"),
    **dict.fromkeys(["float16", "fp16", "f16", "half"], "float16"),
    **dict.fromkeys(["float32", "fp32", "f32", "float"], "float32"),
    **dict.fromkeys(["float64", "fp64", "f64", "double"], "float64"),
}
# What an earlier export may have left. A loader would mix it with the new files, or prefer it.
_WEIGHTS = r"(adapter_|diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
_EARLIER = {
    "safetensors": re.compile(_WEIGHTS),
    "trainer": re.compile(_WEIGHTS + r"|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth|trainer_state\.json"),
    "dcp": re.compile(r"\.metadata|__\d+_\d+\.distcp"),
}


class Exported(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    source: str
    format: str
    files: list[str]
    size_bytes: int
    notes: list[str]


def export(
    source: Where,
    dest: Location,
    *,
    format: str | None = None,
    only: str | Iterable[str] = (),
    dtype: object = None,
    max_shard_bytes: int = 5_000_000_000,
    merge: bool = False,
    overwrite: bool = False,
    storage_options: StorageOptions | None = None,
    dest_storage_options: StorageOptions | None = None,
    progress: Progress | None = None,
) -> Exported:
    """Write a checkpoint, or the newest of a run, as "safetensors", "dcp", "torch" or "trainer", a slice at a time.

    `dest` is a file if it ends in `.safetensors` or is for torch, and otherwise a folder. `format` defaults
    to what its ending says, or safetensors. `only` chooses items, and `dtype` casts floating-point tensors.
    A Hugging Face model's folder is what `save_pretrained` would have written; `merge` folds its adapters into their
    base. A `.ckpt` of a Lightning checkpoint is Lightning's file. "trainer" is the `checkpoint-N` folder from which the
    stock Transformers Trainer trains on.
    An export that fails removes the files that it wrote, and leaves an earlier export as it was.
    """
    above, name = split_location(dest)
    implied = next((kind for suffix, kind in _SUFFIXES.items() if name.lower().endswith(suffix)), None)
    format = format or implied or "safetensors"
    if format not in ("safetensors", "dcp", "torch", "trainer"):
        raise ValueError(f"There is no format {format!r}. Give safetensors, dcp, torch or trainer.")
    if format == "trainer" and (only or dtype is not None or merge):
        raise ValueError("A trainer's folder holds the whole state as it was. Leave out --only, --dtype and --merge.")
    if implied not in (None, format):
        raise ValueError(f"{name} is the name of a {implied} file, but the format is {format}. Change one of them.")
    cast = None if dtype is None else _DTYPES.get(str(dtype).lower().removeprefix("torch."))
    if dtype is not None and cast is None:
        raise ValueError(f"Tensors cannot be cast to {dtype}. Give bfloat16, float16, float32 or float64.")
    if type(max_shard_bytes) is not int or max_shard_bytes < 1:
        raise ValueError(f"The largest size of a file must be a positive number of bytes, not {max_shard_bytes!r}.")
    is_file = implied is not None or format == "torch"
    options = options_for_dest(source, dest, storage_options, dest_storage_options)
    store = open_store(above if is_file else dest, options)
    target = resolve(source, storage_options)
    target.one()
    if name and not is_file and name in open_store(above, options).list("").files:
        raise AlreadyExistsError(f"{store.url} is a file, and this export is a folder. Give another name.")
    listing = store.list("")
    if is_file and (not name or name in listing.folders):
        raise ValueError(f"{above}/{name} is a folder, and this export is one file. Add a name such as state.pt.")
    if RECORD_NAME in listing.files and any(file.endswith(".safetensors") for file in listing.files):
        raise ValueError(f"{store.url} is a checkpoint, which never changes. Export to another folder.")
    earlier = [file for file in listing.files if (file == name if is_file else _EARLIER[format].fullmatch(file))]
    if earlier and not overwrite:
        raise AlreadyExistsError(f"{store.url}/{earlier[0]} exists. Export elsewhere, or replace it with --overwrite.")

    from waypost.tools.framework_outputs import files_for, framework_outputs
    from waypost.tools.outputs import ExportPlan
    from waypost.tools.trainer_folder import trainer_outputs

    with held_one(target) as stored:
        try:
            chosen, file_name = [only] if isinstance(only, str) else list(only), name if is_file else None
            if format == "trainer":
                outputs, notes = trainer_outputs(stored, max_shard_bytes, split_location(store.url)[0])
            elif planned := framework_outputs(stored, chosen, cast, format, file_name, max_shard_bytes, merge=merge):
                outputs, notes = planned
            else:
                plan = ExportPlan(stored, chosen, cast, format)
                outputs, notes = plan.outputs(file_name, max_shard_bytes), plan.notes
                if format == "safetensors" and not is_file:
                    names = {output.name for output in outputs}
                    outputs[:0] = files_for(stored, chosen[0] if len(chosen) == 1 else "model", notes, but=names)
            if not overwrite and (kept := [output.name for output in outputs if output.name in listing.files]):
                notes.append(f"{kept[0]} was there already, and was left as it is.")
                outputs = [output for output in outputs if output.name not in kept]
            meter = Meter(progress, sum(output.size for output in outputs))
            earlier += [
                output.name for output in outputs if output.name in listing.files and output.name not in earlier
            ]
            replace_files(
                store,
                [output._replace(chunks=meter.counting(output.chunks)) for output in outputs],
                sorted(earlier, key=lambda name: name.endswith((".safetensors", ".distcp", ".pt", ".pth"))),
            )
        except CorruptError as error:
            raise stored.explain(error) from None
    return Exported(
        url=f"{store.url}/{name}" if is_file else store.url,
        source=stored.url,
        format=format,
        files=[output.name for output in outputs],
        size_bytes=sum(output.size for output in outputs),
        notes=notes,
    )
