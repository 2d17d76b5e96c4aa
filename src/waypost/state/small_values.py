"""Other libraries' small values in the typed JSON: dtypes, devices, sizes, scalars and OmegaConf's containers."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch

from waypost.format.config import from_omegaconf
from waypost.format.values import Decoder, Encoder, Tree, tagged, type_of
from waypost.state.memory import describe_numpy_dtype, parse_numpy_dtype

_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)


class SmallEncoder(Encoder):
    def __init__(self) -> None:
        super().__init__()
        self.features: set[str] = set()
        """Those of the format that it has used."""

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
