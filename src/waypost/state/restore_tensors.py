"""Matching stored tensors with live ones, and making those that have no live one."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from waypost.device import Accelerator
from waypost.errors import CorruptError, MismatchError
from waypost.format.layout import Box, Shape, strides_for
from waypost.format.record import TensorEntry
from waypost.format.shard_reader import Shortcut
from waypost.host_memory import prefer_huge_pages
from waypost.run.reader import Found, StateReader
from waypost.state import alike, memory, torch_private
from waypost.state.findings import NO_KEYS, Findings, Globs
from waypost.state.growing import Growth
from waypost.state.markers import Piece, as_pieces
from waypost.state.sharding import Locator, MeshShare, check_local_shape


class LoadMode(NamedTuple):
    """How a tensor is to be loaded."""

    loose: bool = False
    """A live tensor that does not fit is replaced, not refused."""
    like: Any = None
    """The parameter, or its `Piece`, whose optimizer state this is."""
    like_key: str = ""
    on_device: bool = False
    """That optimizer is fused or capturable. It keeps its step counts on the parameter's device."""
    keeps_ties: bool = False
    """It is a module's, so memory that it shares with another tensor must go on being shared."""


class _Sized(NamedTuple):
    """Live tensors of one kind take what a stored entry holds."""

    entry: TensorEntry
    """Held, so that no other gets its id."""
    whole: Box
    reach_bytes: int
    is_cast: bool


class TensorRestorer:
    """Plans reads into tensors. Nothing live is written before `read()`."""

    def __init__(
        self, source: StateReader, locator: Locator, findings: Findings, *, cast: bool, grow: Globs = NO_KEYS
    ) -> None:
        self._source, self._locator, self._findings, self._cast = source, locator, findings, cast
        self._growth = Growth(source, grow)
        self.reads: list[tuple[Any, torch.Tensor]] = []
        self.written: set[str] = set()
        """The keys of the live tensors that `read()` overwrites."""
        self.to_cpu = False
        self.stand_ins: dict[int, torch.Tensor] = {}
        """By the id of a tensor on the meta device, the memory that it will get."""
        self._copies: list[Callable[[], object]] = []
        self._fits: dict[Hashable, _Sized] = {}
        self._ties = memory.Ties()
        self._arrays: dict[int, str] = {}
        self._loaded: dict[Hashable, torch.Tensor] = {}

    def read(self, shortcuts: Mapping[str, Shortcut] | None = None) -> None:
        self._source.read(self.reads, shortcuts)
        with torch.no_grad():
            for copy in self._copies:
                copy()

    @contextmanager
    def casting(self) -> Iterator[None]:
        before, self._cast = self._cast, True
        try:
            yield
        finally:
            self._cast = before

    def stand_in(self, meta: Any, entry: TensorEntry | None) -> torch.Tensor:
        """On its mesh's device, or else on the default one, or on the kind of device that it was saved from."""
        if torch_private.is_dtensor(meta):
            local = torch.empty_like(torch_private.local_tensor(meta), device=meta.device_mesh.device_type)
            made = torch_private.dtensor_like(local, meta, meta.stride())
        else:
            device = torch.get_default_device()
            if device.type in ("cpu", "meta"):
                device = self._device("", entry, None, LoadMode()) if entry else torch.device("cpu")
            made = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device=device)
        self.stand_ins[id(meta)] = made
        return made

    def restore(self, key: str, found: Found, live: Any, mode: LoadMode) -> Any:
        """What will hold the tensor once it is read: `live` itself, wherever it can."""
        if self._growth.is_on:
            found, live = self._grown(key, found, live, mode)
        entry = found.entry
        assert isinstance(entry, TensorEntry)
        if isinstance(live, torch.Tensor):
            share = self._locator.share(live, key) if torch_private.is_dtensor(live) else None
            if self.into(key, found, torch_private.local_tensor(live) if share else live, share, mode):
                self._loaded.setdefault((found.key, found.rank), live)
                return live
        elif isinstance(live, np.ndarray) or (entry.form.numpy and not as_pieces(live)):
            return self._array(key, found, entry, live, mode)
        elif pieces := as_pieces(live):
            return self._pieces(key, found, entry, pieces, live)
        elif type(live) in (list, tuple) and not live and entry.layout is not None:
            return live  # This rank holds none of the pieces.
        return self._fresh(key, found, entry, live, mode)

    def restore_all(self, keys: list[str], founds: list[Found], lives: list[Any], mode: LoadMode) -> list[int]:
        """`restore`, in bulk, for those of `lives` that take what is stored as they are, and share no memory.

        Returns their positions. Nothing is planned or noted for the others.
        """
        if self._growth.is_on:
            return []
        labels = zip(map(id, map(attrgetter("entry"), founds)), map(attrgetter("rank"), founds), strict=True)
        groups = list(alike.groups(lives, labels))
        uses = Counter(chain.from_iterable(group.addresses for group in groups))
        crowded = {address for address, count in uses.items() if count > 1}
        done: list[int] = []
        for positions, members, local, addresses in groups:
            box = self._box_taken(keys[positions[0]], founds[positions[0]], members[0], local[0])
            if box is None or not (crowded.isdisjoint(addresses) and self._ties.are_new(addresses)):
                continue
            names, stored = list(map(keys.__getitem__, positions)), list(map(founds.__getitem__, positions))
            is_anchored = mode.keeps_ties or members is not local or local[0].requires_grad
            self.reads += zip(self._source.prepare_all(stored, box), local, strict=True)
            self._ties.add_new(zip(names, stored, repeat(is_anchored)), local, addresses)
            deque(map(self._loaded.setdefault, map(attrgetter("key", "rank"), stored), members), maxlen=0)
            self.written.update(names)
            done += positions
        return done

    def _box_taken(self, key: str, found: Found, live: Any, local: torch.Tensor) -> Box | None:
        """The one box of what is stored that fills `local`, with no cast."""
        entry = found.entry
        if type(entry) is not TensorEntry or (entry.dtype, entry.shape) != (
            memory.DTYPE_NAMES.get(local.dtype),
            live.shape,
        ):
            return None
        boxes = [Box.whole(entry.shape)] if live is local else [box for box, _ in self._locator.share(live, key).boxes]
        return boxes[0] if len(boxes) == 1 and boxes[0].size == local.shape else None

    def _grown(self, key: str, found: Found, live: Any, mode: LoadMode) -> tuple[Found, Any]:
        """`found` as large as it is to become, and what to load it into."""
        assert isinstance(found.entry, TensorEntry)
        if mode.like is not None:
            shape = self._growth.shape_of_state(mode.like_key, found.entry.shape)
            if shape is None:
                self._findings.problems.append(
                    f"{key} is not shaped like its parameter, so it cannot grow with it; leave that state out, "
                    f'as with Fork(..., without="{key.partition("/state/")[0]}")'
                )
            elif shape != found.entry.shape:
                return self._growth.enlarge(key, found, shape), None  # A new tensor, with zeros beyond the corner.
            return found, live
        shape = pieces[0].global_shape if (pieces := as_pieces(live)) else getattr(live, "shape", None)
        if shape is None or isinstance(live, np.ndarray) or not self._growth.allows(key, found, shape):
            return found, live
        if any(live is each for each in self.stand_ins.values()):
            self._findings.problems.append(
                f"{key} is on the meta device, so it has no values to grow by; initialise it"
            )
        return self._growth.enlarge(key, found, shape), live

    def _planned(self, found: Found, box: Box, target: torch.Tensor) -> list[tuple[Any, torch.Tensor]]:
        """The read that fills `target` with `box`, as far as that is stored."""
        if not self._growth.is_on or (real := self._growth.real(found)) is None:
            return [(self._source.prepare(found, box), target)]
        assert isinstance(real.entry, TensorEntry)
        if (corner := box.overlap(Box.whole(real.entry.shape))) is None:
            return []
        return [(self._source.prepare(real, corner), memory.box_of(target.detach(), (0,) * len(box.size), corner.size))]

    def _misfit(self, entry: TensorEntry, shape: Sequence[int], dtype: str, key: str, *, is_loose: bool) -> str | None:
        if entry.shape != shape:
            self._findings.misfits |= {} if is_loose else {key: (tuple(shape), entry.shape)}
            return f"{key} has shape {tuple(shape)}, but was saved with {entry.shape}"
        if entry.dtype != dtype and not self._cast:
            self._findings.needs_cast = True
            return f"{key} is {dtype}, but was saved as {entry.dtype} (waypost.load takes cast=True)"
        return None

    def into(self, key: str, found: Found, local: torch.Tensor, share: MeshShare | None, mode: LoadMode) -> bool:
        """Plan to load `local` in place, or note why not. False asks for a new tensor instead."""
        plain = local if type(local) in memory.PLAIN_TENSORS else memory.without_subclass(local)
        if plain is None or plain.layout is not torch.strided or plain.is_nested:
            return self._refuse(f"{key} is a {_describe(local)}, but was saved as a plain tensor", mode)
        kind = id(found.entry), id(share), plain.dtype, plain.shape, plain.stride(), plain.is_meta, mode.loose
        if (fit := self._fits.get(kind)) is None or not memory.holds(plain, fit.reach_bytes):
            if isinstance(found_fit := self._fit(key, found, local, plain, share, mode), bool):
                return found_fit
            fit = self._fits[kind] = found_fit
        parts = share.parts(plain) if share else [(fit.whole, plain)]
        is_anchored = mode.keeps_ties or share is not None or plain.requires_grad
        first_key, first, was_anchored = self._ties.first((key, found, is_anchored), plain)
        if first_key is not key:
            if first == found:
                return True
            if not (is_anchored or was_anchored):  # As with one placeholder under several keys.
                return False
            if not mode.loose and self._are_equal(first, found, parts):
                return True
            return self._refuse(f"{key} is tied to {first_key} here, but they were saved with different values", mode)
        if fit.is_cast:
            self._findings.cast.append(key)
        self.written.add(key)
        for box, tensor in parts:
            self.reads += self._planned(found, box, tensor)
        return True

    def _fit(
        self, key: str, found: Found, local: torch.Tensor, plain: torch.Tensor, share: MeshShare | None, mode: LoadMode
    ) -> _Sized | bool:
        """What `into` needs in order to go on or, where there is nothing more to do, its answer."""
        entry = found.entry
        assert isinstance(entry, TensorEntry)
        if plain.is_quantized:
            return self._refuse(f"{key} is a {_describe(local)}, but was saved as a plain tensor", mode)
        if plain.is_meta or not memory.has_memory(plain):
            return self._refuse(
                f"{key} has no memory to load into (only a module's tensors may be on the meta device)", mode
            )
        dtype = memory.DTYPE_NAMES.get(plain.dtype, "")
        if mode.loose and entry.dtype != dtype:
            return False
        is_sharded = share is not None and mode.like is None
        is_placeholder = not is_sharded and plain.numel() == 0 and not isinstance(local, nn.Parameter)
        mode = LoadMode() if is_sharded else mode  # A sharded tensor of another shape is another model's.
        shape = share.shape if share else plain.shape
        if misfit := self._misfit(entry, shape, dtype, key, is_loose=mode.loose or is_placeholder):
            if is_placeholder:
                return False
            return self._refuse(misfit, mode)
        if share:
            check_local_shape(share, plain, key)
        if (share and not share.boxes) or plain.numel() == 0:
            return True
        if memory.overlaps_itself(plain):
            return share is None and self._expanded(key, found, plain)
        return _Sized(entry, Box.whole(entry.shape), memory.reach_bytes(plain), entry.dtype != dtype)

    def _refuse(self, problem: str, mode: LoadMode) -> bool:
        if not mode.loose:
            self._findings.problems.append(problem)
        return not mode.loose

    def _now(self, found: Found, box: Box) -> torch.Tensor:
        assert isinstance(found.entry, TensorEntry)
        tensor = torch.empty(box.size, dtype=memory.torch_dtype(found.entry.dtype, found.key), device="cpu")
        self._source.read(self._planned(found, box, tensor.zero_() if self._growth.real(found) else tensor))
        return tensor

    def _are_equal(self, one: Found, other: Found, parts: list[tuple[Box, torch.Tensor]]) -> bool:
        """Pipeline stages store a tied weight twice, and one model that has both must take them."""
        return all(memory.same_bits(self._now(one, box), self._now(other, box)) for box, _ in parts)

    def _expanded(self, key: str, found: Found, live: torch.Tensor) -> bool:
        """Load in place only if what was saved repeats itself where `live` does."""
        shape = tuple(live.shape)
        saved = self._now(found, Box.whole(shape)).to(live.dtype)
        once = tuple(1 if stride == 0 else size for stride, size in zip(live.stride(), shape, strict=True))
        target, values = (memory.box_of(tensor, (0,) * len(shape), once) for tensor in (live, saved))
        if memory.overlaps_itself(target) or not memory.same_bits(values.expand(shape), saved):
            return False
        self.written.add(key)
        self._copies.append(lambda: memory.copyable(target).copy_(memory.copyable(values)))
        return True

    def _pieces(self, key: str, found: Found, entry: TensorEntry, pieces: Sequence[Piece], live: Any) -> Any:
        for piece in pieces:
            tensor = piece.tensor
            dtype = memory.DTYPE_NAMES.get(tensor.dtype, "")
            if misfit := self._misfit(entry, piece.global_shape, dtype, key, is_loose=False):
                self._refuse(misfit, LoadMode())
            elif tensor.is_meta or not memory.has_memory(tensor) or memory.overlaps_itself(tensor):
                self._refuse(f"{key} has no memory of its own to load into", LoadMode())
            elif tensor.numel():
                box = Box(piece.offset, tuple(tensor.shape))
                first_key, first, _ = self._ties.first((key, found, True), tensor, box)
                if first_key is key:
                    self._findings.cast += [key] * (dtype != entry.dtype)
                    self.written.add(key)
                    self.reads += self._planned(found, box, tensor)
                elif first != found and not self._are_equal(first, found, [(box, tensor)]):
                    self._refuse(
                        f"{key} is tied to {first_key} here, but they were saved with different values", LoadMode()
                    )
        return live

    def _array(self, key: str, found: Found, entry: TensorEntry, live: Any, mode: LoadMode) -> Any:
        try:
            dtype = memory.parse_numpy_dtype(entry.form.numpy) if entry.form.numpy else np.dtype(entry.dtype)
        except (TypeError, ValueError, SyntaxError, RecursionError) as error:
            if entry.form.numpy is None:
                raise MismatchError(f"{key} was saved as {entry.dtype}, which no NumPy array holds.") from None
            raise CorruptError(f"{self._source.url} is malformed: the dtype of {key}: {error}.") from None
        shape = entry.shape if memory.array_layout(dtype, ())[1] == () else entry.shape[:-1]
        if memory.array_layout(dtype, shape) != (entry.dtype, entry.shape):
            raise CorruptError(f"{self._source.url} is malformed: {key} is not an array of {dtype}.")
        prepared = self._source.prepare(found, Box.whole(entry.shape))
        in_place = isinstance(live, np.ndarray) and live.flags.writeable and live.size > 0
        if in_place and (live.shape != shape or (live.dtype != dtype and (mode.loose or not self._cast))):
            misfit = f"{key} is a {live.shape} array of {live.dtype}, but was saved as {shape} of {dtype}"
            if self._refuse(misfit, mode):
                return live
            in_place = False
        if in_place and self._arrays.setdefault(live.ctypes.data, key) is not key:
            in_place = False
        is_direct = in_place and live.flags.c_contiguous and live.dtype == dtype
        array = live if is_direct else np.empty(shape, dtype)
        self.reads.append((prepared, memory.array_as_tensor(array)))
        if not in_place:
            return array
        self.written.add(key)
        if not is_direct:
            self._findings.cast += [key] * (live.dtype != dtype)
            self._copies.append(lambda: np.copyto(live, array, casting="unsafe"))
        return live

    def _fresh(self, key: str, found: Found, entry: TensorEntry, live: Any, mode: LoadMode) -> Any:
        form, like = entry.form, mode.like
        tensor = self._loaded.get((found.key, found.rank))
        if tensor is not None and tensor.dtype == memory.DTYPES.get(entry.dtype) and like is None:
            # Saved as one memory under two keys, so it comes back as one.
            return tensor if form.parameter == isinstance(tensor, nn.Parameter) else tensor.detach()
        device = self._device(key, entry, live, mode)
        model = self._layout_model(entry, mode)
        if isinstance(like, Piece) and entry.shape == like.global_shape and entry.shape:
            box = Box(like.offset, tuple(like.tensor.shape))
            tensor = self.allocate(found, box.size, [(box, (0,) * len(box.size))], device, model)
        elif torch_private.is_dtensor(like) and entry.shape == like.shape and (entry.shape or form.sharding):
            share = self._locator.share(like, key)
            local = self.allocate(found, share.local_shape or (0,) * len(entry.shape), share.boxes, device, model)
            stride = strides_for(entry.shape, form.order) if model is None else like.stride()
            tensor = torch_private.dtensor_like(local, like, stride)
        elif (mesh := self._mesh_for(entry, like)) is not None:
            tensor = self._on_mesh(key, found, entry, mesh, device)
        else:
            whole = Box.whole(entry.shape)
            tensor = self.allocate(found, entry.shape, [(whole, whole.offset)], device, model)
        if tensor.is_floating_point() or tensor.is_complex():
            tensor.requires_grad_(form.requires_grad)
        if form.parameter:
            tensor = nn.Parameter(tensor, requires_grad=tensor.requires_grad)
        return self._loaded.setdefault((found.key, found.rank), tensor) if like is None else tensor

    def _layout_model(self, entry: TensorEntry, mode: LoadMode) -> torch.Tensor | None:
        """The parameter's memory, if its optimizer state or gradient is to be laid out in the same way.

        Fused kernels walk both as flat memory. Other state follows its parameter if it did so when it was saved.
        """
        if mode.like is None or len(entry.shape) < 2:
            return None
        stored = self._source.entries.get(mode.like_key)
        if not (mode.on_device or (isinstance(stored, TensorEntry) and stored.form.order == entry.form.order)):
            return None
        like: torch.Tensor = mode.like.tensor if isinstance(mode.like, Piece) else mode.like
        like = torch_private.local_tensor(like) if torch_private.is_dtensor(like) else like
        if nn.parameter.is_lazy(like) or like.layout is not torch.strided:
            return None
        return like if like.is_contiguous() or memory.order_of(like) else None

    def allocate(
        self,
        found: Found,
        shape: Shape,
        boxes: list[tuple[Box, Shape]],
        device: torch.device,
        model: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """A new tensor, to be filled with each box at its offset. It has the strides of a `model` of its shape."""
        entry = found.entry
        assert isinstance(entry, TensorEntry)
        # The shards are checked first, so that a malformed record cannot ask for memory.
        is_grown = self._growth.real(found) is not None
        prepared = [] if is_grown else [self._source.prepare(found, box) for box, _ in boxes]
        dtype = memory.torch_dtype(entry.dtype, found.key)
        strides = model.stride() if model is not None and model.shape == shape else strides_for(shape, entry.form.order)
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        if tensor.is_cpu:
            prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
        views = [memory.box_of(tensor.detach(), at, box.size) for box, at in boxes]
        if is_grown:
            tensor.zero_()
            self.reads += [
                read for (box, _), view in zip(boxes, views, strict=True) for read in self._planned(found, box, view)
            ]
        else:
            self.reads += zip(prepared, views, strict=True)
        return tensor

    def _device(self, key: str, entry: TensorEntry, live: Any, mode: LoadMode) -> torch.device:
        if isinstance(live, torch.Tensor) and not live.is_meta:
            return live.device
        if mode.like is not None and (mode.on_device or entry.shape or entry.form.accelerator or not _is_count(key)):
            like = mode.like.tensor if isinstance(mode.like, Piece) else mode.like
            device: torch.device = self.stand_ins.get(id(like), like).device
            return device
        return self.accelerator() if entry.form.accelerator else torch.device("cpu")

    def accelerator(self) -> torch.device:
        """For a new tensor that was saved from one."""
        current = None if self.to_cpu else Accelerator.find(may_start=True)
        return current.place if current else torch.device("cpu")

    def _mesh_for(self, entry: TensorEntry, like: Any) -> Any:
        """The mesh for a tensor that nothing live is shaped like, such as Adafactor's row averages."""
        sharding = entry.form.sharding
        if torch_private.is_dtensor(like):
            return like.device_mesh if sharding or entry.shape else None
        if sharding is None or like is not None:
            return None
        meshes = [mesh for mesh in self._locator.meshes if mesh.ndim == len(sharding.mesh)]
        return min(meshes, key=lambda mesh: tuple(mesh.shape) != sharding.mesh, default=None)

    def _on_mesh(self, key: str, found: Found, entry: TensorEntry, mesh: Any, device: torch.device) -> Any:
        from torch.distributed.tensor import DTensor, Replicate, Shard

        sharding = entry.form.sharding
        dims = sharding.dims if sharding and len(sharding.dims) == mesh.ndim else (None,) * mesh.ndim
        placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
        share = self._locator.place(mesh, placements, None, entry.shape, key)
        device = device if device.type == mesh.device_type else torch.device(mesh.device_type)
        local = self.allocate(found, share.local_shape or (0,) * len(entry.shape), share.boxes, device)
        stride = strides_for(entry.shape, entry.form.order)
        return DTensor.from_local(local, mesh, placements, shape=torch.Size(entry.shape), stride=stride)


def _is_count(key: str) -> bool:
    """The scalars that torch's optimizers keep on the CPU unless they are fused or capturable."""
    return key.rpartition("/")[2] in ("step", "mu_product")


def _describe(tensor: torch.Tensor) -> str:
    return type(tensor).__name__ if type(tensor) is not torch.Tensor else f"{tensor.layout} {tensor.dtype} tensor"
