"""The local tier, on ranks that are each a node with a folder of its own."""

import logging
import os
import shutil
import signal
import socket
import tempfile
import threading

import msgspec
import pytest
import torch
import torch.distributed as dist
from kit import assert_same, caught, files_under, flip, scripted
from ranks import run_alone, run_ranks
from small_disk import fill, on_a_small_disk
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import waypost
from waypost import Keep, Local
from waypost.cluster.peers import FileServer, PeerStore, own_host
from waypost.recovery.tier.disk import Disk
from waypost.recovery.tier.nodes import place_replicas

FULL = torch.arange(120_000.0).view(12, -1)


def steps_of(run):
    return [checkpoint.step for checkpoint in waypost.checkpoints(run)]


def local_steps(folder):
    """Not with rglob, which raises if the tidying after a save removes a folder meanwhile."""
    return sorted(int(os.path.basename(at)[5:13]) for at, _, names in os.walk(folder) if "checkpoint.json" in names)


class CrashError(Exception):
    pass


def job(rank, run, nodes, total, crash_at=None, replicas=0, **options):
    """Adds 1 to every element at each step. Returns the step that it resumed from."""
    x = distribute_tensor(FULL.clone(), init_device_mesh("cpu", (dist.get_world_size(),)), [Shard(0)])
    local = Local(nodes[rank], every=2, replicas=replicas)
    try:
        with waypost.Checkpointer(run, {"x": x}, local=local, **{"every": 10, **options}) as checkpointer:
            resumed = checkpointer.resume()
            assert torch.equal(x.full_tensor(), FULL + resumed)
            for step in checkpointer.steps(total):
                if step == crash_at:
                    raise CrashError
                x += 1
    except CrashError:
        pass
    return resumed


@pytest.fixture
def nodes(tmp_path):
    return [tmp_path / f"node{number}" for number in range(3)]


def resumed(run, nodes, total=20, *args, **options):
    (step,) = set(run_ranks(len(nodes), lambda rank: job(rank, run, nodes, total, *args, **options)))
    return step


def test_a_restart_takes_the_local_step_and_a_good_end_leaves_nothing(run, nodes):
    assert resumed(run, nodes[:2], 20, 15, config={"a": 1}) == 0
    assert steps_of(run) == [10] and [local_steps(node) for node in nodes[:2]] == [[14], [14]]
    assert resumed(run, nodes[:2], 21, config={"a": 1}) == 14
    assert steps_of(run) == [10, 20, 21] and [list(node.iterdir()) for node in nodes[:2]] == [[], []]
    newest = waypost.checkpoints(run)[-1]
    newest.verify()
    assert torch.equal(newest.read("x"), FULL + 21) and newest.config == {"a": 1}


@pytest.mark.parametrize("order", [[1, 0], [0, 0, 1], [2, 1, 0]], ids=["swapped", "more ranks", "a new node"])
def test_ranks_may_move_and_change_in_number(run, nodes, order):
    resumed(run, nodes[:2], 20, 15)
    assert resumed(run, [nodes[number] for number in order]) == 14


@pytest.mark.parametrize("lost", [0, 1])
@pytest.mark.parametrize(("replicas", "expected"), [(0, 10), (1, 14)])
def test_a_node_that_comes_back_empty(run, nodes, lost, replicas, expected):
    resumed(run, nodes[:2], 20, 15, replicas)
    shutil.rmtree(nodes[lost])
    assert resumed(run, nodes[:2], 20, 19, replicas) == expected
    assert [local_steps(node) for node in nodes[:2]] == [[18], [18]]
    assert resumed(run, nodes[:2]) == 18


def test_a_job_shrinks_onto_the_node_that_has_the_replicas(run, nodes):
    resumed(run, nodes[:2], 20, 15, 1)
    assert resumed(run, nodes[1:2], 20, None, 1) == 14


@pytest.mark.parametrize(("crash_at", "replicas", "expected"), [(15, 0, 10), (15, 1, 14), (11, 0, 10)])
def test_a_damaged_copy_gives_way_to_another_or_to_an_older_step(run, nodes, crash_at, replicas, expected):
    resumed(run, nodes[:2], 20, crash_at, replicas)
    flip(next(nodes[1].rglob("state.shard_001_*")))
    flip(next(nodes[0].rglob("checkpoint.json")), 99)
    assert resumed(run, nodes[:2], 20, None, replicas) == expected


def test_a_local_copy_mends_damage_at_the_location(run, nodes):
    resumed(run, nodes[:2], 20, 11)
    next(run.rglob("state.shard_000_*")).unlink()
    shutil.rmtree(nodes[1])
    assert resumed(run, nodes[:2]) == 10


def test_the_copies_of_a_deleted_or_forked_run_are_not_resumed(run, nodes):
    resumed(run, nodes[:1], 20, 15)
    shutil.rmtree(run)
    assert resumed(run, nodes[1:2], 20, 13) == 0
    assert resumed(run, nodes[:1], 20, 11) == 10
    waypost.save(run, {"x": FULL + 11}, step=11)
    assert resumed(run, nodes[1:2]) == 11


def test_a_cache_that_is_lost_before_the_first_upload_is_a_fresh_start(run, nodes):
    assert [resumed(run, nodes[:1], 20, crash_at) for crash_at in (5, 7)] == [0, 4]
    assert resumed(run, nodes[1:2]) == 0


def test_without_a_location_the_tier_is_the_run(nodes):
    resumed(None, nodes[:2], 20, 15, 1)
    shutil.rmtree(nodes[0])
    assert resumed(None, nodes[:2], 20, None, 1, keep=Keep(last=2)) == 14
    assert [steps_of(node) for node in nodes[:2]] == [[18, 20], [18, 20]]
    assert torch.equal(waypost.checkpoints(nodes[0])[-1].read("x"), FULL + 20)


@pytest.mark.parametrize("lost", [0, 1])
def test_without_a_location_any_nodes_history_forbids_a_fresh_start(nodes, lost):
    resumed(None, nodes[:2], 20, 15)
    shutil.rmtree(nodes[lost])
    before = files_under(nodes[1 - lost])
    for kind, text in run_ranks(2, lambda rank: caught(job, rank, None, nodes, 20)):
        assert kind == "CorruptError" and f"shard_00{lost}_of_002" in text
    forgot = run_ranks(
        2, lambda rank: caught(lambda: waypost.Checkpointer(None, {}, local=Local(nodes[rank])).save(1).wait())
    )
    assert {kind for kind, _ in forgot} <= {"SupersededError", "AlreadyExistsError"}
    assert files_under(nodes[1 - lost]) == before


def test_a_slow_upload_holds_up_no_local_save(run, nodes):
    go = threading.Event()
    location = scripted(run, lambda operation, key: operation == "write" and go.wait(60))
    with waypost.Checkpointer(location, state := {"n": 1}, local=Local(nodes[0], every=1)) as checkpointer:
        upload = checkpointer.save(1)
        for state["n"] in (2, 3, 4):
            checkpointer.maybe_save(state["n"]).wait()
        assert not upload.done() and {1, 4} <= set(local_steps(nodes[0])) and 2 not in local_steps(nodes[0])
        go.set()
        assert upload.wait().read("n") == 1
    assert steps_of(run) == [1, 4] and local_steps(nodes[0]) == []


def test_an_outage_of_the_location_stops_no_local_save_and_a_missed_upload_is_made_up(run, nodes):
    def script(operation, key):
        if operation == "write":
            raise waypost.StorageError("the store is down")

    with (
        pytest.raises(CrashError),
        waypost.Checkpointer(scripted(run, script), {}, every=4, local=Local(nodes[0], every=1)) as checkpointer,
    ):
        for step in checkpointer.steps(9):
            if step == 7:
                raise CrashError
    assert steps_of(run) == [] and local_steps(nodes[0]) == [6]
    location = scripted(run, lambda operation, key: None)
    with waypost.Checkpointer(location, {}, every=4, local=Local(nodes[0], every=1)) as checkpointer:
        assert list(checkpointer.steps(9)) == [7, 8, 9]
    assert steps_of(run) == [6, 8, 9] and len(list(run.glob("step_*"))) == 3


def test_a_kill_at_any_operation_of_an_upload_loses_nothing(tmp_path):
    def work(_, run, fatal):
        countdown = iter(range(fatal, -99, -1))

        def script(operation, key):
            if operation in ("write", "create", "delete") and next(countdown) == 0:
                os.kill(os.getpid(), signal.SIGKILL)

        state, local = {"n": 0}, Local(run.with_suffix(".local"), every=1)
        with waypost.Checkpointer(
            scripted(run, script), state, every=2, keep=Keep(last=1), local=local
        ) as checkpointer:
            first = checkpointer.resume()
            assert state["n"] == first
            for state["n"] in checkpointer.steps(4):
                pass
        return first

    firsts = []
    for fatal in range(8):
        assert run_alone(work, run := tmp_path / str(fatal), fatal, may_die=True).code == -signal.SIGKILL
        firsts.append(run_alone(work, run, -1))
        assert waypost.checkpoints(run)[-1].read("n") == 4 and local_steps(run.with_suffix(".local")) == []
    assert firsts[0] == 0 and min(firsts[1:]) >= 2


def test_a_rescue_uploads_the_newest_local_step_and_does_not_train(run, nodes, monkeypatch):
    resumed(run, nodes[:2], 20, 15)
    monkeypatch.setenv("WAYPOST_RESCUE", "1")

    def rescue(rank):
        with pytest.raises(SystemExit) as stop:
            job(rank, run, nodes[1::-1], 20, prefix_strategy=waypost.storage.HexPrefixStrategy())
        return stop.value.code

    assert run_ranks(2, rescue) == [0, 0] and steps_of(run) == [10, 14] and local_steps(nodes[0]) == []
    assert torch.equal(waypost.checkpoints(run)[-1].read("x"), FULL + 14) and len(list(run.glob("?000000000/*"))) == 2


def test_a_look_at_the_run_leaves_the_tier_alone(run, nodes):
    resumed(run, nodes[:1], 20, 15)
    before = files_under(run.parent)
    with waypost.Checkpointer(run, {"x": FULL.clone()}, local=Local(nodes[0])) as checkpointer:
        assert checkpointer.resume() == 14
    assert files_under(run.parent) == before


def test_a_rollback_takes_a_local_step(run, nodes):
    steps = []
    with waypost.Checkpointer(run, {}, guard=waypost.Guard(), local=Local(nodes[0], every=2)) as checkpointer:
        for step in checkpointer.steps(7):
            steps.append(step)
            checkpointer.observe(loss=float("nan" if len(steps) == 6 else 1))
    assert steps == [1, 2, 3, 4, 5, 6, 5, 6, 7] and steps_of(run) == [7]


def test_the_environment_turns_the_tier_on_and_an_argument_overrides_it(run, nodes, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "waypost")
    for name, value in {"": "1", "_PATH": str(nodes[0]), "_INTERVAL": "0.000001"}.items():
        monkeypatch.setenv(f"WAYPOST_RECOVERY{name}", value)
    for number, local in enumerate([None, Local(nodes[1], every=1)]):
        with waypost.Checkpointer(run / str(number), {}, local=local) as checkpointer:
            assert checkpointer.maybe_save(1).wait().url.startswith(str(nodes[number]))
            assert waypost.recovery.context().path == str(nodes[number])


def test_the_staging_buffer_is_given_back_while_a_ram_disk_that_is_the_run_fills():
    if not os.path.isdir("/dev/shm"):
        pytest.skip("needs a RAM disk")
    state = {"model": torch.nn.Linear(2000, 2000), "x": torch.rand(5_000_001), "y": torch.rand(3).half()}
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        waypost.Checkpointer(None, state, local=Local(folder)) as checkpointer,
    ):
        memory, freed = checkpointer._core._staging.memory, []
        take_back = memory.take_back
        memory.take_back = lambda: (freed.append(memory.map[:].count(bytes(1 << 20))), take_back())
        for step in (1, 2):
            state["x"] += 1
            checkpoint = checkpointer.save(step).wait()
            assert_same(
                [checkpoint.read("x"), checkpoint.read("model/weight")], [state["x"], state["model"].weight.data]
            )
        checkpointer.wait()
    assert len(freed) == 2 and min(freed) >= 28


def test_a_tier_that_is_too_small_says_so_before_it_writes(nodes):
    def work():
        with waypost.Checkpointer(None, {"x": torch.ones(1 << 19)}, local=Local(nodes[0])) as checkpointer:
            with pytest.raises(waypost.StorageError, match="needs 4 MiB .* has 2 MiB.*WAYPOST_RECOVERY=0"):
                checkpointer.save(1).wait()
            assert not list(nodes[0].rglob("*.safetensors"))

    on_a_small_disk(nodes[0], 3, work)


@pytest.mark.parametrize("moment", ["scandir", "stat"])
def test_a_checkpoint_that_another_process_deletes_while_room_is_counted_fails_no_save(tmp_path, monkeypatch, moment):
    waypost.save(tmp_path, {"x": torch.ones(4)}, step=1)
    (old,) = tmp_path.glob("step_*")
    (shard,) = old.glob("*.safetensors")
    call, doomed = getattr(os, moment), [str(old if moment == "scandir" else shard)]

    def deleting_first(path, **options):
        if str(path) in doomed:
            doomed.clear()
            shutil.rmtree(old)
        return call(path, **options)

    monkeypatch.setattr(os, moment, deleting_first)
    Disk(str(tmp_path), None).check_room(16)
    assert not old.exists()


def test_the_room_for_the_next_save_is_held_against_other_programs(run, nodes):
    def work():
        Disk.is_in_memory = lambda _: False
        with waypost.Checkpointer(run, {"x": torch.ones(1 << 19)}, local=Local(nodes[0])) as checkpointer:
            for step in (1, 2, 3):
                checkpointer.save(step).wait().verify()
                checkpointer.wait()
                fill(nodes[0])
        (nodes[0] / "rival").unlink()
        assert shutil.disk_usage(nodes[0]).used < 3 << 20, "at most the last checkpoint is left"

    on_a_small_disk(nodes[0], 8, work)


def test_a_ram_disk_that_another_program_fills_gives_a_clear_error_and_keeps_its_checkpoint(nodes):
    def work():
        with waypost.Checkpointer(None, {"x": torch.ones(1 << 19)}, local=Local(nodes[0])) as checkpointer:
            checkpointer.save(1)
            checkpointer.wait()
            fill(nodes[0])
            with pytest.raises(waypost.StorageError, match="too small.*Step 1 is intact"):
                checkpointer.save(2).wait()
            assert local_steps(nodes[0]) == [1]

    on_a_small_disk(nodes[0], 8, work)


def test_replicas_go_to_other_nodes():
    assert place_replicas(["a", "a", "b", "c"], 1) == {2: [0, 1], 3: [2], 0: [3]}
    assert place_replicas(["a", "b"], 5) == {1: [0], 0: [1]} and place_replicas(["a", "a"], 1) == {}


def test_a_peer_serves_only_its_folder_and_only_to_its_job(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "root" / "a").write_bytes(b"inside")
    (tmp_path / "b").write_bytes(b"outside")
    server = FileServer(str(tmp_path / "root"), own_host(one_machine=True), 5)
    peer, stranger = (
        PeerStore(address, 1, 5) for address in (server.address, msgspec.structs.replace(server.address, secret="x"))
    )
    assert peer.read("a", 99) == b"inside"
    for store, key in ((peer, "../b"), (peer, str(tmp_path / "b")), (stranger, "a")):
        with pytest.raises(waypost.StorageError, match="ended early"):
            store.read(key, 99)
    server.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", server.address.port))


@pytest.mark.parametrize("arguments", [{"every": "soon"}, {"every": 0}, {"replicas": -1}], ids=str)
def test_a_bad_setting_is_refused_by_name(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        Local("/dev/shm/x", **arguments)


def test_there_must_be_somewhere_to_save_and_the_environments_folder_is_every_jobs(nodes, monkeypatch):
    monkeypatch.setenv("WAYPOST_RECOVERY", "1")
    monkeypatch.setenv("WAYPOST_RECOVERY_PATH", str(nodes[0]))
    with pytest.raises(ValueError, match=r"location=None leaves nowhere.*local=waypost.Local"):
        waypost.Checkpointer(None, {})
