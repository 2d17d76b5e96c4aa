"""Where in a buffer each item of a plan goes, and by which way. Both are worked out once for the buffer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from waypost.device import Device
from waypost.format.layout import strides_for
from waypost.saving.parcels import Delivery, parcels_of
from waypost.saving.payload import StagedBytes
from waypost.saving.plan import SavePlan


class Route(NamedTuple):
    host_positions: Sequence[int]
    """Of the items that a plain call copies: the CPU's, and those of an accelerator without a `Device`."""
    deliveries: list[Delivery]
    devices: list[Device]

    def on_host(
        self, targets: list[torch.Tensor], sources: list[torch.Tensor]
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        if not self.devices:
            return targets, sources
        return [targets[at] for at in self.host_positions], [sources[at] for at in self.host_positions]


class Targets:
    """It holds none of the sources."""

    @torch.inference_mode()
    def __init__(self, plan: SavePlan, sources: Sequence[torch.Tensor], staged: StagedBytes) -> None:
        self.staged, self._plan, maps = staged, plan, staged.memories
        kinds = {(number, source.dtype) for (number, _), source in zip(staged.places, sources, strict=True)}
        bases = {
            (number, dtype): torch.frombuffer(maps[number], dtype=dtype, count=len(maps[number]) // dtype.itemsize)
            for number, dtype in kinds
        }
        self.tensors = [
            bases[number, source.dtype].as_strided(size, strides_for(size, None), offset // source.element_size())
            for size, source, (number, offset) in zip(
                (item.box.size for item in plan.items), sources, staged.places, strict=True
            )
        ]
        """For each item, a tensor like its source."""
        self._route: tuple[list[int], Route] | None = None

    def route(self, sources: Sequence[torch.Tensor]) -> Route:
        if not self._plan.has_accelerator:
            return Route(range(len(sources)), [], [])
        indices = list(map(torch.Tensor.get_device, sources))  # A plan does not say which GPU has a tensor.
        if self._route is None or self._route[0] != indices:
            self._route = indices, self._find_route(sources)
        return self._route[1]

    @torch.inference_mode()
    def _find_route(self, sources: Sequence[torch.Tensor]) -> Route:
        places, devices = self.staged.places, list(map(Device.of, sources))

        def are_neighbours(first: int, second: int) -> bool:
            return places[second] == (places[first][0], places[first][1] + sources[first].nbytes)

        deliveries = []
        for parcel in parcels_of(sources, (at for at, device in enumerate(devices) if device), are_neighbours):
            number, offset = places[parcel.members[0]]
            space = memoryview(self.staged.memories[number])[offset + parcel.start :][: sum(parcel.sizes)]
            deliveries.append(Delivery(parcel, torch.frombuffer(space, dtype=torch.uint8)))
        return Route([at for at, device in enumerate(devices) if not device], deliveries, Device.holding(sources))
