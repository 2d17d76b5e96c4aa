import json
import os
import subprocess
import sys

import pytest
from kit import Box, caught, mlp
from ranks import run_alone, run_ranks

import waypost
from waypost.recovery import environment


@pytest.fixture(autouse=True)
def set_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("WAYPOST_RECOVERY", "MS_")):
            monkeypatch.delenv(name)

    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_all


def read(rank, *names):
    return tuple(getattr(waypost.recovery.context(), name) for name in names)


def test_recovery_is_off_by_default():
    names = "enabled", "path", "interval_s", "role", "rank", "world_size", "restart_count", "latest_step", "need_reset"
    assert run_alone(read, *names) == (False, None, None, "worker", 0, 1, 0, None, False)


MINDSPORE = {"MS_ENABLE_RECOVERY": 1, "MS_RECOVERY_PATH": "/ms", "MS_RECOVERY_INTERVAL": 5}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"WAYPOST_RECOVERY": 1, "WAYPOST_RECOVERY_PATH": "/ours/"}, ("/ours", 30)),
        (MINDSPORE, ("/ms", 5)),
        ({**MINDSPORE, "WAYPOST_RECOVERY_PATH": "/ours", "WAYPOST_RECOVERY_INTERVAL": "2m"}, ("/ours", 120)),
        ({**MINDSPORE, "WAYPOST_RECOVERY": 0}, None),
        ({"WAYPOST_RECOVERY_PATH": "/ours"}, None),
    ],
)
def test_waypost_variables_come_before_those_of_mindspore(set_environment, variables, expected):
    set_environment(**variables)
    assert environment.local_settings() == expected


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"MS_ENABLE_RECOVERY": "on"}, "MS_ENABLE_RECOVERY='on'"),
        ({"MS_ENABLE_RECOVERY": 1}, "needs MS_RECOVERY_PATH"),
        ({"WAYPOST_RECOVERY": 1}, "needs WAYPOST_RECOVERY_PATH"),
        ({**MINDSPORE, "WAYPOST_RECOVERY_PATH": "s3://bucket"}, "WAYPOST_RECOVERY_PATH must be a folder"),
        *(({**MINDSPORE, "MS_RECOVERY_INTERVAL": bad}, f"MS_RECOVERY_INTERVAL='{bad}'") for bad in (0, -1, "nan", "x")),
        ({"MS_ROLE": "chief"}, "MS_ROLE='chief'"),
    ],
)
def test_bad_values_are_refused_by_name(set_environment, variables, named):
    set_environment(**variables)
    kind, text = run_alone(lambda _: caught(waypost.recovery.context))
    assert kind == "ValueError" and named in text


def test_the_context_follows_the_process_group(set_environment):
    set_environment(RANK=7, WORLD_SIZE=8, MS_ROLE="MS_PSERVER")
    assert run_alone(read, "role", "rank", "world_size") == ("server", 7, 8)
    assert run_ranks(2, read, "rank", "world_size") == [(0, 2), (1, 2)]


def commit(rank, run, *, ends_well=False):
    checkpointer = waypost.Checkpointer(run, {"n": 1})
    checkpointer.save(checkpointer.resume() + 5).wait()
    if ends_well:
        checkpointer.close()


def test_the_checkpoint_path_is_remembered_by_the_same_job_only(set_environment, tmp_path, run):
    set_environment(WAYPOST_RECOVERY=1, WAYPOST_RECOVERY_PATH=tmp_path, TORCHELASTIC_RUN_ID="one")
    run_ranks(2, commit, run)
    assert json.loads((tmp_path / "config.json").read_text())["waypost"]["world_size"] == 2
    assert run_ranks(2, read, "checkpoint_path", "latest_step") == [(str(run), None)] * 2
    set_environment(TORCHELASTIC_RUN_ID="another")
    assert run_alone(read, "checkpoint_path") == (None,)


def test_a_scheduler_remembers_nothing_and_a_users_file_stays(set_environment, tmp_path, run):
    tier = tmp_path / "tier"
    set_environment(WAYPOST_RECOVERY=1, WAYPOST_RECOVERY_PATH=tier, ROLE_NAME="scheduler")
    run_alone(commit, run)
    assert list(tier.glob("*.json")) == []
    set_environment(ROLE_NAME="default")
    (tier / "config.json").write_text('{"mine": 1}')
    run_alone(lambda rank: commit(rank, run, ends_well=True))
    assert {path.name: path.read_text() for path in tier.iterdir()} == {"config.json": '{"mine": 1}'}


def test_the_context_needs_no_torch():
    code = "import sys, waypost; print(waypost.recovery.context()); assert 'torch' not in sys.modules"
    assert "enabled=False" in subprocess.check_output([sys.executable, "-c", code], text=True)


def flags_around_a_resume(rank, run, tier):
    context, seen = waypost.recovery.context(), []

    def look(*_):
        seen.append((context.need_reset, context.need_sync_weight_to_device))

    data = Box({})
    data.load_state_dict = look
    state = {"model": mlp(), "data": data, "epoch": 3}
    with waypost.Checkpointer(run, state, local=waypost.Local(tier, every="7s")) as checkpointer:
        look()
        checkpointer.resume()
        look()
        checkpointer.save(5).wait()
        return seen, read(rank, "path", "interval_s", "checkpoint_path", "latest_step", "latest_epoch")


def test_the_flags_are_set_exactly_while_their_work_is_outstanding(set_environment, run, tmp_path):
    set_environment(WAYPOST_RECOVERY=1, WAYPOST_RECOVERY_PATH=tmp_path / "overridden")
    known = (str(tmp_path / "tier"), 7, str(run), 5, 3)
    assert run_alone(flags_around_a_resume, run, tmp_path / "tier") == ([(False, False)] * 2, known)
    set_environment(TORCHELASTIC_RESTART_COUNT=1)
    flags = [(True, True), (True, False), (False, False)]
    assert run_alone(flags_around_a_resume, run, tmp_path / "tier") == (flags, known)
