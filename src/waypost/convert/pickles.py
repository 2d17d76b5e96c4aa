"""Reading other programs' pickles without running their code.

A pickle can only name what is listed here, and gets a stand-in of ours for it: nothing is imported, and no
class of torch, NumPy or Megatron is called. Any other name is refused.
"""

from __future__ import annotations

import argparse
import io
import pickle
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from waypost.convert.extents import Extent
from waypost.convert.foreign import ForeignTensor, Strided
from waypost.errors import CheckpointError, CorruptError, MismatchError
from waypost.format import metadata
from waypost.state import memory

STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "Untyped": "uint8",
}


class Fields:
    """In place of an object: the arguments that it was to be made from, and the state that it was to be given."""

    kind = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class Storage:
    """A tensor's bytes. The file's reader says where they are."""

    def __init__(self, dtype: str, elements: int) -> None:
        self.dtype, self.elements = dtype, elements
        self.extent: Extent | None = None


class StorageType(NamedTuple):
    dtype: str


class _View(NamedTuple):
    storage: Storage
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def _view(storage: Storage, offset: int, shape: Any, strides: Any, dtype: Any = None, flags: Any = None) -> _View:
    numbers = [offset, *shape, *strides]
    if len(shape) != len(strides) or not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError("a tensor's shape and strides do not fit")
    if flags and any(flags.values()):
        raise MismatchError("a lazily conjugated or negated tensor; save its resolve_conj() or resolve_neg()")
    return _View(storage, memory.DTYPE_NAMES[dtype] if dtype else storage.dtype, tuple(shape), tuple(strides), offset)


def _numpy_dtype(described: Fields) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(str(described.args[0]))
    if dtype.kind not in "biufcSU":
        raise MismatchError(f"a NumPy array of {dtype}, which is not on the allow-list")
    return dtype.newbyteorder(described.state[1])


def _array(state: Any) -> Any:
    shape, dtype, is_fortran, data = state[-4:]
    return np.frombuffer(data, _numpy_dtype(dtype)).reshape(shape, order="F" if is_fortran else "C").copy()


def _first(value: Any, *_: Any) -> Any:
    return value


_DCP = "torch.distributed.checkpoint"
_ENUMS = {
    f"{_DCP}.metadata": ["_MEM_FORMAT_ENCODING"],
    f"{_DCP}.planner": ["WriteItemType"],
    "megatron.core.enums": ["ModelType", "Fp8Recipe", "Fp4Recipe"],
    "megatron.core.rerun_state_machine": ["RerunDiagnostic", "RerunMode", "RerunState", "RerunValidationStatus"],
    "megatron.core.transformer.enums": [
        *("ModelType", "LayerType", "AttnType", "AttnMaskType", "AttnBackend", "CudaGraphScope")
    ],
    "deepspeed.runtime.zero.config": ["ZeroStageEnum"],
    "signal": ["Signals"],
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"{module}.{name}": _first for module, names in _ENUMS.items() for name in names},
    **{f"builtins.{kind.__name__}": kind for kind in (set, frozenset, complex, slice, range, list, dict, int, float)},
    "builtins.bytearray": lambda data=b"", *encoding: bytearray(data.encode("latin1") if encoding else data[:]),
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "collections.deque": deque,
    "collections.defaultdict": lambda *_: {},
    **{f"{module}.PosixPath": PurePosixPath for module in ("pathlib", "pathlib._local")},
    **{
        f"numpy.{core}.multiarray.scalar": lambda dtype, data: np.frombuffer(data, _numpy_dtype(dtype))[0]
        for core in ("core", "_core")
    },
    "torch.Size": lambda sizes: torch.Size(sizes),
    "torch.device": lambda *args: torch.device(*args),
    "torch.serialization._get_layout": _first,
    "torch.torch_version.TorchVersion": str,
    "torch._utils._rebuild_tensor": lambda *args: _view(*args[:4]),
    "torch._utils._rebuild_tensor_v2": lambda *args: _view(args[0], args[1], args[2], args[3], None, *args[6:7]),
    "torch._utils._rebuild_tensor_v3": lambda *args: _view(*args[:4], *args[6:8]),
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, args, __: rebuild(*args),
}
_CLASSES = {
    *(f"deepspeed.runtime.fp16.loss_scaler.{name}" for name in ("LossScaler", "DynamicLossScaler")),
    "deepspeed.utils.tensor_fragment.fragment_address",
    *("argparse.Namespace", "types.SimpleNamespace", "_io.BytesIO", "torch.Tensor", "torch.nn.parameter.Parameter"),
    *("numpy.dtype", "numpy.ndarray", "numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct"),
    *(f"{_DCP}.metadata.{name}" for name in ("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties")),
    *(f"{_DCP}.metadata.{kind}StorageMetadata" for kind in ("Tensor", "Bytes", "Chunk")),
    *(f"{_DCP}.planner.{name}" for name in ("SavePlan", "WriteItem", "TensorWriteData", "BytesIOWriteData")),
    *(f"{_DCP}.filesystem.{name}" for name in ("_StorageInfo", "_StoragePrefix")),
    "megatron.core.dist_checkpointing.strategies.torch.MCoreMetadata",
    "megatron.core.dist_checkpointing.strategies.torch.MCoreSavePlan",
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storages: dict[str, Storage]) -> None:
        super().__init__(file, encoding="utf-8")
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        full = f"{'builtins' if module == '__builtin__' else module}.{name}"
        full = {"builtins.xrange": "builtins.range", "builtins.long": "builtins.int"}.get(full, full)
        # Always something new or unchangeable, since a pickle may set attributes on what it gets.
        if function := _FUNCTIONS.get(full):
            return lambda *args: function(*args)
        if full in _CLASSES:
            return type(name, (Fields,), {"kind": name})
        if module == "torch" and name in memory.DTYPES:
            return memory.DTYPES[name]
        if module in ("torch", "torch.storage") and name.endswith("Storage") and name[:-7] in STORAGE_DTYPES:
            return StorageType(STORAGE_DTYPES[name[:-7]])
        raise MismatchError(f"{full}, which is not on the allow-list")

    def persistent_load(self, pid: Any) -> Storage:
        tag, kind, key, _, elements, *view = pid
        if tag != "storage" or any(view) or type(elements) is not int:
            raise ValueError("it refers to something other than a whole storage")
        return self._storages.setdefault(str(key), Storage(kind.dtype, elements))


def _guarded(work: Callable[[], Any], url: str) -> Any:
    try:
        return work()
    except MismatchError as error:
        raise MismatchError(
            f"{url} was refused: its pickle holds {error}. None of its code was run. If you trust the file, "
            "load it yourself and save only its tensors and plain values."
        ) from None
    except CheckpointError:
        raise
    except Exception as error:  # A broken pickle can raise anything.
        raise CorruptError(f"{url} is truncated or malformed: {type(error).__name__}: {error}.") from None


def unpickle(data: bytes | IO[bytes], url: str, storages: dict[str, Storage] | None = None) -> Any:
    """The pickle's value, with stand-ins. `storages` gains those that its tensors refer to."""
    file = io.BytesIO(data) if isinstance(data, bytes) else data
    return _guarded(_Unpickler(file, {} if storages is None else storages).load, url)


def settle(value: Any, url: str) -> Any:
    """`value` as plain data with `ForeignTensor`s, once every storage has its extent."""
    tensors: dict[_View, ForeignTensor] = {}

    def walk(value: Any) -> Any:
        if isinstance(value, _View):
            if value not in tensors:
                assert value.storage.extent is not None
                tensors[value] = Strided(value.storage.extent, *value[1:]).tensor("a tensor")
            return tensors[value]
        if isinstance(value, Fields):
            return made(value)
        if isinstance(value, dict):
            walked = type(value)({walk(name): walk(child) for name, child in value.items()})
            if type(value) is OrderedDict and (entries := metadata.of(value)):
                with suppress(MismatchError):  # The tensors are of use without it.
                    vars(walked)["_metadata"] = walk(dict(entries))
            return walked
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(map(walk, value))
        if type(value) is deque:
            return deque(map(walk, value), value.maxlen)
        if callable(value) or isinstance(value, Storage | StorageType):
            raise MismatchError("a class, a function or a bare storage as a value")
        return value

    def made(fields: Fields) -> Any:
        match fields.kind:
            case "Namespace" | "SimpleNamespace":
                return argparse.Namespace(**walk(fields.state or {}))
            case "LossScaler" | "DynamicLossScaler" | "fragment_address":
                return walk(fields.state)
            case "BytesIO":
                return bytes(fields.state[0])
            case "dtype":
                return _numpy_dtype(fields)
            case "_reconstruct":
                return _array(fields.state)
        raise MismatchError(f"a {fields.kind} as a value")

    return _guarded(lambda: walk(value), url)
