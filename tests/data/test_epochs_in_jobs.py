"""The loop over epochs under the launcher and the drill, and as it was stored."""

import shutil
from pathlib import Path

import pytest
from data.epoch_jobs import EPOCHS, LOADERS, build, loop, weights
from jobs import Command

import waypost
from waypost.format import sealed

SCRIPT = Path(__file__).with_name("epoch_script.py")
STORED = Path(__file__).parents[1] / "fixtures" / "epochs-1"
pytestmark = pytest.mark.filterwarnings("ignore:.*(lr_scheduler|worker)")


def test_two_kills_cost_the_batches_since_the_last_saves_and_no_bit(ram):
    loop(plain := build(), LOADERS["persistent"](), range(EPOCHS), enumerate)
    with Command(ram, "run", SCRIPT, "run", "dies", WAYPOST_RECOVERY=0) as job:
        assert job.wait() == 0 and f"weights {weights(plain).tolist()}" in job.output, job.output
    assert waypost.tools.status(ram / "run").steps_redone == 1 + 2


def test_a_restart_that_opens_another_run_ends_with_the_reason(ram):
    with Command(ram, "run", SCRIPT, "run", "dies", "dated") as job:
        assert job.wait() != 0 and job.output.count("NotFoundError: The job had come to step 4") >= 1, job.output
    assert len(list(ram.glob("run-*/step_*"))) >= 1 and len({each.parent for each in ram.glob("run-*/step_*")}) == 1


def test_the_drill_finds_the_loop_exact(ram):
    with Command(ram, "drill", "--steps", 6, SCRIPT, "run") as job:
        assert job.wait() == 0 and "resumes exactly" in job.output.lower(), job.output


def test_the_drill_fails_a_script_that_trains_longer_after_a_kill(ram):
    with Command(ram, "drill", SCRIPT, "run", "counts-outside") as job:
        assert job.wait() != 0 and "and unbroken it ends at step 4" in " ".join(job.output.split()), job.output


def test_a_stored_place_goes_on_with_the_next_batch(ram, monkeypatch):
    """The fixture was stopped in the second batch of the second epoch."""
    expected = loop(build(), LOADERS["persistent"](), range(EPOCHS), enumerate)
    with waypost.Checkpointer(shutil.copytree(STORED, ram / "run"), state := build()) as ckpt:
        assert loop(state, LOADERS["persistent"](), ckpt.epochs(EPOCHS), ckpt.batches) == expected[6:]
    monkeypatch.setattr(sealed, "FEATURES", sealed.FEATURES - {"epochs"})
    with pytest.raises(waypost.CheckpointError, match="newer Waypost"):
        waypost.checkpoints(STORED)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffled_stream_in_the_state_keeps_its_buffer(ram, workers):
    datasets = pytest.importorskip("datasets")
    from torchdata.stateful_dataloader import StatefulDataLoader

    def made():
        rows = datasets.Dataset.from_dict({"x": range(80)}).to_iterable_dataset(4).shuffle(seed=1, buffer_size=10)
        return StatefulDataLoader(rows, batch_size=4, num_workers=workers)

    seen = []
    for total in (5, 11, 20):
        with waypost.Checkpointer(ram, {"data": (loader := made())}) as ckpt:
            ckpt.resume()
            stream = iter(loader)
            seen += [next(stream)["x"].tolist() for _ in ckpt.steps(total)]
    assert seen == [batch["x"].tolist() for batch in made()]
