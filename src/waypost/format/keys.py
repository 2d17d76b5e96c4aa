"""Keys: the `/`-separated path from the top of the state to one value."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

OWN_ITEM = "__waypost__"
"""The item that holds what Waypost saves on its own account, such as the global RNGs."""

SHARED_KEY = f"{OWN_ITEM}/shared"
"""Says which keys held one and the same container."""

VALUE_SUFFIX = "@value"
"""A shard's header calls a value by its key and this."""

_SPECIAL = re.compile("[%/@\ud800-\udfff]")


def escape(name: str) -> str:
    """`name` as one part of a key."""
    if _SPECIAL.search(name) is None:
        return name
    return _SPECIAL.sub(
        lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode("utf-8", "surrogatepass")), name
    )


def unescape(part: str) -> str:
    try:
        return unquote(part, errors="surrogatepass")
    except UnicodeError:
        return part


def are_plain(names: Collection[Any]) -> bool:
    """Whether each is a string that needs no escaping, found without a trip through Python for each."""
    return set(map(type, names)) <= {str} and _SPECIAL.search("".join(names)) is None


def parts_of(mapping: Mapping[Any, Any]) -> Iterator[str]:
    """The part of a key that stands for each of the mapping's keys. No two are equal."""
    return iter(mapping) if are_plain(mapping) else _escaped(mapping)


def _escaped(mapping: Mapping[Any, Any]) -> Iterator[str]:
    for position, name in enumerate(mapping):
        if type(name) is str:
            yield escape(name)
        elif type(name) is int and abs(name) < 1 << 63 and str(name) not in mapping:
            yield str(name)
        else:
            yield f"%#{position}"


def item_of(key: str) -> str:
    return key.partition("/")[0]


def ancestors(key: str) -> Iterator[str]:
    while key := key.rpartition("/")[0]:
        yield key


def leaves(keys: Sequence[str]) -> list[str]:
    """The keys that have none of the others below them."""
    above = {ancestor for key in keys for ancestor in ancestors(key)}
    return [key for key in keys if key not in above]


def piece_name(key: str, offset: tuple[int, ...], *, whole: bool) -> str:
    """What a shard's header calls a piece."""
    return key if whole else f"{key}@{','.join(map(str, offset))}"
