"""Waypost, its peers at their best settings, and the bare operation, behind one interface. Call on every rank."""

import itertools
import os
import shutil
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import waypost
from benchmarks.harness import aligned_pages, read_directly, warm_pages, write_directly
from benchmarks.workloads import as_state_dict, local_tensors


class Writing(NamedTuple):
    """The part of an asynchronous save that runs in the background."""

    done: Callable[[], bool]
    wait: Callable[[], object]


class Contender:
    """Each has `save()` and `load()`, which block, and `start()`, which returns a `Writing`.

    Peers get a state dict that is built here, outside their time. Waypost gets the model and the optimizer.
    """

    syncs = True
    """Whether `save()` makes its files durable."""
    own_rows = ("stall", "save", "load", "reshard")
    """The kinds of row that it takes part in."""
    fresh_memory = 1.25
    """How much memory a save or a load takes anew, the files included, as a multiple of the state."""

    def __init__(self, state, folder, *, overlap=False, reshard=False):
        self.state, self.plain = state, as_state_dict(state)
        self.size = sum(tensor.nbytes for tensor in local_tensors(self.plain))
        self.folder, self.path = folder, folder / "checkpoint"
        self.overlap, self.reshard = overlap, reshard
        folder.mkdir(exist_ok=True)

    def prepare(self):
        """What a job does once, at its start, in order to save asynchronously."""

    def hold(self):
        """After `start()`, return once the optimizer may change the state."""

    def close(self):
        pass

    def state_dict(self):
        """The tensors that `load()` fills."""
        return self.plain

    def warm(self):
        warm_pages(int(self.size * self.fresh_memory))

    def clear(self):
        dist.barrier()
        if dist.get_rank() == 0 and self.path.exists():
            shutil.rmtree(self.path)
        dist.barrier()

    def sync(self):
        self._on_files(os.fsync)

    def cache(self):
        """Bring the checkpoint into the page cache."""

        def read(descriptor):
            while os.read(descriptor, 1 << 20):
                pass

        self._on_files(read)

    def evict(self):
        """Drop the checkpoint from the page cache."""
        self.sync()
        self._on_files(lambda descriptor: os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED))

    def _on_files(self, action):
        dist.barrier()
        files = sorted((path for path in self.path.rglob("*") if path.is_file()), key=lambda p: (p.stat().st_size, p))
        for path in files[dist.get_rank() :: dist.get_world_size()]:
            with open(path, "rb") as file:
                action(file.fileno())
        dist.barrier()


class Bare(Contender):
    """One copy into warm memory, one file written and synced, or one file read, with no checks."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.tensors, self.file = local_tensors(self.plain), self.path / str(dist.get_rank())
        buffers = [memoryview(tensor.view(-1).numpy()).cast("B") for tensor in self.tensors]
        self.batches = [buffers[start : start + 1024] for start in range(0, len(buffers), 1024)]

    def prepare(self):
        self.copies = [torch.zeros_like(tensor) for tensor in self.tensors]

    def start(self):
        torch._foreach_copy_(self.copies, self.tensors)
        return Writing(lambda: True, lambda: None)

    def save(self):
        self.path.mkdir(exist_ok=True)
        with open(self.file, "wb", buffering=0) as file:
            for batch in self.batches:
                os.writev(file.fileno(), batch)
            os.fsync(file.fileno())

    def load(self):
        with open(self.file, "rb", buffering=0) as file:
            for batch in self.batches:
                os.readv(file.fileno(), batch)


class Hashed(Bare):
    """One file read and hashed, a MiB at a time, while the bytes are still in the processor's cache."""

    def load(self):
        with open(self.file, "rb", buffering=0) as file:
            for buffer in itertools.chain.from_iterable(self.batches):
                for start in range(0, len(buffer), 1 << 20):
                    file.readinto(piece := buffer[start : start + (1 << 20)])
                    xxhash.xxh3_64_digest(piece)


class Direct(Bare):
    """For a disk: one buffer, written or read past the page cache, with four requests of 16 MiB in flight."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.memory = aligned_pages(self.size)
        self.flat = torch.frombuffer(self.memory, dtype=torch.uint8)
        self.flat[: self.size] = torch.cat([tensor.view(-1).view(torch.uint8) for tensor in self.tensors])

    def state_dict(self):
        return {"all": self.flat}

    def save(self):
        self.path.mkdir(exist_ok=True)
        write_directly(self.file, self.memory)

    def load(self):
        read_directly(self.file, self.memory)


class Waypost(Contender):
    checkpointer = None
    saved = None
    """The checkpoint of the last asynchronous save, until it is cleared."""
    keep = None

    def prepare(self):
        self.checkpointer = waypost.Checkpointer(self.folder / "run", self.state, overlap=self.overlap, keep=self.keep)
        self.steps = itertools.count(self.checkpointer.resume() + 1)

    def start(self):
        pending = self.checkpointer.save(next(self.steps))

        def wait():
            self.saved = pending.wait()

        return Writing(pending.done, wait)

    def hold(self):
        if self.overlap:
            self.state["optim"].step()  # There are no gradients, so this is the wait and little else.

    def save(self):
        waypost.save(self.path, self.state)

    def load(self):
        waypost.load(self.folder / "run" if self.saved else self.path, self.state)

    def state_dict(self):
        return as_state_dict(self.state)

    def clear(self):
        super().clear()
        if self.saved and dist.get_rank() == 0:
            shutil.rmtree(self.saved.url)
        self.saved = None

    def close(self):
        if self.checkpointer:
            self.checkpointer.close()


class Keeping(Waypost):
    """Each asynchronous save takes the place of the one before, which retention deletes."""

    keep = waypost.Keep(last=1)

    def clear(self):
        if self.checkpointer:
            self.checkpointer.wait()
        Contender.clear(self)


class Dcp(Contender):
    """With cached plans and a reused stager, writing on a thread."""

    @cached_property
    def planner(self):
        return dcp.DefaultSavePlanner(enable_plan_caching=True)

    def prepare(self):
        options = StagingOptions(
            use_pinned_memory=False,
            use_shared_memory=False,
            use_async_staging=self.overlap,
            use_non_blocking_copy=False,
        )
        self.stager, self.group = DefaultStager(options), dist.new_group(backend="gloo")

    def start(self):
        self.response = dcp.async_save(
            self.plain,
            storage_writer=dcp.FileSystemWriter(self.path),
            planner=self.planner,
            process_group=self.group,
            async_stager=self.stager,
        )
        future = self.response.upload_completion if self.overlap else self.response
        return Writing(future.done, future.result)

    def hold(self):
        if self.overlap:
            self.response.staging_completion.result()

    def save(self):
        dcp.save(self.plain, storage_writer=dcp.FileSystemWriter(self.path), planner=self.planner)

    def load(self):
        dcp.load(self.plain, checkpoint_id=self.path)


class TorchSnapshot(Contender):
    syncs = False
    fresh_memory = 2.25

    def __init__(self, *args, **options):
        import torchsnapshot

        super().__init__(*args, **options)
        self.snapshot = torchsnapshot.Snapshot
        self.items = {name: torchsnapshot.StateDict(item) for name, item in self.plain.items()}
        self.replicated = ["optim/*/step"] if self.reshard else None

    def start(self):
        pending = self.snapshot.async_take(str(self.path), self.items)
        return Writing(pending.done, pending.wait)

    def save(self):
        self.snapshot.take(str(self.path), self.items, replicated=self.replicated)

    def load(self):
        self.snapshot(str(self.path)).restore(self.items)

    def state_dict(self):
        return {name: dict(item) for name, item in self.items.items()}


class TorchCheckpointing(Contender):
    syncs = use_direct_io = False
    own_rows = ("stall", "save", "load")  # Its resharding needs CUDA.
    background = None

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.blocking = self._manager("with_sync_save")

    def _manager(self, kind):
        from torch_checkpointing import CheckpointManager, ItemSpec
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        config = getattr(CheckpointManager.Config, kind)()
        config.storage_config = LocalFileSystemStorageConfig(use_direct_io=self.use_direct_io)
        config.default = ItemSpec(resharder=None)
        return config.build()

    def prepare(self):
        self.background = self._manager("with_async_save")
        self.background.prewarm_staging(self.plain)

    def start(self):
        future = self.background.save(str(self.path), self.plain)
        return Writing(future.done, future.result)

    def hold(self):
        with self.background.lock():
            pass

    def save(self):
        self.blocking.save(str(self.path), self.plain)

    def load(self):
        self.blocking.load(str(self.path), into=self.plain)

    def close(self):
        for manager in filter(None, (self.background, self.blocking)):
            manager.close()


class DirectTorchCheckpointing(TorchCheckpointing):
    """The table shows the better of its two settings, row by row."""

    use_direct_io = True


CONTENDERS = {
    "bare": Bare,
    "hashed": Hashed,
    "direct": Direct,
    "waypost": Waypost,
    "keeping": Keeping,
    "dcp": Dcp,
    "torchsnapshot": TorchSnapshot,
    "torch_checkpointing": TorchCheckpointing,
    "torch_checkpointing+direct": DirectTorchCheckpointing,
}
