"""Operations that all ranks carry out together, in rounds that each end in one outcome for all."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Any, Self, TypeVar

import msgspec

from waypost import errors
from waypost.cluster.board import Board, KeyValues, name_ranks, polling
from waypost.cluster.presence import Handshake, Welcome
from waypost.errors import CheckpointError, RankError
from waypost.host import has_exited

_KINDS: dict[str, type[CheckpointError]] = {
    name: kind for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, CheckpointError)
}
_TRAITS = ("is_outage", "is_full", "is_mixed", "gave_way", "may_have_committed")
M = TypeVar("M")
R = TypeVar("R")

_WATCH_EVERY_S = 0.25
_LINGER_S = 3.0
_EVERY_RANK = "Call it on every rank, outside any `if rank == 0`; if ranks are just slow, raise timeout=."


class RoundFailure(msgspec.Struct, array_like=True):
    """Why an operation ended, as text: an exception could not cross without pickle."""

    label: str
    kind: str
    text: str
    absent: int = 0
    """How many ranks will not come to read this."""
    labels: list[str] = []
    """What the ranks were doing, if not all the same thing."""
    skipped_round: int | None = None
    """A round that a rank gave up before entering, so that it was certainly never decided."""
    traits: dict[str, bool] = {}
    """The error's attributes, such as `is_full`."""

    @classmethod
    def of(cls, error: BaseException, label: str, rank: int | None) -> RoundFailure:
        """`rank` is where it happened; None if it concerns all ranks alike."""
        kind, text = type(error).__name__, str(error).encode(errors="replace").decode()[:1_000_000]
        if _KINDS.get(kind) is not type(error):
            kind, text = RankError.__name__, f"rank {rank or 0} raised {kind} during {label}: {text}"
        elif rank is not None:
            text = f"On rank {rank}: {text}"
        traits = {name: getattr(error, name) for name in _TRAITS if hasattr(error, name)}
        return cls(label, kind, text, traits=traits)

    def error(self) -> CheckpointError:
        error = _KINDS[self.kind](self.text)
        vars(error).update(self.traits)
        return error


class _Outcome(msgspec.Struct, array_like=True):
    reply: bytes = b""
    failure: RoundFailure | None = None


class Channel:
    """One rank's end of a job's channel. Without `values`, the job is this process alone."""

    def __init__(
        self, values: KeyValues | None = None, rank: int = 0, size: int = 1, *, hosts_store: bool = False
    ) -> None:
        self.rank, self.size, self.hosts_store = rank, size, hosts_store
        self.board = Board(values) if values is not None and size > 1 else None
        self._handshake = Handshake(self.board, rank, size) if self.board else None
        self.welcome: Welcome | None = None
        self.last_failed: str | None = None
        self._numbers, self._keys = itertools.count(), itertools.count()
        self._has_answered = False

    def operation(self, label: str, timeout_s: float) -> Operation:
        """Start the operation `label`, such as "save(step=7)". All ranks start theirs in one order.

        The first one waits for all ranks. Its rounds may then run on any one thread.
        """
        if self._handshake and self.welcome is None:
            with connected(label):
                met = self._handshake.meet(timeout_s)
            if isinstance(met, list):
                raise RankError(f"{name_ranks(met)} did not call {label} within {timeout_s:g} s. {_EVERY_RANK}")
            self.welcome = met
        return Operation(self, label, timeout_s, self.next_prefix())

    def new_key(self) -> str:
        """An unused key of the store. Call on every rank, once they have met, and in one order."""
        return f"{self.welcome.session if self.welcome else ''}/key/{next(self._keys)}"

    @property
    def values(self) -> KeyValues | None:
        return self.board.values if self.board else None

    @property
    def is_on_one_machine(self) -> bool:
        return self.welcome is None or len(self.welcome.neighbours) == self.size

    def answer_roll_call(self) -> None:
        """For a job on several machines, on every rank, about once a second."""
        if self.board and self.welcome and not self._has_answered and self.board.has(f"{self.welcome.session}/roll"):
            self._has_answered = True
            self.board.values.add(f"{self.welcome.session}/roll", 1)

    def has_lost_a_neighbour(self) -> bool:
        return self.welcome is not None and any(map(has_exited, self.welcome.neighbours.values()))

    def lacks_a_rank(self) -> bool:
        """Whether a rank has gone, has yet to come, or has yet to answer the roll call that this begins."""
        if self.board is None or self.welcome is None:
            return self.board is not None
        if self.has_lost_a_neighbour():
            return True
        return not self.is_on_one_machine and self.board.values.add(f"{self.welcome.session}/roll", 0) < self.size

    def next_prefix(self) -> str:
        return f"{self.welcome.session}/{next(self._numbers)}" if self.welcome else ""


@contextmanager
def connected(label: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # torch's store raises subclasses of this.
        raise RankError(
            f"{label} lost the job's store, which rank 0 or the launcher hosts, so rank 0 or its node has "
            f"probably died. Restart the job. ({str(error).splitlines()[0]})"
        ) from error


class Operation:
    """Use it in a `with` block: an error that leaves the block on one rank is raised on all."""

    def __init__(self, channel: Channel, label: str, timeout_s: float, prefix: str) -> None:
        self.rank, self.size = channel.rank, channel.size
        self.failure: RoundFailure | None = None
        """What ended it. Where several ranks fail at once, all have the same one here."""
        self._channel, self._label, self._timeout_s = channel, label, timeout_s
        self._prefix = prefix
        self.round = 0
        self._in_round = False
        self._left: dict[str, bytes] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        board = self._channel.board
        if error is not None and self.failure is None:
            self.failure = RoundFailure.of(error, self._label, self.rank)
            self.failure.skipped_round = None if self._in_round else self.round
            if board:
                with suppress(RuntimeError):
                    outcome, spilled = self._settle(board, _Outcome(failure=self.failure))
                    self._note_seen(board, outcome, spilled)
                    self.failure = outcome.failure or msgspec.structs.replace(self.failure, kind=RankError.__name__)
                    self.round += 1
        self._channel.last_failed = self._label if self.failure else None
        if board and self._channel.hosts_store and self.round:
            with suppress(RuntimeError):
                self._linger(board)

    def agree(self, message: M, decide: Callable[[list[M]], R], *, types: tuple[Any, Any]) -> R:
        """Send `message` to the first rank, which calls `decide` on them all, and return its answer.

        `types` are those of the message and the answer, for decoding.
        """
        self._in_round = True
        if board := self._channel.board:
            reply = self._agree_on(board, message, decide, types)
        else:
            reply = decide([message])
            self.round += 1
        self._in_round = False
        return reply

    def _agree_on(self, board: Board, message: M, decide: Callable[[list[M]], R], types: tuple[Any, Any]) -> R:
        raised: list[BaseException] = []

        def answer(messages: list[bytes]) -> _Outcome:
            try:
                decoder = msgspec.msgpack.Decoder(types[0])
                return _Outcome(msgspec.msgpack.encode(decide([decoder.decode(m) for m in messages])))
            except BaseException as error:
                raised.append(error)
                return _Outcome(failure=RoundFailure.of(error, self._label, None))

        with connected(self._label):
            outcome = self._run_round(board, msgspec.msgpack.encode(message), answer)
        if outcome.failure:
            self.failure = outcome.failure
            raise raised[0] if raised else outcome.failure.error()
        reply: R = msgspec.msgpack.decode(outcome.reply, type=types[1])
        return reply

    def from_first(self, decide: Callable[[], R], kind: Any) -> R:
        """What `decide` returns on the first rank, once all ranks are here."""
        return self.agree(None, lambda _: decide(), types=(None, kind))

    def barrier(self) -> None:
        """Wait for all ranks, or for the error of any."""
        self.from_first(lambda: None, None)

    def sequel(self) -> Operation:
        """An operation that follows on this one's failure. Unlike a new one, it can be started on any thread."""
        return Operation(self._channel, self._label, self._timeout_s, f"{self._prefix}+")

    def aside(self, name: str, timeout_s: float) -> Operation:
        """Rounds that may fail, or be called off, without ending this operation. Use it without `with`."""
        prefix = self.own_key(f"{name}/{self._label}")
        return Operation(self._channel, self._label, min(timeout_s, self._timeout_s), prefix)

    def call_off(self) -> None:
        """Instead of joining the first round, make it fail on the ranks that do. This never waits."""
        if board := self._channel.board:
            with suppress(RuntimeError):
                self._settle(board, self._rank_failure(f"rank {self.rank} called it off.", absent=1))

    @property
    def is_on_one_machine(self) -> bool:
        return self._channel.is_on_one_machine

    def own_key(self, name: str) -> str:
        """A key of the store that is the same on all ranks of this operation, and no other's."""
        return f"{self._prefix}/{name}"

    def leave(self, name: str, message: bytes, *, readers: int) -> None:
        """For only some ranks, which `collect` it after the next round."""
        if board := self._channel.board:
            with connected(self._label):
                board.values.set(self.own_key(name), board.pack(message, self.own_key(f"{name}/part"))[0])
                board.values.add(self.own_key(f"{name}/unread"), readers)
        else:
            self._left[name] = message

    def collect(self, name: str) -> bytes:
        if (board := self._channel.board) is None:
            return self._left.pop(name)
        with connected(self._label):
            message, parts = board.unpack(board.values.get(self.own_key(name)))
            if board.values.add(self.own_key(f"{name}/unread"), -1) == 0:
                board.delete([*parts, self.own_key(name), self.own_key(f"{name}/unread")])
        return message

    def _key(self, name: object) -> str:
        return f"{self._prefix}/{self.round}/{name}"

    def _run_round(self, board: Board, message: bytes, answer: Callable[[list[bytes]], _Outcome]) -> _Outcome:
        while True:
            late = self.round == 0 and board.has(self._key("outcome"))
            value, parts = board.pack(msgspec.msgpack.encode((self._label, message)), self._key(self.rank))
            board.values.set(self._key(self.rank), value)
            board.values.add(self._key("count"), 1)
            outcome, spilled = self._await_outcome(board, answer)
            if outcome.failure is None:
                board.delete([self._key(self.rank), *parts])
            self._note_seen(board, outcome, spilled)
            if not (self.round == 0 and outcome.failure and self._is_ahead(outcome.failure, late)):
                self.round += 1
                return outcome
            self._prefix = self._channel.next_prefix()

    def _is_ahead(self, failure: RoundFailure, late: bool) -> bool:
        """Whether the failed operation was one that this rank skipped, so that its own is the next."""
        if failure.labels:
            return self._channel.last_failed != self._label and self._channel.last_failed in failure.labels
        return late and failure.label != self._label

    def _await_outcome(self, board: Board, answer: Callable[[list[bytes]], _Outcome]) -> tuple[_Outcome, list[str]]:
        # The first rank names the absent; the others step in a little later, in case it is one of them.
        deadline = self._timeout_s + (min(5.0, self._timeout_s / 2) if self.rank else 0)
        next_watch = _WATCH_EVERY_S
        for waited in polling(self.size):
            if board.has(self._key("outcome")):
                break
            if self.rank == 0 and board.values.add(self._key("count"), 0) == self.size:
                return self._settle(board, self._decide(board, answer))
            if waited > deadline:
                return self._settle(board, self._overdue(board))
            if waited > next_watch:
                next_watch = waited + _WATCH_EVERY_S
                if gone := self._gone(board):
                    text = f"{name_ranks(gone)} died or exited before {self._label} was done. Restart the job."
                    return self._settle(board, self._rank_failure(text, absent=len(gone)))
        return self._open(board, board.values.get(self._key("outcome")))

    def _decide(self, board: Board, answer: Callable[[list[bytes]], _Outcome]) -> _Outcome:
        decoder = msgspec.msgpack.Decoder(tuple[str, bytes])
        values = board.get_all([self._key(rank) for rank in range(self.size)])
        posts = [decoder.decode(board.unpack(value)[0]) for value in values]
        callers: dict[str, list[int]] = {}
        for rank, (label, _) in enumerate(posts):
            callers.setdefault(label, []).append(rank)
        if len(callers) == 1:
            return answer([message for _, message in posts])
        calls = "; ".join(f"{name_ranks(ranks)} called {label}" for label, ranks in list(callers.items())[:8])
        text = f"The ranks disagree: {calls}. Make the same calls, with the same steps, on every rank."
        return _Outcome(failure=RoundFailure(self._label, RankError.__name__, text, labels=list(callers)))

    def _gone(self, board: Board) -> list[int]:
        neighbours = self._channel.welcome.neighbours if self._channel.welcome else {}
        exited = [rank for rank, pid in neighbours.items() if has_exited(pid)]
        return [rank for rank in exited if rank == 0 or not board.has(self._key(rank))]

    def _overdue(self, board: Board) -> _Outcome:
        # On a large job, every rank asking after every other would swamp the store.
        suspects = range(self.size if self.rank == 0 or self.size <= 256 else 1)
        absent = [rank for rank in suspects if not board.has(self._key(rank))]
        if not absent:
            text = f"rank 0 did not finish {self._label} within {self._timeout_s:g} s; if slow, raise timeout=."
            if not self.round:
                return self._rank_failure(text, absent=1)
            text, traits = f"{text} Every rank had done its part.", {"may_have_committed": True}
            return _Outcome(failure=RoundFailure(self._label, RankError.__name__, text, 1, traits=traits))
        within = f"{self._label} within {self._timeout_s:g} s"
        if self.round == 0:
            text = f"{name_ranks(absent)} did not call {within}. {_EVERY_RANK}"
        else:
            text = f"{name_ranks(absent)} did not finish {within}. If that was slowness, raise timeout=."
        return self._rank_failure(text, absent=len(absent))

    def _rank_failure(self, text: str, *, absent: int) -> _Outcome:
        return _Outcome(failure=RoundFailure(self._label, RankError.__name__, text, absent))

    def _settle(self, board: Board, proposed: _Outcome) -> tuple[_Outcome, list[str]]:
        """The round's outcome: `proposed`, unless another rank was first."""
        value, _ = board.pack(msgspec.msgpack.encode(proposed), self._key(f"outcome/{self.rank}"))
        return self._open(board, board.values.compare_set(self._key("outcome"), b"", value))

    def _open(self, board: Board, value: bytes) -> tuple[_Outcome, list[str]]:
        data, spilled = board.unpack(value)
        return msgspec.msgpack.decode(data, type=_Outcome), spilled

    def _note_seen(self, board: Board, outcome: _Outcome, spilled: list[str]) -> None:
        """The last rank to learn of a success clears the round. A failure stays, for latecomers."""
        with suppress(RuntimeError):  # The outcome is known; a store that goes now changes nothing.
            if board.values.add(self._key("seen"), 1) == self.size and outcome.failure is None:
                board.delete([*spilled, self._key("count"), self._key("seen"), self._key("outcome")])

    def _linger(self, board: Board) -> None:
        """Give the others time to read the last outcome, since the store ends with this process."""
        last = f"{self._prefix}/{self.round - 1}"
        for waited in polling(self.size):
            if self.failure:
                done = board.values.add(f"{last}/seen", 0) >= self.size - self.failure.absent
            else:
                done = not board.has(f"{last}/outcome")
            if done or waited > _LINGER_S:
                return
