import logging
import math

import pytest
from kit import flip, scripted

import waypost
from waypost import Keep
from waypost.run.retention import Candidate, reasons_to_keep


def steps_of(run):
    return [checkpoint.step for checkpoint in waypost.checkpoints(run)]


def test_major_steps_do_not_use_up_the_last():
    line = [Candidate(step, {}) for step in (50, 100, 200, 300, 350, 400)]
    assert reasons_to_keep(Keep(last=3, every=200), line) == {
        50: [],
        100: ["last 3"],
        200: ["every 200"],
        300: ["last 3"],
        350: ["last 3"],
        400: ["newest", "every 200"],
    }


def test_missing_and_nan_metrics_never_rank_and_ties_go_to_the_earlier():
    values = [math.nan, 0.5, None, "low", 0.2, 0.2, 0.9, math.nan]
    line = [Candidate(step, {} if value is None else {"m": value}) for step, value in enumerate(values)]
    reasons = reasons_to_keep(Keep(lowest="m", highest=("m", 2)), line)
    assert {step: why for step, why in reasons.items() if why} == {
        1: ["highest m"],
        4: ["lowest m"],
        6: ["highest m"],
        7: ["newest"],
    }


def test_damaged_and_unhealthy_checkpoints_push_out_nothing():
    line = [
        Candidate(1, {}),
        Candidate(2, {}),
        *(Candidate(n, {}, healthy=False) for n in (3, 4)),
        Candidate(5, {}, damaged=True),
    ]
    assert [step for step, why in reasons_to_keep(Keep(last=1), line).items() if why] == [2, 4, 5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, r"Keep\(\) has no rule"),
        ({"last": 0}, "last"),
        ({"every": "1h"}, "every"),
        ({"lowest": ("m", 0)}, "lowest"),
        ({"highest": 3}, "highest"),
    ],
)
def test_a_bad_policy_is_refused_by_name(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Keep(**arguments)


def test_old_checkpoints_go_and_pinned_and_damaged_ones_stay(run, caplog):
    caplog.set_level(logging.INFO, "waypost")
    with waypost.Checkpointer(run, {}) as checkpointer:
        pinned = checkpointer.save(1).wait()
        checkpointer.save(2).wait()
    pinned.pin()
    flip(run / "step_00000002-a0001" / "checkpoint.json", 100)
    with waypost.Checkpointer(run, {}, every=1, keep=Keep(last=2)) as checkpointer:
        assert list(checkpointer.steps(6)) == [2, 3, 4, 5, 6]
        assert steps_of(run) == [1, 5, 6]
        pinned.unpin()
        checkpointer.save(7)
    assert steps_of(run) == [6, 7] and len(list(run.glob("step_*"))) == 3
    assert "Deleted step 1 from" in caplog.text
    with pytest.raises(waypost.NotFoundError, match="deleted"):
        pinned.pin()


def test_nothing_is_deleted_before_the_next_commit_and_the_record_goes_first(run):
    changes = []
    location = scripted(
        run, lambda operation, key: operation in ("create", "delete") and changes.append((operation, key))
    )
    with waypost.Checkpointer(location, {}, every=1, keep=Keep(last=1)) as checkpointer:
        list(checkpointer.steps(2))
    after_commit = changes[changes.index(("create", "step_00000002-a0001/checkpoint.json")) + 1 :]
    deleted = [key.partition("/")[2] for operation, key in changes if operation == "delete" and key.startswith("step")]
    assert all(change in after_commit for change in changes if change[0] == "delete")
    assert deleted == [
        "checkpoint.json",
        "integrity.json",
        "state.shard_000_of_001.safetensors",
        "going.json",
        "intent.json",
    ]


def test_a_deletion_that_fails_costs_only_space(run, caplog):
    down = [True]

    def script(operation, key):
        if operation == "delete" and key.endswith("safetensors") and down[0]:
            raise waypost.StorageError("no deleting")

    with waypost.Checkpointer(scripted(run, script), {}, every=1, keep=Keep(last=1)) as checkpointer:
        list(checkpointer.steps(2))
        assert "no deleting" in caplog.text and len(list(run.glob("step_*"))) == 2
        down[0] = False
        checkpointer.save(3)
    assert [path.name for path in run.glob("step_*")] == ["step_00000003-a0001"]


@pytest.mark.parametrize("has_milestone", [False, True])
def test_a_pruning_save_costs_the_same_however_often_the_job_has_restarted(run, has_milestone):
    reads, counts, keep = [], [], waypost.Keep(last=2, every=1000 if has_milestone else None)
    location = scripted(run, lambda _, key: key.startswith("attempts/") and reads.append(key))
    for step in range(1000, 1100):
        reads.clear()
        with waypost.Checkpointer(location, {}, keep=keep) as checkpointer:
            checkpointer.resume()
            checkpointer.save(step)
        counts.append(len(reads))
    assert max(counts[-20:]) <= max(counts[:20])
    assert [each.step for each in waypost.checkpoints(run)] == [1000] * has_milestone + [1098, 1099]
