"""Element types, by torch's names, and how a shard's header spells them."""

from __future__ import annotations

_SAFETENSORS = {
    "bool": ("BOOL", 1),
    "uint8": ("U8", 1),
    "int8": ("I8", 1),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "uint16": ("U16", 2),
    "int16": ("I16", 2),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "uint32": ("U32", 4),
    "int32": ("I32", 4),
    "float32": ("F32", 4),
    "uint64": ("U64", 8),
    "int64": ("I64", 8),
    "float64": ("F64", 8),
}
_ONE_BYTE = [
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"),
    *("bits8", "bits1x8", "bits2x4", "bits4x2"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)),
]

ITEM_BYTES = {
    **{name: size for name, (_, size) in _SAFETENSORS.items()},
    **dict.fromkeys(_ONE_BYTE, 1),
    "bits16": 2,
    "complex32": 4,
    "complex64": 8,
    "complex128": 16,
}


def in_header(dtype: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape in a shard's header. Types that safetensors may not know become bytes."""
    if known := _SAFETENSORS.get(dtype):
        return known[0], shape
    return "U8", (*shape, ITEM_BYTES[dtype])
