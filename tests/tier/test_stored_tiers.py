"""The local tier that a release left behind is resumed from by every later one. The fixtures are never written again.

Each fixture's job was killed with step 2 at its location and step 3 only in its tier. The weight is WEIGHT times the
step, and the momentum is the weight's negative. `tier-*` hold whole checkpoints, and `slots-*` snapshots.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import xxhash
from kit import assert_same

import waypost

FIXTURES = Path(__file__).parents[1] / "fixtures"
WEIGHT = torch.arange(15.0).view(5, 3)


def put_back(fixture, run, tier):
    """As the job would have left its files, had its location been `run`."""
    shutil.copytree(fixture / "run", run)
    (cache,) = shutil.copytree(fixture / "tier", tier).glob("run-*")
    cache = cache.rename(tier / f"run-{xxhash.xxh3_128_hexdigest(os.fsencode(run))}")
    if (origin := cache / "origin.json").exists():
        moved = {"location": str(run), "device": run.stat().st_dev}
        origin.write_text(json.dumps(json.loads(origin.read_text()) | moved))
    # A snapshot's shards are hard links to its slot's files, which git does not keep.
    shards = {path.read_bytes(): path for path in cache.glob("*/step_*/*.safetensors")}
    for slot in list(cache.glob("slots/*")):
        shard = shards[slot.read_bytes()]
        slot.unlink()
        slot.hardlink_to(shard)


@pytest.mark.parametrize("medium", ["tmp_path", "ram"])
@pytest.mark.parametrize("name", ["tier-0.1.0", "tier-0.2.0", "slots-0.2.0"])
def test_a_job_goes_on_from_the_newer_step_in_a_releases_tier(request, run, name, medium):
    put_back(FIXTURES / name, run, tier := request.getfixturevalue(medium) / "tier")
    assert [each.step for each in waypost.checkpoints(run)] == [2]
    model = torch.nn.Linear(3, 5, bias=False)
    state = {"model": model, "optim": torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5), "n": 0}
    with waypost.Checkpointer(run, state, every=2, local=waypost.Local(tier, every=1)) as checkpointer:
        assert checkpointer.resume() == state["n"] == 3
        momentum = state["optim"].state[model.weight]["momentum_buffer"]
        assert_same([model.weight.data, momentum], [WEIGHT * 3, -(WEIGHT * 3)])
        for state["n"] in checkpointer.steps(6):
            model.weight.data += WEIGHT
    last = waypost.checkpoints(run)[-1]
    last.verify()
    assert_same([last.step, last.read("n"), last.read("model/weight")], [6, 6, WEIGHT * 6])
