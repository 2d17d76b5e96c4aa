"""Finding the weights that hold a NaN or an infinity, from their bytes."""

from __future__ import annotations

from collections.abc import Collection

from waypost.format.keys import OWN_ITEM, ancestors, item_of

# For each floating-point dtype of a shard's header: its size, and the lowest positive bits that are not finite.
FLOATS = {
    "F64": (8, 0x7FF0 << 48),
    "F32": (4, 0x7F80 << 16),
    "BF16": (2, 0x7F80),
    "F16": (2, 0x7C00),
    "F8_E5M2": (1, 0x7C),
    "F8_E4M3": (1, 0x7F),
}


def weight_keys(keys: Collection[str]) -> set[str]:
    """Those of a checkpoint's keys that count as weights: all but the optimizers' state and Waypost's own."""
    optimizers = {key.removesuffix("/param_groups") for key in keys if key.endswith("/param_groups")}
    return {
        key
        for key in keys
        if (item_of(key) != OWN_ITEM and optimizers.isdisjoint(ancestors(key)))
        or key.startswith(f"{OWN_ITEM}/parameters/")
    }


def is_finite(dtype: str, data: memoryview) -> bool:
    """Read as signed integers, the positive numbers are the highest; as unsigned ones, the negative."""
    import numpy as np

    size, lowest = FLOATS[dtype]
    signed, unsigned = (int(np.frombuffer(data, f"<{kind}{size}").max(initial=0)) for kind in "iu")
    return signed < lowest and unsigned < lowest + (1 << 8 * size - 1)
