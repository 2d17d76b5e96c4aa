"""Every way of reading a checkpoint sees the same, also where the ranks differed."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from kit import assert_same, flip, scripted
from ranks import run_alone, run_ranks

import waypost
from waypost.interop.dcp import Reader


@pytest.mark.parametrize("name", [str, int])
def test_dicts_of_which_each_rank_had_a_part_are_united_by_every_reader(run, tmp_path, name):
    def part(rank):
        return {name(rank): {"weight": torch.full((2,), rank + 1.0), "count": rank + 1}}

    def blank():
        return {name(rank): {"weight": torch.zeros(2), "count": 0} for rank in range(3)}

    run_ranks(3, lambda rank: waypost.save(run, {"stages": part(rank)}) and None)
    whole = part(0) | part(1) | part(2)
    waypost.load(run, loaded := {"stages": blank()})
    assert_same(loaded["stages"], whole)
    assert_same(waypost.checkpoints(run)[0].read("stages"), whole)
    assert waypost.tools.export(run, tmp_path / "all.pt").notes == []
    assert_same(torch.load(tmp_path / "all.pt")["stages"], whole)
    assert waypost.tools.show(run).values == {f"stages/{rank}/count": rank + 1 for rank in range(3)}

    def through_dcp(_):
        dcp.load(state := {"stages": blank()}, storage_reader=Reader(run), no_dist=True)
        return [state["stages"][name(rank)]["weight"].tolist() for rank in range(3)]

    assert run_alone(through_dcp) == [[1, 1], [2, 2], [3, 3]]


def test_a_conflict_is_refused_by_a_load_and_named_by_an_export(run, tmp_path):
    run_ranks(2, lambda rank: waypost.save(run, {"log": {"n": rank, f"only-{rank}": 1}}) and None)
    with pytest.raises(waypost.MismatchError, match="log differed between the ranks"):
        waypost.load(run, {"log": {}})
    with pytest.raises(waypost.MismatchError, match="rank="):
        waypost.checkpoints(run)[0].read("log")
    assert "such as log" in waypost.tools.export(run, tmp_path / "all.pt").notes[0]
    assert torch.load(tmp_path / "all.pt")["log"] == {"n": 0, "only-0": 1, "only-1": 1}


def test_diff_compares_each_rank_with_itself_when_others_share_its_copy(tmp_path):
    def save(rank):
        for run, values in {"old": [0, 1, 1], "new": [0, 1, 0]}.items():
            waypost.save(tmp_path / run, {"n": values[rank], "t": torch.tensor([values[rank]])})

    run_ranks(3, save)
    found = waypost.tools.diff(tmp_path / "old", tmp_path / "new", values=True).differences
    assert [(each.key, each.before, each.after) for each in found] == [("n@2", 1, 0), ("t@2", None, None)]


def test_an_open_checkpoint_reads_its_record_once_but_verifies_it_anew(run):
    waypost.save(run, {"a": torch.ones(2), "b": torch.zeros(2), "n": 1})
    reads = []
    (checkpoint,) = waypost.checkpoints(scripted(run, lambda _, key: reads.append(key.rpartition("/")[2])))
    reads.clear()
    values = {key: checkpoint.read(key) for key in checkpoint.keys()}  # noqa: SIM118
    assert_same(values, {"a": torch.ones(2), "b": torch.zeros(2), "n": 1})
    assert reads.count("checkpoint.json") == 1
    flip(next(run.glob("*/checkpoint.json")), 100)
    with pytest.raises(waypost.CorruptError, match="checkpoint.json"):
        checkpoint.verify()


def test_a_checkpoint_that_has_been_read_can_be_sent_to_another_process(run):
    checkpoint = waypost.save(run, {"t": torch.ones(2), "text": "x" * 10_000})
    assert checkpoint.read("text") == pickle.loads(pickle.dumps(checkpoint)).read("text") == "x" * 10_000


def test_a_dict_by_rank_that_no_rank_takes_is_refused_with_a_remedy_that_keeps_it(run):
    run_ranks(2, lambda rank: waypost.save(run, {"seen": {rank: 10 + rank}}) and None)
    with pytest.raises(waypost.MismatchError, match=r"seen/0 was saved, but no rank wants it.*waypost\.PerRank"):
        waypost.load(run, {"seen": {}})
    seen = waypost.PerRank({}, on_resize=lambda saved: saved[0] | saved[1])
    waypost.load(run, {"seen": seen})
    assert seen.obj == {0: 10, 1: 11}
