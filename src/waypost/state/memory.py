"""A plain tensor's memory: its bytes, its identity and its order."""

from __future__ import annotations

import ctypes
import itertools
import json
import operator
import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from waypost.errors import MismatchError
from waypost.format.layout import ITEM_BYTES, Shape
from waypost.state import torch_private

T = TypeVar("T")

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ITEM_BYTES if hasattr(torch, name)}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# copy_() moves these bit for bit. Of the others, some have no kernel and some are normalised on the way.
_COPIED_EXACTLY = {
    *_INTEGERS.values(),
    *(torch.int8, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}


def torch_dtype(name: str, key: str) -> torch.dtype:
    if name not in DTYPES:
        raise MismatchError(f"{key} is a {name} tensor, which torch {torch.__version__} lacks. Upgrade torch.")
    return DTYPES[name]


def copyable(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, as a type that `copy_` moves bit for bit."""
    if tensor.dtype in _COPIED_EXACTLY or tensor.is_conj():
        return tensor
    return tensor.view(_INTEGERS[tensor.element_size()])


def needs_view(dtype: str) -> bool:
    """Whether `copyable` may give something other than a tensor of this dtype itself."""
    return DTYPES[dtype] not in _COPIED_EXACTLY


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory is its values in row-major order, with no conjugation or negation left to apply."""
    has_memory = tensor.data_ptr() != 0 or not tensor.nbytes  # Autograd makes zeros that have none.
    return has_memory and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory of a tensor that `is_dense`, on its device. `view(-1)` would leave one element its odd stride."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def is_raw(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory is exactly the bytes that a shard holds."""
    return tensor.is_cpu and is_dense(tensor)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a tensor that `is_raw`. The view keeps the tensor alive."""
    # Not through NumPy, which would pin the storage's size for good: FSDP resizes storages.
    array: Any = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor
    return memoryview(array).cast("B")


def bytes_if_raw(tensors: Sequence[torch.Tensor]) -> list[memoryview | None]:
    """`bytes_of` each that `is_raw`. Each view keeps all the tensors alive."""
    # A slice is made sooner than a view of its own, so they are cut from one window onto all addresses.
    array: Any = (ctypes.c_ubyte * (sys.maxsize - 1)).from_address(1)
    array.owner, window = tensors, memoryview(array).cast("B")
    return [window[(at := each.data_ptr() - 1) : at + each.nbytes] if is_raw(each) else None for each in tensors]


def raw_copy(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if it `is_raw`, and otherwise a copy that is."""
    if is_raw(tensor):
        return tensor
    source = copyable(tensor.detach())
    return torch.empty(source.shape, dtype=source.dtype, device="cpu").copy_(source)


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    first, second = (np.frombuffer(bytes_of(raw_copy(tensor)), np.uint8) for tensor in (one, other))
    return np.array_equal(first, second)


def are_true(flags: Sequence[torch.Tensor]) -> list[bool]:
    """The values of boolean scalars, with one wait for each device."""
    found: dict[int, bool] = {}
    for device in {flag.device for flag in flags}:
        at = [index for index, flag in enumerate(flags) if flag.device == device]
        found.update(zip(at, torch.stack([flags[index] for index in at]).tolist(), strict=True))
    return [found[index] for index in range(len(flags))]


def have_same_bits(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> list[bool]:
    """For tensors of one shape and dtype. A pair on a device is compared there."""

    def bits(tensor: torch.Tensor) -> torch.Tensor:
        values = copyable(tensor.detach().resolve_conj().resolve_neg())
        values = torch.view_as_real(values) if values.is_complex() else values
        return values.view(_INTEGERS[values.itemsize])

    return are_true([bits(one).eq(bits(other).to(one.device)).all() for one, other in pairs])


def address(tensor: torch.Tensor) -> Hashable:
    """Equal for two tensors that start at the same place."""
    return tensor.data_ptr() or (torch_private.storage_id(tensor), tensor.storage_offset())


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for two tensors that are the same memory, laid out alike."""
    layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return address(tensor), tensor.get_device(), layout


def repeats(addresses: Sequence[Hashable]) -> list[int] | None:
    """For each, the position of the first that equals it; None if all differ."""
    if len(set(addresses)) == len(addresses):
        return None
    return list(map(dict[Hashable, int]().setdefault, addresses, itertools.count()))


class Ties:
    """Finds the tensors that are the same memory, laid out alike. One with an address to itself is quick."""

    def __init__(self) -> None:
        self._alone: dict[Hashable, tuple[Any, torch.Tensor, Hashable]] = {}
        self._crowded: dict[Hashable, Any] = {}

    def first(self, name: T, tensor: torch.Tensor, placed: Hashable = None) -> T:
        """The name of the first tensor that was the same as this one, and had an equal `placed`."""
        this = name, tensor, placed
        other = self._alone.setdefault(tensor.data_ptr(), this)
        if other is not this:
            self._note(*other)
            return self._note(*this)
        return name

    def are_new(self, addresses: Iterable[int]) -> bool:
        return self._alone.keys().isdisjoint(addresses)

    def add_new(self, names: Iterable[Any], tensors: Iterable[torch.Tensor], addresses: Iterable[int]) -> None:
        """`first`, for tensors whose `addresses` all differ and `are_new`."""
        self._alone.update(zip(addresses, zip(names, tensors, itertools.repeat(None)), strict=True))

    def _note(self, name: T, tensor: torch.Tensor, placed: Hashable) -> T:
        first: T = self._crowded.setdefault((identity(tensor), placed), name)
        return first


def reach_bytes(tensor: torch.Tensor) -> int:
    """From the start of its first element to the end of its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    reach = sum(stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
    return (reach + 1) * tensor.element_size()


def has_memory(tensor: torch.Tensor) -> bool:
    """False if the storage was shrunk under the tensor, so that touching it would crash the process."""
    return holds(tensor, reach_bytes(tensor))


def holds(tensor: torch.Tensor, reach: int) -> bool:
    """`has_memory`, for a tensor whose `reach_bytes` are known."""
    return not reach or tensor.untyped_storage().nbytes() >= int(tensor.storage_offset()) * tensor.itemsize + reach


def all_hold(tensors: Sequence[torch.Tensor], reach: int) -> bool:
    """`holds`, for tensors of one dtype."""
    starts = map(tensors[0].itemsize.__mul__, map(torch.Tensor.storage_offset, tensors))  # type: ignore[arg-type]
    return bool(min(map(operator.sub, storage_bytes(tensors), starts)) >= reach)


def storage_bytes(tensors: Iterable[torch.Tensor]) -> list[int]:
    return list(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, tensors)))


def without_subclass(tensor: torch.Tensor) -> torch.Tensor | None:
    """The memory of a parameter whose subclass only adds attributes; None for any other subclass."""
    kind = type(tensor)
    if issubclass(kind, torch.nn.Parameter) and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return None if torch.nn.parameter.is_lazy(tensor) else tensor.as_subclass(torch.Tensor).detach()
    return None


def overlaps_itself(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def order_of(tensor: torch.Tensor) -> Shape | None:
    """The dimensions by falling stride, for a dense tensor that is not contiguous (channels last, say)."""
    if tensor.is_contiguous():
        return None
    order = tuple(sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim]))
    return order if tensor.detach().permute(order).is_contiguous() else None


def box_of(tensor: torch.Tensor, offset: Shape, size: Shape) -> torch.Tensor:
    if size == tensor.shape:
        return tensor
    return tensor.detach()[tuple(slice(at, at + n) for at, n in zip(offset, size, strict=True))]


def array_layout(dtype: np.dtype[Any], shape: Shape) -> tuple[str, Shape]:
    """The dtype and shape of the tensor that stands for an array. Types that torch lacks become bytes."""
    if dtype.isnative and dtype.name in DTYPES and dtype.kind in "biufc":
        return dtype.name, shape
    return "uint8", (*shape, dtype.itemsize)


def array_as_tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    """A tensor over the memory of a C-contiguous array."""
    name, shape = array_layout(array.dtype, array.shape)
    if array.nbytes == 0:
        return torch.empty(shape, dtype=DTYPES[name], device="cpu")
    # Through ctypes, since torch warns about arrays that are read-only.
    memory: Any = (ctypes.c_ubyte * array.nbytes).from_address(array.ctypes.data)
    memory.owner = array
    return torch.frombuffer(memory, dtype=DTYPES[name]).view(shape)


def describe_numpy_dtype(dtype: np.dtype[Any]) -> str | None:
    """`dtype` as the JSON of its description in a `.npy` header, or None if that would lose something."""
    if dtype.hasobject or dtype.metadata or dtype.kind not in "biufcmMSUV":
        return None
    text = json.dumps(np.lib.format.dtype_to_descr(dtype))
    try:
        return text if parse_numpy_dtype(text) == dtype else None
    except (TypeError, ValueError):
        return None


def parse_numpy_dtype(text: str) -> np.dtype[Any]:
    def tuples(descr: Any) -> Any:
        if isinstance(descr, str):
            return descr
        return [(name, tuples(kind), *map(tuple, shape)) for name, kind, *shape in descr]

    dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(tuples(json.loads(text)))
    if dtype.hasobject or dtype.kind not in "biufcmMSUV":
        raise ValueError("an array of objects cannot be read from bytes")
    return dtype


def become(meta: torch.Tensor, real: torch.Tensor) -> None:
    """Give a tensor on the meta device the memory of `real`. It stays the object that ties and optimizers refer to."""
    made = real.detach()
    if isinstance(meta, torch.nn.Parameter):
        made = torch.nn.Parameter(made, requires_grad=meta.requires_grad)
    if type(made) in PLAIN_TENSORS:
        made.__class__ = type(meta)
    vars(made).update({name: value for name, value in vars(meta).items() if name not in vars(made)})
    torch.utils.swap_tensors(meta, made)
