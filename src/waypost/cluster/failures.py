"""An error on its way from one rank to the others."""

from __future__ import annotations

import msgspec

from waypost import errors
from waypost.errors import CheckpointError, RankError

_KINDS: dict[str, type[CheckpointError]] = {
    name: kind for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, CheckpointError)
}
_TRAITS = ("is_outage", "is_full", "may_have_committed")


class Failure(msgspec.Struct, array_like=True):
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
    def of(cls, error: BaseException, label: str, rank: int | None) -> Failure:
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
