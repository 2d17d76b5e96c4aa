"""Bytes at a location, behind one small protocol, and the strategies that spread shards over prefixes."""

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
