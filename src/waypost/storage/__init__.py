"""Bytes at a location, behind one small protocol, and the strategies that spread shards over prefixes."""

import sys

if sys.platform == "win32":  # Every use of Waypost begins here. Importing the package alone stays harmless.
    raise ImportError(
        "Waypost runs on Linux, and saves and loads on macOS. It does not run on Windows: use it inside WSL, which "
        "`wsl --install` sets up."
    )

from waypost.storage import forks as forks  # Watches from now on, as a fork may come before any request.
from waypost.storage.base import Blob, Listing, ReadHints, Store
from waypost.storage.files import open
from waypost.storage.locations import register_store
from waypost.storage.prefixes import (
    BinaryPrefixStrategy,
    DefaultPrefixStrategy,
    HexPrefixStrategy,
    NumericPrefixStrategy,
    RoundRobinPrefixStrategy,
    S3PrefixStrategyBase,
)

__all__ = [
    "BinaryPrefixStrategy",
    "Blob",
    "DefaultPrefixStrategy",
    "HexPrefixStrategy",
    "Listing",
    "NumericPrefixStrategy",
    "ReadHints",
    "RoundRobinPrefixStrategy",
    "S3PrefixStrategyBase",
    "Store",
    "open",
    "register_store",
]
