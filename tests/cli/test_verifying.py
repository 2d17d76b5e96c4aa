import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from command import command, eventful, fill, shard_of, steps_of
from kit import files_under, flip, scripted

import waypost
from waypost import tools
from waypost.run.commit import delete_checkpoint
from waypost.run.names import Folder
from waypost.storage.locations import open_store


def test_verify_names_each_bad_file_and_each_bad_tensor(run):
    model = torch.nn.ParameterDict({name: torch.nn.Parameter(torch.rand(1 << 15)) for name in "abcde"})
    waypost.save(run, {"model": model, "other": torch.ones(3)}, step=1)
    assert command("verify", run, "--json").json[0]["bytes_read"] == tools.list_checkpoints(run)[0].size_bytes
    shard = shard_of(run, 1)
    data = shard.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for name in "bd":
        flip(shard, at=start + json.loads(data[8:start])[f"model/{name}"]["data_offsets"][1] - 1)
    command("verify", run, "--quick")
    shard_of(run, 1, "state").unlink()
    (result,) = command("verify", run, "--json", code=1).json
    assert [(Path(f["file"]).name[:5], f["keys"]) for f in result["faults"]] == [
        ("model", ["model/b", "model/d"]),
        ("state", ["other"]),
    ]
    said = command("verify", run, code=1).out
    assert f"{shard.name} has 2 damaged blocks" in said and "is missing" in said and "model/d" in said


def test_no_flipped_byte_of_a_shard_goes_unnoticed(run):
    waypost.save(run, {"w": torch.ones(3)})
    shard = shard_of(run, 0, "state")
    for at in range(shard.stat().st_size):
        flip(shard, at=at)
        assert tools.verify(run)[0].faults, at
        flip(shard, at=at)
    assert not tools.verify(run)[0].faults


def test_quick_finds_short_files_and_damaged_records_and_configs(run):
    eventful(run, config={"lr": 1})
    shard_of(run, 10).write_bytes(shard_of(run, 10).read_bytes()[:-1])
    flip(run / "step_00000020-a0001/checkpoint.json", at=70)
    flip(next(run.glob("step_00000030*/config.yaml")), at=0)
    results = command("verify", run, "--quick", "--json", code=1).json
    names = [[Path(fault["file"]).suffix for fault in result["faults"]] for result in results]
    assert names == [[".safetensors"], [".json"], [".yaml"], [], [], []]
    assert sum(result["bytes_read"] for result in results) == 0


def test_a_verdict_shows_in_the_listing_until_the_file_is_restored(run):
    fill(run)
    flip(shard_of(run, 20))
    command("verify", run, code=1)
    command("verify", run, "--quick")
    assert command("list", run, "--all").row(20)[-1] == "damaged"
    flip(shard_of(run, 20))
    command("verify", f"{run}@20")
    assert command("list", run).row(20)[-1] == "ok"


def test_a_downloaded_checkpoint_gets_no_marks_beside_it(run, tmp_path):
    fill(run, [10])
    shutil.copytree(run / "step_00000010-a0001", tmp_path / "downloads/step_00000010-a0001")
    flip(shard_of(tmp_path / "downloads", 10))
    before = files_under(tmp_path)
    command("verify", tmp_path / "downloads/step_00000010-a0001", code=1)
    assert files_under(tmp_path) == before


def test_a_checkpoint_that_a_job_deletes_meanwhile_is_not_called_damaged(run):
    fill(run)

    def prune_under_it(operation, key):
        if operation == "open" and key.startswith("step_00000010") and 10 in steps_of(run):
            delete_checkpoint(open_store(run), Folder(10, 1))

    assert len(command("verify", scripted(run, prune_under_it), "--json").json) == 2
    assert steps_of(run) == [20, 30]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "any/deep/er").mkdir(parents=True)
    for name, data in {"a.bin": b"one", "empty": b"", "deep/er/é b.txt": b"two", "deep/integrity.json": b"{}"}.items():
        (tmp_path / "any" / name).write_bytes(data)
    return tmp_path / "any"


def test_seal_hashes_every_file_and_verify_lists_every_mismatch(folder):
    expected = {name: hashlib.sha256(data).hexdigest() for name, data in files_under(folder).items()}
    (folder / "deep/loop").symlink_to(folder)
    command("seal", folder)
    assert json.loads((folder / "integrity.json").read_text()) == {"algorithm": "sha256", "files": expected}
    (folder / "extra").write_text("is ignored")
    command("verify", folder)
    (folder / "deep/er/é b.txt").write_text("TWO")
    command("verify", folder, "--quick")
    (folder / "a.bin").unlink()
    said = command("verify", folder, code=1).out
    assert "a.bin is missing" in said and "deep/er/é b.txt has the SHA-256" in said


def test_a_seal_is_replaced_only_on_request(folder):
    command("seal", folder)
    (folder / "a.bin").write_text("changed")
    assert "--overwrite" in command("seal", folder, code=2).err
    command("verify", folder, code=1)
    command("seal", folder, "--overwrite")
    command("verify", folder)


def test_a_seal_is_deleted_with_its_checkpoint(run):
    first, _ = (waypost.save(run, {"x": step}, step=step) for step in (1, 2))
    command("seal", first.url)
    command("prune", run, "--last", "1")
    assert not os.path.exists(first.url)


def test_a_sealed_checkpoint_is_checked_both_ways(run):
    fill(run)
    command("seal", f"{run}@20")
    assert len(tools.verify(run / "step_00000020-a0002")) == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_manifest_from_megatron_is_checked_however_an_editor_saved_it(folder, encoding):
    manifest = {"algorithm": "sha256", "files": {"a.bin": hashlib.sha256(b"one").hexdigest().upper()}}
    (folder / "integrity.json").write_text(json.dumps(manifest, indent=2), encoding=encoding, newline="\r\n")
    (folder / "checkpoint.json").write_text('{"version": 20260120}')
    assert command("verify", folder, "--json").json[0]["bytes_read"] == 3


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ('{"algorithm": "sha256", "fil', "truncated or malformed"),
        ('{"algorithm": "md5", "files": {"a.bin": "0"}}', "md5"),
        ('{"algorithm": "sha256", "files": {}}', "proves nothing"),
        ('{"algorithm": "sha256", "files": {"../outside": "0"}}', "not a path inside"),
        ('{"algorithm": "sha256", "files": {"a.bin": "0"}}', "64 hex digits"),
        ('{"algorithm": "sha256", "files": {"a.bin": "0", "a.bin": "1"}}', "two values"),
    ],
)
def test_a_bad_manifest_is_damage(folder, text, why):
    (folder / "integrity.json").write_text(text)
    assert why in command("verify", folder, code=1).out
