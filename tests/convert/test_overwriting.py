"""An export that fails leaves the one before it as it was."""

import pytest
import torch
from kit import files_under, flip, mlp
from small_disk import on_a_small_disk

import waypost
from waypost.tools import export

WAYS = {
    "folder": ("out", {}),
    "parts": ("out", {"max_shard_bytes": 100_000}),
    "dcp": ("out", {"format": "dcp"}),
    "file": ("out/state.pt", {}),
}


def interrupt(done, total):
    if done > total / 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize(("name", "options"), WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("fault", [waypost.CorruptError, KeyboardInterrupt])
def test_damage_or_ctrl_c(run, tmp_path, name, options, fault):
    first, second = (waypost.save(run, {"model": mlp(step, width=20_000)}, step=step) for step in (1, 2))
    export(first, tmp_path / name, **options)
    before, shard = files_under(tmp_path / "out"), next(run.glob("*2-*/model*"))
    whole = shard.read_bytes()
    if fault is waypost.CorruptError:
        flip(shard, len(whole) - 2000)
    with pytest.raises(fault):
        export(
            second,
            tmp_path / name,
            overwrite=True,
            progress=interrupt if fault is KeyboardInterrupt else None,
            **options,
        )
    assert files_under(tmp_path / "out") == before
    shard.write_bytes(whole)
    export(second, tmp_path / name, overwrite=True, **options)
    export(second, tmp_path / "clean" / name, **options)
    assert files_under(tmp_path / "out") == files_under(tmp_path / "clean" / "out") != before


def test_a_full_disk(run, tmp_path):
    def work():
        export(run, out := tmp_path / "disk")
        before = files_under(out)
        with pytest.raises(waypost.StorageError, match="No space"):
            export(run, out, overwrite=True)
        with (
            pytest.raises(waypost.StorageError, match="No space"),
            waypost.storage.open(out / "model.safetensors", "wb") as file,
        ):
            file.write(bytes(3 << 20))
        assert files_under(out) == before

    waypost.save(run, {"w": {"x": torch.ones(1 << 18)}})
    on_a_small_disk(tmp_path / "disk", 2, work)
