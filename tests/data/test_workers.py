import multiprocessing
import os
import signal
import subprocess
import sys

import pytest
import torch
from data.samples import Augmented, ProcessIds, take
from torch.utils.data import get_worker_info

from waypost.data import Batches


def forking(dataset, **options):
    """For what cannot be pickled. From Python 3.14 on, workers are not forked unless that is asked for."""
    return Batches(dataset, multiprocessing_context="fork", **options)


def worker_ids(batches):
    return {pid for batch in take(batches, 4) for pid in batch}


def running(pids):
    return pids & {process.pid for process in multiprocessing.active_children()}


def test_prefetched_batches_are_not_counted():
    batches = Batches(range(100), batch_size=3, num_workers=2, prefetch_factor=5)
    take(batches, 2)
    assert batches.state_dict()["position"] == 6


def test_a_rollback_with_running_workers_replays_all_but_the_skipped_batch():
    expected = take(Batches(Augmented(), batch_size=4), 12)
    batches = Batches(Augmented(), batch_size=4, num_workers=2)
    take(batches, 2)
    healthy = batches.state_dict()
    take(batches, 3)
    start = batches.position
    next(batches)
    stop = batches.position
    batches.load_state_dict(healthy)
    batches.skip(start, stop)
    assert take(batches, 6) == expected[2:5] + expected[6:9]


def test_a_skip_reaches_batches_that_were_already_prefetched():
    batches = Batches(range(100), batch_size=2, shuffle=False, num_workers=2)
    next(batches)
    batches.skip(3, 7)
    assert take(batches, 2) == [[2, 7], [8, 9]]


def test_a_rollback_keeps_the_workers():
    batches = Batches(ProcessIds(), batch_size=1, num_workers=2)
    start = batches.state_dict()
    pids = worker_ids(batches)
    batches.load_state_dict(start)
    assert worker_ids(batches) == pids


def test_close_ends_the_workers_and_keeps_the_position():
    batches = Batches(ProcessIds(), batch_size=1, num_workers=2)
    pids = worker_ids(batches)
    assert len(running(pids)) == 2
    batches.close()
    batches.close()
    assert not running(pids)
    assert worker_ids(batches).isdisjoint(pids)
    assert batches.position == 8


def test_workers_end_with_the_last_reference():
    batches = Batches(ProcessIds(), batch_size=1, num_workers=2)
    pids = worker_ids(batches)
    del batches
    assert not running(pids)


def test_close_returns_although_a_lost_worker_holds_torchs_lock():
    batches = Batches(ProcessIds(), batch_size=1, num_workers=2)
    pids = worker_ids(batches)
    # A worker takes this lock for each batch, and keeps it if it is killed just then.
    with batches._feed._running.iterator._workers_done_event._cond:
        batches.close()
        assert not running(pids)


def test_a_dead_worker_raises_and_new_ones_go_on_from_the_same_place(tmp_path):
    class Deadly(ProcessIds):
        def __getitem__(self, index):
            if index == 0 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return index

    batches = forking(Deadly(), batch_size=2, shuffle=False, num_workers=2)
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        next(batches)
    assert take(batches, 2) == [[0, 1], [2, 3]]


def test_torch_still_has_the_private_names_that_end_workers():
    batches = Batches(range(4), batch_size=1, num_workers=1)
    next(batches)
    iterator = batches._feed._running.iterator
    assert callable(iterator._shutdown_workers)
    assert [process.is_alive() for process in iterator._workers] == [True]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failed_batch_is_not_consumed_and_is_tried_again(workers, tmp_path):
    class Flaky(ProcessIds):
        def __getitem__(self, index):
            if index == 3 and not (tmp_path / "mended").exists():
                raise OSError("sample 3 is unreadable")
            return index

    before = set(multiprocessing.active_children())
    batches = forking(Flaky(), batch_size=2, shuffle=False, num_workers=workers)
    next(batches)
    with pytest.raises(OSError, match="sample 3"):
        next(batches)
    assert batches.position == 2
    assert set(multiprocessing.active_children()) <= before
    (tmp_path / "mended").touch()
    assert take(batches, 2) == [[2, 3], [4, 5]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stray_stop_iteration_does_not_end_training_silently(workers):
    batches = forking(range(4), batch_size=1, num_workers=workers, collate_fn=lambda _: next(iter(())))
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(batches)


def test_worker_init_fn_reaches_the_users_own_dataset():
    class Opened(ProcessIds):
        def __getitem__(self, index):
            return self.handle

    def open_handle(worker_id):
        get_worker_info().dataset.handle = 10 + worker_id

    assert take(forking(Opened(), batch_size=1, num_workers=2, worker_init_fn=open_handle), 2) == [[10], [11]]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
def test_workers_outlast_a_signal_that_asks_the_job_to_stop(name):
    batches = Batches(ProcessIds(), batch_size=1, num_workers=2, prefetch_factor=1)
    pids = worker_ids(batches)
    for pid in running(pids):
        os.kill(pid, getattr(signal, name))
    assert worker_ids(batches) == running(pids) == pids


@pytest.mark.skipif(not torch.cuda.is_available(), reason="pinning needs a GPU")
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_pinned_also_after_a_rollback(workers):
    batches = Batches(Augmented(), batch_size=4, num_workers=workers, pin_memory=True)
    start, first = batches.state_dict(), next(batches)
    batches.load_state_dict(start)
    again = next(batches)
    assert again.is_pinned()
    assert torch.equal(again, first)


# The batches are too large for a pipe, so workers are in mid-write when the script ends.
SCRIPT = """
import os, signal, sys
from waypost.data import Batches

batches = Batches([b"x" * 1_000_000] * 9, batch_size=1, num_workers=2, multiprocessing_context="fork")
print(len(next(batches)[0]), flush=True)
if sys.argv[1] == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize(("end", "code"), [("exits", 0), ("killed", -signal.SIGKILL)])
def test_no_worker_outlives_the_training_process(end, code):
    # Workers inherit the output pipes, so run() returns only when the last of them is gone.
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", SCRIPT, end], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout, done.stderr) == (code, "1000000\n", "")


def _rank_that_never_closes(kept):
    kept.append(Batches(ProcessIds(), batch_size=1, num_workers=2))
    next(kept[0])


def test_a_forked_rank_exits_without_closing_and_spares_its_parents_workers():
    batches = Batches(ProcessIds(), batch_size=1, num_workers=2)
    pids = worker_ids(batches)
    rank = multiprocessing.get_context("fork").Process(target=_rank_that_never_closes, args=([],))
    rank.start()
    rank.join(60)
    assert rank.exitcode == 0
    assert worker_ids(batches) == running(pids) == pids
