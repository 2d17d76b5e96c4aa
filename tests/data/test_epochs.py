"""`epochs()` and `batches()`: a job that is stopped at any batch ends where the script ends without Waypost."""

import logging
import os

import pytest
import torch
from data.epoch_jobs import (
    EPOCHS,
    LOADERS,
    PERSISTENT,
    SAMPLES,
    WORKERS,
    Samples,
    StreamWithState,
    build,
    kept,
    loader,
    loop,
    noise,
    stopped_after_each_batch,
    terminate,
    weights,
)
from kit import assert_same
from ranks import run_ranks
from torch.utils.data import DistributedSampler

import waypost
from waypost import event_stream

pytestmark = pytest.mark.filterwarnings("ignore:.*(lr_scheduler|worker|set_vital)")


@pytest.fixture
def tmp_path(ram):
    """These tests start hundreds of jobs, whose time on a disk goes into syncs."""
    return ram


def compare(run, make, hooks=lambda state: {}, **options):
    """The script without Waypost, against one that is stopped after every single batch."""
    plain, seen = build(), []
    expected = loop(plain, make(), range(EPOCHS), enumerate, **hooks(plain))
    after = noise()

    def job(checkpointer, stop):
        state = build()

        def at_batch(epoch, index, loss):
            seen.append((epoch, index))
            stop()

        loader_for, more = make(), hooks(state)
        with checkpointer(state, **options) as ckpt:
            loop(state, loader_for, ckpt.epochs(EPOCHS), ckpt.batches, at_batch=at_batch, **more)
        return weights(state)

    got, jobs = stopped_after_each_batch(run, job)
    assert seen == [each[:2] for each in expected] and jobs >= len(seen)
    assert got.tolist() == weights(plain).tolist()
    assert noise() == after


@pytest.mark.parametrize("name", LOADERS)
def test_a_job_that_is_stopped_after_every_batch_ends_as_without_waypost(tmp_path, name):
    compare(tmp_path, LOADERS[name])


def test_validation_with_persistent_workers_draws_as_it_would_have(tmp_path):
    def hooks(state):
        validation = loader(num_workers=1, persistent_workers=True)
        return {"at_end": lambda epoch: state["model"][0].bias.data.add_(sum(each.mean() for each in validation))}

    compare(tmp_path, LOADERS["shuffled"], hooks)


@pytest.mark.parametrize("changes_weights", [False, True])
def test_the_code_at_the_top_takes_effect_once(tmp_path, changes_weights, caplog):
    def hooks(state):
        def at_top(epoch):
            state["sched"].step(), state["optim"].zero_grad()
            if changes_weights:
                state["model"][0].weight.data[0, 0] += torch.rand(())

        return {"at_top": at_top}

    loads = []
    subscribed = event_stream._everywhere
    subscribed.append(listener := lambda event: loads.append(type(event).__name__))
    try:
        compare(tmp_path, LOADERS["rebuilt subset"], hooks)
    finally:
        subscribed.remove(listener)
    assert (loads.count("LoadDone") > loads.count("Resumed")) == changes_weights


def test_what_the_script_sets_after_a_resume_stays(tmp_path):
    for rate in (None, 0.123):
        state = build()
        with waypost.Checkpointer(tmp_path, state) as ckpt:
            if ckpt.resume():
                state["optim"].param_groups[0]["lr"] = rate
            for _ in ckpt.epochs(1):
                for _ in ckpt.batches(loader()):
                    found = state["optim"].param_groups[0]["lr"]
                    ckpt.stop()
    assert found == 0.123


def test_two_passes_in_an_epoch_and_a_break(tmp_path):
    def script(state, epochs, batches, stop):
        first, second = loader(shuffle=True, num_workers=1, persistent_workers=True), loader(shuffle=True)
        for _ in epochs:
            for each in (first, second):
                for index, batch in batches(each):
                    state["optim"].zero_grad()
                    state["model"](batch).square().mean().backward(), state["optim"].step(), stop()
                    if index == 1:
                        break
                state["sched"].step()
        return weights(state)

    def job(checkpointer, stop):
        with checkpointer(state := build()) as ckpt:
            return script(state, ckpt.epochs(2), ckpt.batches, stop)

    assert_same(stopped_after_each_batch(tmp_path, job)[0], script(build(), range(2), enumerate, int))


@pytest.mark.parametrize("name", ["persistent", "buckets", "own generator"])
def test_a_finished_run_is_extended_and_a_stopped_loop_goes_on_in_its_process(tmp_path, name):
    loop(plain := build(), LOADERS[name](), range(EPOCHS), enumerate)
    with waypost.Checkpointer(tmp_path, state := build()) as ckpt:
        loop(state, LOADERS[name](), ckpt.epochs(1), ckpt.batches)
    with waypost.Checkpointer(tmp_path, state := build()) as ckpt:
        make = LOADERS[name]()
        seen = loop(state, make, ckpt.epochs(EPOCHS), ckpt.batches, at_batch=lambda _, index, __: index and ckpt.stop())
        assert len(seen) == 2
        loop(state, make, ckpt.epochs(EPOCHS), ckpt.batches)
    assert_same(weights(state), weights(plain))
    assert waypost.checkpoints(tmp_path)[-1].epoch == EPOCHS


@pytest.mark.parametrize("options", [{}, WORKERS, PERSISTENT], ids=["alone", "workers", "persistent"])
@pytest.mark.parametrize("kind", [Samples, StreamWithState])
def test_consumed_samples_are_not_loaded_again(tmp_path, kind, options):
    def noting(load):
        def noted(self, index):
            (tmp_path / f"loaded-{index}").touch()
            return load(self, index)

        return noted

    name = "__getitem__" if kind is Samples else "load"
    dataset, consumed = type("Noted", (kind,), {name: noting(getattr(kind, name))}), []
    for _ in range(2):
        for path in tmp_path.glob("loaded-*"):
            path.unlink()
        with waypost.Checkpointer(tmp_path / "run", build()) as ckpt:
            for _ in ckpt.epochs(1):
                for index, batch in ckpt.batches(loader(dataset(), **options)):
                    if len(consumed) < 8:
                        consumed += batch[:, 0].int().tolist()
                    if index == 1:
                        ckpt.stop()
    assert {int(path.name[7:]) for path in tmp_path.glob("loaded-*")} == set(range(SAMPLES)) - set(consumed)


def take(run, made, count, **options):
    """The samples of the next `count` batches, with their indices."""
    seen = []
    with waypost.Checkpointer(run, {"x": torch.zeros(1)}, every=1) as ckpt:
        for _ in ckpt.epochs(1):
            for index, batch in ckpt.batches(made, **options):
                seen.append((index, [int(each) for each in (batch["x"] if isinstance(batch, dict) else batch)]))
                if len(seen) == count:
                    ckpt.wait(), ckpt.stop()
                    if torch.distributed.is_initialized():
                        torch.distributed.barrier()
    return seen


def samples_in(*jobs):
    return sorted(sample for job in jobs for _, batch in job for sample in batch)


def test_other_ranks_and_batch_sizes_go_on_with_no_sample_lost_or_repeated(tmp_path):
    def job(rank, batch_size, count):
        return take(tmp_path, loader(range(48), batch_size=batch_size, sampler=DistributedSampler(range(48))), count)

    alone = take(tmp_path, loader(range(48), batch_size=3, shuffle=True), 2)
    three, two = run_ranks(3, job, 2, 3), run_ranks(2, job, 4, 1)
    rest = run_ranks(2, job, 4, None)
    assert samples_in(alone, *three, *two, *rest) == list(range(48))
    assert [index for index, _ in two[0] + rest[0]] == [3, 4, 5]


def test_batches_that_come_out_of_order_are_served_once(tmp_path):
    class Slow(Samples):
        def __getitem__(self, index):
            while index == 0 and not (tmp_path / "go").exists():
                os.sched_yield()
            return index

    def made():
        return loader(Slow(), batch_size=1, num_workers=2, in_order=False)

    def first_two():
        with waypost.Checkpointer(tmp_path / "run", {"x": torch.zeros(1)}) as ckpt:
            for _ in ckpt.epochs(1):
                for index, batch in ckpt.batches(made()):
                    yield index, batch.tolist()
                    if index == 1:
                        ckpt.stop(), (tmp_path / "go").touch()

    first = list(first_two())
    assert first[0] == (0, [1])
    assert samples_in(first, take(tmp_path / "run", made(), None)) == list(range(SAMPLES))


@pytest.mark.parametrize(
    ("changed", "why"),
    [
        (lambda: loader(range(20)), "had 16 samples, and now has 20"),
        (lambda: loader(range(16), sampler=range(15, -1, -1)), "has not drawn the order"),
        (lambda: torch.utils.data.DataLoader(range(16), batch_sampler=[[0, 1], list(range(2, 16))]), "given sample"),
    ],
)
def test_an_epoch_that_cannot_go_on_is_refused_with_a_remedy_that_works(tmp_path, changed, why):
    take(tmp_path, loader(range(16)), 2)
    with pytest.raises(waypost.MismatchError, match=f'{why}.*on_change="restart"'):
        take(tmp_path, changed(), None)
    again = take(tmp_path, changed(), None, on_change="restart")
    assert again[0][0] == 0 and samples_in(again) == list(range(len(changed().dataset)))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_stream_of_datasets_loses_no_sample(tmp_path, is_shuffled, workers):
    datasets = pytest.importorskip("datasets")

    def made():
        rows = datasets.Dataset.from_dict({"x": range(60)}).to_iterable_dataset(4)
        return loader(rows.shuffle(seed=1, buffer_size=10) if is_shuffled else rows, num_workers=workers)

    expected = [(index, batch["x"].tolist()) for index, batch in enumerate(made())]
    assert take(tmp_path, made(), 3) + take(tmp_path, made(), 4) + take(tmp_path, last := made(), None) == expected
    assert [batch["x"].tolist() for batch in last] == [batch for _, batch in expected]


@pytest.mark.parametrize(("every", "spike"), [(1, (1, 2)), (3, (1, 1)), ("epoch", (1, 3))])
def test_the_guard_rolls_back_and_skips_the_batch(tmp_path, every, spike):
    def script(state, epochs, batches, observe, is_left_out):
        made = loader(shuffle=True, num_workers=1, persistent_workers=True)
        for epoch in epochs:
            for index, batch in batches(made):
                if (epoch, index) != spike or not is_left_out:
                    loss = state["model"](batch * (torch.nan if (epoch, index) == spike else 1)).square().mean()
                    state["optim"].zero_grad(), loss.backward(), state["optim"].step(), observe(loss=loss)
            state["sched"].step()
        return weights(state)

    events = []
    with waypost.Checkpointer(
        tmp_path, state := build(), every=every, guard=waypost.Guard(), on_event=events.append
    ) as ckpt:
        got = script(state, ckpt.epochs(EPOCHS), ckpt.batches, ckpt.observe, False)
    assert sum(isinstance(each, waypost.events.RolledBack) for each in events) == 1
    assert_same(got, script(build(), range(EPOCHS), enumerate, dict, True))


@pytest.mark.parametrize("where", ["at_top", "at_end"])
def test_a_metric_labels_the_weights_that_it_was_measured_on(tmp_path, where):
    validated = {}

    def job(checkpointer, stop):
        with checkpointer(state := build(), keep=waypost.Keep(lowest="val")) as ckpt:

            def validate(epoch):
                validated.setdefault(epoch, weights(state))
                ckpt.observe(val=abs(epoch - 1))

            loop(state, kept(loader)(), ckpt.epochs(EPOCHS), ckpt.batches, at_batch=stop, **{where: validate})

    stopped_after_each_batch(tmp_path, job)
    waypost.load(f"{tmp_path}@best", best := {"model": build()["model"]})
    assert_same(weights(best), validated[1])


def test_batches_may_be_taken_by_hand(tmp_path):
    def script(state, epochs, batches, stop):
        for _ in epochs:
            taken = iter(batches(loader(torch.rand(SAMPLES, 4))))
            while (each := next(taken))[0] < 2:
                state["model"](each[1]), stop()
        return weights(state)

    def job(checkpointer, stop):
        with checkpointer(state := build()) as ckpt:
            return script(state, ckpt.epochs(2), ckpt.batches, stop)

    assert_same(stopped_after_each_batch(tmp_path, job)[0], script(build(), range(2), enumerate, int))


def test_epochs_without_batches_are_steps(tmp_path, caplog):
    seen = []

    def job(checkpointer, stop):
        with checkpointer({"x": torch.zeros(1)}) as ckpt:
            for epoch in ckpt.epochs(3):
                seen.append(epoch), terminate() if epoch < 2 else None

    with caplog.at_level(logging.INFO, "waypost"):
        assert stopped_after_each_batch(tmp_path, job)[1] == 3
        stopped_after_each_batch(tmp_path, job)
    assert seen == [0, 1, 2] and "3 of 3 epochs are done" in caplog.text


def test_both_loops_take_a_start_as_range_and_enumerate_do(tmp_path):
    with waypost.Checkpointer(tmp_path, {"x": torch.zeros(1)}) as ckpt:
        seen = [(epoch, *each) for epoch in ckpt.epochs(2, 4) for each in ckpt.batches("ab", 1)]
    assert seen == [(epoch, *each) for epoch in range(2, 4) for each in enumerate("ab", 1)]


def test_mistakes_are_refused_with_what_to_write(tmp_path):
    with waypost.Checkpointer(tmp_path, {"x": torch.zeros(1)}) as ckpt:
        with pytest.raises(ValueError, match=r"for _ in ckpt.epochs\(1\)"):
            list(ckpt.batches([1]))
        with pytest.raises(TypeError, match="takes a DataLoader"):
            ckpt.batches(3)
        assert len(ckpt.batches([1, 2])) == 2
        list(ckpt.steps(2))
    with (
        waypost.Checkpointer(tmp_path, {"x": torch.zeros(1)}) as ckpt,
        pytest.raises(waypost.MismatchError, match="Fork"),
    ):
        list(ckpt.epochs(2))
    with waypost.Checkpointer(tmp_path / "fork", {"x": torch.zeros(1)}, init_from=waypost.Fork(tmp_path)) as ckpt:
        for _ in ckpt.epochs(1):
            with pytest.raises(ValueError, match='every="epoch"'):
                ckpt.save(5)
    assert waypost.checkpoints(tmp_path / "fork")[-1].step == 3
