"""What an exception says about why a job ended.

A message can quote anything, and no pattern knows every secret. So a cause is not the message less its secrets. It has
only the message's words that were known beforehand: from the statement that raised, or from the vocabulary.
"""

from __future__ import annotations

import errno
import itertools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress

from waypost.errors import CheckpointError, RankError, SpikeError
from waypost.escapes import printable
from waypost.format.secrets import scrubbed
from waypost.journal import vocabulary
from waypost.journal.raise_site import Site, sites_of, sites_quoted_in, wording_at

_PEER_IS_GONE = re.compile("Connection (closed|reset) by peer|Broken pipe|gloo/transport|NCCL (error|communicator)")
# NCCL says so when this rank's own device or call has failed. Its other errors also come from a peer's end.
_OWN_NCCL_FAULT = re.compile("nccl(UnhandledCudaError|InvalidArgument|InvalidUsage)|unhandled cuda error|CUDA error")
_HARDWARE = re.compile(
    r"uncorrectable (ECC|NVLink) error|cudaError(ECC|Nvlink)Uncorrectable|fallen off the bus"
    "|GPU (is lost|requires reset)|local catastrophic error",
    re.IGNORECASE,
)
_MOST_CHARACTERS, _MOST_LINKS = 200, 8
_GAP = "..."
_AROUND_A_WORD = "\"'`()[]{}<>.,:;!?"
_COMMAND = re.compile(r"Command '(?:.*'(?= returned non-zero| died with| timed out)|.*)", re.DOTALL)
# Even in the statement that raises, what is not shaped like a word or a name may be a secret.
_PLAIN = re.compile(
    r"\d{1,3}|[A-Z]{1,12}(_[A-Z]{1,12}){0,3}|([A-Z][a-z]{2,12}){2,4}"
    r"|-{0,2}[A-Za-z][a-z]{0,15}(['/-][a-z]{1,15}|([._][a-z]{1,15}){0,4})"
)
# The guard's words hold only a metric's name and its values, as the journal's curves do.
_ALARM = re.compile(r"At step \d+, .*?\.(?= [A-Z]|$)")


def is_echo(error: BaseException) -> bool:
    """Whether it only says that another rank has gone."""
    of_torch = getattr(sys.modules.get("torch.distributed"), "DistError", RankError)
    if isinstance(error, RankError):
        return True
    text = _message(error) if isinstance(error, RuntimeError) else ""
    is_own = _OWN_NCCL_FAULT.search(text) or _HARDWARE.search(text)
    return not is_own and (isinstance(error, of_torch) or _PEER_IS_GONE.search(text) is not None)


def is_of_hardware(error: BaseException) -> bool:
    """Whether a driver has reported a fault of this node's hardware. Waypost's own errors may quote another node's."""
    chain = [error]
    while len(chain) < _MOST_LINKS and chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    return any(_HARDWARE.search(_message(each)) for each in chain if not isinstance(each, CheckpointError))


def _message(error: BaseException) -> str:
    with suppress(Exception):  # From its own `__str__`.
        return str(error)
    return ""


def is_nobodys_fault(error: BaseException) -> bool:
    """Whether all ranks raise it together, so that no host is to blame."""
    return isinstance(error, CheckpointError) and not isinstance(error, RankError) and not is_of_hardware(error)


def cause_of(error: BaseException) -> str:
    """One short line that is safe to store and to publish. It never raises."""
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return f"exited with code {error.code}"
    root = error
    for _ in range(_MOST_LINKS):
        root = root.exceptions[0] if isinstance(root, BaseExceptionGroup) else root.__cause__ or root
    return printable(f"raised {_account_of(error)}" + ("" if root is error else f", from {_account_of(root)}"))


def without_commands(text: str) -> str:
    """`text` less any command that it quotes as `subprocess` does."""
    return _COMMAND.sub(f"Command {_GAP}", text)


def _account_of(error: BaseException) -> str:
    """Where some of the message is left out, the place in the code makes up for it."""
    sites, text, told = sites_of(error), "", ""
    with suppress(Exception):  # Such as from its own `__str__`.
        text = str(error).strip()
        if "\nOriginal Traceback" in text:  # A DataLoader's wrapping of its worker's error.
            sites += sites_quoted_in(text)
            text = re.split(r"(?m)^ .*\n(?=\S)", text)[-1].partition(": ")[2]
        told = _safe_message(error, text, sites[-1] if sites else None)[:_MOST_CHARACTERS]
    account = type(error).__name__ + (f": {told}" if told else "")
    if not sites or (told and told == text.partition("\n")[0]):
        return account
    return f"{account} (at {next((site for site in reversed(sites) if not site.is_in_a_library), sites[-1])})"


def _safe_message(error: BaseException, text: str, site: Site | None) -> str:
    if isinstance(error, subprocess.CalledProcessError):
        return f"{_program(error.cmd)} ended with code {error.returncode:d}"
    if isinstance(error, subprocess.TimeoutExpired):
        return f"{_program(error.cmd)} timed out after {error.timeout:g} s"
    if isinstance(error, OSError) and isinstance(code := error.errno, int) and error.strerror == os.strerror(code):
        return f"{errno.errorcode.get(code, code)}, {error.strerror}"
    line = scrubbed(without_commands(text)).partition("\n")[0]
    is_lookup = isinstance(error, KeyError | AttributeError | NameError | ImportError)
    texts, condition = wording_at(site, is_lookup=is_lookup) if site else ([], "")
    if condition and isinstance(error, AssertionError):
        return f"assert {condition}"
    written = {word for text in texts for token in text.split() if _PLAIN.fullmatch(word := _bare(token))}
    pairs = vocabulary.own_pairs() if isinstance(error, CheckpointError) else ()
    alarm = _ALARM.match(line) if isinstance(error, SpikeError) else None
    return _known_words(line, written | vocabulary.exception_names(), pairs, alarm.end() if alarm else 0)


def _known_words(line: str, written: Collection[str], pairs: Collection[tuple[str, str]], trusted: int) -> str:
    """A word of the vocabulary counts only in a phrase with another, since alone it may be somebody's password."""
    tokens = list(re.finditer(r"\S+", line))
    words = [_bare(token[0]) for token in tokens]
    spans = [(0, trusted), *(figure.span() for figure in vocabulary.FIGURES.finditer(line))]
    is_sure = [
        word in written or any(start <= at <= end - len(word) for start, end in spans)
        for token, word in zip(tokens, words, strict=True)
        for at in [token.start() + token[0].index(word)]
    ]
    is_usual = [word.lower() in vocabulary.WORDS for word in words]
    for _, known in itertools.groupby(range(len(words)), key=lambda at: is_sure[at] or is_usual[at]):
        if len(phrase := [at for at in known if is_usual[at] and not is_sure[at]]) > 1:
            for at in phrase:
                is_sure[at] = True
    for at, pair in enumerate(itertools.pairwise(word.lower() for word in words)):
        if pair in pairs:
            is_sure[at] = is_sure[at + 1] = True
    runs = itertools.groupby(zip(is_sure, tokens, strict=True), key=lambda each: each[0])
    parts = [" ".join(token[0] for _, token in run) if sure else _GAP for sure, run in runs]
    return " ".join(parts) if any(is_sure) else ""


def _bare(token: str) -> str:
    return token.strip(_AROUND_A_WORD)


def _program(command: object) -> str:
    """Its name, if it is installed. A shell's line may as well begin with a variable and its value."""
    first = command[0] if isinstance(command, list | tuple) and command else command
    path = next(iter(os.fsdecode(first).split()), "") if isinstance(first, str | bytes | os.PathLike) else ""
    return os.path.basename(path) if path and shutil.which(path) else "a command"
