"""From a location, as users give it, to its store."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from waypost.storage.base import Store
from waypost.storage.local import LocalStore

Location: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any]

# One slash is enough: `Path("s3://bucket")` has lost the other.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")


def open_store(location: Location, storage_options: StorageOptions | None = None) -> Store:
    """The store whose root is `location`. Nothing is read or created yet."""
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(text, str):
        raise TypeError(f"A location is a str or a Path, not {type(location).__name__}.")
    if not text.strip() or "\0" in text:
        raise ValueError(f"{text!r} is not a location. Give the folder that holds the run's checkpoints.")
    if scheme := _SCHEME.match(text):
        raise ValueError(f"{scheme[1]}:// locations are not supported. Give a folder.")
    # Made absolute now, so that a later chdir cannot move the run.
    return LocalStore(os.path.abspath(os.path.expanduser(text)))


def parent_store(store_url: str, storage_options: StorageOptions | None = None) -> Store:
    """The store one folder above the store whose `url` is `store_url`."""
    return open_store(os.path.dirname(store_url), storage_options)
