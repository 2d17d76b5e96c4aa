"""Other libraries' small values in the typed JSON: dtypes, devices, sizes, scalars and OmegaConf's containers."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from waypost.format.containers import from_omegaconf
from waypost.format.values import Decoder, Encoder, Tree, tagged, type_of
from waypost.state.memory import describe_numpy_dtype, parse_numpy_dtype

_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)


class SmallEncoder(Encoder):
    def special(self, value: Any, key: str | None) -> Tree | None:
        if isinstance(value, _CONSTANTS):
            return tagged("torch_constant", str(value).removeprefix("torch."))
        if isinstance(value, torch.device):
            return tagged("torch_device", str(value))
        if isinstance(value, torch.Size):
            return tagged("torch_size", list(value))
        if isinstance(value, np.generic) and (dtype := describe_numpy_dtype(value.dtype)):
            return tagged("numpy_scalar", value.tobytes().hex() if value.itemsize else "", dtype)
        if isinstance(value, np.dtype) and (dtype := describe_numpy_dtype(value)):
            return tagged("numpy_dtype", dtype)
        if (plain := from_omegaconf(value)) is not None:
            self.features.add("instances")
            return tagged("omegaconf", self.encode(plain, None))
        return None


class SmallDecoder(Decoder):
    def special(self, tree: Tree, key: str | None, live: Any) -> Any:
        kind, value = type_of(tree), tree.get("value")
        try:
            if kind == "omegaconf":
                plain, omegaconf = self.decode(value, None), sys.modules.get("omegaconf")
                return omegaconf.OmegaConf.create(plain) if omegaconf and type(plain) in (dict, list, tuple) else plain
            if kind == "torch_constant" and isinstance(vars(torch).get(value), _CONSTANTS):
                return vars(torch)[value]
            if kind == "torch_device":
                return torch.device(value)
            if kind == "torch_size":
                return torch.Size(value)
            if kind == "numpy_scalar":
                dtype = parse_numpy_dtype(tree["of"])
                return np.frombuffer(bytearray.fromhex(value), dtype)[0] if dtype.itemsize else dtype.type()
            if kind == "numpy_dtype":
                return parse_numpy_dtype(value)
        except (TypeError, ValueError, LookupError, OverflowError, RuntimeError, SyntaxError) as error:
            raise self.malformed(key, error) from None
        return super().special(tree, key, live)


def metric_value(name: Any, value: Any) -> Any:
    """A metric as a plain number, string or None."""
    if type(name) is not str or not name.isprintable():
        raise TypeError(f"A metric needs a printable string as its name, not {name!r}.")
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        return value.item()
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(f"The metric {name} must be one number or a string, not {type(value).__name__}.")


def check_metric(name: Any, value: Any) -> None:
    """Raise what `metric_value` would, without waiting for a device."""
    is_number = isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex()
    metric_value(name, 0 if is_number else value)


def plain_metrics(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    if metrics is not None and not isinstance(metrics, Mapping):
        raise TypeError(f'metrics must be a dict such as {{"loss": 0.3}}, not a {type(metrics).__name__}.')
    return {name: metric_value(name, value) for name, value in (metrics or {}).items()}
