"""`integrity.json`: the SHA-256 of each file in a folder, as Megatron-LM writes it."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing
from typing import Any

import msgspec

from waypost.convert.json_files import read_json
from waypost.errors import AlreadyExistsError, CorruptError, NotFoundError
from waypost.parallel import each
from waypost.run.damage import Fault
from waypost.run.holding import holding
from waypost.run.names import SEAL_NAME
from waypost.run.steps import AT_STEP
from waypost.run.stored import lone_checkpoint
from waypost.storage.base import Store
from waypost.storage.locations import Location, StorageOptions, open_store
from waypost.tools.progress import Meter, Progress
from waypost.tools.targets import resolve


class _Manifest(msgspec.Struct):
    algorithm: str
    files: dict[str, str]


class Seal(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    """Of the `integrity.json`."""
    files: dict[str, str]
    size_bytes: int


def seal(
    folder: Location,
    *,
    overwrite: bool = False,
    storage_options: StorageOptions | None = None,
    progress: Progress | None = None,
) -> Seal:
    """Write an `integrity.json` over every file in `folder` and its subfolders, for `verify` to check."""
    store = open_store(folder, storage_options)
    keys = list(_walk(store, "", ()))
    if not keys and re.search(f"{AT_STEP}$", store.url):
        store = open_store(resolve(folder, storage_options).url, storage_options)
        keys = list(_walk(store, "", ()))
    exists = AlreadyExistsError(f"{store.url} is sealed already. Verify it, or seal it anew with --overwrite.")
    if SEAL_NAME in keys and not overwrite:
        raise exists
    if not (keys := sorted(set(keys) - {SEAL_NAME})):
        raise NotFoundError(f"There are no files at {store.url}. Check the location.")
    with held_folder(store, storage_options):
        meter = Meter(progress, sum(each(lambda key: _size(store, key), keys, threads=store.hints.parallel)))
        hashes = each(lambda key: _sha256(store, key, meter), keys, threads=store.hints.parallel)
    files = dict(zip(keys, hashes, strict=True))
    data = json.dumps({"algorithm": "sha256", "files": files}, indent=2).encode() + b"\n"
    if overwrite:
        store.write(SEAL_NAME, [memoryview(data)], len(data))
    elif not store.create(SEAL_NAME, data):
        raise exists
    return Seal(url=f"{store.url}/{SEAL_NAME}", files=files, size_bytes=meter.done)


def held_folder(store: Store, options: StorageOptions | None) -> AbstractContextManager[None]:
    """If the folder is a checkpoint of a run, retention spares it meanwhile."""
    return holding(lone_checkpoint(store, options), at_once=True)


def _walk(store: Store, folder: str, above: tuple[str, ...]) -> Iterator[str]:
    # A link back to a folder above would lead round for ever.
    place = f"{store.url}/{folder}"
    place = place if "://" in store.url else os.path.realpath(place)
    if place in above:
        return
    listing, prefix = store.list(folder), f"{folder}/" if folder else ""
    yield from (prefix + name for name in listing.files)
    for name in listing.folders:
        yield from _walk(store, prefix + name, (*above, place))


def _size(store: Store, key: str) -> int:
    with closing(store.open(key)) as blob:
        return blob.size


def _sha256(store: Store, key: str, meter: Meter) -> str:
    digest, at = hashlib.sha256(), 0
    with closing(store.open(key)) as blob:
        buffer = memoryview(bytearray(min(blob.size, store.hints.request_bytes)))
        while at < blob.size and (count := blob.read_into(at, [buffer])):
            digest.update(buffer[:count])
            meter.add(count)
            at += count
    return digest.hexdigest()


def _one_value_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of two hashes for one file, checking only the last would prove nothing."""
    found = dict(pairs)
    if twice := [name for name, value in pairs if found[name] != value]:
        raise ValueError(f"it gives two values for {twice[0]!r}")
    return found


def _read_manifest(store: Store) -> dict[str, str]:
    manifest, url = (
        read_json(store, SEAL_NAME, _Manifest, object_pairs_hook=_one_value_each),
        f"{store.url}/{SEAL_NAME}",
    )
    if manifest.algorithm.lower().replace("-", "") != "sha256":
        raise CorruptError.of_file(url, f"uses the algorithm {manifest.algorithm!r}. Only sha256 can be checked")
    if not manifest.files:
        raise CorruptError.of_file(url, "lists no files, so it proves nothing. Seal the folder anew")
    files = {}
    for name, digest in manifest.files.items():
        key = name.removeprefix("./")
        if "\0" in key or not {"", ".", ".."}.isdisjoint(key.split("/")):
            raise CorruptError.of_file(url, f"is malformed: {name!r} is not a path inside the folder")
        if not re.fullmatch("[0-9a-fA-F]{64}", digest):
            raise CorruptError.of_file(url, f"is malformed: the hash of {name!r} is not 64 hex digits")
        files[key] = digest.lower()
    return files


def check(store: Store, meter: Meter, *, quick: bool) -> list[Fault]:
    """Every listed file that is missing or has changed. Others are ignored. `quick` finds only the missing."""
    try:
        files = _read_manifest(store)
    except CorruptError as error:
        url = f"{store.url}/{SEAL_NAME}"
        return [Fault.of(error, url)]

    def size(key: str) -> int | None:
        try:
            return _size(store, key)
        except NotFoundError:
            return None

    def fault(key: str) -> Fault | None:
        if sizes[key] is None:
            return Fault(f"{store.url}/{key}", "is missing")
        if not quick and (found := _sha256(store, key, meter)) != files[key]:
            return Fault(f"{store.url}/{key}", f"has the SHA-256 {found}, not {files[key]}")
        return None

    sizes = dict(zip(files, each(size, list(files), threads=store.hints.parallel), strict=True))
    meter.total += 0 if quick else sum(filter(None, sizes.values()))
    return list(filter(None, each(fault, list(files), threads=store.hints.parallel)))
