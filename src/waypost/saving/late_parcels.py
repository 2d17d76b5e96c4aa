"""Parcels that leave their GPU while the next forward and backward run, and the proof that nothing changed them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

import torch

from waypost.device import Device
from waypost.saving.device_digests import RowSums
from waypost.saving.parcels import PARCEL_BYTES, Delivery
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
        self._deliveries, self._keys, self._before, self._after = deliveries, keys, RowSums(), RowSums()
        # An alias keeps the values of this moment, also if the tensor is given other memory, as by `.to()`.
        self._sources = list(map(torch.Tensor.detach, sources)) if deliveries else []
        self._devices = Device.holding(sources[parcel.members[0]] for parcel, _ in deliveries)
        for parcel, _ in deliveries:
            self._before.add(parcel, parcel.packed(sources))

    @torch.inference_mode()
    def copy(self) -> None:
        """On any thread. The lanes take turns, so that one is summed while the other is sent."""
        try:
            for number, (parcel, target) in enumerate(self._deliveries):
                held = [self._sources[at] for at in parcel.members]
                # Offloading may have freed a storage. Then the parcel has no sums, and counts as changed.
                if all(map(memory.has_memory, held)) and (device := Device.of(held[0])):
                    with device.aside(number % Device.LANES):
                        self._after.add(parcel, packed := parcel.packed(self._sources, is_private=True))
                        target.copy_(packed, non_blocking=True)
                        del packed
        finally:
            for device in self._devices:
                for lane in range(Device.LANES):
                    with device.aside(lane):
                        device.mark().synchronize()
            self._sources = []

    def miscopied(self) -> list[str]:
        """After `copy`, the keys of the tensors that the host does not have as they were."""
        with ExitStack() as stack:
            for device in self._devices:
                stack.enter_context(device.aside())
            before, after = self._before.digests(), self._after.digests()
        return [self._keys[at] for at, digest in before.items() if after.get(at) != digest]
