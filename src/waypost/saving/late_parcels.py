"""Parcels that leave their GPU while the next forward and backward run, and the proof that nothing changed them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from waypost.device import Device, aside
from waypost.saving.device_digests import RowSums
from waypost.saving.parcels import PARCEL_BYTES, Delivery, send
from waypost.state import memory


def has_room_beside_training(device: Device) -> bool:
    """The copy runs while training needs the most memory. Each lane takes a parcel, and twice that for its sums."""
    return device.free_bytes >= 3 * (Device.LANES * 3 * PARCEL_BYTES)


class LateParcels:
    """Make it on the training thread, and wait for that thread's streams before `copy`.

    Each parcel is first copied on its device. Both its sums and the host's bytes come from that private copy, so even
    a write that is undone a moment later shows in the sums if it is in the bytes.
    """

    @torch.inference_mode()
    def __init__(self, deliveries: list[Delivery], sources: Sequence[torch.Tensor], keys: Sequence[str]) -> None:
        self._deliveries, self._keys, self._before = deliveries, keys, RowSums()
        self._after: RowSums | None = RowSums()
        # An alias keeps the values of this moment, also if the tensor is given other memory, as by `.to()`.
        self._sources = list(map(torch.Tensor.detach, sources)) if deliveries else []
        self._devices = Device.holding(sources[parcel.members[0]] for parcel, _ in deliveries)
        for parcel, _ in deliveries:
            self._before.add(parcel, parcel.packed(sources))

    @torch.inference_mode()
    def copy(self) -> None:
        """On any thread. The lanes take turns, so that one is summed while the other is sent."""
        try:
            for number, delivery in enumerate(self._deliveries):
                held = [self._sources[at] for at in delivery.parcel.members]
                # Offloading may have freed a storage. Then the parcel has no sums, and counts as changed.
                if all(map(memory.has_memory, held)):
                    with aside(Device.holding(held[:1]), number % Device.LANES):
                        self._send(delivery)
        finally:
            for lane in range(Device.LANES):
                with aside(self._devices, lane):
                    for device in self._devices:
                        device.mark().synchronize()
            self._sources = []

    def _send(self, delivery: Delivery) -> None:
        if self._after:
            try:
                self._after.add(delivery.parcel, packed := delivery.parcel.packed(self._sources, is_private=True))
                delivery.target.copy_(packed, non_blocking=True)
                return
            except torch.OutOfMemoryError:  # Training has taken the room, so the host will take all the sums.
                self._after = None
        send([delivery], self._sources)

    @torch.inference_mode()
    def miscopied(self) -> list[str]:
        """After `copy`, the keys of the tensors that the host does not have as they were."""
        sums = self._after or RowSums()
        for parcel, target in () if self._after else self._deliveries:
            sums.add(parcel, target)
        with aside(self._devices):
            before, after = self._before.digests(), sums.digests()
        return [self._keys[at] for at, digest in before.items() if after.get(at) != digest]
