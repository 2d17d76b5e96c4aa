"""A job of thousands of ranks, of which only the first is real.

Rank 0 runs Waypost unchanged, over a real TCPStore, and writes its own shards. Whenever it posts a message, those
of the other ranks are made from it and put into the store. Their shards are never written.
"""

import socket
import time
from contextlib import contextmanager

import msgspec
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import waypost
from waypost.cluster import groups
from waypost.cluster.channel import Channel, Operation
from waypost.cluster.presence import Welcome
from waypost.format.layout import from_runs
from waypost.run.names import shard_name
from waypost.saving.coordinator import Begin, Coordinator, Description, Inventory, Receipt
from waypost.saving.structure import DIGEST_BYTES, abridge, digest_keys
from waypost.training import exchange

LAYOUTS = ("FSDP2", "HSDP", "DDP")


def model(layout, tensors=1000):
    """Rank 0's part of a state dict whose tensors have 20 different shapes."""
    size = dist.get_world_size()
    parts = {f"layers.{n}.weight": torch.rand(4, 8 + n % 20) for n in range(tensors)}
    if layout == "DDP":
        return parts
    shape, placements = ((size,), [Shard(0)]) if layout == "FSDP2" else ((size // 8, 8), [Replicate(), Shard(0)])
    mesh = init_device_mesh("cpu", shape)
    return {name: DTensor.from_local(part, mesh, placements) for name, part in parts.items()}


class Crowd(Channel):
    def __init__(self, size):
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
        super().__init__(self._store, 0, size)
        self.welcome = Welcome("", "crowd", {})
        self.acting_s = 0.0
        """The time spent on being the other ranks."""
        self.received_bytes = 0
        self.coordinator = None

    @property
    def _known(self):
        return self.coordinator._known

    def operation(self, label, timeout_s):
        return _Round(self, label, timeout_s, self.next_prefix())

    def post(self, operation, message, replies):
        began = time.perf_counter()
        ranks = range(1, self.size)
        for start in range(0, len(ranks), 1024):
            keys = [operation._key(rank) for rank in ranks[start : start + 1024]]
            posts = (
                msgspec.msgpack.encode((operation._label, msgspec.msgpack.encode(each)))
                for each in self._messages(ranks[start : start + 1024], message, replies)
            )
            values = [self.board.pack(post, key)[0] for post, key in zip(posts, keys, strict=True)]
            self.received_bytes += sum(map(len, values))
            self._store.multi_set(keys, values)
        self._store.add(operation._key("count"), self.size - 1)
        self.acting_s += time.perf_counter() - began

    def _messages(self, ranks, first, replies):
        if isinstance(first, Description):
            return [Description(b"", first.personal)] * len(ranks)
        if isinstance(first, Inventory):
            return self._contents(ranks, first, next(each for each in replies if isinstance(each, Begin)))
        if isinstance(first, Receipt):
            return self._receipts(ranks, first)
        return [first] * len(ranks)

    def _contents(self, ranks, first, begin):
        """All is as on rank 0, but for the random streams."""
        structure = self._known.structure
        manifest = structure.teams[0].outline.manifest
        keys = digest_keys(manifest, structure.compared)
        own = [at * DIGEST_BYTES for at, key in enumerate(keys) if "/rng/" in key]
        assert own
        template = abridge(first.digests.listed, manifest, structure.compared, begin.suspects)
        for rank in ranks:
            listed = template.listed
            for at in own:
                listed = listed.replace(first.digests.listed[at : at + DIGEST_BYTES], rank.to_bytes(DIGEST_BYTES))
            yield msgspec.structs.replace(first, digests=template._replace(listed=listed))

    def _receipts(self, ranks, first):
        """Files like rank 0's. Rank 1 owns up to all the bytes of tensors that the plan still lacks."""
        plan = self._known.planner._tensors[1]
        writers = {rank for runs in plan.assignments.writers.values() for rank in from_runs(runs)}
        for rank in ranks:
            lacking = (plan.tensor_bytes - first.tensor_bytes) * (rank == 1)
            files = [
                msgspec.structs.replace(file, path=shard_name(file.part, rank, self.size), rank=rank)
                for file in first.files
                if not writers or rank in writers or file.part == "state"
            ]
            yield Receipt(files, lacking)


class _Round(Operation):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._replies = []

    def agree(self, message, decide, *, types):
        self._channel.post(self, message, self._replies)
        self._replies.append(super().agree(message, decide, types=types))
        return self._replies[-1]


@contextmanager
def crowd(size):
    """Make this process rank 0 of `size`."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    begin = Coordinator.begin

    def noting(coordinator, *arguments):
        channel.coordinator = coordinator
        return begin(coordinator, *arguments)

    try:
        channel, Coordinator.begin = Crowd(size), noting
        groups._jobs[dist.group.WORLD] = groups.Job(channel, tuple(range(size))), None
        yield channel
    finally:
        Coordinator.begin = begin
        dist.destroy_process_group()


class _Metered:
    """Counts rank 0's traffic, and makes each of its votes on a snapshot stand for all ranks'."""

    def __init__(self, store, size):
        self._store, self._size, self.requests, self.bytes = store, size, 0, 0

    def __getattr__(self, name):
        def call(*arguments):
            if name == "add" and arguments[0].endswith("/tally"):
                arguments = arguments[0], arguments[1] * self._size
            answer = getattr(self._store, name)(*arguments)
            self.requests += 1
            self.bytes += sum(8 if isinstance(each, int) else len(each or ()) for each in (*arguments, answer))
            return answer

        return call


def traffic(_, size, location, tier, every):
    """Rank 0's requests and bytes in a step, with a snapshot `every` so many. No other rank does more."""
    exchange._EVERY_S = 3600  # Its requests go by the clock, and not by the step.
    with crowd(size) as others:
        state, local = {"model": model("FSDP2", 100)}, waypost.Local(tier, every=every)
        checkpointer = waypost.Checkpointer(location, state, local=local)
        meter = others.board.values = _Metered(others._store, size)
        for step in range(1, 14):
            if step == 4:
                meter.requests = meter.bytes = 0
            checkpointer.maybe_save(step)
            checkpointer.wait()
        return meter.requests / 10, meter.bytes / 10
