"""The table and the chart of docs/benchmarks.md, from the recorded figures."""

import re
import sys

from rich.console import Console
from rich.markdown import Markdown

from benchmarks.results import ROOT, SHRINK, recorded

PEERS = {"dcp": "DCP", "torchsnapshot": "torchsnapshot", "torch_checkpointing": "torch_checkpointing"}
# A row's label, and what Waypost's figure is set against.
ROWS = {
    "stall": ("`large`: stall", "bare"),
    "first": ("`large`: stall of the first save", "bare"),
    "overlap": ("`large`: stall with `overlap`", "bare"),
    "save-tmpfs": ("`large`: blocking save", "bare"),
    "save-disk": ("`large`: blocking save, on disk", "bare"),
    "write-disk": ("`large`: write after the stall, on disk", "bare"),
    "save-cached": ("bytes left in the page cache over bytes saved", None),
    "load-warm": ("`large`: load, from the page cache", "bare"),
    "load-cold": ("`large`: load, from disk", "bare"),
    "reshard-3": ("`large`: load on 3 ranks", "dcp"),
    "reshard-4": ("`large`: load on 4 ranks", "dcp"),
    "reshard-3-bytes": ("bytes read over bytes needed, on 3", None),
    "reshard-4-bytes": ("bytes read over bytes needed, on 4", None),
    "many-stall": ("`many`: stall", "dcp"),
    "many-save": ("`many`: blocking save", "dcp"),
    "many-load": ("`many`: load", "dcp"),
    "layers-stall": ("`layers`: stall", "bare"),
    "lost": ("`large`: training time lost to a save", "dcp"),
    "write": ("`large`: its write, beside kernels", "dcp"),
    "write-python": ("`large`: its write, beside pure Python", "dcp"),
}
CHARTED = ("stall", "overlap", "save-tmpfs", "load-warm", "reshard-3", "many-stall", "many-save", "many-load")
COLOURS = {"waypost": "#0072b2", "dcp": "#e69f00", "torchsnapshot": "#999999", "torch_checkpointing": "#cc79a7"}


def _cell(figures, name):
    if name not in figures:
        return ""
    return "fails" if figures[name] is None else f"{figures[name]:.{3 if figures[name] < 1 else 2}f}"


def _ratio(figures, against):
    ours, theirs = figures.get("waypost"), figures.get(against)
    if not (ours and theirs):
        return ""
    return f"{theirs / ours:.1f}x faster than DCP" if against == "dcp" else f"{ours / theirs:.2f}x bare"


def table(results):
    lines = [["seconds", "bare", "Waypost", *PEERS.values(), "Waypost is"]]
    lines.append(["---", *["--:"] * 5, "---"])
    for row, (label, against) in ROWS.items():
        if figures := results.get(row):
            cells = [_cell(figures, name) for name in ("bare", "waypost", *PEERS)]
            lines.append([label, *cells, _ratio(figures, against)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def chart(results):
    """A group of bars for each measure, scaled to its slowest contender."""
    shapes, top = [], 44
    for number, (name, title) in enumerate({"waypost": "Waypost", **PEERS}.items()):
        shapes.append(f'<rect x="{220 + 110 * number}" y="14" width="12" height="12" fill="{COLOURS[name]}"/>')
        shapes.append(f'<text x="{236 + 110 * number}" y="24">{title}</text>')
    for row in CHARTED:
        figures = {name: results[row].get(name) for name in COLOURS}
        shapes.append(f'<text x="210" y="{top + 30}" text-anchor="end">{ROWS[row][0].replace("`", "")}</text>')
        for name, seconds in figures.items():
            width = 400 * (seconds or 0) / max(filter(None, figures.values()))
            shapes.append(f'<rect x="220" y="{top}" width="{width:.1f}" height="11" fill="{COLOURS[name]}"/>')
            text = (_cell(results[row], name) or "not run") + " s" * bool(seconds)
            shapes.append(f'<text x="{225 + width:.0f}" y="{top + 10}">{text}</text>')
            top += 13
        top += 14
    frame = f'xmlns="http://www.w3.org/2000/svg" width="700" height="{top}" font-family="sans-serif" font-size="12"'
    return "\n".join([f"<svg {frame}>", '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


def main():
    Console(width=150).print(Markdown(table(recorded())))


def publish():
    results, page = recorded(), ROOT / "docs" / "benchmarks.md"
    if SHRINK != 1 or not results.keys() >= ROWS.keys():
        sys.exit("Only a whole table at full size is published. Run the benchmark core first.")
    old = re.compile(r"^\| seconds \| bare \| Waypost \|.*\n(\|.*\n)+", re.M)
    page.write_text(old.sub(table(results), page.read_text()))
    page.with_suffix(".svg").write_text(chart(results))
