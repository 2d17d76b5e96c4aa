"""What one node has compiled reaches a new node through their tiers."""

import os
import shutil

import pytest
import torch.distributed as dist
from jobs import needs_proc, until
from ranks import run_alone

import waypost
from waypost.launch import compiler
from waypost.launch.compile_caches import CompileCaches
from waypost.launch.courier import Courier
from waypost.launch.node import Node

pytestmark = [needs_proc, pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")]


def train(_, folder, name):
    """Returns the result, whether the graph was found compiled, and whether any C++ was built."""
    from torch import compile as compiled
    from torch import ones
    from torch._dynamo.utils import counters
    from torch._inductor import config

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(inductors := folder / f"inductor-{name}")
    config.cpp_cache_precompile_headers, config.cpp.vec_isa_ok, config.compile_threads = False, False, 1  # For speed.
    CompileCaches(next(folder.glob(f"tier-{name}/*/0")))
    for _ in waypost.Checkpointer(folder / f"run-{name}", {}).steps(1):
        result = compiled(lambda x: x.sin() + 1)(ones(4))
    learnt = compiler.warm_up_so_far()
    assert learnt.sources and learnt.probe_settings, "torch has moved a part of the warm-up"
    compiler.warm_up(learnt)
    (kernel,) = inductors.rglob("*.so")
    was_built = kernel.stat().st_mtime_ns > kernel.with_suffix(".cpp").stat().st_mtime_ns
    return result.tolist(), counters["inductor"]["fxgraph_cache_hit"] > 0, was_built


def carry(_, folder):
    store, couriers = dist.HashStore(), [Courier(Node.create(), folder / f"tier-{n}", "127.0.0.1") for n in "ab"]
    for courier in couriers:
        courier.open(1)
    couriers[0].announce(store, 0)
    shutil.copy(folder / "bundle", next(folder.glob("tier-a/*/0")) / "own")
    couriers[1].collect(store, 1)
    until(lambda: list(folder.glob("tier-b/*/0/received-*")), "the bundle")


def test_a_new_node_compiles_nothing_that_a_peer_has_compiled(tmp_path):
    (own := tmp_path / "tier-a/first/0").mkdir(parents=True)
    result, *first = run_alone(train, tmp_path, "a")
    shutil.move(own / "own", tmp_path / "bundle")
    shutil.rmtree(own.parent)
    run_alone(carry, tmp_path)
    (received,) = tmp_path.glob("tier-b/*/0/received-*")
    assert received.parents[1].stat().st_mode & 0o077 == 0
    received.with_name("received-damaged").write_bytes(received.read_bytes()[:-9])
    assert first == [False, True] and run_alone(train, tmp_path, "b") == (result, True, False)
    assert {path.suffix for path in tmp_path.glob("run-*/**/*") if path.is_file()} <= {".json", ".safetensors"}
