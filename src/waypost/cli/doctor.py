"""`waypost doctor`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from waypost.cli.terminal import DAMAGE_OR_DIFFERENCE, AsJson, Options, emit, paragraph, storage
from waypost.units import to_bytes

if TYPE_CHECKING:
    from waypost.doctor.checks import Check


def doctor(
    location: Annotated[str, typer.Argument(metavar="LOCATION", help="Where the job will save.", show_default=False)],
    state_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of one checkpoint, as in 40GB, to check the room for it.")
    ] = None,
    as_json: AsJson = False,
    option: Options = None,
) -> None:
    """Check what a job will depend on. For all of its ranks: waypost run ... -m waypost doctor LOCATION."""
    from waypost.doctor.doctor import examine

    checks: list[Check] = []

    def tell(check: Check) -> None:
        checks.append(check)
        if not as_json:
            paragraph(f"{'ok' if check.ok else 'FAILED':6}  {check.name:11}  {check.detail}", indent=21)
            if check.remedy:
                paragraph(f"{'':6}  {'remedy':11}  {check.remedy}", indent=21)
            sys.stdout.flush()

    def conclude(is_well: bool) -> None:
        if as_json:
            emit({"ok": is_well, "checks": checks})
        else:
            failed = ", ".join(dict.fromkeys(check.name for check in checks if not check.ok))
            paragraph("All is well." if is_well else f"These checks failed: {failed}.")
        sys.stdout.flush()

    state_bytes = None if state_size is None else to_bytes(state_size, name="--state-size")
    if not examine(location, storage(option), state_bytes, on_check=tell, on_end=conclude):
        raise typer.Exit(DAMAGE_OR_DIFFERENCE)
