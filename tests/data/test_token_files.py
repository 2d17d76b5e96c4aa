import io
import os
import pickle
import shutil
import struct
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch
from data.samples import llmc_bytes, write_raw

from waypost import CorruptError, MismatchError
from waypost.data import Batches, TokenFiles

TOKENS = list(range(100, 114))


def npy_bytes(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, np.asarray(array), version)
    return stream.getvalue()


@pytest.fixture
def corpus(tmp_path):
    """Five files of 8 to 12 chunks of 4 tokens. A token's thousands are the number of its file."""
    for number in range(5):
        write_raw(tmp_path / "corpus" / f"part{number}.bin", 1000 * number + np.arange(33 + 4 * number))
    return tmp_path / "corpus"


def batches_of(folder, *, seq_len=4, batch_size=3, **options):
    files = TokenFiles(folder / "*.bin", seq_len=seq_len, dtype="uint16")
    return Batches(files, batch_size=batch_size, **options)


def first_tokens(batches, steps):
    return [token for _ in range(steps) for token in next(batches)[0][:, 0].tolist()]


@pytest.mark.parametrize(
    ("content", "dtype"),
    [
        (np.array(TOKENS, "<u2").tobytes(), "uint16"),
        (np.array(TOKENS, "<u2").tobytes(), torch.uint16),
        (np.array(TOKENS, "<u4").tobytes(), np.uint32),
        (npy_bytes(np.array(TOKENS, "<u2")), None),
        (npy_bytes(np.array(TOKENS, ">u4"), (2, 0)), None),
        (npy_bytes(np.array(TOKENS, "<i8"), (3, 0)), None),
        (llmc_bytes(TOKENS), None),
        (llmc_bytes(TOKENS), "uint32"),
        (llmc_bytes(TOKENS, magic=20240801, version=7, dtype="<u4"), None),
    ],
    ids=lambda value: len(value) if isinstance(value, bytes) else None,
)
def test_every_format_gives_the_same_chunks(tmp_path, content, dtype):
    (tmp_path / "tokens").write_bytes(content)
    files = TokenFiles(tmp_path / "tokens", seq_len=4, dtype=dtype)
    assert [(inputs.tolist(), targets.tolist()) for inputs, targets in files] == [
        (TOKENS[start : start + 4], TOKENS[start + 1 : start + 5]) for start in (0, 4, 8)
    ]
    assert [tensor.dtype for tensor in files[-1]] == [torch.int64] * 2


@pytest.mark.parametrize(("dtype", "token"), [("uint16", 2**16 - 1), ("uint32", 2**32 - 1)])
def test_the_highest_token_keeps_its_value(tmp_path, dtype, token):
    files = TokenFiles(write_raw(tmp_path / "a", [1, token], dtype), seq_len=1, dtype=dtype)
    assert files[0][1].item() == token


def test_masking_targets_leaves_the_inputs_alone(tmp_path):
    np.save(tmp_path / "a.npy", np.array(TOKENS, np.int64))
    inputs, targets = TokenFiles(tmp_path / "a.npy", seq_len=4)[0]
    targets.fill_(-100)
    assert inputs.tolist() == TOKENS[:4]


BAD_FILES = {
    "is empty": b"",
    "is truncated, or not uint16": bytes(31),
    "is truncated: its header promises 14 tokens": llmc_bytes(TOKENS)[:-2],
    "is truncated: its header promises 4,294,967,295": llmc_bytes(TOKENS, count=-1),
    "is too long": llmc_bytes(TOKENS) * 2,
    "is truncated within its llm.c header": llmc_bytes(TOKENS)[:500],
    "has llm.c header version 3": llmc_bytes(TOKENS, version=3),
    "is truncated: its header promises 15 tokens": npy_bytes(range(15))[:-8],
    "has a truncated or malformed .npy header": npy_bytes(TOKENS)[:40],
    "has a truncated or malformed": b"\x93NUMPY\x02\x00\xff\xff\xff\xff{",
    "holds float32": npy_bytes(np.zeros(9, np.float32)),
    "holds object": npy_bytes(np.array([{}])),
    r"has shape \(2, 7\)": npy_bytes(np.reshape(TOKENS, (2, 7))),
    "is a zip archive": b"PK\x03\x04" + bytes(40),
    "is compressed with gzip": b"\x1f\x8b\x08" + bytes(41),
    "is a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n ",
}


@pytest.mark.parametrize("problem", BAD_FILES)
def test_a_bad_file_is_refused_at_construction_by_name(corpus, problem):
    (corpus / "part3.bin").write_bytes(BAD_FILES[problem])
    with pytest.raises(ValueError, match=rf"part3\.bin {problem}"):
        batches_of(corpus)


def test_the_width_of_raw_tokens_is_never_guessed(corpus):
    with pytest.raises(ValueError, match=r'(?s)part0\.bin has no .*dtype="uint16".*part4\.bin'):
        TokenFiles(corpus / "*.bin", seq_len=4)


def test_a_dangling_link_and_a_pipe_are_refused_by_name(corpus):
    (corpus / "link.bin").symlink_to("nowhere")
    os.mkfifo(corpus / "pipe.bin")
    with pytest.raises(ValueError, match=r"(?s)link\.bin cannot be read.*pipe\.bin is not a regular"):
        batches_of(corpus)


def test_a_file_without_a_whole_chunk_is_named_and_passed_over(corpus):
    write_raw(corpus / "part2.bin", [1, 2, 3, 4])
    with pytest.warns(UserWarning, match=r"part2\.bin has 4"):
        batches = batches_of(corpus, batch_size=40)
    for _ in range(5):
        assert {token // 1000 for token in set(first_tokens(batches, 1))} == {0, 1, 3, 4}
        assert batches.state_dict()["file_name"] != "part2.bin"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"paths": "corpus/*.npy"}, ValueError, r"No token file matches .*corpus/\*\.npy"),
        ({"paths": ["corpus/part0.bin", "gone.bin"]}, ValueError, r"gone\.bin"),
        ({"paths": []}, ValueError, "paths is empty"),
        ({"paths": "corpus"}, ValueError, "is a folder"),
        ({"paths": "s3://bucket/a.bin"}, ValueError, "is a URL"),
        ({"paths": ["corpus/*", "corpus/../corpus/part1.bin"]}, ValueError, r"part1\.bin is in paths 2"),
        ({"paths": None}, TypeError, "paths holds None"),
        ({"seq_len": 0}, ValueError, "seq_len=0"),
        ({"seq_len": 49}, ValueError, "needs 50 tokens"),
        ({"dtype": "float16"}, ValueError, "dtype='float16'"),
        ({"dtype": torch.bfloat16}, ValueError, "dtype=torch.bfloat16"),
    ],
)
def test_a_bad_argument_is_refused(corpus, monkeypatch, options, error, message):
    monkeypatch.chdir(corpus.parent)
    with pytest.raises(error, match=message):
        TokenFiles(**{"paths": "corpus/*.bin", "seq_len": 4, "dtype": "uint16"} | options)


def test_any_way_of_giving_the_paths_gives_the_same_dataset(corpus, monkeypatch):
    monkeypatch.chdir(corpus.parent)
    expected = batches_of(corpus).state_dict()
    for paths in [
        "corpus/*.bin",
        "**/part?.bin",
        Path("corpus").iterdir(),
        sorted(map(str, corpus.iterdir()), reverse=True),
        (corpus / "part4.bin", "./corpus/part[0-3].bin"),
    ]:
        assert Batches(TokenFiles(paths, seq_len=4, dtype="uint16"), batch_size=1).state_dict() == expected


def test_files_are_taken_in_natural_order_whatever_their_names(tmp_path):
    names = ["a/part 2.bin", "a/part 10.bin", "b [ü]/part 2.bin"]
    paths = [write_raw(tmp_path / name, [number, 0]) for number, name in enumerate(names)]
    batches = Batches(TokenFiles(paths[::-1], seq_len=1, dtype="uint16"), batch_size=1, shuffle=False)
    for number, name in enumerate(names):
        batches.load_state_dict(batches.state_dict())
        assert (batches.state_dict()["file_name"], first_tokens(batches, 1)) == (name, [number])


def test_each_epoch_shuffles_the_files_and_the_chunks_within_them(corpus):
    batches = batches_of(corpus, batch_size=50)
    file_orders, chunk_orders = set(), set()
    for _ in range(4):
        runs = [(file, tuple(run)) for file, run in groupby(first_tokens(batches, 1), lambda t: t // 1000)]
        assert [sorted(run) for _, run in sorted(runs)] == [
            [1000 * file + 4 * chunk for chunk in range(8 + file)] for file in range(5)
        ]
        file_orders.add(tuple(file for file, _ in runs))
        chunk_orders.add(dict(runs)[4])
    assert len(file_orders) > 1
    assert len(chunk_orders) == 4


def test_the_state_reports_where_the_next_chunk_lies(corpus):
    batches = batches_of(corpus, batch_size=1, seed=7)
    for epoch in range(2):
        seen = []
        for _ in range(50):
            state = batches.state_dict()
            file = first_tokens(batches, 1)[0] // 1000
            assert (state["seed"], state["epoch"], state["file_name"]) == (7, epoch, f"part{file}.bin")
            assert (state["file_index"], state["chunk_index"]) == (len(set(seen) - {file}), seen.count(file))
            seen.append(file)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_resume_on_files_that_moved_and_were_touched(corpus, tmp_path, context):
    unbroken = batches_of(corpus)
    first_tokens(unbroken, 5)
    moved = shutil.copytree(corpus, tmp_path / "else" / "where")
    for path in moved.iterdir():
        os.utime(path, (1, 1))
    files = TokenFiles(moved / "*.bin", seq_len=4, dtype="uint16")
    assert files[0][0].tolist() == [0, 1, 2, 3]
    resumed = Batches(files, batch_size=3, num_workers=1, multiprocessing_context=context)
    resumed.load_state_dict(unbroken.state_dict())
    assert first_tokens(resumed, 20) == first_tokens(unbroken, 20)


def test_changed_files_are_refused_by_their_old_and_new_names(corpus):
    state = batches_of(corpus).state_dict()
    write_raw(corpus / "part0.bin", np.arange(33)[::-1])
    write_raw(corpus / "part1.bin", np.arange(9))
    (corpus / "part2.bin").rename(corpus / "renamed.bin")
    (corpus / "part3.bin").unlink()
    write_raw(corpus / "extra.bin", np.arange(20))
    with pytest.raises(MismatchError) as refusal:
        batches_of(corpus, seq_len=2).check_state_dict(state)
    for change in [
        "seq_len was 4 and is now 2",
        "part0.bin has other contents",
        "part1.bin had 37 tokens and now has 9",
        "part2.bin is now called renamed.bin",
        "part3.bin is gone",
        "extra.bin is new",
    ]:
        assert change in str(refusal.value)
    assert "part4" not in str(refusal.value)


@pytest.mark.parametrize("place", [0, 100_000, 200_000, 299_999])
def test_a_large_file_is_compared_at_both_ends_and_between(tmp_path, place):
    tokens = np.zeros(300_000)
    write_raw(tmp_path / "a.bin", tokens)
    state = batches_of(tmp_path).state_dict()
    tokens[place] = 1
    write_raw(tmp_path / "a.bin", tokens)
    with pytest.raises(MismatchError, match=r"a\.bin has other contents"):
        batches_of(tmp_path).load_state_dict(state)


def test_token_files_and_other_datasets_do_not_take_each_others_state(corpus):
    tokens, plain = batches_of(corpus), Batches(range(50), batch_size=3)
    for batches, other in [(tokens, plain), (plain, tokens)]:
        with pytest.raises(MismatchError, match="TokenFiles"):
            batches.load_state_dict(other.state_dict())


def test_a_file_that_changes_during_the_run_raises_by_name(corpus):
    files = TokenFiles(corpus / "*.bin", seq_len=4, dtype="uint16")
    assert files[0][0].tolist() == [0, 1, 2, 3]
    os.truncate(corpus / "part0.bin", 0)
    with pytest.raises(CorruptError, match=r"part0\.bin has changed"):
        files[1]
    write_raw(corpus / "part4.bin", np.arange(49))
    with pytest.raises(CorruptError, match=r"part4\.bin has changed"):
        files[-1]


def test_a_subclass_may_augment_but_not_change_the_length(corpus):
    class Noisy(TokenFiles):
        def __getitem__(self, index):
            return torch.rand(())

    class Short(TokenFiles):
        def __len__(self):
            return 3

    noisy, short = (kind(corpus / "*.bin", seq_len=4, dtype="uint16") for kind in (Noisy, Short))
    assert torch.equal(next(Batches(noisy, batch_size=4)), next(Batches(noisy, batch_size=4)))
    with pytest.raises(TypeError, match="Short changes the length"):
        Batches(short, batch_size=1)


def test_thousands_of_files_need_few_descriptors(tmp_path):
    for number in range(2000):
        write_raw(tmp_path / f"{number}.bin", [number, 0])
    before = len(os.listdir("/dev/fd"))
    files = TokenFiles(tmp_path / "*.bin", seq_len=1, dtype="uint16")
    assert sorted(first_tokens(Batches(files, batch_size=500), 4)) == list(range(2000))
    assert len(os.listdir("/dev/fd")) <= before + 16
    assert pickle.loads(pickle.dumps(files))[1999][0].item() == 1999


def write_megatron(prefix, documents, dtype, code):
    lengths = np.array([len(each) for each in documents], "<i4")
    starts = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(lengths) + 1)
    bounds = np.arange(len(lengths) + 1, dtype="<i8")
    prefix.with_suffix(".idx").write_bytes(header + lengths.tobytes() + starts.tobytes() + bounds.tobytes())
    np.concatenate(documents).astype(dtype).tofile(prefix.with_suffix(".bin"))
    return prefix.with_suffix(".bin")


@pytest.mark.parametrize(("dtype", "code", "first"), [("<u2", 8, 40000), ("<i4", 4, 70000), ("<i8", 5, 1 << 33)])
def test_megatrons_index_gives_the_dtype_and_the_length(tmp_path, dtype, code, first):
    file = write_megatron(tmp_path / "text", [range(first, first + 3), range(first + 3, first + 9)], dtype, code)
    for given in (None, "uint16"):
        files = TokenFiles(file, seq_len=4, dtype=given)
        assert (len(files), files[1][1].tolist()) == (2, list(range(first + 5, first + 9)))
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(ValueError, match="truncated: its index promises 9 tokens"):
        TokenFiles(file, seq_len=4)
    for size in (40, 5):
        os.truncate(tmp_path / "text.idx", size)
        with pytest.raises(ValueError, match="truncated index, text.idx"):
            TokenFiles(file, seq_len=4, dtype="uint16")


def test_a_position_in_a_megatron_file_that_was_read_without_its_index_still_holds(tmp_path):
    file = write_megatron(tmp_path / "text", [range(70000, 70050)], "<i4", 4)
    (tmp_path / "text.idx").rename(tmp_path / "aside")
    next(before := Batches(TokenFiles(file, seq_len=4, dtype="uint32"), batch_size=2))
    (tmp_path / "aside").rename(tmp_path / "text.idx")
    (after := Batches(TokenFiles(file, seq_len=4), batch_size=2)).load_state_dict(before.state_dict())
    assert torch.equal(next(after)[0], next(before)[0])
