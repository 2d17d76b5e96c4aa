"""Reading safetensors files, alone or split under a Hugging Face index."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import msgspec

from waypost.convert.extents import Extent
from waypost.convert.foreign import ForeignTensor, Strided
from waypost.convert.json_files import parse_json, read_json
from waypost.errors import CorruptError, MismatchError
from waypost.format.layout import ITEM_BYTES, Count, StoredShape, in_header, strides_for
from waypost.format.record import MAX_HEADER_BYTES, stays_inside
from waypost.parallel import each
from waypost.storage.base import Listing, Store

SUFFIX = ".safetensors"
SINGLE_NAME = "model.safetensors"
INDEX_SUFFIX = ".index.json"

SPELLINGS = {
    **{name: in_header(name, ())[0] for name in ITEM_BYTES if in_header(name, ())[1] == ()},
    "complex64": "C64",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
}
_DTYPES = {spelled: name for name, spelled in SPELLINGS.items()}


class _ForeignEntry(msgspec.Struct):
    dtype: str
    shape: StoredShape
    data_offsets: tuple[Count, Count]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class TensorPlace(NamedTuple):
    """Where one tensor lies."""

    file: str
    start: int
    dtype: str
    shape: tuple[int, ...]

    def tensor(self, store: Store) -> ForeignTensor:
        extent = Extent(store, self.file, self.start, math.prod(self.shape) * ITEM_BYTES[self.dtype])
        return Strided(extent, self.dtype, self.shape, strides_for(self.shape, None)).tensor(self.file)


def refuse_pointer(extent: Extent) -> None:
    if extent.read(0, min(extent.size, 40), "its start").startswith(b"version https://git-lfs"):
        raise CorruptError(f"{extent.url} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def read_header(store: Store, key: str) -> dict[str, TensorPlace]:
    """The tensors of one file, in the order of their bytes. Tied names that its metadata gives are included."""
    file = Extent.of_file(store, key)
    length = int.from_bytes(file.read(0, 8, "the header's length"), "little")
    if not 2 <= length <= MAX_HEADER_BYTES:
        refuse_pointer(file)
        raise CorruptError(f"{file.url} is not a safetensors file: it does not start with the length of a header.")
    header = parse_json(file.read(8, length, "the header"), dict[str, Any], f"The header of {file.url}")
    metadata = header.pop("__metadata__", None)
    places = {}
    for name, described in header.items():
        try:
            slot = msgspec.convert(described, _ForeignEntry)
        except msgspec.ValidationError as error:
            raise CorruptError(f"{file.url} is malformed: {name!r}: {error}.") from None
        if slot.dtype not in _DTYPES:
            raise MismatchError(f"{file.url} holds {name!r} as {slot.dtype}, a dtype that Waypost cannot read.")
        start, stop = slot.data_offsets
        if stop - start != math.prod(slot.shape) * ITEM_BYTES[_DTYPES[slot.dtype]]:
            raise CorruptError(f"{file.url} is malformed: the size of {name!r} does not fit its shape.")
        places[name] = TensorPlace(
            key, file.part(8 + length + start, stop - start, name).start, _DTYPES[slot.dtype], slot.shape
        )
    places = dict(sorted(places.items(), key=lambda pair: pair[1].start))
    # `safetensors.torch.save_model` notes each name that it left out, with the one that it kept.
    for name, kept in metadata.items() if isinstance(metadata, dict) else ():
        if name != "format" and isinstance(kept, str) and kept in header:
            places.setdefault(name, places[kept])
    return places


def files_of_index(store: Store, key: str) -> dict[str, list[str]]:
    """For each file that an index names, the tensors that it must hold."""
    files: dict[str, list[str]] = {}
    for name, file in read_json(store, key, _Index).weight_map.items():
        if not stays_inside(file := file.removeprefix("./")):
            raise CorruptError(f"{store.url}/{key} is malformed: {file!r} is not a path inside the folder.")
        files.setdefault(file, []).append(name)
    if not files:
        raise CorruptError(f"{store.url}/{key} lists no tensors.")
    return files


def check_indexed(store: Store, file: str, names: list[str], held: Any) -> None:
    if lacking := [name for name in names if name not in held]:
        raise CorruptError(f"{store.url}/{file} lacks {lacking[0]!r}, which the index puts there. Fetch both again.")


def read_places(store: Store, key: str) -> dict[str, TensorPlace]:
    """The tensors of a file, or of all the files of an index."""
    if not key.endswith(INDEX_SUFFIX):
        return read_header(store, key)
    files = files_of_index(store, key)
    headers = each(lambda file: read_header(store, file), list(files), threads=store.hints.parallel)
    places: dict[str, TensorPlace] = {}
    for (file, names), header in zip(files.items(), headers, strict=True):
        check_indexed(store, file, names, header)
        places = header | places | {name: header[name] for name in names}
    order = {file: number for number, file in enumerate(sorted(files))}
    indexed = {name for names in files.values() for name in names}
    return dict(sorted(places.items(), key=lambda p: (order[p[1].file], p[1].start, p[0] not in indexed)))


def find_weights(store: Store, listing: Listing) -> str | None:
    """The file or index that holds a Hugging Face folder's weights, if it has one."""
    for name in (SINGLE_NAME, SINGLE_NAME + INDEX_SUFFIX):
        if name in listing.files:
            return name
    indexes = [name for name in listing.files if name.endswith(SUFFIX + INDEX_SUFFIX)]
    files = [name for name in listing.files if name.endswith(SUFFIX)]
    if not indexes and (parts := [name for name in files if "-of-" in name]):
        raise CorruptError(
            f"{store.url} has {parts[0]}, but not the {SINGLE_NAME}{INDEX_SUFFIX} that lists all the parts. Fetch it."
        )
    if len(found := indexes or files) > 1:
        raise MismatchError(f"{store.url} has several sets of weights: {', '.join(found[:4])}. Name the file to read.")
    return found[0] if found else None
