"""SIGKILL a job at random moments, and compare where it ends with a job that was left alone."""

import logging
import os
import random
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
from ranks import run_ranks

import waypost
from soak.job import digest, new_state, train_step
from waypost.run.names import JOURNAL
from waypost.storage.base import Store
from waypost.storage.locations import open_store

KEEP = 2
QUIET_STEPS = 200
MAX_GROWTH_MIB = 8


def _say(journal: Path, word: str, number: int) -> None:
    with journal.open("a") as file:
        file.write(f"{word} {number}\n")


def _heard(journal: Path, word: str) -> list[int]:
    lines = journal.read_text().split("\n")[:-1]
    return [int(line.split()[1]) for line in lines if line.startswith(word)]


class _Promises(logging.Handler):
    """Notes each step that Waypost has called saved."""

    def __init__(self, journal: Path) -> None:
        super().__init__()
        self._journal = journal

    def emit(self, record: logging.LogRecord) -> None:
        if record.msg.startswith("Saved step"):
            _say(self._journal, "saved", record.args[0])


def _job(rank: int, url: str, options: dict | None, journal: Path, total: int | None) -> tuple[str, list]:
    logging.getLogger("waypost").addHandler(_Promises(journal))
    logging.getLogger("waypost").setLevel(logging.INFO)
    state, usage, process = new_state(rank), [], psutil.Process()
    _say(journal, "pid", os.getpid())
    try:
        keep = waypost.Keep(last=KEEP)
        with waypost.Checkpointer(url, state, every=1, keep=keep, storage_options=options) as checkpointer:
            _say(journal, "resumed", checkpointer.resume())
            for step in checkpointer.steps(total):
                train_step(state)
                if total and total - step in (QUIET_STEPS * 3 // 4, 0):
                    checkpointer.wait()
                    usage.append((process.memory_info().rss / 2**20, process.num_fds()))
    except Exception:
        if not _heard(journal, "killed"):
            raise
        time.sleep(60)  # The other rank has been killed, and this one is next.
    return digest(state), usage


def _kill(journal: Path, rng: random.Random, has_ended, save_s: float) -> float:
    """During the resume or one of the first saves. One rank goes first, and the other may outlive it a little.

    `save_s` is about how long a first save takes, and is returned as this job has shown it.
    """

    def reach(word: str, count: int) -> bool:
        while len(_heard(journal, word)) < count and not has_ended():
            time.sleep(0.002)
        return not has_ended()

    saves = rng.choice([None, 0, 1, 2, 2])
    if not reach("pid" if saves is None else "resumed", 2):
        return save_s
    if saves:
        started = time.monotonic()
        reach("saved", 1)
        save_s = time.monotonic() - started
        if not reach("saved", saves):
            return save_s
    time.sleep(rng.uniform(0, save_s / (3 if saves is None else 1)))
    _say(journal, "killed", 0)
    for pid in rng.sample(_heard(journal, "pid"), 2):
        os.kill(pid, signal.SIGKILL)
        time.sleep(rng.choice([0, 0, 0.05]))
    return save_s


def _files(store: Store, folder: str = "") -> dict[str, int]:
    listing, sizes = store.list(folder), {}
    for name in listing.files:
        with closing(store.open(key := f"{folder}/{name}".lstrip("/"))) as blob:
            sizes[key] = blob.size
    for name in listing.folders:
        if name not in ("attempts", JOURNAL):
            sizes |= _files(store, f"{folder}/{name}".lstrip("/"))
    return sizes


def _unfinished(files: dict[str, int]) -> set[str]:
    folders = {key.partition("/")[0] for key in files}
    return {folder for folder in folders if f"{folder}/checkpoint.json" not in files}


def _folders(files: dict[str, int]) -> set[str]:
    """Without the marks, where a run keeps its rules."""
    return {key.partition("/")[0] for key in files} - {"marks"}


def run(url: str, options: dict | None, kills: int, seed: int) -> str:
    rng, store, seen = random.Random(seed), open_store(url, options), Counter()
    promised, most_bytes, remains, save_s = 0, 0, set(), 0.1
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as pool:
        journal = Path(scratch, "journal")

        def check_resume() -> None:
            resumed = _heard(journal, "resumed")
            assert len(set(resumed)) <= 1 and all(step >= promised for step in resumed), (resumed, promised)

        for _ in range(kills):
            journal.write_text("")
            ranks = pool.submit(run_ranks, 2, _job, url, options, journal, None, may_die=True)
            save_s = _kill(journal, rng, ranks.done, save_s)
            assert [getattr(each, "code", None) for each in ranks.result()] == [-signal.SIGKILL] * 2
            check_resume()
            promised = max([promised, *_heard(journal, "saved")])
            files = _files(store)
            if len(_heard(journal, "saved")) > 1:  # The second began only when the first had tidied up.
                assert len(_folders(files)) <= KEEP + 1, sorted(files)
            seen["resume"] += len(_heard(journal, "resumed")) < 2
            seen["halfway"] += bool(_unfinished(files) - remains)
            most_bytes, remains = max(most_bytes, sum(files.values())), _unfinished(files)
        journal.write_text("")
        total = promised + 2 + QUIET_STEPS
        ended = run_ranks(2, _job, url, options, journal, total, timeout_s=600)
        check_resume()
    assert [each for each, _ in ended] == run_ranks(2, _unbroken, total, timeout_s=600), "The two jobs ended apart."
    files, kept = _files(store), waypost.checkpoints(url, storage_options=options)
    for checkpoint in kept:
        checkpoint.verify()
    assert len(kept) == len(_folders(files)) == KEEP, sorted(files)
    assert sum(key.startswith("marks/rules.") for key in files) == 1, sorted(files)
    assert 0 < len(journals := store.list(JOURNAL).files) <= 2, journals  # Only the last job's are left.
    growth = max(last[0] - first[0] for _, (first, last) in ended)
    descriptors = max(last[1] - first[1] for _, (first, last) in ended)
    # A bucket's pool of connections may grow by a few.
    assert growth < MAX_GROWTH_MIB and descriptors <= (8 if options else 0), (growth, descriptors)
    assert seen["halfway"] or kills < 20, "No kill met a save."
    return (
        f"{kills} kills ({seen['resume']} during a resume, {seen['halfway']} left a save or deletion halfway), "
        f"bit-equal at step {total}; at most {most_bytes * KEEP / sum(files.values()):.1f} checkpoints' worth stored, "
        f"{KEEP} at the end; over the last {QUIET_STEPS * 3 // 4} saves, memory {growth:+.1f} MiB and "
        f"descriptors {descriptors:+}"
    )


def _unbroken(rank: int, total: int) -> str:
    state = new_state(rank)
    for _ in range(total):
        train_step(state)
    return digest(state)
