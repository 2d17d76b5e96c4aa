"""The table and the chart of docs/benchmarks.md, from the recorded figures."""

import re
import sys

from rich.console import Console
from rich.markdown import Markdown

from benchmarks.results import ROOT, SHRINK, recorded

PEERS = {"dcp": "DCP", "torchsnapshot": "torchsnapshot", "torch_checkpointing": "torch_checkpointing"}
# A row's label, what Waypost's figure is set against, and the target for that ratio.
ROWS = {
    "stall": ("`large`: stall", "bare", 1.25),
    "first": ("`large`: stall of the first save", "bare", 2),
    "overlap": ("`large`: stall with `overlap`", "bare", 0.1),
    "save-tmpfs": ("`large`: blocking save", "bare", 1.6),
    "save-disk": ("`large`: blocking save, on disk", "bare", 1.15),
    "load-warm": ("`large`: load, from the page cache", "bare", 1.5),
    "load-cold": ("`large`: load, from disk", "bare", 1.5),
    "reshard-3": ("`large`: load on 3 ranks", "dcp", 3),
    "reshard-4": ("`large`: load on 4 ranks", "dcp", 3),
    "reshard-3-bytes": ("bytes read over bytes needed, on 3", None, 1.5),
    "reshard-4-bytes": ("bytes read over bytes needed, on 4", None, 1.5),
    "many-stall": ("`many`: stall", "dcp", 30),
    "many-save": ("`many`: blocking save", "dcp", 30),
    "many-load": ("`many`: load", "dcp", 30),
    "lost": ("`large`: training time lost to a save", "dcp", 2),
    "write": ("`large`: its write, beside kernels", "dcp", None),
    "write-python": ("`large`: its write, beside pure Python", "dcp", None),
}
CHARTED = ("stall", "overlap", "save-tmpfs", "load-warm", "reshard-3", "many-stall", "many-save", "many-load")
COLOURS = {"waypost": "#0072b2", "dcp": "#e69f00", "torchsnapshot": "#999999", "torch_checkpointing": "#cc79a7"}


def _cell(figures, name):
    if name not in figures:
        return ""
    return "fails" if figures[name] is None else f"{figures[name]:.{3 if figures[name] < 1 else 2}f}"


def _verdict(figures, against, target):
    """Waypost's ratio, and whether that meets the target."""
    ours, theirs = figures.get("waypost"), figures.get(against) if against else 1
    if not (ours and theirs):
        return "", ""
    ratio = theirs / ours if against == "dcp" else ours / theirs
    text = {"dcp": f"{ratio:.1f}x faster than DCP", "bare": f"{ratio:.2f}x bare", None: ""}[against]
    if target is None:
        return text, ""
    is_met = ratio >= target if against == "dcp" else ratio <= target
    return text, f"{target:g}x: {'met' if is_met else '**missed**'}"


def table(results):
    lines = [["seconds", "bare", "Waypost", *PEERS.values(), "Waypost is", "target"]]
    lines.append(["---", *["--:"] * 5, "---", "---"])
    for row, (label, against, target) in ROWS.items():
        if figures := results.get(row):
            cells = [_cell(figures, name) for name in ("bare", "waypost", *PEERS)]
            lines.append([label, *cells, *_verdict(figures, against, target)])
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
