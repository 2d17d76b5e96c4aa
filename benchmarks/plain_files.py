"""Peers that write one file for each rank. They cannot save beside training, or load on other ranks."""

import torch
import torch.distributed as dist

from benchmarks.contenders import Contender
from benchmarks.workloads import local_tensors


class PlainFile(Contender):
    """It gets this rank's own tensors in one flat dict, and so never meets a DTensor."""

    syncs = False
    own_rows = ("save", "load")

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.tensors = {str(number): tensor.detach() for number, tensor in enumerate(local_tensors(self.plain))}
        self.file = self.path / str(dist.get_rank())

    def save(self):
        self.path.mkdir(exist_ok=True)
        self.write()

    def fill(self, read):
        torch._foreach_copy_(list(self.tensors.values()), list(map(read, self.tensors)))


class TorchSave(PlainFile):
    """The load maps the file, which spares a copy."""

    def write(self):
        torch.save(self.tensors, self.file)

    def load(self):
        self.fill(torch.load(self.file, mmap=True).get)


class Safetensors(PlainFile):
    def write(self):
        from safetensors.torch import save_file

        save_file(self.tensors, self.file)

    def load(self):
        from safetensors import safe_open

        with safe_open(self.file, "pt") as file:
            self.fill(file.get_tensor)


class FastSafetensors(Safetensors):
    """It only reads, so the file is written by safetensors."""

    own_rows = ("load",)

    def load(self):
        from fastsafetensors import fastsafe_open

        with fastsafe_open(str(self.file), nogds=True) as file:
            self.fill(file.get_tensor)


class DeepSpeedFast(TorchSave):
    """DeepSpeed's `FastFileWriter`, with two buffers of 32 MiB. It only writes, and needs libaio and a compiler."""

    own_rows, syncs = ("save",), True

    def __init__(self, *args, **options):
        from deepspeed.io import FastFileWriterConfig
        from deepspeed.ops.op_builder import AsyncIOBuilder

        super().__init__(*args, **options)
        handle = AsyncIOBuilder().load(verbose=False).aio_handle(8 << 20, 8, False, True, 1)
        buffer = handle.new_cpu_locked_tensor(64 << 20, torch.empty(0, dtype=torch.uint8))
        self.config = FastFileWriterConfig(dnvme_handle=handle, pinned_tensor=buffer)

    def write(self):
        from deepspeed.io import FastFileWriter

        writer = FastFileWriter(str(self.file), self.config)
        writer.save(self.tensors)
        writer.close()


PLAIN_FILES = {
    "torch.save": TorchSave,
    "safetensors": Safetensors,
    "fastsafetensors": FastSafetensors,
    "deepspeed": DeepSpeedFast,
}
