"""Change one byte of a checkpoint, and see what two ranks then resume from."""

import logging
import random
import tempfile
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import run_ranks

import waypost
from soak.job import digest, local_tensors, new_state, train_step

REGIONS = ("data", "data", "header", "hashes", "record")


def _spot(folder: Path, region: str, rng: random.Random) -> tuple[Path, int]:
    if region == "record":
        return folder / "checkpoint.json", rng.randrange((folder / "checkpoint.json").stat().st_size)
    shard = rng.choice(sorted(folder.glob("*.safetensors")))
    data = shard.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    end = len(data) - 8 * -(-(len(data) - start) // (65536 + 8))
    return shard, rng.randrange(*{"header": (0, start), "data": (start, end), "hashes": (end, len(data))}[region])


def _xor(path: Path, at: int, mask: int) -> None:
    with path.open("r+b") as file:
        file.seek(at)
        (byte,) = file.read(1)
        file.seek(at)
        file.write(bytes([byte ^ mask]))


def _job(rank: int, run: str, flips: int, seed: int) -> Counter:
    logging.disable()
    state, digests, outcomes, rng = new_state(rank), {}, Counter(), random.Random(seed)
    with waypost.Checkpointer(run, state) as checkpointer:
        for step in (1, 2):
            train_step(state)
            digests[step] = digest(state)
            newest = checkpointer.save(step).wait()
        assert checkpointer.resume() == 2 and digest(state) == digests[2]
        for turn in range(flips):
            region = REGIONS[turn % len(REGIONS)]
            if rank == 0:
                path, at = _spot(Path(newest.url), region, rng)
                _xor(path, at, mask := rng.choice([1 << rng.randrange(8), rng.randrange(1, 256)]))
                try:
                    newest.verify()
                except waypost.CorruptError as error:
                    assert path.name in str(error), error
                else:
                    raise AssertionError(f"verify() missed byte {at} of {path.name}.")
            with torch.no_grad():
                for tensor in local_tensors(state):
                    tensor.fill_(torch.rand(()).item())
            dist.barrier()
            step = checkpointer.resume()
            assert digest(state) == digests[step], f"Wrong bytes were loaded after flip {turn}."
            outcomes[region, step] += 1
            dist.barrier()
            if rank == 0:
                _xor(path, at, mask)
    return outcomes


def run(flips: int, seed: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        outcomes, others = run_ranks(2, _job, folder, flips, seed, timeout_s=60 + flips)
    assert outcomes == others, "The ranks resumed from different steps."
    counts = ", ".join(f"{outcomes[each, 1] + outcomes[each, 2]} in {each}" for each in dict.fromkeys(REGIONS))
    fell_back = sum(count for (_, step), count in outcomes.items() if step == 1)
    return f"{flips} flips ({counts}): verify() named the file each time, {fell_back} fell back, 0 wrong loads"
