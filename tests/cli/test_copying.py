import itertools
import shutil

import torch
from command import command, eventful, fill, shard_of, steps_of
from kit import files_under, flip, mlp, scripted

import waypost
from waypost import tools
from waypost.storage import HexPrefixStrategy


def test_a_copied_run_is_the_same_bytes_and_resumes(run, tmp_path):
    eventful(run, config={"lr": 1})
    command("pin", f"{run}@20")
    command("copy", run, tmp_path / "copy")
    copied, source = files_under(tmp_path / "copy"), files_under(run)
    assert copied.keys() == source.keys()
    assert [name for name in source if copied[name] != source[name] and not name.endswith("intent.json")] == []
    with waypost.Checkpointer(tmp_path / "copy", {"model": mlp()}, allow_extra="data") as checkpointer:
        assert checkpointer.resume() == 60


def test_every_command_works_on_every_backend(place, run, tmp_path):
    model, _ = fill(run, (10, 20), prefix_strategy=HexPrefixStrategy())
    url, options, back = place.url, place.options, tmp_path / "back"

    def there(*args, code=0):
        return command(*args, "--json", code=code, options=options).json

    there("copy", run, url)
    there("pin", f"{url}@10")
    assert [(each["step"], each["pinned"]) for each in there("list", url)] == [(10, True), (20, False)]
    assert there("show", f"{url}/step_00000010-a0001")["step"] == 10
    assert len(there("verify", url)) == 2
    assert there("diff", f"{url}@10", url, "--values", code=1)["differences"]
    there("report", url, tmp_path / "page.html")
    there("unpin", f"{url}@10")
    assert [bool(each["reasons"]) for each in there("prune", url, "--last", 1)] == [False, True]
    for name, flags in (("hf", ["--only", "model"]), ("dcp", ["--format", "dcp"]), ("state.pt", [])):
        there("export", url, f"{url}-out/{name}", *flags)
        there("import", f"{url}-out/{name}", f"{url}-{name}-in")
        there("diff", run, f"{url}-{name}-in", "model", "--values")
    there("seal", f"{url}-out")
    assert len(there("verify", f"{url}-out")) == 1
    waypost.load(f"{url}-out/hf", {"model": (fresh := mlp(seed=1))}, storage_options=options)
    assert torch.equal(fresh[0].weight, model[0].weight)
    there("copy", url, back)
    assert steps_of(back) == [20]
    command("diff", run, back, "--values")
    assert there("list", f"{url}-absent", code=3)["error"] == "NotFoundError"


def test_copy_between_two_clouds_keeps_their_options_apart(run, moto, azurite):
    s3, azure = moto.new_url(), azurite.new_url()
    fill(s3, [10], storage_options=moto.options())
    command(
        "copy",
        s3,
        azure,
        *(f"-o{n}={v}" for n, v in moto.options().items()),
        options=azurite.options(),
        flag="--dest-option",
    )
    command("verify", azure, options=azurite.options())


def test_a_copy_cut_short_at_any_write_shows_only_whole_checkpoints_and_can_be_finished(run, tmp_path):
    fill(run, (10, 20))
    for cut in itertools.count():
        dest, writes = tmp_path / str(cut), itertools.count()

        def fail(operation, key, cut=cut, dest=dest, writes=writes):
            if operation in ("write", "create") and next(writes) >= cut:
                if operation == "write":
                    (dest / key).write_bytes((run / key).read_bytes()[:100])
                raise waypost.StorageError("The line went dead.")

        try:
            tools.copy(run, scripted(dest, fail))
            break
        except waypost.StorageError:
            pass
        for checkpoint in waypost.checkpoints(dest):
            checkpoint.verify()
        whole = [name for name, data in files_under(dest).items() if "shard" in name and len(data) > 100]
        written = []
        tools.copy(run, scripted(dest, lambda op, key, written=written: op == "write" and written.append(key)))
        assert not set(written) & set(whole)
        assert [len(result.faults) for result in tools.verify(dest)] == [0, 0]
    assert cut >= 10


def test_a_damaged_source_is_named_and_not_committed_but_the_rest_is_copied(run, tmp_path):
    fill(run)
    flip(shard_of(run, 20))
    flip(run / "step_00000010-a0001/checkpoint.json", at=60)
    assert str(shard_of(run, 20)) in command("copy", run, tmp_path / "copy", code=1).out
    assert [each.step for each in tools.list_checkpoints(tmp_path / "copy", all=True)] == [30]


def test_a_destination_that_garbles_a_file_gets_no_record(run, tmp_path):
    fill(run, [10])
    dest, garbled = tmp_path / "copy", []

    def garble(operation, key):
        if operation == "open" and "model" in key and (dest / key).exists() and not garbled:
            garbled.append(flip(dest / key))

    assert "The source is whole" in command("copy", run, scripted(dest, garble), code=4).err
    assert steps_of(dest) == []


def test_copying_again_adds_what_is_new_and_mends_what_verify_found(run, tmp_path):
    fill(run)
    dest = tmp_path / "copy"
    command("copy", f"{run}@20", dest)
    assert steps_of(dest) == [20]
    assert [each.outcome for each in tools.copy(run, dest)] == ["copied", "present", "copied"]
    flip(shard_of(dest, 10))
    command("verify", dest, code=1)
    assert [each.bytes_written for each in tools.copy(run, dest)] == [shard_of(run, 10).stat().st_size, 0, 0]
    assert [each.step for each in tools.list_checkpoints(dest)] == [10, 20, 30]


def test_a_renamed_checkpoint_folder_is_copied_into_a_run(run, tmp_path):
    fill(run)
    shutil.copytree(run / "step_00000020-a0002", tmp_path / "best")
    command("copy", tmp_path / "best", tmp_path / "copy")
    command("diff", f"{run}@20", tmp_path / "copy", "--values")


def test_copy_never_buries_another_history(run, tmp_path):
    fill(run)
    fill(tmp_path / "other", [5])
    command("copy", f"{run}@10", tmp_path / "fork")
    fill(tmp_path / "fork", [15])
    before = files_under(tmp_path)
    for dest in ("other", "fork"):
        assert "history of its own" in command("copy", run, tmp_path / dest, code=2).err
    for dest in (run, run / "step_00000010-a0001", f"{tmp_path}/new@10"):
        command("copy", run, dest, code=2)
    assert files_under(tmp_path) == before
