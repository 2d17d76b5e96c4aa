"""Dealing out the tensors that all ranks hold alike, as under DDP, so that each is staged by one rank only.

They are compared before staging, since a rank that differs must stage its own copy. So the ranks wait for each other.
If that fails, or finds too little to be worth it, they stop trying: each stages all, and they compare it afterwards.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec
import xxhash

from waypost.cluster.channel import Operation
from waypost.errors import CheckpointError
from waypost.format.layout import to_runs
from waypost.saving.device_digests import device_digests
from waypost.saving.plan import SMALLEST_SPLIT_BYTES
from waypost.state import memory
from waypost.state.manifest import Captured, Part, Spec
from waypost.state.sharding import Placement, Split

_WORTH_BYTES = 64 << 20
_SMALLEST_BYTES = 64 << 10
_PATIENCE_S = 30.0


class Dealer:
    def __init__(self, *, is_on: bool) -> None:
        self._is_on = is_on
        self._equal: set[str] = set()
        self._differed: set[str] = set()

    def sharers(self, ranks: int, size_bytes: int) -> int:
        """Among how many of `ranks` unsharded tensors of this size are expected to be dealt out."""
        return max(ranks, 1) if self._is_on and size_bytes >= _WORTH_BYTES else 1

    @contextmanager
    def excusing(self, operation: Operation) -> Iterator[None]:
        """Around `deal` and what comes before it, so that the others do not wait for a rank that has failed."""
        try:
            yield
        except BaseException:
            self._give_up(operation)
            raise

    def deal(self, operation: Operation, captured: Captured) -> Captured:
        """Call on every rank. What is equal on all is described as a DTensor would be, of which each stages a share."""
        if not self._is_on or operation.size == 1:
            return captured
        candidates = self._candidates(captured)
        if sum(candidates.values()) < _WORTH_BYTES:
            self._give_up(operation)
            return captured
        digests, aside = live_digests(captured, list(candidates)), operation.aside("replicas", _PATIENCE_S)
        try:
            equal = list(digests)
            if not aside.agree(overall_digest(digests), lambda each: len(set(each)) == 1, types=(bytes, bool)):
                equal = aside.agree(digests, _equal_keys, types=(dict[str, bytes], list[str]))
        except CheckpointError:  # All have this same outcome. If the cause is grave, the save itself will meet it.
            self._is_on = False
            return captured
        self._equal = set(equal)
        self._differed |= candidates.keys() - self._equal
        self._is_on = sum(map(candidates.__getitem__, equal)) >= _WORTH_BYTES
        return _dealt(captured, {key: candidates[key] for key in equal}, operation.rank, operation.size)

    def deal_as_before(self, captured: Captured, rank: int, ranks: int) -> tuple[Captured, bytes]:
        """With no word to the others. Also returns a digest of what was taken to be equal, to be compared later."""
        if not (self._is_on and self._equal):
            return captured, b""
        sizes = {key: size for key, size in self._candidates(captured).items() if key in self._equal}
        return _dealt(captured, sizes, rank, ranks), overall_digest(live_digests(captured, list(sizes)))

    def _candidates(self, captured: Captured) -> dict[str, int]:
        manifest = captured.manifest
        sizes = {
            index: spec.size_bytes
            for index, spec in enumerate(manifest.specs)
            if spec.size_bytes >= _SMALLEST_BYTES and not (spec.placement or spec.in_pieces or spec.form.numpy)
        }
        return {
            key: sizes[index]
            for key, index in manifest.tensors.items()
            if index in sizes and key not in manifest.aliases and key not in self._differed
        }

    def _give_up(self, operation: Operation) -> None:
        if self._is_on and operation.size > 1:
            self._is_on = False
            operation.aside("replicas", _PATIENCE_S).call_off()


def overall_digest(digests: dict[str, bytes]) -> bytes:
    return xxhash.xxh3_128_digest(msgspec.msgpack.encode(digests, order="sorted"))


def _equal_keys(digests: list[dict[str, bytes]]) -> list[str]:
    return [key for key, digest in digests[0].items() if all(each.get(key) == digest for each in digests)]


def live_digests(captured: Captured, keys: Sequence[str]) -> dict[str, bytes]:
    """Of all that decides how each is stored."""
    tensors = {key: captured.tensors[captured.parts[key][0].tensor] for key in keys}
    on_devices = {key: tensor for key, tensor in tensors.items() if not tensor.is_cpu}
    sums = dict(zip(on_devices, device_digests(list(on_devices.values())), strict=True))
    tied: dict[str, list[str]] = {}
    for key, first in captured.manifest.aliases.items():
        tied.setdefault(first, []).append(key)
    digests = {}
    for key, tensor in tensors.items():
        spec = captured.manifest.specs[captured.manifest.tensors[key]]
        parts = [(each, captured.manifest.specs[captured.manifest.tensors[each]].part) for each in tied.get(key, ())]
        digest = xxhash.xxh3_128(msgspec.msgpack.encode((spec.dtype, spec.shape, spec.part, parts)))
        digest.update(sums[key] if key in sums else memory.bytes_of(memory.raw_copy(tensor)))
        digests[key] = digest.digest()
    return digests


def _dealt(captured: Captured, sizes: dict[str, int], rank: int, ranks: int) -> Captured:
    manifest, even_share = captured.manifest, sum(sizes.values()) // ranks
    specs, tensors = manifest.specs.copy(), manifest.tensors.copy()
    parts, replicas, shares = captured.parts.copy(), captured.replicas.copy(), {}
    for key in [*sizes, *(key for key, first in manifest.aliases.items() if first in sizes)]:
        if (index := tensors[key]) not in shares:
            placement = _placement(spec := specs[index], ranks, even_share)
            coordinate = divmod(rank, placement.mesh[1])
            shares[index] = len(specs), placement.local(spec.shape, coordinate)[1]
            replicas[len(specs)] = placement.replica_at(coordinate)
            specs.append(msgspec.structs.replace(spec, placement=placement))
        tensors[key], boxes = shares[index]
        parts[key] = [Part(box, parts[key][0].tensor, box.offset) for box, _ in boxes]
    manifest = msgspec.structs.replace(manifest, specs=specs, tensors=tensors)
    return dataclasses.replace(captured, manifest=manifest, parts=parts, replicas=replicas)


def _placement(spec: Spec, ranks: int, even_share: int) -> Placement:
    """A tensor that would leave its rank with too much, as an embedding might, is divided by rows."""
    most = min(spec.shape[0], spec.size_bytes // SMALLEST_SPLIT_BYTES) if spec.size_bytes > even_share // 2 else 1
    count = max(each for each in range(1, max(1, min(most, ranks)) + 1) if ranks % each == 0)
    return Placement((ranks // count, count), to_runs(range(ranks)), (Split(1, 0, 1),))
