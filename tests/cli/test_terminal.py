import importlib.metadata
import math
import os
import pty
import re
import shlex
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
import typer
from command import command, eventful, fill
from kit import scripted

import waypost
from waypost import tools
from waypost.cli import app

WAYPOST = [sys.executable, "-c", "from waypost.cli import main; main()"]
HOSTILE = '[red]\x1b]0;x\x07<script>alert(1)</script>\u202e\n"'
ARGUMENTS = {
    **{name: [] for name in ("list", "show", "verify", "pin", "unpin", "seal", "status")},
    **{name: ["out"] for name in ("diff", "copy", "export", "import", "report")},
    "average": ["out", "--last", "2"],
    "prune": ["--last", "1"],
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_mistakes_get_a_message_and_their_exit_code(name, tmp_path, monkeypatch):
    def unreachable(operation, key):
        raise waypost.StorageError("The store is down.")

    monkeypatch.chdir(tmp_path)
    assert "absent" in command(name, "absent", *ARGUMENTS[name], code=3).err
    assert "not supported" in command(name, "ftp://host/run", *ARGUMENTS[name], code=2).err
    assert "is down" in command(name, scripted(tmp_path / "x", unreachable), *ARGUMENTS[name], code=4).err
    assert "hunter2" not in command(name, "absent", *ARGUMENTS[name], "-o", "hunter2", code=2).err
    command(name, code=2)
    assert os.listdir() == []


def test_list_and_show_fit_a_terminal_and_lose_nothing(run, monkeypatch):
    metrics, key = {f"validation/metric_{number}": number / 7 for number in range(20)}, "long" * 60
    waypost.save(run, {"model": {key: torch.ones(2)}, key: key}, step=5, metrics=metrics, config={key: 1})
    monkeypatch.delenv("COLUMNS", raising=False)
    assert f"model/{key}" in command("show", run).out and len(command("list", run).row(5)) > 20
    monkeypatch.setenv("COLUMNS", "80")
    listed, shown = command("list", run), command("show", run)
    assert max(map(len, (listed.out + listed.err + shown.out).splitlines())) <= 80
    assert "No room for 19 metrics" in listed.err and all(name in shown.out for name in metrics)
    assert f"model/{key}" in "".join(line.split()[0] for line in shown.out.splitlines() if line.strip())
    assert command("list", run, "--metric", "*_14").row(5)[-2:] == ["2", "ok"]
    assert "The run has: validation/metric_0" in command("list", run, "--metric", "loss", code=3).err


def test_another_format_is_pointed_to_import(tmp_path):
    torch.save({}, tmp_path / "model.pt")
    for where in (tmp_path, tmp_path / "model.pt"):
        for name in ("list", "verify"):
            assert "waypost import" in command(name, where, code=3).err


def test_looking_and_tidying_never_import_torch(run, tmp_path):
    eventful(run, config={"lr": 1})
    lines = [["list", run], ["show", run], ["verify", run], ["copy", run, tmp_path / "copy"], ["pin", run]]
    lines += [["unpin", run], ["diff", run, run], ["report", run, "-"], ["prune", run, "--last", 1], ["seal", run]]
    lines += [["status", run]]
    script = f"""
import sys
from waypost.cli import app
for line in {[list(map(str, line)) for line in lines]}:
    assert not app(line, standalone_mode=False), line
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_progress_goes_to_a_terminal_and_leaves_stdout_alone(run):
    fill(run, [10])
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        environment = os.environ | {"TERM": "xterm"}
        done = subprocess.run(
            [*WAYPOST, "verify", run, "--json"], stdout=subprocess.PIPE, stderr=terminal, env=environment
        )
        assert b"Verifying" in screen.read(4096)
    assert done.stdout.decode() == command("verify", run, "--json").out


def test_a_closed_pipe_is_no_error_to_print(run):
    fill(run, [10])
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        done = subprocess.run([*WAYPOST, "show", run], stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


def test_names_and_config_values_stay_text(run, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    with waypost.Checkpointer(run, {HOSTILE: torch.ones(1), "v": HOSTILE}, config={HOSTILE: HOSTILE}) as checkpointer:
        checkpointer.save(1, metrics={'<img src="x">[b]': 1.0, "note": HOSTILE, "nan": math.nan, "huge": 10**400})
    fill(run.parent / "other", [1])
    for args, code in ((["list", run], 0), (["show", run], 0), (["diff", run, run.parent / "other"], 1)):
        said = command(*args, code=code).out
        assert "[red]\\x1b]0;x\\x07<script>" in said and all(line.isprintable() for line in said.split("\n"))
    assert command("show", run, "--json").json["config"] == {HOSTILE: HOSTILE}
    assert command("list", run, "--json").json[0]["metrics"]["nan"] == "nan"
    page = Page(tools.report(run))
    assert not {"script", "img"} & {tag for tag, _ in page.tags}
    assert '<img src="x">[b]' in page.text and any("<script>alert(1)</script>" in text for text in page.text)


def test_it_tells_its_version():
    assert command("--version").out.strip() == importlib.metadata.version("waypost") == waypost.__version__


def test_the_report_marks_saves_restarts_and_rollbacks_and_needs_no_other_file(run, tmp_path):
    eventful(run, config={"lr": 0.5})
    command("report", run, tmp_path / "page.html")
    html = (tmp_path / "page.html").read_text()
    page = Page(html)
    assert not re.search(r"src=|href=|url\(|@import", html)
    assert "Restarted from step 20, as attempt 2" in page.text
    assert any(text.startswith("Rolled back from step 45 to 40") for text in page.text)
    assert f"step 60: {4 / 60**0.3:.6g}" in page.text
    assert sum(tag == "figure" for tag, _ in page.tags) == 6, "the loss, the timeline, and four of costs"
    assert sum(tag == "circle" and "r" in each for tag, each in page.tags) == 6 * 5 + 4, "and a rollback, and legends"
    assert "Rolled back" not in tools.report(f"{run}@30")
    assert "--overwrite" in command("report", f"{run}@30", tmp_path / "page.html", code=2).err
    assert (tmp_path / "page.html").read_text() == html


def test_the_manual_names_every_flag_and_its_examples_run(tmp_path, monkeypatch):
    docs = Path(__file__).parents[2] / "docs"
    manual = (docs / "cli.md").read_text() + (docs / "import-export.md").read_text()
    commands = typer.main.get_command(app).commands
    flags = {flag for name in ARGUMENTS for each in commands[name].params for flag in each.opts if flag[:2] == "--"}
    assert [flag for flag in flags if flag not in manual] == []
    monkeypatch.chdir(tmp_path)
    eventful(Path("runs/gpt"))
    examples = [shlex.split(line) for line in re.findall(r"^\$ waypost (.*)", manual, re.MULTILINE)]
    assert {example[0] for example in examples} == ARGUMENTS.keys()
    for example in examples:
        command(*example, code=int(example[0] == "diff"))
    for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(
            code,
            {
                "model": torch.nn.Sequential(
                    torch.nn.Linear(5, 7), torch.nn.Dropout(), torch.nn.ReLU(), torch.nn.Linear(7, 1)
                )
            },
        )
