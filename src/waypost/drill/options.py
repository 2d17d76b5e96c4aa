"""The drill's command line: torchrun's, and four options of its own."""

from __future__ import annotations

import argparse
import random
from collections.abc import Sequence
from dataclasses import dataclass

from waypost.launch.agent import kind_of_target, new_parser
from waypost.recovery.environment import parse_seconds

_STEPS, _HANG_TIMEOUT = 12, "10m"


@dataclass(frozen=True, kw_only=True)
class Options:
    script: str
    line: list[str]
    """What is left for torchrun."""
    steps: int
    seed: int
    ignore: list[str]
    hang_timeout_s: float


def _add_own(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    ours = parser.add_argument_group("Waypost's options")
    ours.add_argument(
        "--steps", metavar="N", type=int, default=_STEPS, help=f"Cut the script off after this step. Default: {_STEPS}."
    )
    ours.add_argument("--seed", metavar="N", type=int, help="Chooses the kills. By default it is random, and printed.")
    ours.add_argument(
        "--ignore", metavar="GLOB", action="append", default=[], help="Do not compare these keys. Repeatable."
    )
    ours.add_argument(
        "--hang-timeout",
        metavar="DURATION",
        default=_HANG_TIMEOUT,
        help=f"Give up when no step is made for this long. Default: {_HANG_TIMEOUT}.",
    )
    return parser


def parse(arguments: Sequence[str]) -> Options:
    """Exits with code 2 on a mistake, and with 0 after `--help`."""
    description = (
        "Check that a script resumes exactly: run it unbroken and then with kills, in a scratch run, and compare the "
        "checkpoints. It takes torchrun's options, but runs on this machine alone, and overrules those for the "
        "rendezvous, restarts and logs."
    )
    parser = _add_own(new_parser("drill", description))
    given = parser.parse_args(arguments)
    try:
        _check(given)
        hang_timeout_s = parse_seconds(given.hang_timeout, name="--hang-timeout")
    except ValueError as error:
        parser.error(str(error))
    # The last time that it is followed by at least the script's arguments: argparse may have dropped a "--".
    last = len(arguments) - len(given.training_script_args) - 1
    script_at = next(at for at in range(last, -1, -1) if arguments[at] == given.training_script)
    _, for_torchrun = _add_own(argparse.ArgumentParser(add_help=False)).parse_known_args(arguments[:script_at])
    return Options(
        script=given.training_script,
        line=[*for_torchrun, *arguments[script_at:]],
        steps=given.steps,
        seed=random.SystemRandom().randrange(10_000) if given.seed is None else given.seed,
        ignore=given.ignore,
        hang_timeout_s=hang_timeout_s,
    )


def _check(given: argparse.Namespace) -> None:
    kind_of_target(given)
    if given.nnodes.partition(":")[0] != "1":
        raise ValueError(f"A drill runs on this machine alone, not on --nnodes={given.nnodes}. Leave that option out.")
    if given.steps < 2:
        raise ValueError(f"--steps={given.steps} leaves no step to resume from. Give 2 or more.")
