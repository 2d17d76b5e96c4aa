"""What a release stored opens in every later one. The fixtures are never written again."""

import collections
import json
import math
import shutil
from collections import deque, namedtuple
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchmetrics
import xxhash
from kit import Box, assert_same, counting_reads
from ranks import run_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard

import waypost
from waypost import tools
from waypost.format import sealed
from waypost.journal import files as journal
from waypost.recovery.tier.disk import Disk
from waypost.run import marks
from waypost.run.catalog import Catalog
from waypost.run.names import Folder
from waypost.storage.locations import open_store

VERSION_1 = Path(__file__).parent / "fixtures" / "version-1"
WEIGHT = torch.arange(15.0).view(5, 3)
VALUES = {
    "plain": [None, True, 1, 0.5, "größe"],
    "tagged": (2**70, float("inf"), b"\0", 1j, {1: frozenset({2})}, collections.deque([1], 3), torch.bfloat16),
    "array": np.arange(3, dtype=">i2"),
    "complex": torch.tensor([1 + 2j]),
}
PIECES = [[((0, 0), (2, 1)), ((2, 0), (3, 3))], [((0, 1), (2, 2))]]


def fresh_state(rank):
    model = nn.ModuleDict({"a": nn.Linear(3, 5, bias=False), "b": nn.Linear(3, 5, bias=False)})
    model.b.weight = model.a.weight
    return {
        "model": fully_shard(nn.Sequential(model)),
        "values": None,
        "rank": waypost.PerRank(None, key=f"dp{rank}"),
        "pieces": [waypost.Piece(torch.zeros(size), offset=at, global_shape=(5, 3)) for at, size in PIECES[rank]],
        "data": waypost.data.Batches(range(10), batch_size=2),
    }


def test_version_1_resumes_and_goes_on(tmp_path):
    run = shutil.copytree(VERSION_1, tmp_path / "run")

    def resume(rank):
        state = fresh_state(rank)
        weight = state["model"][0].a.weight
        state["optim"] = torch.optim.SGD([weight], lr=9.0)
        with waypost.Checkpointer(run, state, guard=waypost.Guard()) as checkpointer:
            assert checkpointer.resume() == 2
            checkpointer.save(3)
        momentum = state["optim"].state[weight]["momentum_buffer"]
        assert_same([weight.full_tensor().detach(), momentum.full_tensor()], [WEIGHT, -WEIGHT])
        assert_same(state["values"], VALUES)
        assert state["optim"].param_groups[0]["lr"] == 0.25 and state["data"].position == 8
        assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(rank).get_state())
        return state["rank"].obj

    assert run_ranks(2, resume) == [10, 11]
    assert [(each.step, each.attempt) for each in waypost.checkpoints(run)] == [(1, 1), (2, 2), (3, 3)]


def test_version_1_opens_without_a_job():
    first, second = waypost.checkpoints(VERSION_1)
    for checkpoint in (first, second):
        checkpoint.verify()
    assert (second.world_size, second.epoch, second.metrics, second.config) == (2, 0, {"loss": 0.5}, {"lr": 0.25})
    assert_same([first.read("x"), second.read("pieces"), second.read("model/0.b.weight")], [WEIGHT] * 3)


@pytest.mark.parametrize("key", ["model/0.a.weight", "pieces"])
def test_a_reader_written_from_the_format_page_gets_the_same(key):
    folder = VERSION_1 / "step_00000002-a0002"
    data = (folder / "checkpoint.json").read_bytes()
    record = json.loads(data)
    assert record["checksum"] == xxhash.xxh3_128_hexdigest(data[47:])
    entry = record["entries"][key]
    layout = record["layouts"][entry["layout"]]
    if layout["type"] == "grid":
        rows = [size for size, count in layout["split"][0] for _ in range(count)]
        ranks = [first + n * stride for first, count, stride in layout["ranks"] for n in range(count)]
        boxes = [([sum(rows[:n]), 0], [rows[n], 3], rank) for n, rank in enumerate(ranks)]
    else:
        boxes = layout["boxes"]
    whole = np.zeros(entry["shape"], entry["dtype"])
    for (row, column), size, rank in boxes:
        (file,) = (f for f in record["files"] if (f["part"], f["rank"]) == (entry.get("part", "state"), rank))
        shard = (folder / file["path"]).read_bytes()
        header, rest = shard[: file["header_bytes"]], shard[file["header_bytes"] :]
        body, table = rest[: file["data_bytes"]], rest[file["data_bytes"] :]
        assert xxhash.xxh3_128_hexdigest(header + table) == file["hash"] and xxhash.xxh3_64_digest(body) == table
        start, stop = json.loads(header[8:])[f"{key}@{row},{column}"]["data_offsets"]
        whole[row : row + size[0], column : column + size[1]] = np.frombuffer(body[start:stop], "<f4").reshape(size)
    assert whole.tolist() == WEIGHT.tolist()


FEATURES = Path(__file__).parent / "fixtures" / "features-1"


class Note:
    pass


class Wrapping(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {})
        self.base = torch.optim.SGD(self.param_groups, lr=lr, momentum=0.5)


def featured(lr):
    """The state of each of the three ranks that wrote the fixture, as constructed, but for the model's device."""
    model = nn.Linear(3, 5, bias=False)
    model.register_buffer("angles", torch.empty(2), persistent=False)
    model.mean = torchmetrics.MeanMetric()
    master = torch.zeros(2, requires_grad=True)
    optimizer = Wrapping([model.weight, master], lr)
    state = {"model": nn.parallel.DistributedDataParallel(model), "optim": optimizer, "box": Box({}), "a": [], "b": []}
    return state, model, master


def test_every_feature_resumes_and_goes_on(tmp_path):
    run = shutil.copytree(FEATURES, tmp_path / "run")
    (stored,) = waypost.checkpoints(run)
    stored.verify()
    assert json.loads(Path(stored.url, "checkpoint.json").read_bytes())["requires"] == sorted(
        {"buffers", "ddp", "gradients", "handed_out", "inner", "instances", "metrics", "nonfinite", "parameters"}
        | {"settings", "shared"}
    )

    def resume(rank):
        Note.__module__ = "test_stored_formats"  # As in the program that wrote it.
        state, model, master = featured(lr=0.5)
        with waypost.Checkpointer(run, state, keep=waypost.Keep(last=1)) as checkpointer:
            assert checkpointer.resume() == 2
            checkpointer.save(3)
        assert_same([model.weight.data, model.weight.grad, master.data], [WEIGHT, WEIGHT * rank, torch.ones(2)])
        assert_same(state["optim"].base.state[master]["momentum_buffer"], torch.full((2,), 4.0))
        assert state["a"] is state["b"] and state["a"] == [1] and state["box"].state["betas"] == [0.5]
        assert type(state["box"].state["note"]).__name__ == "Note" and state["box"].state["note"].text == "kept"
        return state["optim"].param_groups[0]["lr"], model.mean.mean_value.item()

    assert run_ranks(3, resume) == [(0.5, rank) for rank in range(3)]
    with torch.device("meta"):
        model = nn.Linear(3, 5, bias=False)
        model.register_buffer("angles", torch.empty(2), persistent=False)
    waypost.load(FEATURES, {"model": model})
    assert model.angles.tolist() == [0.25, 0.75]


def test_a_claims_reach_stands_for_the_claims_before_it(tmp_path):
    """The run went back from step 200 to step 100, and then restarted ten times."""
    run = shutil.copytree(Path(__file__).parent / "fixtures" / "reach-1", tmp_path / "run")
    for number in range(1, 10):
        (run / "attempts" / f"{number:04}.json").unlink()
    assert [each.step for each in waypost.checkpoints(run)] == [100, 111]
    with waypost.Checkpointer(run, state := {"n": 0}, keep=waypost.Keep(last=1, every=100)) as checkpointer:
        assert checkpointer.resume() == state["n"] == 111
        checkpointer.save(112)
    assert [each.step for each in waypost.checkpoints(run)] == [100, 112]


def test_an_index_stands_for_the_records_claims_and_scores_that_it_has(tmp_path):
    run = shutil.copytree(VERSION_1.with_name("index-1"), tmp_path / "run")
    location, reads = counting_reads(run)
    line = {folder.step: each.metrics for folder, each in Catalog(open_store(location, None)).current().items()}
    assert [line[3], line[4], line[7]] == [{"loss": loss, "note": None} for loss in (1.0, 2, 6.0)]
    assert math.isnan(line[2]["loss"]) and line[2]["accuracy"] == 0.5
    assert [key for key in reads if not key.startswith("marks/index.")] == [
        "attempts/0006.json",
        "attempts/0007.json",
        "step_00000007-a0007/checkpoint.json",
    ]


def test_a_pretrained_model_is_exported_without_its_library(tmp_path):
    """GPT-2 with tied embeddings, whose every weight is 0.5."""
    tools.export(Path(__file__).parent / "fixtures" / "pretrained-1", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == ["GPT2LMHeadModel"]
    tensors = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    assert tensors["transformer.wte.weight"].tolist() == [[0.5] * 2] * 3 and "lm_head.weight" not in tensors


def test_a_tokenizers_files_are_exported_without_its_library_also_after_thinning(tmp_path):
    """That GPT-2, with a tokenizer of three words and an optimizer."""
    run = shutil.copytree(VERSION_1.with_name("files-1"), tmp_path / "run")
    assert "files" in json.loads(next(run.glob("*/checkpoint.json")).read_bytes())["requires"]
    for name in ("whole", "thinned"):
        tools.export(run, tmp_path / name)
        assert list(json.loads((tmp_path / name / "tokenizer.json").read_text())["model"]["vocab"]) == ["a", "b", "c"]
        tools.shrink(run)
    assert waypost.checkpoints(run)[0].thinned


def test_a_thinned_checkpoint_its_scores_and_a_lease_open(tmp_path, monkeypatch):
    """The weight is WEIGHT times the step. A follower had step 2 in hand when it died."""
    run = shutil.copytree(Path(__file__).parent / "fixtures" / "thinned-1", tmp_path / "run")
    thinned, _, _ = found = waypost.checkpoints(run)
    assert [(each.step, each.thinned) for each in found] == [(1, True), (2, False), (3, False)]
    thinned.verify()
    assert (thinned.keys(), thinned.metrics) == (["model/weight"], {"loss": 0.25, "accuracy": 0.5})
    assert_same(thinned.read("model/weight"), WEIGHT)
    assert [each.step for each in waypost.tools.prune(run, waypost.Keep(last=1), dry_run=True) if each.reasons] == [3]
    monkeypatch.setattr("time.time", lambda: 0)
    assert [each.step for each in waypost.tools.prune(run, waypost.Keep(last=1)) if each.reasons] == [2, 3]
    monkeypatch.setattr(sealed, "FEATURES", sealed.FEATURES - {"thinned"})
    with pytest.raises(waypost.CheckpointError, match="newer Waypost"):
        waypost.checkpoints(Path(__file__).parent / "fixtures" / "thinned-1")


Step = namedtuple("Step", ["seen", "reward", "next_seen"])


def packed_state():
    """What the fixture was saved from. It has each kind of column."""
    seen = [np.array([number % 7], np.int8) for number in range(2049)]
    rows = deque((Step(seen[n], n % 3 or None, seen[n + 1]) for n in range(2048)), maxlen=4000)
    odd = [{"t": torch.tensor([1.5]), "n": np.float16(2)}, [date(2020, 1, 2), "text"]]
    return {"rows": rows, "odd": odd + [()] * 2048}


def test_packed_rows_open():
    (stored,) = waypost.checkpoints(Path(__file__).parent / "fixtures" / "packed-1")
    stored.verify()
    Step.__module__ = "test_stored_formats"  # As in the program that wrote it.
    waypost.load(stored, state := {"rows": deque(), "odd": []})
    assert_same(state, packed_state())
    assert state["rows"][0].next_seen is state["rows"][1].seen and state["rows"].maxlen == 4000


def snapshot_state(rank):
    model = nn.ModuleDict({"a": nn.Linear(3, 5, bias=False), "b": nn.Linear(3, 5, bias=False)})
    model.b.weight = model.a.weight
    return {
        "model": fully_shard(nn.Sequential(model)),
        "same": torch.zeros(2),
        "own": waypost.PerRank(rank, on_resize=sum),
    }


def test_a_snapshot_opens_from_its_tier_and_from_a_location(tmp_path):
    """Two ranks held WEIGHT times the step. A node has copied step 1 to the run, and step 2 is in its tier."""
    fixture = Path(__file__).parent / "fixtures" / "snapshot-1"
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    shutil.copytree(fixture / "tier", Disk(str(tmp_path / "tier"), str(run)).store.url)
    (copied,) = waypost.checkpoints(run)
    copied.verify()
    assert_same([copied.read("model/0.b.weight"), copied.read("same")], [WEIGHT, torch.ones(2)])

    def resume(rank):
        state = snapshot_state(rank)
        step = waypost.Checkpointer(run, state, local=waypost.Local(tmp_path / "tier")).resume()
        assert_same([state["model"][0].b.weight.full_tensor().detach(), state["same"]], [WEIGHT * 2, torch.ones(2) * 2])
        return step, state["own"].obj

    assert run_ranks(3, resume) == [(2, 1)] * 3


def test_a_journal_opens_and_goes_on(tmp_path):
    """The job raised after step 7 and went on from step 5. Its loss is the step."""
    run = shutil.copytree(Path(__file__).parent / "fixtures" / "journal-1", tmp_path / "run")
    before = tools.status(run)
    with waypost.Checkpointer(run, {}) as checkpointer:
        for step in checkpointer.steps(12):
            checkpointer.observe(loss=step)
    for status, step in ((before, 10), (tools.status(run), 12)):
        assert (status.state, status.step, status.steps_redone, status.restarts) == ("finished", step, 2, 1)
        assert [(each.host, each.cause) for each in status.failures] == [("node-0", "raised OSError: no disk")]
    assert [each.mean for each in journal.read(open_store(run)).journal.metrics["loss"].points] == list(range(1, 13))


def test_a_journal_with_phases_and_watched_metrics_opens_and_goes_on(tmp_path):
    """The job raised after step 7. The first step of its restart took a second longer than the others."""
    run = shutil.copytree(Path(__file__).parent / "fixtures" / "phases-1", tmp_path / "run")
    stored = journal.read(open_store(run)).journal
    assert (stored.requires, stored.watched) == (["journal", "phases", "watched"], ["score"])
    before = tools.status(run).restart_phases
    assert before.first_step == pytest.approx(1, abs=0.1) and before.load > 0
    with waypost.Checkpointer(run, {}) as checkpointer:
        assert list(checkpointer.steps(12)) == [11, 12]
    assert tools.status(run).restart_phases == before


UNASKED = Path(__file__).parent / "fixtures" / "unasked-1"
"""One loop drove both runs. The script saved the first's step 1, and the default timer saved step 2 of both.
The job died between the timer's two saves of step 3. The first's weight is the step, and the second's its negative.
"""


def test_unasked_checkpoints_open_and_an_earlier_release_refuses_them(monkeypatch):
    found = [*waypost.checkpoints(UNASKED / "first"), *waypost.checkpoints(UNASKED / "second")]
    for checkpoint in found:
        checkpoint.verify()
    assert [each.read("model/weight").item() for each in found] == [1, 2, 3, -2]
    records = [json.loads(Path(each.url, "checkpoint.json").read_bytes()) for each in found]
    assert [(each["unasked"], each["mates"], each["nonfinite_parameters"]) for each in records] == [
        (False, [], 0),
        (True, ["../second"], 0),
        (True, ["../second"], 0),
        (True, ["../first"], 0),
    ]
    assert ["unasked" in each["requires"] for each in records] == [False, True, True, True]
    monkeypatch.setattr(sealed, "FEATURES", sealed.FEATURES - {"unasked"})
    with pytest.raises(waypost.CheckpointError, match="newer Waypost"):
        waypost.checkpoints(UNASKED / "first")


def test_a_default_job_prunes_only_the_stored_checkpoints_that_nobody_asked_for(tmp_path):
    run, state = shutil.copytree(UNASKED / "first", tmp_path / "run"), {"model": nn.Linear(1, 1, bias=False)}
    with pytest.raises(OSError, match="flaky"), waypost.Checkpointer(run, state) as checkpointer:
        for step in checkpointer.steps(9):
            if step == 5:  # Step 4 is then saved unasked, by the timer or from its snapshot.
                raise OSError("a flaky read")
    assert [each.step for each in waypost.checkpoints(run)] == [1, 3, 4]


@pytest.mark.parametrize("order", [("first", "second"), ("second", "first")], ids="-".join)
def test_stored_mates_resume_at_their_common_step(tmp_path, order):
    runs = shutil.copytree(UNASKED, tmp_path / "runs")
    models = {name: nn.Linear(1, 1, bias=False) for name in order}
    one, other = (waypost.Checkpointer(runs / name, {"model": models[name]}) for name in order)
    with one, other:
        assert (one.resume(), other.resume()) == (2, 2)
    assert (models["first"].weight.item(), models["second"].weight.item()) == (2, -2)


def test_a_run_that_was_started_anew_has_nothing_to_resume_and_is_swept_by_its_next_save(tmp_path):
    run = shutil.copytree(VERSION_1.with_name("anew-1"), tmp_path / "run")
    assert waypost.checkpoints(run) == [] and len(list(run.glob("step_*"))) == 1
    with waypost.Checkpointer(run, {"n": 0}, keep=waypost.Keep(last=1)) as checkpointer:
        assert list(checkpointer.steps(1)) == [1]
    assert [each.name for each in run.glob("step_*")] == ["step_00000001-a0003"]


def test_a_pinned_checkpoint_outlasts_a_new_start(tmp_path):
    run = shutil.copytree(VERSION_1.with_name("anew-1"), tmp_path / "run")
    marks.put(open_store(run), Folder(5, 1), marks.PIN)
    waypost.save(run, {"n": 0}, step=1)
    assert sorted(each.name for each in run.glob("step_*")) == ["step_00000001-a0003", "step_00000005-a0001"]
