"""FSDP1 goes into the state as it is, resumes to the bit, and loads into any other layout."""

import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from frameworks.jobs import dying
from fsdp1_kit import Net, accumulate, build, local_state, loss_of, train
from jobs import Command, needs_proc
from kit import assert_same, caught
from ranks import run_ranks
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

import waypost
from waypost.format import sealed

FIXTURES = Path(__file__).parents[1] / "fixtures"
KILLED_ONCE = """
import os, pathlib, torch, torch.distributed as dist, waypost
from fsdp1_kit import build, local_state, train

dist.init_process_group("gloo")
state, losses, mark = build("flat mixed", dropout=0.2), [], pathlib.Path("killed")
with waypost.Checkpointer("run", state, local=waypost.Local("tier", every=1)) as checkpointer:
    for step in checkpointer.steps(8):
        checkpointer.wait()
        if step == 6 and dist.get_rank() == 1 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), 9)
        losses.append(train(state, step))
torch.save((losses, local_state(state)), f"{dist.get_rank()}.pt")
dist.destroy_process_group()
"""


def unbroken(layout, steps, step_with=train, **options):
    """Without Waypost."""
    state = build(layout, **options)
    return [step_with(state, step) for step in range(1, steps + 1)], local_state(state)


def job(run, layout, steps, step_with=train, *, every=None, **options):
    state = build(layout, **options)
    with waypost.Checkpointer(run, state, every=every) as checkpointer:
        losses = [step_with(state, step) for step in checkpointer.steps(steps)]
    return losses, local_state(state)


def assert_goes_on(got, expected, after):
    assert_same(got, (expected[0][after:], expected[1]))


def resume_each(rank, folder, layouts):
    for layout in layouts:
        expected = unbroken(layout, 5, dropout=0.2)
        job(folder / layout, layout, 2, dropout=0.2)
        assert_goes_on(job(folder / layout, layout, 5, dropout=0.2, seed=1), expected, 2)


@pytest.mark.parametrize("kind", ["flat", "orig"])
def test_every_variant_resumes_to_the_bit(tmp_path, kind):
    variants = ["whole", "mixed", "frozen checkpointed", "SHARD_GRAD_OP ignored", "NO_SHARD", "NO_SHARD mixed"]
    run_ranks(2, resume_each, tmp_path, [f"{kind} {each}" for each in variants])


def test_hybrid_sharding_resumes_to_the_bit_and_stores_one_replica(tmp_path):
    run_ranks(4, resume_each, tmp_path, ["flat HYBRID_SHARD", "orig HYBRID_SHARD mixed"])
    (checkpoint, *_) = waypost.checkpoints(tmp_path / "flat HYBRID_SHARD")
    files = [safetensors.torch.load_file(each) for each in Path(checkpoint.url).glob("model*.safetensors")]
    elements = sum(tensor.numel() for each in files for name, tensor in each.items() if "hashes" not in name)
    assert elements == sum(each.numel() for each in Net().parameters()) + 1, "the tie or a replica is there twice"


@pytest.mark.parametrize("layout", ["flat mixed", "orig"])
def test_a_job_that_is_killed_during_a_save_ends_as_the_unbroken_one(run, layout):
    def killed(rank):
        job(dying(run, 4), layout, 6, every=2, dropout=0.2)

    def resumed(rank):
        assert_goes_on(job(run, layout, 6, every=2, dropout=0.2, seed=1), unbroken(layout, 6, dropout=0.2), 2)

    def survive(rank):
        caught(killed, rank)

    assert run_ranks(2, survive, may_die=True)[0].code == -signal.SIGKILL
    assert list(run.glob("step_00000004-*/intent.json")) and not list(run.glob("step_00000004-*/checkpoint.json"))
    run_ranks(2, resumed)


@needs_proc
def test_waypost_run_restarts_a_killed_rank_from_a_snapshot(tmp_path):
    (script := tmp_path / "job.py").write_text(KILLED_ONCE)
    path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    options = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    with Command(tmp_path, "run", *options, script, PYTHONPATH=path, WAYPOST_RECOVERY_PATH=tmp_path / "tier") as job:
        assert job.wait() == 0, job.output
    assert (tmp_path / "killed").exists()
    for rank, (losses, end) in enumerate(run_ranks(2, lambda rank: unbroken("flat mixed", 8, dropout=0.2))):
        got = torch.load(tmp_path / f"{rank}.pt")
        assert 0 < len(got[0]) < 8, "it has started afresh"
        assert_same(got, (losses[-len(got[0]) :], end))


def test_a_save_and_a_load_use_no_collective_and_leave_the_state_dict_type(run):
    def work(rank):
        state = build("flat")
        train(state, 1)
        FullyShardedDataParallel.set_state_dict_type(state["model"], StateDictType.LOCAL_STATE_DICT)
        group = dist.group.WORLD
        before = group._get_sequence_number_for_group()
        waypost.save(run, state, step=1)
        waypost.load(run, state)
        assert group._get_sequence_number_for_group() == before
        settings = FullyShardedDataParallel.get_state_dict_type(state["model"])
        assert settings.state_dict_type is StateDictType.LOCAL_STATE_DICT
        FullyShardedDataParallel.set_state_dict_type(state["model"], StateDictType.FULL_STATE_DICT)
        assert state["model"].state_dict()["embed.weight"].shape == (11, 5), "FSDP1's own hooks are gone"
        assert group._get_sequence_number_for_group() > before

    run_ranks(2, work)


def stored(run):
    checkpoint = waypost.checkpoints(run)[-1]
    moments = checkpoint.read("optim")["state"]
    weights = {name: each.contiguous() for name, each in sorted(checkpoint.read("model").items())}
    return weights, {
        name: {f: each.contiguous() for f, each in sorted(moments[name].items())} for name in sorted(moments)
    }


def test_what_is_stored_is_what_torch_gathers(tmp_path):
    def work(rank):
        state = build("orig mixed")
        for step in (1, 2):
            train(state, step)
        waypost.save(tmp_path / "run", state, step=2)
        return get_state_dict(*state.values(), options=StateDictOptions(full_state_dict=True))

    weights, optimizer = run_ranks(2, work)[0]
    ours, moments = stored(tmp_path / "run")
    assert_same(ours, {name: weights[name].contiguous() for name in sorted(weights)})
    assert moments.keys() == {f"model/{name}" for name in optimizer["state"]}
    for name, theirs in optimizer["state"].items():
        if name != "conv.weight":  # torch's own gathering takes no notice of the order.
            assert_same(moments[f"model/{name}"], dict(sorted(theirs.items())))


def test_weights_and_moments_pass_through_every_other_layout_and_back(tmp_path):
    """Each layout loads from FSDP1 and saves again, trains on as FSDP1 does, and is loaded into FSDP1."""
    first, layouts = tmp_path / "first", ["flat convs", "orig whole", "fsdp2", "ddp", "zero", "plain", "flat NO_SHARD"]

    def go_on(state):
        return [train(state, step, by_rank=False) for step in (3, 4, 5)]

    def begin(rank):
        state = build("flat")
        for step in (1, 2):
            train(state, step)
        waypost.save(first, state, step=2)
        return go_on(state)

    def others(rank):
        for layout in layouts:
            waypost.load(first, state := build(layout, seed=1))
            waypost.save(tmp_path / layout, state, step=2)
            assert go_on(state) == pytest.approx(expected, rel=1e-4), layout

    def back(rank):
        for layout in layouts:
            for kind in ("flat", "orig"):
                waypost.load(tmp_path / layout, state := build(kind, seed=1))
                assert go_on(state) == expected, (layout, kind)

    expected = run_ranks(2, begin)[0]
    run_ranks(3, others)
    for layout in layouts:
        assert_same(stored(tmp_path / layout), stored(first), layout)
    run_ranks(2, back)


def test_a_load_replaces_what_an_evaluation_has_left_gathered(tmp_path):
    def work(rank):
        for layout in ("flat", "orig SHARD_GRAD_OP", "orig mixed", "flat NO_SHARD mixed"):
            state = build(layout)
            train(state, 1)
            waypost.save(tmp_path / layout, state, step=1)
            expected = [train(state, 2), train(state, 3)], local_state(state)
            with torch.no_grad():
                loss_of(state["model"], 4)
            waypost.load(tmp_path / layout, state)
            assert_same(([train(state, 2), train(state, 3)], local_state(state)), expected, layout)

    run_ranks(2, work)


def test_what_was_assigned_to_an_original_parameter_is_saved_and_loaded(run):
    def assigned(factor):
        state = build("orig")
        train(state, 1)
        for parameter in state["model"].parameters():
            parameter.data = parameter.data * factor
        return state

    def work(rank):
        waypost.save(run, saved := assigned(2), step=1)
        waypost.load(run, loaded := assigned(3))
        assert train(loaded, 2) == train(saved, 2) != train(assigned(1), 2)

    run_ranks(2, work)


def test_gradients_that_wait_come_back_in_the_same_layout_and_are_refused_in_another(tmp_path):
    def work(rank):
        for layout in ("flat", "orig", "orig mixed"):
            expected = unbroken(layout, 6, accumulate)
            for stop in (1, 2):
                job(run := tmp_path / f"{layout} {stop}", layout, stop, accumulate)
                for other in ("flat convs", "plain"):
                    error, text = caught(job, run, other, 6, accumulate)
                    assert error == "MismatchError" and "waits for an optimizer step" in text, text
                assert_goes_on(job(run, layout, 6, accumulate, seed=1), expected, stop)

    run_ranks(2, work)


def test_only_what_trains_is_saved_and_another_base_is_refused(tmp_path):
    def state_of(layout, **options):
        state = build(layout, **options)
        return state["model"], {"model": waypost.Trainable(state["model"]), "optim": state["optim"]}

    def work(rank, is_first):
        for layout in ("flat frozen", "orig frozen"):
            model, state = state_of(layout)
            if is_first:
                train({**state, "model": model}, 1)
                waypost.save(tmp_path / layout, state, step=1)
            else:
                waypost.load(tmp_path / layout, state)
                assert "another frozen base" in caught(waypost.load, tmp_path / layout, state_of(layout, seed=1)[1])[1]
            losses = [train({**state, "model": model}, step, by_rank=False) for step in (2, 3)]
        return losses

    assert run_ranks(2, work, True)[0] == pytest.approx(run_ranks(3, work, False)[0], rel=1e-5)
    names = stored(tmp_path / "flat frozen")[0]
    assert "blocks.1.up.weight" in names and not any(name.startswith("blocks.0") for name in names)


def test_files_of_torch_save_load_into_the_shards(tmp_path):
    plain = build("plain")
    train(plain, 1)
    torch.save({name: each.state_dict() for name, each in plain.items()}, file := tmp_path / "plain.pt")
    expected = [train(plain, step) for step in (2, 3)]

    def work(rank):
        for layout in ("orig", "flat", "flat convs"):
            waypost.load(file, state := build(layout, seed=1))
            assert [train(state, step, by_rank=False) for step in (2, 3)] == pytest.approx(expected, rel=1e-5)

    run_ranks(2, work)


def test_parameters_with_different_step_counts_share_the_highest_in_a_flat_one(run):
    plain = build("plain")
    train(plain, 1)
    plain["model"].embed.weight.requires_grad_(False)
    train(plain, 2)
    del plain["optim"].state[plain["model"].conv.bias]
    waypost.save(run, plain, step=2)

    def work(rank):
        train(state := build("flat"), 1)
        with mock.patch("waypost.state.kinds.fragments.log") as log:
            waypost.load(run, state)
        assert log.warning.call_count == 1
        waypost.save(run, state, step=3)

    run_ranks(2, work)
    moments = stored(run)[1]
    assert moments["model/embed.weight"]["step"] == 2 and not moments["model/conv.bias"]["exp_avg"].any()


def test_mistakes_are_refused_with_a_remedy(run):
    def work(rank):
        state = build("flat")
        assert "Put that wrapper in the state" in caught(waypost.save, run, {"model": state["model"].module}, step=1)[1]
        with FullyShardedDataParallel.summon_full_params(state["model"]):
            assert "inside summon_full_params()" in caught(waypost.save, run, state, step=1)[1]
        waypost.save(run, {"model": build("flat", tied=False)["model"]}, step=1)
        assert "head.weight is tied to model/embed.weight" in caught(waypost.load, run, {"model": state["model"]})[1]
        factored = build("plain", optimizer=torch.optim.Adafactor)
        train(factored, 1, by_rank=False)
        waypost.save(run, factored, step=2)
        error, text = caught(waypost.load, run, build("orig", optimizer=torch.optim.Adafactor))
        assert error == "MismatchError" and "not shaped like its parameter" in text, text
        del state["model"]._handle.flat_param._shard_param_infos
        assert "no longer has FlatParamHandle.flat_param._shard" in caught(waypost.save, run, state, step=3)[1]

    run_ranks(2, work)


def test_state_that_is_quantized_in_blocks_stays_with_its_rank(run):
    def work(rank):
        from torchao.optim import AdamW8bit

        def state_of():
            torch.manual_seed(0)
            model = FullyShardedDataParallel(torch.nn.Linear(128, 128, bias=False), device_id=torch.device("cpu"))
            return {"model": model, "optim": AdamW8bit(model.parameters())}

        def step(state):
            state["model"](torch.ones(1, 128)).square().sum().backward()
            with torch.compiler.set_stance("force_eager"):
                state["optim"].step()
            state["optim"].zero_grad()
            return next(state["model"].parameters()).detach().clone()

        step(saved := state_of())
        waypost.save(run, saved, step=1)
        waypost.load(run, loaded := state_of())
        assert_same(step(loaded), step(saved))

    run_ranks(2, work)


def test_what_earlier_releases_stored_still_resumes(tmp_path):
    """Two ranks made two updates. The runs of `flat-1` stopped under `no_sync()`, in the middle of their first."""
    runs = shutil.copytree(FIXTURES / "fsdp1-0.2.0", tmp_path / "released")
    waiting = shutil.copytree(FIXTURES / "flat-1", tmp_path / "waiting")

    def assert_close(got, expected):
        """Another processor may have rounded otherwise."""
        assert got[0] == pytest.approx(expected[0][2:], rel=1e-4)
        torch.testing.assert_close(got[1], expected[1], rtol=1e-3, atol=1e-5)

    def work(rank):
        for layout in ("flat", "orig"):
            assert_close(job(runs / layout, layout, 4, seed=1), unbroken(layout, 4))
            waypost.load(runs / layout, build("fsdp2"))  # What it has saved since is by name.
        assert_close(job(waiting, "orig", 4, accumulate, seed=1), unbroken("orig", 4, accumulate))

    run_ranks(2, work)
    (record,) = (FIXTURES / "flat-1").glob("*/checkpoint.json")
    assert "flat" in json.loads(record.read_bytes())["requires"]
    with mock.patch.object(sealed, "FEATURES", sealed.FEATURES - {"flat"}):
        assert "newer Waypost" in caught(partial(waypost.checkpoints, FIXTURES / "flat-1"))[1]
