"""Sparse tensors, as the dense tensors that they are made of."""

from __future__ import annotations

from typing import Any

import torch

from waypost.errors import UnsavableError
from waypost.state import torch_private


def split(tensor: torch.Tensor, key: str) -> dict[str, Any]:
    tensor = tensor.detach()
    common = {"layout": tensor.layout, "size": tensor.shape}
    if tensor.layout is torch.sparse_coo:
        # As they are: coalescing would add the values up in another order than training will.
        indices, values = torch_private.coo_parts(tensor)
        return {**common, "indices": indices, "values": values, "coalesced": tensor.is_coalesced()}
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        compressed, plain = tensor.crow_indices(), tensor.col_indices()
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        compressed, plain = tensor.ccol_indices(), tensor.row_indices()
    else:
        raise UnsavableError(f"{key} has the layout {tensor.layout}. Save its to_dense().")
    return {**common, "compressed": compressed, "indices": plain, "values": tensor.values()}


def build(parts: dict[str, Any]) -> torch.Tensor:
    common = {"size": parts["size"], "device": parts["values"].device, "check_invariants": True}
    if parts["layout"] is torch.sparse_coo:
        return torch.sparse_coo_tensor(parts["indices"], parts["values"], is_coalesced=parts["coalesced"], **common)
    return torch.sparse_compressed_tensor(
        parts["compressed"], parts["indices"], parts["values"], layout=parts["layout"], **common
    )
