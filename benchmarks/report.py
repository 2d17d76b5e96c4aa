"""The table and the chart of docs/benchmarks.md, from the recorded figures."""

import re
import sys
from collections import defaultdict

from rich.console import Console
from rich.markdown import Markdown

from benchmarks.results import ROOT, SHRINK, recorded

PEERS = {"dcp": "DCP", "torchsnapshot": "torchsnapshot", "torch_checkpointing": "torch_checkpointing"}
"""Those that save beside training, which the chart shows."""
ALL_PEERS = (
    PEERS | {name: name for name in ("torch.save", "safetensors", "fastsafetensors")} | {"deepspeed": "DeepSpeed"}
)
ROWS = {
    "stall": "`large`: stall",
    "first": "`large`: stall of the first save",
    "overlap": "`large`: stall with `overlap`",
    "save-tmpfs": "`large`: blocking save",
    "save-disk": "`large`: blocking save, on disk",
    "write-disk": "`large`: write after the stall, on disk",
    "write-kept": "the same with `Keep(last=1)`",
    "save-cached": "bytes left in the page cache over bytes saved",
    "load-warm": "`large`: load, from the page cache",
    "load-hashed": "the same, where bare hashes too",
    "load-cold": "`large`: load, from disk",
    "reshard-3": "`large`: load on 3 ranks",
    "reshard-4": "`large`: load on 4 ranks",
    "reshard-3-bytes": "bytes read over bytes needed, on 3",
    "reshard-4-bytes": "bytes read over bytes needed, on 4",
    "many-stall": "`many`: stall",
    "many-save": "`many`: blocking save",
    "many-load": "`many`: load",
    "layers-stall": "`layers`: stall",
    "lost": "`large`: training time lost to a save",
    "write": "`large`: its write, beside kernels",
    "write-python": "`large`: its write, beside pure Python",
}
CHARTED = ("stall", "overlap", "save-tmpfs", "load-warm", "reshard-3", "many-stall", "many-save", "many-load")
COLOURS = {"waypost": "#0072b2", "dcp": "#e69f00", "torchsnapshot": "#999999", "torch_checkpointing": "#cc79a7"}


def _cell(figures, name):
    if name not in figures:
        return ""
    if (figure := figures[name]) is None:
        return "fails"
    return f"{figure:.{4 if 0 < figure < 0.001 else 3 if figure < 1 else 2}f}"


def _at_best_settings(figures):
    """A peer's other settings are recorded as NAME+SETTING."""
    tried = defaultdict(list)
    for name, figure in figures.items():
        tried[name.partition("+")[0]].append(figure)
    return {name: min((each for each in found if each is not None), default=None) for name, found in tried.items()}


def _verdicts(figures):
    """Waypost beside bare, and beside the row's best peer."""
    if not (ours := figures.get("waypost")):
        return "", ""
    beside_bare = f"{ours / figures['bare']:.2f}x" if figures.get("bare") else ""
    if not (peers := [name for name in ALL_PEERS if figures.get(name)]):
        return beside_bare, ""
    theirs = figures[best := min(peers, key=figures.get)]
    if 0.95 < ours / theirs < 1.05:
        return beside_bare, f"as fast as {ALL_PEERS[best]}"
    ratio = f"{theirs / ours:.1f}x faster" if ours <= theirs else f"**{ours / theirs:.1f}x slower**"
    return beside_bare, f"{ratio} than {ALL_PEERS[best]}"


def table(results):
    lines = [["seconds", "bare", "Waypost", *ALL_PEERS.values(), "over bare", "beside the best peer"]]
    lines.append(["---", *["--:"] * (3 + len(ALL_PEERS)), "---"])
    for row, label in ROWS.items():
        if figures := results.get(row):
            cells = [_cell(figures, name) for name in ("bare", "waypost", *ALL_PEERS)]
            lines.append([label, *cells, *(("", "") if label.startswith("bytes") else _verdicts(figures))])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _results():
    return {row: _at_best_settings(figures) for row, figures in recorded().items()}


def chart(results):
    """A group of bars for each measure, scaled to its slowest contender."""
    shapes, top = [], 44
    for number, (name, title) in enumerate({"waypost": "Waypost", **PEERS}.items()):
        shapes.append(f'<rect x="{220 + 110 * number}" y="14" width="12" height="12" fill="{COLOURS[name]}"/>')
        shapes.append(f'<text x="{236 + 110 * number}" y="24">{title}</text>')
    for row in CHARTED:
        figures = {name: results[row].get(name) for name in COLOURS}
        shapes.append(f'<text x="210" y="{top + 30}" text-anchor="end">{ROWS[row].replace("`", "")}</text>')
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
    Console(width=220).print(Markdown(table(_results())))


def publish():
    results, page = _results(), ROOT / "docs" / "benchmarks.md"
    if SHRINK != 1 or not results.keys() >= ROWS.keys():
        sys.exit("Only a whole table at full size is published. Run the benchmark core first.")
    old = re.compile(r"^\| seconds \| bare \| Waypost \|.*\n(\|.*\n)+", re.M)
    page.write_text(old.sub(table(results), page.read_text()))
    page.with_suffix(".svg").write_text(chart(results))
