"""What a failure leaves in a run, and what the log shows of users' text."""

import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from command import command
from kit import files_under
from ranks import run_ranks

import waypost
from waypost import escapes, tools
from waypost.journal import files
from waypost.journal.causes import is_echo, is_of_hardware
from waypost.journal.entries import CONFESSED, Blame
from waypost.storage.locations import open_store

SECRETS = ["Tr0ub4dor-3x", "swordfish", "correct horse battery staple", "48291736", "memory"]
OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.15 GiB"
NCCL_TIMEOUT = (
    "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, NumelIn=9, "
    "Timeout(ms)=600000) ran for 600021 milliseconds before timing out."
)


def throw(error, cause=None):
    raise error from cause


def cause_after(run, fail):
    with pytest.raises((Exception, SystemExit)), waypost.Checkpointer(run, {}) as checkpointer:
        for _ in checkpointer.steps(1):
            fail()
    (failure,) = tools.status(run).failures
    return failure.cause


def fill_in(secret):
    raise ValueError(f"the vault refused {secret} twice")


def check(secret):
    assert secret is None, f"the vault refused {secret}"


def compare(size):
    assert size == 3 and "swordfish"


def with_a_constant(_):
    password = "swordfish"
    raise ValueError("the vault refused %s and Tr0ub4dor-3x" % password)  # noqa: UP031


def with_a_note(secret):
    (error := RuntimeError("no")).add_note(secret)
    raise error


class Unspeakable(Exception):
    def __str__(self):
        raise ValueError(*self.args)


class Failing(list):
    def __getitem__(self, _):
        self.fail(self.secret)


def in_a_worker(fail, secret):
    (data := Failing([1])).fail, data.secret = fail, secret
    batches = iter(torch.utils.data.DataLoader(data, num_workers=1))
    try:
        next(batches)
    finally:
        list(batches)  # Its worker ends now, and not seconds later.


def run_a_command(secret):
    subprocess.run(["false", "-p", secret], check=True)


WAYS = {
    "filled in": fill_in,
    "assert": check,
    "constant": with_a_constant,
    "note": with_a_note,
    "whole message": lambda secret: throw(ValueError(secret)),
    "key": lambda secret: {}[secret],
    "file": lambda secret: Path("/", secret).read_bytes(),
    "exit": sys.exit,
    "command": run_a_command,
    "shell": lambda secret: throw(subprocess.TimeoutExpired(f"P={secret} upload", 5)),
    "chained": lambda secret: throw(RuntimeError("no"), KeyError(secret)),
    "group": lambda secret: throw(ExceptionGroup(secret, [OSError(2, secret)])),
    "no text": lambda secret: throw(Unspeakable(secret)),
    "in our error": lambda secret: throw(waypost.StorageError(f"Could not write x: {secret}")),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_no_secret_in_an_exception_is_stored_or_shown(tmp_path, way):
    for number, secret in enumerate(SECRETS):
        assert cause_after(run := tmp_path / str(number), lambda: way(secret)).startswith("raised ")  # noqa: B023
        texts = [
            *files_under(run, with_journal=True).values(),
            command("status", run).out.encode(),
            tools.report(run).encode(),
        ]
        assert not [text for text in texts if secret.split()[-1].encode() in text]


@pytest.mark.parametrize(
    ("fail", "told"),
    [
        (lambda: throw(torch.OutOfMemoryError(OUT_OF_MEMORY)), f"raised OutOfMemoryError: {OUT_OF_MEMORY}"),
        (lambda: throw(RuntimeError(NCCL_TIMEOUT)), NCCL_TIMEOUT.replace("NumelIn=9,", "...")),
        (lambda: torch.ones(2, 3) @ torch.ones(2, 3), "mat1 and mat2 shapes cannot be multiplied (2x3 and 2x3)"),
        (lambda: compare(4), "raised AssertionError: assert size == 3 and ... (at test_causes.py:"),
        (lambda: fill_in("swordfish"), "raised ValueError: the vault refused ... twice (at test_causes.py:"),
        (lambda: in_a_worker(fill_in, "swordfish"), "raised ValueError: the vault refused ... twice (at test_causes"),
        (lambda: in_a_worker(run_a_command, "no such file"), "RuntimeError: ... returned non-zero exit status 1."),
        (lambda: run_a_command("swordfish"), "raised CalledProcessError: false ended with code 1 (at test_causes.py:"),
        (lambda: Path("/swordfish").read_bytes(), "raised FileNotFoundError: ENOENT, No such file or directory (at "),
        (lambda: {}["labels"], "raised KeyError: 'labels'"),
        (lambda: None.logits, "raised AttributeError: 'NoneType' object has no attribute 'logits'"),
        (lambda: throw(KeyError(), MemoryError("out of memory")), ", from MemoryError: out of memory"),
    ],
)
def test_the_cause_is_still_told(run, fail, told):
    assert told in cause_after(run, fail)


def test_the_guards_alarm_is_told_whole(run):
    with pytest.raises(waypost.SpikeError), waypost.Checkpointer(run, {}, guard=waypost.Guard(action="stop")) as saver:
        for _ in saver.steps(2):
            saver.observe(loss=float("nan"))
    assert "At step 1, loss was nan. The guard stopped training, and nothing" in tools.status(run).failures[0].cause


def test_a_secret_does_not_come_in_with_another_ranks_failed_save(run):
    class Item:
        def __init__(self, rank):
            self.rank, self.load_state_dict = rank, print

        def state_dict(self):
            return fill_in("swordfish") if self.rank and self.is_late else {}

    def work(rank):
        (item := Item(rank)).is_late = False
        with pytest.raises((ValueError, waypost.RankError)), waypost.Checkpointer(run, {"x": item}) as saver:
            for step in saver.steps(9):
                item.is_late = step > 2
                saver.save(step).wait()

    run_ranks(2, work)
    stored = b"".join(files_under(run, with_journal=True).values())
    assert b"rank 1 raised ValueError during" in stored and b"swordfish" not in stored


def test_a_command_that_a_stored_journal_quotes_is_not_shown(run):
    cause_after(run, lambda: 1 / 0)
    cause = "raised CalledProcessError: Command '['up', '-p', 'swordfish']' returned non-zero exit status 1."
    files.leave_note(open_store(run), Blame(launch="earlier", time=1.0, certainty=CONFESSED, cause=cause))
    assert "Command ... returned non-zero exit status 1." in command("status", run).out


def test_no_escape_in_a_users_text_reaches_the_log_or_a_terminal(tmp_path, caplog):
    evil = "\x1b]0;title\x07\x9b2J\u202e\r"
    run = tmp_path / "run\x1b[2J"

    def on_event(_):
        raise ValueError(evil)

    with caplog.at_level(logging.DEBUG, "waypost"):
        for total in (1, 2):
            config = {f"{evil}\nWARNING forged": total, "name": evil * total}
            with waypost.Checkpointer(run, {"x": {evil: total}}, config=config, on_event=on_event) as checkpointer:
                list(checkpointer.steps(total))
    assert "The config has changed" in caplog.text and "on_event failed" in caplog.text
    assert not [each for each in caplog.messages if "\nWARNING" in each]
    shown = command("show", run).out, command("diff", f"{run}@1", f"{run}@2", code=1).out
    # pytest colours its own level names.
    logged = "\n".join(map(logging.Formatter().format, caplog.records))
    assert all("\\x1b]0;title" in text and text.replace("\n", "").isprintable() for text in (logged, *shown))


def test_every_logger_is_filtered():
    source = "".join(path.read_text() for path in Path(waypost.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'getLogger\((__name__|"waypost[^"]*")', source)) == {f'"{n}"' for n in escapes.LOGGERS}


@pytest.mark.parametrize(
    ("text", "is_anothers", "is_the_hardware"),
    [
        ("NCCL error in: NCCLUtils.cpp:77, unhandled cuda error\nncclUnhandledCudaError: Call failed.", False, False),
        ("CUDA error: uncorrectable ECC error encountered", False, True),
        ("NCCL error: remote process exited or there was a network error\nncclRemoteError: A call failed", True, False),
        ("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)", True, False),
    ],
)
def test_a_ranks_own_nccl_fault_is_told_from_the_loss_of_a_peer(text, is_anothers, is_the_hardware):
    error = torch.distributed.DistBackendError(text)
    assert (is_echo(error), is_of_hardware(error)) == (is_anothers, is_the_hardware)
    assert not is_of_hardware(waypost.RankError(f"rank 1 failed: {text}"))
