"""From a location, as users give it, to its store."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote

from waypost.storage.base import Store
from waypost.storage.local import LocalStore

Location: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any]

_SCHEME = "[A-Za-z][A-Za-z0-9+.-]+"
# One slash is enough: `Path("s3://bucket")` has lost the other, and must not become a folder named "s3:".
_URL = re.compile(f"({_SCHEME}):(//?)(.*)", re.DOTALL)


def _open_bucket(url: str, /, **options: Any) -> Store:
    from waypost.storage.remote.buckets import open_bucket

    return open_bucket(url, options)


def _open_msc(url: str, /, **options: Any) -> Store:
    from waypost.storage.remote.msc import open_msc

    return open_msc(url, options)


_factories: dict[str, Callable[..., Store]] = {
    "s3": _open_bucket,
    "gs": _open_bucket,
    "az": _open_bucket,
    "msc": _open_msc,
}
_wrappers: list[Callable[[Store], Store]] = []


def register_store(scheme: str, factory: Callable[..., Store]) -> None:
    """Open `scheme://` locations with `factory(url, **storage_options)` from now on.

    Call on every rank. The factory is called at each use of a location, and replaces any that the scheme had.
    """
    if not isinstance(scheme, str) or not re.fullmatch(_SCHEME, scheme) or scheme.lower() == "file":
        raise ValueError(f'{scheme!r} cannot be registered. Give a scheme other than "file", as in "hdfs".')
    if not callable(factory):
        raise TypeError(f"A factory is a function from a URL to a Store, not {type(factory).__name__}.")
    _factories[scheme.lower()] = factory


def wrap_stores(wrap: Callable[[Store], Store]) -> None:
    """For a plugin: from now on, open every location as what `wrap` makes of its store."""
    _wrappers.append(wrap)


def _resolve(location: Location) -> str:
    """An absolute path, or a URL with a known scheme and no slash after its path.

    Errors do not repeat a URL, which may hold a secret.
    """
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(text, str):
        raise TypeError(f"A location is a str or a Path, not {type(location).__name__}.")
    if not text.strip() or "\0" in text:
        raise ValueError(f"{text!r} is not a location. Give the folder that holds the run's checkpoints.")
    if not (url := _URL.fullmatch(text)):
        # Made absolute now, so that a later chdir cannot move the run.
        return os.path.abspath(os.path.expanduser(text))
    scheme, slashes, rest = url[1].lower(), url[2], url[3]
    if scheme == "file":
        host, _, path = rest.partition("/") if slashes == "//" else ("", "", rest)
        if host not in ("", "localhost") or not rest:
            raise ValueError("A file:// location needs an absolute path, as in file:///data/run.")
        return os.path.normpath("/" + unquote(path, errors="surrogateescape").lstrip("/"))
    if scheme not in _factories:
        known = ", ".join(f"{name}://" for name in sorted([*_factories, "file"]))
        raise ValueError(
            f"{scheme}:// locations are not supported. Give a folder or one of {known}, "
            "or add the scheme with waypost.storage.register_store()."
        )
    if slashes == "/":
        raise ValueError(f"This location starts with {scheme}:/, not {scheme}://. Give a URL as a str, not a Path.")
    return f"{scheme}://{rest.rstrip('/')}"


def open_store(location: Location, storage_options: StorageOptions | None = None) -> Store:
    """The store whose root is `location`. Nothing is read or created yet. Folders ignore the options."""
    resolved = _resolve(location)
    options = {} if storage_options is None else storage_options
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise TypeError("storage_options must be a dict whose keys are strings.")
    url = _URL.fullmatch(resolved)
    store = _factories[url[1]](resolved, **options) if url else LocalStore(resolved)
    for wrap in _wrappers:
        store = wrap(store)
    return store


def is_open_to_parent(url: str) -> bool:
    """Whether the program that started this one would reach the same store, though it has not run the script."""
    if not (parsed := _URL.fullmatch(url)):
        return not _wrappers
    prefixes = (b"AWS_", b"GOOGLE_", b"AZURE_", b"MSC_")
    with suppress(OSError):
        first = {each for each in Path("/proc/self/environ").read_bytes().split(b"\0") if each.startswith(prefixes)}
        now = {b"%s=%s" % pair for pair in os.environb.items() if pair[0].startswith(prefixes)}
        return first == now and _factories.get(parsed[1]) in (_open_bucket, _open_msc) and not _wrappers
    return False


def split_location(location: Location) -> tuple[str, str]:
    """The folder that holds `location`, and its name there. A root is its own folder, and has no name."""
    resolved = _resolve(location)
    if not (url := _URL.fullmatch(resolved)):
        return os.path.split(resolved)
    if "/" not in url[3]:
        return resolved, ""
    folder, _, name = url[3].rpartition("/")
    return f"{url[1]}://{folder}", name


def parent_store(store_url: str, storage_options: StorageOptions | None = None) -> Store:
    """The store one folder above the store whose `url` is `store_url`. A root is its own parent."""
    return open_store(split_location(store_url)[0], storage_options)
