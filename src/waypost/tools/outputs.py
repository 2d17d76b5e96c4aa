"""The files of an export, planned from a checkpoint's record before any tensor is read."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from waypost.convert import dcp_files, hugging_face
from waypost.convert.arranging import take
from waypost.convert.torch_writer import Archive
from waypost.errors import MismatchError
from waypost.format import containers
from waypost.format.keys import ancestors, item_of, unescape
from waypost.format.record import TensorEntry
from waypost.format.values import ENTRY, Tree, type_of
from waypost.loading.checkpoint import Checkpoint
from waypost.loading.contents import PlainDecoder
from waypost.loading.slabs import TensorStream
from waypost.loading.tensors import CheckpointReader
from waypost.run.reader import Found, first_held, variants
from waypost.run.stored import Stored
from waypost.state import memory
from waypost.state.restore import LoadPlan
from waypost.state.restorer import Terms
from waypost.state.small_values import SmallDecoder
from waypost.state.unpacking import Unpacker
from waypost.storage.replacing import NewFile

_CASTABLE = ("float16", "bfloat16", "float32", "float64")


def small_file(name: str, data: bytes) -> NewFile:
    return NewFile(name, len(data), [memoryview(data)])


class ExportPlan(PlainDecoder):
    """The chosen items as plain data, with a tensor on the meta device in place of each stored one."""

    def __init__(self, stored: Stored, only: list[str], dtype: str | None, format: str) -> None:
        self._source = CheckpointReader(stored)
        super().__init__(self._source)
        self._dtype, self._format, self._is_one = dtype, format, len(only) == 1
        self._stand_ins: dict[tuple[str, int | None], torch.Tensor] = {}
        self._origins: dict[int, Found] = {}
        self._unpacked: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """By the id of a stand-in for a tensor in packed rows: the stand-in, and the tensor."""
        names, url = self._source.items, stored.url
        wanted = {item_of(key.strip("/")) for key in only}
        items = {unescape(n): self.decode(ENTRY, n) if not only or n in wanted else None for n in names}
        self._state = {unescape(key.strip("/")): take(items, key, url) for key in only} if only else items
        self.notes: list[str] = []
        if self.varied:
            self.notes.append(
                f"The ranks differed in {len(self.varied)} of the keys, such as {self.varied[0]}; "
                "the first rank's were taken."
            )

    def tensor(self, key: str, held: Found) -> torch.Tensor:
        entry = held.entry
        assert isinstance(entry, TensorEntry)
        if (held.key, held.rank) not in self._stand_ins:
            # Scalars are left alone: in bfloat16, Adam's step count would be rounded.
            dtype = self._dtype if self._dtype and entry.dtype in _CASTABLE and entry.shape else entry.dtype
            stand_in = torch.empty(entry.shape, dtype=memory.torch_dtype(dtype, key), device="meta")
            self._stand_ins[held.key, held.rank], self._origins[id(stand_in)] = stand_in, held
        return self._stand_ins[held.key, held.rank]

    def small(self, tree: Tree, key: str | None) -> Any:
        if (type_of(tree) or "").startswith("torch_"):
            return SmallDecoder().special(tree, key, None)
        return super().small(tree, key)

    def packed(self, description: Tree, key: str) -> Any:
        """Rows are read at once, since they have to be taken apart."""

        def stand_ins(column: dict[str, Any]) -> list[torch.Tensor]:
            data = column["data"] if column["is"] == "tensors" else memory.array_as_tensor(column["data"])
            if self._dtype and memory.DTYPE_NAMES[data.dtype] in _CASTABLE and data.dim() > 1:
                data = data.to(memory.DTYPES[self._dtype])
            pairs = [(torch.empty_like(row, device="meta"), row) for row in data.unbind()]
            self._unpacked |= {id(pair[0]): pair for pair in pairs}
            return [stand_in for stand_in, _ in pairs]

        owner = next(each for each in (key, *ancestors(key)) if each in self._source.entries)
        plan, rank = LoadPlan(self._source, Terms(), detached=True), next(variants(self._source, owner))[0]
        return Unpacker(key, self, stand_ins, plain=True).whole(
            plan.read_now(description, key, as_rank=rank, to_cpu=True)
        )

    def optimizer(self, groups: list[dict[str, Any]], state: dict[str, Any]) -> dict[str, Any]:
        """As `get_state_dict` gives it or, for torch, as `Optimizer.load_state_dict` takes it."""
        keys = [key for group in groups for key in group["params"]]
        is_named = not any(key.startswith("%#") for key in keys)
        owners = {key.rpartition("/")[0] for key in keys}
        names = {key: unescape(key.rpartition("/")[2] if len(owners) == 1 else key) for key in keys}
        ids: dict[str, Any] = names if is_named and self._format != "torch" else dict(zip(keys, itertools.count()))
        for group in groups:
            if is_named and self._format == "torch":
                group["param_names"] = [names[key] for key in group["params"]]
            group["params"] = [ids[key] for key in group["params"]]
        return {"state": {ids[key]: each for key, each in state.items()}, "param_groups": groups}

    def outputs(self, file_name: str | None, max_shard_bytes: int) -> list[NewFile]:
        """In the order in which to write them, with the one that makes them a whole last."""
        if self._format == "safetensors":
            return self._safetensors(file_name, max_shard_bytes)
        if file_name:
            archive = Archive(next(iter(self._state.values())) if self._is_one else self._state)
            return [NewFile(file_name, archive.size, archive.chunks(self._stream(archive.tensors)))]
        folder = dcp_files.DcpFiles({key.rpartition("/")[2]: value for key, value in self._state.items()})
        data = NewFile(dcp_files.DATA_NAME, folder.size, folder.chunks(self._stream(folder.tensors)))
        return [data, small_file(dcp_files.METADATA_NAME, folder.metadata)]

    def _stream(self, tensors: list[torch.Tensor]) -> Callable[[], Iterator[memoryview]]:
        """Gives the bytes of one of `tensors` after another."""
        stored = [(self._origins[id(t)], memory.DTYPE_NAMES[t.dtype]) for t in tensors if id(t) in self._origins]
        stream, coming = TensorStream(self._source, stored), iter(tensors)

        def next_tensor() -> Iterator[memoryview]:
            unpacked = self._unpacked.get(id(next(coming)))
            return iter([memory.bytes_of(unpacked[1])]) if unpacked else stream.next_tensor()

        return next_tensor

    def _with_header(self, header: bytes, tensors: list[torch.Tensor]) -> Iterator[memoryview]:
        yield memoryview(header)
        next_tensor = self._stream(tensors)
        for _ in tensors:
            yield from next_tensor()

    def _safetensors(self, file_name: str | None, max_shard_bytes: int) -> list[NewFile]:
        by_item = {name: found for name, value in self._state.items() if (found := list(_tensors_in(value, ())))}
        if not by_item:
            raise MismatchError(
                "There are no tensors to export, and safetensors holds nothing else. Use --format torch."
            )
        tensors = {
            "/".join(path if len(by_item) == 1 and path else (name, *path)): tensor
            for name, found in by_item.items()
            for path, tensor in found
        }
        if len(tensors) < sum(map(len, by_item.values())):
            raise MismatchError("Two tensors would have one name in safetensors. Use --format torch.")
        if len(by_item) > 1:
            self.notes.append(
                f"Names start with their item ({', '.join(by_item)}). For a model that transformers loads, "
                "choose it with --only."
            )
        if left_out := [name for name in self._state if name not in by_item]:
            self.notes.append(f"safetensors holds only tensors, so these were left out: {', '.join(left_out)}.")
        outputs = self.weights_files(tensors, file_name, None if file_name else max_shard_bytes)
        if not file_name and len(by_item) == 1:
            config = hugging_face.model_config(Checkpoint(self._source.stored).config, self._dtype)
            outputs[:0] = [small_file(hugging_face.CONFIG_NAME, config)] if config else []
        return outputs

    def weights_files(self, tensors: dict[str, torch.Tensor], name: str | None, max_bytes: int | None) -> list[NewFile]:
        """Stand-ins as safetensors: one file called `name`, or else as transformers names them, the index last."""
        files, index = hugging_face.plan_files(tensors, max_bytes)
        outputs = [
            NewFile(
                name or file.name,
                len(file.header) + sum(tensor.nbytes for tensor in file.tensors),
                self._with_header(file.header, file.tensors),
            )
            for file in files
        ]
        return outputs + ([small_file(hugging_face.INDEX_NAME, index)] if index else [])

    def stand_in(self, source: str | torch.Tensor, dtype: str) -> torch.Tensor:
        """A new one, for the tensor at a key or for one in memory. `dtype` gives way to the export's own."""
        wanted = memory.torch_dtype(self._dtype if self._dtype and dtype in _CASTABLE else dtype, self._source.url)
        if isinstance(source, str):
            held = first_held(self._source, source)
            assert isinstance(held.entry, TensorEntry)
            self._origins[id(made := torch.empty(held.entry.shape, dtype=wanted, device="meta"))] = held
        else:
            made = torch.empty(source.shape, dtype=wanted, device="meta")
            self._unpacked[id(made)] = made, source.to(wanted).contiguous()
        return made


def _tensors_in(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif branch := containers.split(value):
        for _, name, child in branch.named():
            yield from _tensors_in(child, (*path, str(name)))
