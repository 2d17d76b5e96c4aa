"""Each private part of torch that Waypost uses still does what it is used for."""

import importlib
import itertools

import torch
from kit import mlp
from ranks import run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from waypost.errors import UnsavableError
from waypost.state import memory, torch_features, torch_private
from waypost.state.sharding import Locator


def test_every_wrapper_is_where_it_is_looked_for():
    for wrapper in (each for each in torch_features.WRAPPERS if each.home.startswith("torch.")):
        importlib.import_module(wrapper.home)
        assert issubclass(wrapper.find(), torch.nn.Module)
    assert list(torch_private.children(torch.compile(mlp(), backend="eager"))) == ["_orig_mod"]


def test_small_helpers():
    empty, targets = torch.empty(0), [torch.zeros(2), torch.zeros(1, dtype=torch.int32)]
    assert torch_private.storage_id(empty) == torch_private.storage_id(empty.detach())
    assert torch_private.storage_id(empty) != torch_private.storage_id(torch.empty(0))
    torch_private.copy_all(targets, [torch.ones(2), torch.ones(1, dtype=torch.int32)])
    assert [target.tolist() for target in targets] == [[1, 1], [1]]
    assert torch_private.takes_load_hooks(torch.optim.SGD(mlp().parameters()))
    assert torch_private.cuts_of([Partial()], None) is None


def test_boxes_are_where_torch_puts_them():
    def work(rank):
        mesh, locator, checked = init_device_mesh("cpu", (2, 2)), Locator(range(4)), 0
        is_old = not torch_private.strides_unevenly_as_assumed()
        assert not is_old or torch.__version__ < "2.13"
        kinds = [Replicate(), Shard(0), Shard(1), _StridedShard(0, split_factor=2), _StridedShard(1, split_factor=3)]
        for placements in itertools.product(kinds, repeat=2):
            for shape in [(8, 12), (16, 36), (5, 7), (1, 3)]:
                full = torch.arange(shape[0] * shape[1]).view(shape)
                local = full
                for dim, placement in enumerate(placements):
                    if not placement.is_replicate():
                        local = placement._split_tensor(local, 2, with_padding=False)[0][mesh.get_coordinate()[dim]]
                try:
                    share = locator.place(mesh, placements, None, shape, "x")
                except UnsavableError:
                    assert is_old
                    continue
                # There FSDP2 cuts uneven rows over tensor parallelism as later versions do, and this method does not.
                if is_old and shape[0] % 4 and any(type(each) is _StridedShard for each in placements):
                    continue
                assert share.local_shape == local.shape, (placements, shape)
                for box, part in share.parts(local):
                    assert torch.equal(part, memory.box_of(full, *box)), (placements, shape)
                    assert (box, rank) in share.placement.layout(shape, share.replica).pieces(box)
                    checked += 1
        dtensor = distribute_tensor(torch.arange(6.0), mesh, [Shard(0), Replicate()])
        twin = torch_private.dtensor_like(torch_private.local_tensor(dtensor) * 2, dtensor, (1,))
        assert torch_private.is_dtensor(twin) and twin.full_tensor().tolist() == [0, 2, 4, 6, 8, 10]
        return checked

    assert min(run_ranks(4, work)) > 50
