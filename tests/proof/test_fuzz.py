"""A short, seeded turn of the targets that `make soak` gives to atheris, and what that has found."""

import json
import random

import pytest
from proof.fuzzing import TARGETS, mutate

import waypost

TURNS = {"record": 250, "header": 100, "values": 3000, "llmq": 200, "tokens": 1000}


@pytest.mark.parametrize("name", TARGETS)
def test_only_waypost_s_own_errors_come_out(scratch, name):
    target, rng = TARGETS[name](scratch), random.Random(name)
    assert target.run(target.seeds[0])
    accepted = [target.run(mutate(rng.choice(target.seeds), rng.random())) for _ in range(TURNS[name])]
    assert any(accepted) and not all(accepted)


def forged(target, *path, value):
    node = document = json.loads(target.seeds[0])
    for name in path[:-1]:
        node = node[name]
    node[path[-1]] = value
    return json.dumps(document).encode()


FOUND = {
    "a generator's state": (("rng", "json", "value"), 7),
    "a sparse size": (("sparse", "json", "value", "size", "value"), [1 << 70, 2]),
    "a time zone": (("plain", "json"), {"type": "time", "value": ["01:00:00", "z" * 300, 0]}),
}


@pytest.mark.parametrize(("path", "value"), FOUND.values(), ids=FOUND)
def test_a_forged_entry_is_refused(scratch, path, value):
    target = TARGETS["record"](scratch)
    with pytest.raises((waypost.CorruptError, waypost.MismatchError), match=path[0]):
        target.feed(forged(target, "entries", *path, value=value))


def test_an_llmq_step_that_no_run_could_have_is_refused(scratch):
    target = TARGETS["llmq"](scratch)
    with pytest.raises(waypost.CorruptError, match="step"):
        target.feed(forged(target, "json", "run", "step", value=(1 << 63) - 1))


def test_values_that_overlap_cannot_ask_for_more_memory_than_their_shard_has(scratch):
    target = TARGETS["header"](scratch)
    slot = {"dtype": "U8", "shape": [60_000], "data_offsets": [0, 60_000]}
    header = json.loads(target.seeds[0]) | {f"{number}@value": slot for number in range(1000)}
    with pytest.raises(waypost.CorruptError, match="larger than its data"):
        target.feed(json.dumps(header).encode())
