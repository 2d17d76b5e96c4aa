import subprocess
import sys

import pytest
import torch
from command import command, fill, steps_of
from kit import files_under, mlp

import waypost
from waypost import tools
from waypost.tools import sweeps


def trial(location, lr, *, fails=False, **options):
    """Its loss is lowest at step 2, where it is `lr`."""
    config = {"optim": {"lr": lr, "decay": 0.1}, "out": str(location)}
    with waypost.Checkpointer(location, {"model": mlp()}, every=1, config=config, **options) as checkpointer:
        for step in checkpointer.steps(3):
            if fails and step == 3:
                raise OSError("no disk")
            checkpointer.observe(val_loss=lr + abs(step - 2), score=step)


@pytest.fixture
def sweep(tmp_path):
    folder = tmp_path / "sweep"
    trial(folder / "trial-10", 0.5)
    with pytest.raises(OSError, match="no disk"):
        trial(folder / "trial-9", 0.25, fails=True)
    trial(folder / "deep/er/trial", 1.0, keep=waypost.Keep(last=3, highest="score"))
    (folder / "notes").mkdir()
    (folder / "notes/plan.txt").write_text("not a run")
    return folder


def test_each_run_below_a_folder_gets_a_row_with_what_tells_it_apart(sweep):
    rows = command("status", sweep, "--json").json
    assert [(each["name"], each["state"], each["step"], each["settings"]) for each in rows] == [
        ("deep/er/trial", "finished", 3, {"optim.lr": 1.0}),
        ("trial-9", "failed", 2, {"optim.lr": 0.25}),
        ("trial-10", "finished", 3, {"optim.lr": 0.5}),
    ]
    assert [tuple(each["best"].values()) for each in rows] == [
        (3, "score", 3),
        (2, "val_loss", 0.25),
        (2, "val_loss", 0.5),
    ]
    for row in rows:
        assert row["size_bytes"] == sum(each.size_bytes for each in tools.list_checkpoints(row["url"]))
        assert row["goodput"] == pytest.approx(tools.status(row["url"]).goodput, abs=0.01)
    cells = command("status", sweep / "trial-9", sweep / "trial-10").row("trial-9")
    assert cells[1:5] == ["failed", "2", "0.25", "2"] and cells[-1] == "optim.lr=0.25"


def test_a_sweep_is_shown_without_torch(sweep):
    script = "import sys; from waypost import cli\ntry: cli.main()\nfinally: assert 'torch' not in sys.modules"
    for name in ("status", "list"):
        said = subprocess.run([sys.executable, "-c", script, name, sweep], capture_output=True, text=True, check=True)
        assert "trial-10" in said.stdout


def test_list_names_each_checkpoints_run(sweep):
    lines = command("list", sweep / "trial-9", sweep / "trial-10").out.splitlines()
    assert [line.split()[:2] for line in lines] == [
        ["run", "step"],
        *(["trial-9", step] for step in "12"),
        *(["trial-10", step] for step in "123"),
    ]


@pytest.mark.parametrize("answer", ["n\n", ""], ids=["no", "no input"])
def test_a_prune_of_several_runs_shows_its_plan_and_does_nothing_without_a_yes(sweep, answer):
    before = files_under(sweep)
    said = command("prune", sweep, "--last", 1, code=2, answer=answer)
    assert said.row("trial-10") == ["trial-10", "1,", "2", "3"] and "Would delete 5 of 8" in said.out
    assert "--yes" in said.err and files_under(sweep) == before


@pytest.mark.parametrize(("flags", "answer"), [((), "y\n"), (("--yes",), None)])
def test_a_prune_of_several_runs_goes_ahead_after_a_yes(sweep, flags, answer):
    assert "Deleted 5 of 8" in command("prune", sweep, "--last", 1, *flags, answer=answer).out
    assert [steps_of(each) for each in tools.find_runs(sweep)] == [[3], [2], [3]]


def test_a_run_that_is_refused_stays_as_it_is_and_the_others_go_on(sweep):
    said = command("prune", sweep, "--weights-only", "--yes", code=2)
    assert "trial-9 is left as it is" in said.err
    thinned = [{each.thinned for each in waypost.checkpoints(run)} for run in tools.find_runs(sweep)]
    assert thinned == [{True}, {False}, {True}]


def test_a_run_that_cannot_be_read_gets_a_row_that_says_why(sweep, monkeypatch):
    monkeypatch.setattr("waypost.format.sealed.FEATURES", waypost.format.sealed.FEATURES - {"rules"})
    said = command("status", sweep)
    assert said.row("deep/er/trial")[1] == "unreadable" and "newer Waypost" in said.err
    assert said.row("trial-10")[1] == "finished"


def test_what_is_no_sweep_is_named(sweep, monkeypatch):
    assert "notes" in command("status", sweep / "notes", code=3).err
    assert "one checkpoint" in command("list", f"{sweep}/trial-9@1", sweep / "trial-10", code=2).err
    assert "--dry-run or --yes" in command("prune", sweep, "--last", 1, "--json", code=2).err
    monkeypatch.setattr(sweeps, "_MOST_FOLDERS", 3)
    assert "nearer to the runs" in command("status", sweep, code=2).err


def test_a_prefix_of_a_bucket_is_a_sweep_too(place):
    for name in ("a", "b/c"):
        fill(f"{place.url}/{name}", (10, 20), storage_options=place.options, config={"name": name[0]})
    rows = command("status", place.url, "--json", options=place.options).json
    assert [(each["name"], each["best"]["step"], each["settings"]) for each in rows] == [
        ("a", 20, {"name": "a"}),
        ("b/c", 20, {"name": "b"}),
    ]
    command("prune", place.url, "--last", 1, "--yes", options=place.options)
    assert steps_of(f"{place.url}/b/c", storage_options=place.options) == [20]


def test_a_setting_stays_text_in_the_terminal(tmp_path):
    for name, value in (("a", "\x1b[2J[red]"), ("b", "plain")):
        waypost.save(tmp_path / name, {"x": torch.ones(1)}, config={"note": value})
    said = command("status", tmp_path)
    assert "\x1b" not in said.out and "[2J[red]" in said.out


@pytest.mark.parametrize(
    ("urls", "names"),
    [
        (["/runs/a/x", "/runs/ab/x"], ["a/x", "ab/x"]),
        (["/runs/a", "/runs/a/train-2"], ["a", "a/train-2"]),
        (["s3://one/a", "s3://one/b"], ["a", "b"]),
        (["s3://one/a", "s3://two/a"], ["s3://one/a", "s3://two/a"]),
        (["/runs/a", "s3://one/a"], ["/runs/a", "s3://one/a"]),
    ],
)
def test_names_lose_only_the_folders_that_all_share(urls, names):
    assert sweeps.short_names(urls) == names
