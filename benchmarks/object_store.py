"""Saving to MinIO and loading from it, and what spreading gains where each prefix is throttled.

The peers are bare obstore, and torch.distributed.checkpoint with the Amazon S3 Connector for PyTorch.
`BENCH_PARTS` chooses among "save", "load", "memory", "replicas" and "spreading". Everything stays on loopback.
"""

import itertools
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from obstore.store import S3Store
from proxy import Proxy, slow_down
from servers import ACCESS_KEY, BUCKET, SECRET_KEY, MissingServerError, run_minio

import waypost
from benchmarks.harness import REPEATS, interleaved, on_ranks, scratch, show, timed, warm_pages
from benchmarks.memory import baseline_mib, resident_mib
from benchmarks.workloads import as_state_dict, large, local_tensors

PARTS = os.environ.get("BENCH_PARTS", "save load memory replicas spreading").split()
REGION = "us-east-1"
PART_BYTES, PIECE_BYTES = 8 << 20, 256 << 10
IN_FLIGHT = 8
SPREAD_RANKS, SPREAD_BYTES, REQUESTS_PER_SECOND = 4, 64 << 20, 5


def aim_at(endpoint):
    """Make `endpoint` and the dummy keys all that any client in this process knows."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=endpoint,
        AWS_ACCESS_KEY_ID=ACCESS_KEY,
        AWS_SECRET_ACCESS_KEY=SECRET_KEY,
        AWS_REGION=REGION,
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        NO_PROXY="127.0.0.1",
    )


def bare_store(endpoint):
    options = {"allow_http": True, "timeout": "5m"}
    return S3Store(BUCKET, endpoint=endpoint, client_options=options, disable_bulk_delete=True)


def empty_bucket(store, folder):
    dist.barrier()
    if dist.get_rank() == 0:
        for batch in store.list():
            store.delete([meta["path"] for meta in batch])
        # MinIO keeps what is deleted for some minutes, which would fill the memory.
        for deleted in folder.glob("*/data/.minio.sys/tmp/.trash/*"):
            shutil.rmtree(deleted, ignore_errors=True)
    dist.barrier()


class Bench:
    """The contenders, each with a client that it keeps from turn to turn."""

    def __init__(self, endpoint, folder):
        from s3torchconnector import S3ClientConfig
        from s3torchconnector._s3client import S3Client

        aim_at(endpoint)
        self.state, self.folder = large(), folder
        self.plain = as_state_dict(self.state)
        # Bare obstore has the easiest form of the same bytes: one buffer for each rank.
        flat = torch.cat([tensor.view(-1) for tensor in local_tensors(self.plain)])
        self.buffer = memoryview(flat.numpy()).cast("B")
        self.store, self.key = bare_store(endpoint), f"bare/{dist.get_rank()}"
        self.connector = S3Client(REGION, endpoint=endpoint, s3client_config=S3ClientConfig(force_path_style=True))
        self.planner = dcp.DefaultSavePlanner(enable_plan_caching=True)

    def bare_save(self):
        parts = (self.buffer[at : at + PART_BYTES] for at in range(0, len(self.buffer), PART_BYTES))
        self.store.put(self.key, parts, chunk_size=PART_BYTES, max_concurrency=IN_FLIGHT)

    def bare_load(self):
        def fetch(start):
            target = self.buffer[start : start + PART_BYTES]
            for piece in self.store.get(self.key, options={"range": (start, start + len(target))}).stream(PIECE_BYTES):
                target[: len(piece)] = piece
                target = target[len(piece) :]

        with ThreadPoolExecutor(IN_FLIGHT) as pool:
            list(pool.map(fetch, range(0, len(self.buffer), PART_BYTES)))

    def waypost_save(self, **storage_options):
        waypost.save(f"s3://{BUCKET}/run", self.state, storage_options=storage_options)

    def waypost_load(self):
        waypost.load(f"s3://{BUCKET}/run", self.state)

    def dcp_save(self):
        from s3torchconnector.dcp import S3FileSystem, S3StorageWriter

        writer = S3StorageWriter(REGION, f"s3://{BUCKET}/dcp")
        writer.fs = S3FileSystem(REGION, self.connector)  # The writer itself takes no endpoint.
        dcp.save(self.plain, storage_writer=writer, planner=self.planner)

    def dcp_load(self):
        from s3torchconnector import S3ReaderConstructor
        from s3torchconnector.dcp import S3FileSystem, S3StorageReader

        optimized = S3ReaderConstructor.dcp_optimized()
        reader = S3StorageReader(REGION, f"s3://{BUCKET}/dcp", reader_constructor=optimized)
        reader.fs = S3FileSystem(REGION, self.connector, reader_constructor=optimized)
        dcp.load(self.plain, storage_reader=reader)

    def save(self):
        def measure(write):
            empty_bucket(self.store, self.folder)
            warm_pages(len(self.buffer) * 5 // 4)
            return timed(write)[0]

        writes = {"bare": self.bare_save, "waypost": self.waypost_save, "dcp": self.dcp_save}
        # As over TLS, where the server has no checksum of Waypost's to work out.
        writes["unchecked"] = partial(self.waypost_save, unsigned_payload=True)
        return interleaved({name: partial(measure, write) for name, write in writes.items()})

    def load(self):
        empty_bucket(self.store, self.folder)
        for write in (self.bare_save, self.waypost_save, self.dcp_save):
            write()
        reads = {"bare": self.bare_load, "waypost": self.waypost_load, "dcp": self.dcp_load}
        return interleaved({name: lambda read=read: timed(read)[0] for name, read in reads.items()})


def speed(endpoint, folder, part):
    bench = Bench(endpoint, folder)
    seconds = getattr(bench, part)()
    empty_bucket(bench.store, folder)
    return seconds


def save_large(endpoint):
    aim_at(endpoint)
    waypost.save(f"s3://{BUCKET}/memory", large())


def load_peak_mib(endpoint):
    """The most that any rank holds beyond its state, in processes that have not used the store before."""
    aim_at(endpoint)
    state = large()
    before = baseline_mib()
    waypost.load(f"s3://{BUCKET}/memory", state)
    peak = torch.tensor(resident_mib("VmHWM") - before)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return peak.item()


def save_and_load_replicas(endpoint):
    aim_at(endpoint)
    torch.manual_seed(0)
    state = {"model": torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(64)))}
    waypost.save(f"s3://{BUCKET}/replicas", state)
    waypost.load(f"s3://{BUCKET}/replicas", state)
    return sum(parameter.nbytes for parameter in state["model"].parameters())


def show_replicas(endpoint):
    with Proxy(endpoint) as proxy:
        size = on_ranks(4, save_and_load_replicas, proxy.url)
    row = size >> 20, *(count / size for count in proxy.shard_bytes())
    show("One model on each of 4 ranks, as under DDP", ["MiB", "times written", "times fetched"], [row])


class Throttle:
    """Lets `REQUESTS_PER_SECOND` writes through for each folder of a key, and answers the rest as S3 does."""

    def __init__(self):
        self.refused = {}
        self._recent, self._lock = {}, threading.Lock()

    def __call__(self, request, forward):
        prefix, now = request.target.partition("?")[0].rpartition("/")[0], time.monotonic()
        with self._lock:
            recent = self._recent[prefix] = [then for then in self._recent.get(prefix, ()) if now - then < 1]
            if allowed := len(recent) < REQUESTS_PER_SECOND:
                recent.append(now)
            else:
                run = prefix.split("/")[2]
                self.refused[run] = self.refused.get(run, 0) + 1
        return forward(request) if allowed else slow_down(request, forward)


def spread_saves(endpoint, repeats):
    aim_at(endpoint)
    state, steps = {"weights": waypost.PerRank(torch.rand(SPREAD_BYTES // 4))}, itertools.count(1)

    def measure(run, strategy):
        time.sleep(1)  # The throttle forgets the turn before.
        return timed(lambda: waypost.save(f"s3://{BUCKET}/{run}", state, step=next(steps), prefix_strategy=strategy))[0]

    runs = {"unthrottled": None, "throttled-together": None, "throttled-spread": waypost.storage.HexPrefixStrategy()}
    return interleaved({run: partial(measure, run, strategy) for run, strategy in runs.items()}, repeats)


def show_spreading(endpoint):
    throttle, repeats = Throttle(), min(REPEATS, 3)
    with Proxy(endpoint) as proxy:
        proxy.inject(throttle, f"^(PUT|POST) /{BUCKET}/throttled-", times=None)
        seconds = on_ranks(SPREAD_RANKS, spread_saves, proxy.url, repeats)
    names = {
        "unthrottled": "no throttle",
        "throttled-together": "no strategy",
        "throttled-spread": "HexPrefixStrategy()",
    }
    show(
        f"Saving {SPREAD_BYTES >> 20} MiB on each of {SPREAD_RANKS} ranks, "
        f"through a mock that allows {REQUESTS_PER_SECOND} writes a second for each prefix",
        ["", "seconds", "503s in a save"],
        [(name, seconds[run], throttle.refused.get(run, 0) // (repeats + 1)) for run, name in names.items()],
    )


def show_all(endpoint, folder, parts):
    rows = []
    for part in [part for part in ("save", "load") if part in parts]:
        seconds = on_ranks(2, speed, endpoint, folder, part)
        bare, ours, theirs = seconds["bare"], seconds["waypost"], seconds["dcp"]
        rows.append((f"large: {part}", bare, ours, theirs, f"{ours / bare:.2f}x", f"{theirs / ours:.2f}x"))
        if unchecked := seconds.get("unchecked"):
            rows.append(("  with unsigned_payload=True", "", unchecked, theirs, "", f"{theirs / unchecked:.2f}x"))
    if rows:
        columns = ["", "bare obstore", "Waypost", "DCP + S3 connector", "Waypost / bare", "DCP / Waypost"]
        show("Seconds on 2 ranks, on MinIO", columns, rows)
    if "memory" in parts:
        on_ranks(2, save_large, endpoint)
        peaks = [(f"large: from 2 ranks to {n}", f"{on_ranks(n, load_peak_mib, endpoint):.0f}") for n in (2, 3)]
        show("A load from MinIO", ["", "peak MiB beyond the state"], peaks)
    if "replicas" in parts:
        show_replicas(endpoint)
    if "spreading" in parts:
        show_spreading(endpoint)


def main():
    try:
        with scratch() as folder, run_minio(parent=folder) as server:
            show_all(server.endpoint, folder, PARTS)
    except MissingServerError as error:
        print(f"The object store benchmark was left out: {error}")
