"""`waypost doctor`, alone and on hosts made of namespaces."""

import os
import signal
import threading

import pytest
from command import command
from hosts import hosts
from kit import ScriptedStore, files_under, scripted

import waypost
from waypost.doctor import location
from waypost.storage import register_store


def failed(said):
    return {each["name"]: each for each in said.json["checks"] if not each["ok"]}


def test_a_sound_place_passes_and_is_left_as_it_was(run, tmp_path):
    said = command("doctor", tmp_path / "new/deep/run").out
    names = [line.split()[1] for line in said.splitlines() if line.startswith("ok")]
    assert names == ["writable", "shared", "create-only", "speed", "tier", "memory", "accelerator"]
    assert "All is well" in said and os.listdir(tmp_path) == []
    waypost.save(run, {"x": 1}, step=1)
    before = files_under(run), sorted(run.rglob("*"))
    assert command("doctor", run, "--json").json["ok"] and (files_under(run), sorted(run.rglob("*"))) == before


def test_each_fault_of_a_location_is_named_with_a_remedy(run, tmp_path, monkeypatch):
    class Overwriting(ScriptedStore):
        def create(self, key, data):
            return not self.write(key, [memoryview(data)], len(data))

    def refuse_deletions(action, key):
        if action == "delete":
            raise waypost.StorageError("Access denied. Allow s3:DeleteObject.")

    (tmp_path / "file").touch()
    assert (
        "must be a folder" in failed(command("doctor", tmp_path / "file/run", "--json", code=1))["writable"]["remedy"]
    )
    register_store("overwriting", lambda url: Overwriting(url, lambda *_: None))
    assert list(failed(command("doctor", f"overwriting://{run}", "--json", code=1))) == ["create-only"]
    assert "DeleteObject" in command("doctor", scripted(run, refuse_deletions), code=1).out
    monkeypatch.setattr(location, "_LIMIT_S", 0.2)
    is_over = threading.Event()
    said = command("doctor", scripted(run, lambda action, _: action == "create" and is_over.wait()), "--json", code=1)
    is_over.set()
    assert "no answer" in failed(said)["writable"]["detail"]


def test_a_state_that_does_not_fit_is_caught(run):
    found = failed(command("doctor", run, "--state-size", "900TB", "--json", code=1))
    assert "two snapshots take 1.8e+03 TB" in found["tier"]["detail"] and "--mem" in found["memory"]["remedy"]
    assert "as in 500MB" in command("doctor", run, "--state-size", "big", code=2).err


def test_a_signal_leaves_nothing_behind(run):
    def stop(action, key):
        if action == "write":
            os.kill(os.getpid(), signal.SIGTERM)
            raise waypost.StorageError("Interrupted.")

    run.mkdir()
    command("doctor", scripted(run, stop), code=128 + signal.SIGTERM)
    assert os.listdir(run) == []


def on_both(two, location, **setups):
    line = ["run", "--nnodes=2", "--master-addr=a", "--master-port=29500"]
    doctor = ["-m", "waypost", "doctor", location]
    return [
        two.start(name, *line, f"--node-rank={rank}", *doctor, setup=setups.get(name, "true"))
        for rank, name in enumerate("ab")
    ]


def test_a_path_that_is_not_shared_a_tiny_ram_disk_and_a_blocked_peer_are_caught(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    with hosts(tmp_path, "a", "b") as two:
        a, b = on_both(two, shared / "run")
        assert (a.wait(), b.wait()) == (0, 0), two.output
        assert "all 2 ranks see the same files" in a.output and "each rank reaches all others" in a.output
        assert os.listdir(shared) == []
        a, b = on_both(
            two,
            shared / "run",
            a="ip route add prohibit 192.0.2.102",
            b=f"mount -t tmpfs tmpfs {shared} && mount -o remount,size=64m /dev/shm"
            " && ip address add 192.0.2.102/24 dev eth0 && export WAYPOST_PEER_HOST=192.0.2.102",
        )
        assert (a.wait(), b.wait()) == (1, 1), two.output
    failures = {line.split()[1]: line for line in a.output.splitlines() if line.startswith("FAILED")}
    assert list(failures) == ["shared", "tier", "peers"] and a.output.count("remedy") == 3, two.output
    assert "rank 1 (b)" in failures["shared"] and "67.1 MB free" in failures["tier"] and "--shm-size" in a.output
    assert "rank 0 (a): Could not reach the peer rank 1 on b at 192.0.2.102" in failures["peers"]
    assert "Restart" not in two.output and os.listdir(shared) == []


def test_a_tier_behind_a_link_to_an_absent_volume_is_caught(run, tmp_path, monkeypatch):
    (tmp_path / "scratch").symlink_to(tmp_path / "unmounted")
    monkeypatch.setenv("WAYPOST_RECOVERY_PATH", str(tmp_path / "scratch/tier"))
    tier = failed(command("doctor", run, "--json", code=1))["tier"]
    assert f"is a link to {tmp_path / 'unmounted'}" in tier["detail"] and "Mount or create" in tier["remedy"]
    (tmp_path / "unmounted").mkdir()
    assert command("doctor", run, "--json").json["ok"] and os.listdir(tmp_path / "unmounted") == []


@pytest.mark.parametrize(
    ("name", "value"),
    [("WAYPOST_RECOVERY_PATH", "s3://bucket/tier"), ("WAYPOST_RECOVERY", "yes"), ("WAYPOST_RECOVERY_INTERVAL", "soon")],
)
def test_a_setting_that_the_launcher_refuses_is_refused(run, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert name in command("doctor", run, code=2).err and not run.exists()


def test_a_default_tier_that_the_launcher_refuses_is_caught(run, tmp_path):
    link = f"ln -s {tmp_path} /dev/shm/waypost-$(id -u)"
    doctor = ["doctor", run]
    with hosts(tmp_path, "a", "b", "c") as three:
        alone = three.start("a", *doctor, setup=link)
        launched = three.start("b", "run", "-m", "waypost", *doctor, setup=link)
        named = three.start("c", *doctor, setup=f"{link} && export WAYPOST_RECOVERY_PATH={tmp_path}/tier")
        assert (alone.wait(), launched.wait(), named.wait()) == (1, 1, 0), three.output
    for each in (alone, launched):
        (failure,) = (line for line in each.output.splitlines() if line.startswith("FAILED"))
        assert failure.split()[1] == "tier" and "is not a folder of yours" in failure
