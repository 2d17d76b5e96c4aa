"""A GPU that runs nothing until it is waited for, put in place of `torch.cuda`.

Its tensors are CPU tensors whose storage is marked. An operation on them joins the queue of the thread's stream, and
its result holds rubbish until something waits for that queue. So a missing wait always gives wrong bytes, where on a
real GPU it only sometimes does.
"""

import sys
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import waypost
from waypost import device

PLACE = torch.device("cuda", 0)
SOURCE = Path(waypost.__file__).parent
aten, Generator = torch.ops.aten, torch.Generator


def is_on_gpu(value):
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    with torch._C.DisableTorchFunction():
        return value.layout is torch.strided and getattr(value.untyped_storage(), "on_gpu", False)


def placed(tensor, *, on_gpu):
    tensor.untyped_storage().on_gpu = on_gpu
    return tensor


def rubbish_like(tensor):
    made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    made.untyped_storage().fill_(0x5A)
    return made


class Stream:
    def __init__(self, gpu):
        self.gpu, self.work, self.done = gpu, [], 0

    def run(self, end=None):
        with (
            self.gpu.lock,
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch.inference_mode(),
            torch._C._AutoDispatchBelowADInplaceOrView(),  # The change was counted when it was queued.
        ):
            while self.done < (len(self.work) if end is None else end):
                work, self.work[self.done] = self.work[self.done], None
                self.done += 1
                work()

    def synchronize(self):
        if self.gpu.waits():
            self.run()

    def wait_stream(self, other):
        if self.gpu.waits():
            end = len(other.work)
            self.work.append(lambda: other.run(end))

    def record_event(self):
        end = len(self.work)
        return SimpleNamespace(query=lambda: self.done >= end, synchronize=lambda: self.gpu.waits() and self.run(end))

    def is_capturing(self):
        return False


class Gpu:
    """`sites` are the places in Waypost that have waited. That in `skipped` no longer does."""

    def __init__(self, skipped):
        self.skipped, self.sites = skipped, set()
        self.lock, self.streams, self.thread = threading.RLock(), [], threading.local()
        self.default, self.generator = self.new_stream(), Generator().manual_seed(0)
        self.pinned, self.pinners, self.can_pin = {}, set(), True

    def new_stream(self, *_):
        self.streams.append(Stream(self))
        return self.streams[-1]

    def current_stream(self, *_):
        return getattr(self.thread, "stream", self.default)

    @contextmanager
    def stream(self, stream):
        before, self.thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.thread.stream = before

    def waits(self):
        frame, site = sys._getframe(2), []
        while Path(frame.f_code.co_filename).is_relative_to(SOURCE):
            site.append((Path(frame.f_code.co_filename).name, frame.f_lineno))
            frame = frame.f_back
            if site[-1][0] != "device.py":
                break
        if site:
            self.sites.add(tuple(site))
        return tuple(site) != self.skipped

    def launch(self, work):
        if error := vars(self.thread).pop("error", None):
            raise RuntimeError(error)
        self.current_stream().work.append(work)

    def own_generator(self):
        with torch._C._DisableTorchDispatch():
            return Generator().manual_seed(int(torch.randint(1 << 62, (), generator=self.generator)))

    def register(self, address, size, _flags):
        self.pinners.add(threading.current_thread())
        if not self.can_pin:
            self.thread.error = "CUDA error: out of memory"
            return 2
        assert address not in self.pinned
        self.pinned[address] = size
        return 0

    def unregister(self, address):
        del self.pinned[address]
        return 0

    def is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - start <= size - tensor.nbytes for start, size in self.pinned.items())


class Placing(TorchFunctionMode):
    """What Python sees of where a tensor is."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            answers = {"is_cuda": True, "is_cpu": False, "device": PLACE}
            if (asked := getattr(func.__self__, "__name__", "")) in answers and is_on_gpu(args[0]):
                return answers[asked]
        elif name in ("to", "cpu", "cuda"):
            return self.move(func, name, args, kwargs)
        elif name == "is_pinned":
            return self.gpu.is_pinned(args[0])
        elif name in ("tolist", "__repr__") and is_on_gpu(args[0]):
            self.gpu.current_stream().run()
        elif name != "_parse_to" and (kind := kwargs.get("device") and torch.device(kwargs["device"]).type):
            if kind == "cuda" and name in ("rand", "randn"):
                kwargs["generator"] = self.gpu.own_generator()
            kwargs.pop("pin_memory", None)
            if kind != "meta":
                return placed(func(*args, **kwargs | {"device": "cpu"}), on_gpu=kind == "cuda")
        return func(*args, **kwargs)

    def move(self, func, name, args, kwargs):
        source, *rest = args
        copy = kwargs.pop("copy", False)
        if name == "to" and rest and isinstance(rest[0], torch.Tensor):
            rest = [PLACE if is_on_gpu(rest[0]) else rest[0].device, rest[0].dtype]
        place, dtype, non_blocking, _ = torch._C._nn._parse_to(*(rest if name == "to" else [name]), **kwargs)
        on_gpu = is_on_gpu(source) if place is None else place.type == "cuda"
        if on_gpu == is_on_gpu(source):
            return source.to("cpu" if on_gpu else place, dtype, copy=copy)
        with torch._C._DisableTorchDispatch():
            target = placed(rubbish_like(torch.empty_like(source, dtype=dtype)), on_gpu=on_gpu)
        return target.copy_(source, non_blocking=non_blocking)


class Queueing(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, gpu = dict(kwargs or {}), self.gpu
        with torch._C.DisableTorchFunction():
            if not any(map(is_on_gpu, pytree.tree_leaves((args, kwargs)))):
                return func(*args, **kwargs)
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
            if func.is_view or func is aten._unsafe_view.default or torch.Tag.inplace_view in func.tags:
                return func(*args, **kwargs)
            if func is aten.copy_.default:
                target, source = (each.detach() for each in args[:2])
                gpu.launch(lambda: func(target, source))
                if is_on_gpu(target) != is_on_gpu(source) and not any([*args[2:], *kwargs.values()]):
                    gpu.current_stream().run()
                return args[0]
            return self.compute(func, args, kwargs)

    def compute(self, func, args, kwargs):
        gpu, schema = self.gpu, func._schema
        if torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags:
            gpu.current_stream().run()
            return pytree.tree_map_only(torch.Tensor, lambda each: placed(each, on_gpu=True), func(*args, **kwargs))
        # A kernel is given addresses and the host's numbers, so what Python does to its tensors later changes nothing.
        given, options = pytree.tree_map_only(
            torch.Tensor, lambda each: each.detach() if is_on_gpu(each) else each.clone(), (args, kwargs)
        )
        if any(argument.name == "generator" for argument in schema.arguments):
            options["generator"] = gpu.own_generator()
        if schema.is_mutable:
            gpu.launch(lambda: func(*given, **options))
            return kwargs.get("out", args[0]) if schema.returns else None
        shapes, meta = pytree.tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs))
        made = func(*shapes, **meta | ({"device": "meta"} if "device" in meta else {}))
        outputs = pytree.tree_map_only(torch.Tensor, lambda each: placed(rubbish_like(each), on_gpu=True), made)
        targets = [each if each is None else each.detach() for each in pytree.tree_leaves(outputs)]

        def work():
            for target, result in zip(targets, pytree.tree_leaves(func(*given, **options)), strict=True):
                if target is not None:
                    target.copy_(result)

        if "empty" not in schema.name:
            gpu.launch(work)
        return outputs


class AnyGenerator(type):
    def __call__(cls, *_):
        return Generator()

    def __instancecheck__(cls, value):
        return isinstance(value, Generator)


@contextmanager
def fake_gpu(*, skipped=None):
    """For this thread, and for those that are started meanwhile."""
    gpu, run = Gpu(skipped), threading.Thread.run
    runtime = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "current_device": lambda: 0,
        "device_count": lambda: 1,
        "device": lambda _: nullcontext(),
        "Stream": gpu.new_stream,
        "stream": gpu.stream,
        "current_stream": gpu.current_stream,
        "synchronize": lambda *_: [stream.run() for stream in gpu.streams],
        "cudart": lambda: SimpleNamespace(cudaHostRegister=gpu.register, cudaHostUnregister=gpu.unregister),
        "get_rng_state": lambda device=None: gpu.generator.get_state(),
        "set_rng_state": lambda state, device=None: gpu.generator.set_state(state),
        "manual_seed_all": gpu.generator.manual_seed,
    }

    def run_with_modes(thread):
        with Placing(gpu), Queueing(gpu):
            run(thread)

    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        for name, value in runtime.items():
            patch.setattr(torch.cuda, name, value)
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
        patch.setattr(torch.accelerator, "current_stream", gpu.current_stream)
        patch.setattr(torch, "Generator", AnyGenerator("Generator", (), {}))
        patch.setattr(threading.Thread, "run", run_with_modes)
        stack.callback(device._device.cache_clear)
        device._device.cache_clear()
        with Placing(gpu), Queueing(gpu):
            yield gpu
