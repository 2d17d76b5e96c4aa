"""The stock `Trainer` unbroken, against ours stopped by SIGTERM inside epochs and at their ends."""

import os

import pytest
from frameworks.jobs import jobs_from, require
from kit import assert_same

IS_WHOLE = os.environ.get("WAYPOST_WHOLE_TABLES") == "1"
STOPS = (2, 5, 7, 10, 13, 15, 17, 20, 22, 25) if IS_WHOLE else (7, 10, 20)
"""The batches in which SIGTERM comes, each to a new process. Every fifth ends an epoch."""
SAMPLE = (
    "callbacks: hooks at an epoch's top",
    "reload_dataloaders_every_n_epochs: 2",
    "EarlyStopping",
    "LearningRateFinder",
    "loader: a stream with a limit",
    "ModelPruning",
    "StochasticWeightAveraging",
)


@pytest.fixture(scope="module")
def job():
    require("lightning")
    yield from jobs_from("frameworks.lightning_table")


def test_the_table_judges_every_argument_and_built_in_callback(job):
    assert job("unjudged") == []


def check(job, folder, name, ranks):
    folder.mkdir()
    stock, stopped = job("train", name, folder / "stock", is_stock=True, world_size=ranks), []
    for seed, stop_at in enumerate((*STOPS, None)):  # A later start builds other weights, so a lost load would show.
        ours = job("train", name, folder / "ours", stop_at=stop_at, seed=seed, world_size=ranks)
        if isinstance(ours, dict):
            break
        stopped.append(ours)
    assert len(stopped) >= 2, "the signals did not stop it"
    for key in stock:
        assert_same({key: ours[key]}, {key: stock[key]})


def test_a_job_that_is_stopped_ends_as_the_stock_trainers_unbroken_job(job, tmp_path, subtests):
    rows = job("names")
    for number, name in enumerate(rows if IS_WHOLE else SAMPLE):
        with subtests.test(name):
            check(job, tmp_path / str(number), name, rows[name])
