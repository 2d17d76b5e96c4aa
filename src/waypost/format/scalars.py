"""Values without children that JSON cannot hold as they are."""

from __future__ import annotations

import base64
import datetime
import decimal
import fractions
import pathlib
import struct
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any, NamedTuple


class Scalar(NamedTuple):
    name: str
    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]


def _to_base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _pack_time(value: datetime.datetime | datetime.time) -> list[Any]:
    zone = value.tzinfo.key if isinstance(value.tzinfo, zoneinfo.ZoneInfo) else None
    return [value.isoformat(), zone, value.fold]


def _unpack_time(kind: Any) -> Callable[[Any], Any]:
    def unpack(packed: Any) -> Any:
        text, zone, fold = packed
        value = kind.fromisoformat(text).replace(fold=fold)
        return value.replace(tzinfo=zoneinfo.ZoneInfo(zone)) if zone else value

    return unpack


def _hexes(*numbers: int) -> list[str]:
    return [hex(number) for number in numbers]


def _from_hexes(kind: Any) -> Callable[[Any], Any]:
    return lambda packed: kind(*(int(text, 16) for text in packed))


BY_TYPE: dict[type, Scalar] = {
    int: Scalar("int", hex, lambda text: int(text, 16)),
    float: Scalar(
        "float",
        lambda x: struct.pack(">d", x).hex(),
        lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
    ),
    complex: Scalar(
        "complex",
        lambda z: struct.pack(">dd", z.real, z.imag).hex(),
        lambda text: complex(*struct.unpack(">dd", bytes.fromhex(text))),
    ),
    str: Scalar(
        "str",
        lambda text: _to_base64(text.encode("utf-8", "surrogatepass")),
        lambda text: _from_base64(text).decode("utf-8", "surrogatepass"),
    ),
    bytes: Scalar("bytes", _to_base64, _from_base64),
    bytearray: Scalar("bytearray", _to_base64, lambda text: bytearray(_from_base64(text))),
    range: Scalar("range", lambda r: _hexes(r.start, r.stop, r.step), _from_hexes(range)),
    fractions.Fraction: Scalar(
        "fraction", lambda f: _hexes(f.numerator, f.denominator), _from_hexes(fractions.Fraction)
    ),
    decimal.Decimal: Scalar("decimal", str, decimal.Decimal),
    uuid.UUID: Scalar("uuid", str, uuid.UUID),
    type(pathlib.Path()): Scalar("path", str, pathlib.Path),
    pathlib.PurePosixPath: Scalar("posix_path", str, pathlib.PurePosixPath),
    datetime.date: Scalar("date", datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.time: Scalar("time", _pack_time, _unpack_time(datetime.time)),
    datetime.datetime: Scalar("datetime", _pack_time, _unpack_time(datetime.datetime)),
    datetime.timedelta: Scalar(
        "timedelta", lambda t: [t.days, t.seconds, t.microseconds], lambda packed: datetime.timedelta(*packed)
    ),
}
BY_NAME = {scalar.name: scalar for scalar in BY_TYPE.values()}
