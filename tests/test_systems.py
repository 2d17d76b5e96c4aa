"""Other systems, as far as Linux can show them: macOS's gaps are imitated, and Windows is told what to do."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest
import systems
import torch
from ranks import run_alone, run_ranks


def forget_waypost():
    """So that its modules are imported anew, and see the changed system from their first line."""
    for name in [name for name in sys.modules if name.partition(".")[0] in ("waypost", "kit")]:
        del sys.modules[name]


def on_macos(function, *args, ranks=None):
    def work(rank):
        forget_waypost()
        systems.pretend_macos()
        assert not (os.path.exists("/proc/self") or os.access("/dev/shm", os.W_OK) or hasattr(os, "posix_fallocate"))
        return function(*args)

    return run_ranks(ranks, work) if ranks else run_alone(work)


def new_state(seed, width):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Dropout(0.1))
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), 0.01)}


def train(run, total, width, way):
    from kit import Box

    import waypost

    state, events = new_state(0, width) | {"grown": Box(torch.zeros(1))}, []
    tier = {"local": waypost.Local(run.with_name("tier"), every=1), "every": 4}
    options = {"defaults": {}, "at every step": {"every": 1}, "with a tier": tier}[way]
    with waypost.Checkpointer(run, state, on_event=events.append, **options) as checkpointer:
        for step in checkpointer.steps(total):
            state["model"](torch.randn(2, width)).square().mean().backward()
            state["optim"].step()
            state["optim"].zero_grad()
            state["grown"].state = torch.full((step << 18,), step)  # So that the staging memory has to grow.
            if way == "with a tier" and step == 2:
                checkpointer.wait()
                assert list(run.with_name("tier").rglob("step_00000001-*/*.safetensors"))
    return state["model"][0].weight.detach().numpy().tobytes(), [type(event).__name__ for event in events]


def test_a_save_and_a_load_on_macos_flush_the_drive(run):
    def work():
        from kit import assert_same

        import waypost

        saved, loaded = new_state(0, 2048), new_state(1, 2048)
        waypost.save(run, saved)
        waypost.load(run, loaded)
        assert_same(loaded["model"].state_dict(), saved["model"].state_dict())
        return systems.fully_synced

    flushed = on_macos(work)
    [record] = run.rglob("checkpoint.json")
    assert {path.stat().st_ino for path in (record, record.parent, *run.rglob("*.safetensors"))} <= set(flushed)


@pytest.mark.parametrize(("width", "ranks"), [(8, None), (2048, None), (8, 2)])
@pytest.mark.parametrize("way", ["defaults", "at every step", "with a tier"])
def test_a_checkpointer_on_macos_resumes_bit_for_bit(tmp_path, way, width, ranks):
    def work():
        unbroken, _ = train(tmp_path / "unbroken", 6, width, way)
        _, before = train(tmp_path / "broken", 3, width, way)
        resumed, after = train(tmp_path / "broken", 6, width, way)
        assert resumed == unbroken
        assert "Resumed" in after and "SaveFailed" not in before + after

    on_macos(work, ranks=ranks)


def test_a_file_of_over_2_gib_is_written_on_macos():
    def work():
        from waypost.storage import local

        with open(os.devnull, "wb") as sink:
            huge = memoryview(systems.mmap.mmap(-1, 3 << 30))  # Never touched, so it takes no memory.
            with pytest.raises(OSError):
                os.writev(sink.fileno(), [huge])
            written = []
            local._write_all(sink.fileno(), [huge], written.extend)
            return sum(map(len, written))

    assert on_macos(work) == 3 << 30


@pytest.mark.parametrize("is_macos", [False, True])
def test_allocating_fills_holes_and_keeps_what_a_file_holds(tmp_path, is_macos):
    def work(*_):
        from waypost.storage.files import allocate

        with open(tmp_path / "file", "w+b", buffering=0) as file:
            file.write(b"kept")
            file.truncate(1 << 20)
            allocate(file.fileno(), 2, 9 << 20)
            allocate(file.fileno(), 0, 0)

    on_macos(work) if is_macos else work()
    assert (tmp_path / "file").read_bytes() == b"kept".ljust(2 + (9 << 20), b"\0")
    assert (tmp_path / "file").stat().st_blocks * 512 >= 9 << 20


def test_allocating_on_macos_reports_a_shortage():
    def work():
        from waypost.storage.files import allocate

        with open("/dev/full", "r+b", buffering=0) as full, pytest.raises(OSError) as caught:
            allocate(full.fileno(), 0, 1 << 20)
        return caught.value.errno

    assert on_macos(work) == errno.ENOSPC


def test_a_living_process_does_not_count_as_exited_on_macos():
    def work():
        from waypost.host import has_exited

        child = subprocess.Popen(["true"])
        child.wait()
        return has_exited(os.getpid()), has_exited(child.pid)

    assert on_macos(work) == (False, True)


def test_a_python_that_was_built_against_an_old_libc_saves_and_loads_large_files(run):
    """As conda's are."""

    def work(rank):
        for module, name in ((fcntl, "F_GET_SEALS"), (os, "RWF_NOWAIT"), (os, "memfd_create")):
            vars(module).pop(name, None)
        forget_waypost()
        return train(run, 1, 2048, "defaults")[0], *train(run, 1, 2048, "defaults")

    saved, loaded, events = run_alone(work)
    assert loaded == saved and "Resumed" in events


WINDOWS = """
import importlib, multiprocessing.util, pathlib, runpy, signal, sys, tempfile, socket, subprocess, logging
import msgspec, typer, rich.console, torch.distributed.run, torch._dynamo
sys.platform = "win32"
sys.modules.update(fcntl=None, resource=None)
del signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGQUIT, signal.SIGKILL
import waypost
for use in sys.argv[1:]:
    for name in [name for name in sys.modules if name.startswith("waypost.")]:
        del sys.modules[name]
    try:
        exec(use)
    except ImportError as error:
        print(error)
"""


def test_windows_is_told_to_use_wsl():
    uses = [f"waypost.{name}" for name in ("save", "load", "Checkpointer", "checkpoints", "follow")]
    uses += [f"import waypost.{name}" for name in ("storage", "tools")]
    uses += ["import waypost.cli; sys.argv[1:] = ['run', 'train.py']; waypost.cli.main()"]
    told = subprocess.run([sys.executable, "-c", WINDOWS, *uses], capture_output=True, text=True)
    lines = told.stdout.splitlines()
    assert told.returncode == 0 and len(lines) == len(uses), told.stdout + told.stderr
    assert all("Linux" in line and "macOS" in line and "WSL" in line for line in lines), lines
