"""Measured figures, kept as JSON, so that the table can be put together from separate runs."""

import json
import os
from pathlib import Path

SHRINK = int(os.environ.get("BENCH_SHRINK", "1"))
"""Divides the workloads, for trying a change quickly. Such figures are kept apart, and never published."""

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build" / ("bench" if SHRINK == 1 else f"bench-shrunk-{SHRINK}")


def record(row, figures):
    """Keep one row: a figure for each contender, or None for one that failed."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / f"{row}.json").write_text(json.dumps(figures, indent=1) + "\n")
    cells = (f"{name} {'failed' if figure is None else format(figure, '.4g')}" for name, figure in figures.items())
    print(f"{row}: {', '.join(cells)}", flush=True)


def recorded():
    return {path.stem: json.loads(path.read_text()) for path in FOLDER.glob("*.json")}
