"""The stand-in for CUDA keeps the rules that the other tests here count on."""

import ctypes
import mmap
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from gpu.probes import ask, counts, needs_the_stand_in
from ranks import run_alone, run_ranks
from torch import nn

pytestmark = needs_the_stand_in

# CUDA's numbers for errors, and for modes of capture.
SUCCESS, INVALID_VALUE, NOT_INITIALIZED, NO_KERNEL, ALREADY_REGISTERED, CAPTURE_SPOILED = 0, 1, 3, 209, 712, 901
GLOBAL, THREAD_LOCAL, RELAXED = 0, 1, 2
PAGE = mmap.PAGESIZE


def call(name, *arguments):
    """Call the runtime. Its error is returned and cleared, or torch would raise it after its next launch."""
    runtime = ctypes.CDLL(None)
    error = getattr(runtime, name)(*(ctypes.c_void_p(each) if isinstance(each, int) else each for each in arguments))
    runtime.cudaGetLastError()
    return error


def address_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


@contextmanager
def pinned(address, size):
    assert call("cudaHostRegister", address, size, 0) == SUCCESS
    try:
        yield
    finally:
        assert call("cudaHostUnregister", address) == SUCCESS


@pytest.fixture
def ones():
    """On the device, with no work left in any stream, and the counts at zero."""
    tensor = torch.ones(1000, device="cuda")
    for device in range(torch.cuda.device_count()):
        torch.cuda.synchronize(device)
    counts()
    return tensor


def trained(device, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(5, 2, 4).to(device)).square().mean().backward()
        optimizer.step()
    return [parameter.cpu() for parameter in model.parameters()]


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_training_gives_what_it_gives_on_the_cpu(options):
    torch.testing.assert_close(trained("cuda", **options), trained("cpu"))


def test_mixed_precision_has_gradients_close_to_those_of_full_precision():
    def gradient(device):
        weight = torch.linspace(-1, 1, 32).reshape(4, 8).to(device).requires_grad_()
        with torch.autocast("cuda", torch.float16):
            hidden = torch.eye(4, device=device) @ weight
        normal = nn.functional.layer_norm(hidden, [8])
        normal.softmax(1, dtype=torch.float32)[:, -1].sum().backward()
        return weight.grad.cpu()

    torch.testing.assert_close(gradient("cuda"), gradient("cpu"), atol=0.02, rtol=0)


def test_torchs_own_checks_apply(ones):
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(1000)
    with pytest.raises(RuntimeError, match="same device"):
        ones @ torch.ones(1000)
    with pytest.raises(TypeError, match=r"Tensor.cpu\(\)"):
        ones.numpy()


def test_shapes_that_depend_on_values_wait_for_them(ones):
    ones[3:] = 0
    assert ones.nonzero().shape == (3, 1)
    assert counts()["stream syncs"] == 1
    assert ones[ones > 0].tolist() == [1, 1, 1]


def test_a_solver_sees_the_values_that_were_queued_before_it():
    matrix = torch.zeros(2, 2, device="cuda").fill_diagonal_(2)
    assert torch.linalg.inv(matrix).tolist() == [[0.5, 0], [0, 0.5]]


def test_a_pinned_copy_runs_only_when_it_is_waited_for(ones):
    host = torch.zeros(1000, pin_memory=True)
    host.copy_(ones * 2, non_blocking=True)
    assert (ask("emu_backlog"), host.sum()) == (2, 0)
    torch.cuda.synchronize()
    assert (ask("emu_backlog"), host.sum()) == (0, 2000)


def test_a_pageable_upload_takes_the_values_at_the_call(ones):
    host = torch.full([1000], 2.0)
    ones.copy_(host, non_blocking=True)
    host.zero_()
    assert ones.sum().item() == 2000


@pytest.mark.parametrize("waits", [True, False])
def test_a_stream_sees_the_work_of_another_only_if_it_waits(ones, waits):
    side = torch.cuda.Stream()
    ones.mul_(2)
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert ones[0].item() == (2 if waits else 1)


def test_polling_an_event_comes_to_an_end(ones):
    ones.mul_(2)
    event = torch.cuda.current_stream().record_event()
    deadline = time.monotonic() + 30
    while not event.query():
        assert time.monotonic() < deadline
    assert ask("emu_backlog") == 0


def test_a_busy_device_holds_up_a_wait_for_its_stream(ones):
    started = time.monotonic()
    ctypes.CDLL(None).emu_busy(50_000)
    torch.cuda.current_stream().synchronize()
    assert time.monotonic() - started >= 0.05


@pytest.mark.parametrize(("multiply", "dtype"), [(torch._int_mm, torch.int8), (torch.mm, torch.float32)])
def test_a_matrix_product_is_queued_like_any_kernel(ones, multiply, dtype):
    left, right = torch.randint(-127, 128, (24, 16)), torch.randint(-128, 128, (8, 16)).t()
    factors = [each.to(dtype).cuda() for each in (left, right)]
    factors[0].neg_()
    product = multiply(*factors)
    written = multiply(*factors, out=torch.empty_like(product))
    assert ask("emu_backlog") == 3
    assert product.tolist() == written.tolist() == (-left @ right).tolist()


@pytest.mark.parametrize(
    ("rows", "inner", "columns", "reason"),
    [(16, 8, 8, "greater than 16"), (17, 12, 8, r"self.size\(1\)"), (17, 8, 4, r"mat2.size\(1\)")],
)
def test_an_integer_product_has_the_limits_of_the_real_kernel(rows, inner, columns, reason):
    left = torch.ones(rows, inner, dtype=torch.int8, device="cuda")
    with pytest.raises(RuntimeError, match=reason):
        torch._int_mm(left, left.new_ones(inner, columns))


def test_counts_tell_launches_copies_and_waits_and_then_start_again(ones):
    (ones + 1).cpu()
    counted = counts()
    assert [counted[name] for name in ("launches", "D2H pageable", "D2H pageable bytes")] == [1, 1, 4000]
    assert counted["stream syncs"] == 1
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(torch.cuda.synchronize).result()
    assert counts() == {"device syncs (other threads)": 1}


def test_draws_follow_the_cuda_generator_and_leave_the_cpus_alone(ones):
    cuda_state, cpu_state = torch.cuda.get_rng_state(), torch.get_rng_state()
    first = nn.functional.dropout(ones) + torch.rand_like(ones)
    assert not torch.equal(nn.functional.dropout(ones) + torch.rand_like(ones), first)
    torch.cuda.set_rng_state(cuda_state)
    assert torch.equal(nn.functional.dropout(ones) + torch.rand_like(ones), first)
    assert torch.equal(torch.get_rng_state(), cpu_state)


def test_a_graph_runs_at_each_replay_and_not_at_its_capture(ones):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ones += 1
    graph.replay()
    graph.replay()
    assert ones[0].item() == 3


@pytest.mark.parametrize(
    ("capture_mode", "pinner_mode", "on_other_thread", "outcome"),
    [
        (GLOBAL, GLOBAL, True, CAPTURE_SPOILED),
        (GLOBAL, THREAD_LOCAL, True, SUCCESS),
        (GLOBAL, RELAXED, True, SUCCESS),
        (THREAD_LOCAL, GLOBAL, True, SUCCESS),
        (GLOBAL, THREAD_LOCAL, False, CAPTURE_SPOILED),
        (THREAD_LOCAL, GLOBAL, False, CAPTURE_SPOILED),
        (GLOBAL, RELAXED, False, SUCCESS),
        (RELAXED, GLOBAL, False, SUCCESS),
    ],
)
def test_pinning_spoils_a_capture_as_the_modes_say(capture_mode, pinner_mode, on_other_thread, outcome):
    exchange_mode = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    memory = mmap.mmap(-1, PAGE)

    def pin():
        mode = ctypes.c_int(pinner_mode)
        exchange_mode(ctypes.byref(mode))
        if call("cudaHostRegister", address_of(memory), PAGE, 0) == SUCCESS:
            call("cudaHostUnregister", address_of(memory))
        exchange_mode(ctypes.byref(mode))

    stream = torch.cuda.Stream().cuda_stream
    assert call("cudaStreamBeginCapture", stream, capture_mode) == SUCCESS
    if on_other_thread:
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(pin).result()
    else:
        pin()
    assert call("cudaStreamEndCapture", stream, ctypes.byref(ctypes.c_void_p())) == outcome


def test_pinned_bytes_are_those_registered_and_not_yet_released():
    memory, before = mmap.mmap(-1, 3 * PAGE), ask("emu_pinned_bytes")
    with pinned(address_of(memory), 2 * PAGE):
        assert torch.empty(1 << 20, pin_memory=True).is_pinned()
        assert ask("emu_pinned_bytes") == before + 2 * PAGE
    assert ask("emu_pinned_bytes") == before


def test_a_pinned_range_is_neither_pinned_again_nor_copied_across_its_end(ones):
    memory = mmap.mmap(-1, 2 * PAGE)
    start = address_of(memory)
    with pinned(start, PAGE):
        assert call("cudaHostRegister", start + PAGE // 2, PAGE, 0) == ALREADY_REGISTERED
        assert call("cudaMemcpyAsync", start + PAGE - 4, ones.data_ptr(), 8, 0, 0) == INVALID_VALUE


def test_read_only_memory_cannot_be_pinned():
    memory = mmap.mmap(-1, PAGE)
    assert call("mprotect", address_of(memory), PAGE, mmap.PROT_READ) == 0
    assert call("cudaHostRegister", address_of(memory), PAGE, 0) == INVALID_VALUE


def test_a_shared_map_of_a_file_on_a_disk_cannot_be_pinned(tmp_path):
    if os.major(tmp_path.stat().st_dev) == 0:
        pytest.skip("needs a temporary folder on a block device")
    with open(tmp_path / "mapped", "w+b") as file:
        file.truncate(PAGE)
        memory = mmap.mmap(file.fileno(), PAGE)
    assert call("cudaHostRegister", address_of(memory), PAGE, 0) == INVALID_VALUE


def test_pinning_fails_for_as_long_as_the_setting_says(monkeypatch):
    memory = mmap.mmap(-1, PAGE)
    monkeypatch.setenv("EMU_CANNOT_PIN", "1")
    assert call("cudaHostRegister", address_of(memory), PAGE, 0) == INVALID_VALUE
    monkeypatch.delenv("EMU_CANNOT_PIN")
    with pinned(address_of(memory), PAGE):
        assert torch.frombuffer(memory, dtype=torch.uint8).is_pinned()


def test_unmapping_pinned_memory_is_reported(ones):
    memory = mmap.mmap(-1, PAGE)
    with pinned(address_of(memory), PAGE):
        memory.close()
    assert counts()["STALE PIN"] == 1


def test_a_kernel_that_nothing_stands_in_for_is_an_error(ones):
    assert call("cudaLaunchKernelExC", 0, 0, 0) == NO_KERNEL


def test_the_host_cannot_read_device_memory():
    def peek(_):
        tensor = torch.ones(1, device="cuda")
        return ctypes.string_at(tensor.data_ptr(), 4)

    assert run_alone(peek, may_die=True).code == -signal.SIGSEGV


def test_a_fork_cannot_use_cuda_once_its_parent_has():
    def fork(_):
        torch.ones(1, device="cuda")
        if (child := os.fork()) == 0:
            os._exit(call("cudaDeviceSynchronize"))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert run_alone(fork) == NOT_INITIALIZED


def test_a_broken_device_stays_broken():
    def use_broken(_):
        tensor = torch.ones(1, device="cuda")
        ctypes.CDLL(None).emu_break()
        for use in (tensor.cpu, tensor.neg_, torch.cuda.synchronize):
            with pytest.raises(RuntimeError, match="device-side assert"):
                use()

    run_alone(use_broken)


def collectives(rank):
    torch.cuda.set_device(rank)
    group = dist.new_group(backend="nccl")

    def own(dtype=torch.float32):
        return torch.tensor([1, 2], dtype=dtype, device="cuda") * (10 if rank else 1)

    for dtype in (torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64):
        dist.all_reduce(total := own(dtype), group=group)
        assert total.tolist() == [11, 22]
    for op, expected in (("AVG", [5.5, 11]), ("MAX", [10, 20]), ("MIN", [1, 2]), ("PRODUCT", [10, 40])):
        dist.all_reduce(total := own(), getattr(dist.ReduceOp, op), group)
        assert total.tolist() == expected
    dist.all_reduce(total := own(), dist._make_nccl_premul_sum(2.0), group)
    assert total.tolist() == [22, 44]
    dist.reduce(total := own(), 1, group=group)
    assert total.tolist() == ([11, 22] if rank else [1, 2])
    dist.reduce_scatter(part := torch.empty(1, device="cuda"), list(own().split(1)), group=group)
    assert part.item() == (22 if rank else 11)

    dist.broadcast(shared := own(), 1, group)
    assert shared.tolist() == [10, 20]
    dist.all_gather(both := [own(), own()], own(), group)
    assert torch.cat(both).tolist() == [1, 2, 10, 20]
    dist.gather(own(), both := [own(), own()] if rank else None, 1, group)
    assert not rank or torch.cat(both).tolist() == [1, 2, 10, 20]
    dist.all_to_all_single(mixed := own(), own(), group=group)
    assert mixed.tolist() == ([2, 20] if rank else [1, 10])

    theirs = own()
    swap = [dist.P2POp(dist.irecv, theirs, 1 - rank, group), dist.P2POp(dist.isend, own(), 1 - rank, group)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()
    assert theirs.tolist() == ([1, 2] if rank else [10, 20])


def test_collectives_over_nccl_give_the_right_values(monkeypatch):
    monkeypatch.setenv("EMU_DEVICES", "2")
    run_ranks(2, collectives)
