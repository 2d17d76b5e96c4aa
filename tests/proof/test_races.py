"""Another job acts between any two operations of this one."""

import itertools
from contextlib import suppress

import pytest
import torch
from kit import files_under, scripted

import waypost
from waypost import Keep

pytestmark = pytest.mark.usefixtures("one_thread")


def job(location, **options):
    state = {"x": torch.zeros(2)}
    checkpointer = waypost.Checkpointer(location, state, **options)

    def save(step):
        state["x"].fill_(step)
        checkpointer.save(step)
        checkpointer.wait()

    return checkpointer, state["x"], save


@pytest.mark.parametrize("keep", [Keep(last=1), Keep(last=1, every=5)], ids=["newest alone", "with a milestone"])
def test_a_reader_never_takes_a_live_run_for_an_empty_or_older_one(scratch, keep):
    for at in itertools.count():
        run, operations = scratch / str(at), itertools.count()
        _, _, save = job(run, keep=keep)
        save(5)
        save(6)

        def script(operation, key, at=at, operations=operations, save=save):
            if next(operations) == at:
                save(7)

        reader, x, _ = job(scripted(run, script))
        with suppress(waypost.NotFoundError):  # It was deleted under the reader, which is told so.
            assert reader.resume() == x[0] >= 6
        if next(operations) <= at:
            break
    assert at > 4


@pytest.mark.parametrize("keep", [Keep(last=1), Keep(last=1, every=5)], ids=["newest alone", "with a milestone"])
def test_a_job_cannot_cut_the_line_at_a_checkpoint_that_has_been_pruned(scratch, keep):
    _, _, save = job(scratch, keep=keep)
    save(5)
    save(6)
    late, _, save_late = job(scratch)
    assert late.resume() == 6
    save(7)
    before = files_under(scratch)
    with pytest.raises(waypost.SupersededError, match="step 7"):
        save_late(8)
    assert files_under(scratch) == before
    assert late.resume() == 7
    save_late(8)


def test_a_job_whose_checkpoint_was_deleted_by_hand_saves_all_the_same(scratch):
    job(scratch)[2](1)
    checkpointer, _, save = job(scratch)
    assert checkpointer.resume() == 1
    next(scratch.rglob("checkpoint.json")).unlink()
    save(2)
    assert job(scratch)[0].resume() == 2
