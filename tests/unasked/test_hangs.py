"""What `waypost run` makes of a script that hangs, keeps failing, or does not use Waypost."""

import textwrap

import pytest
from command import steps_of
from jobs import Command, needs_proc

pytestmark = needs_proc


def launch(folder, tier, script, *options):
    (folder / "job.py").write_text(textwrap.dedent(script))
    options = "--standalone", "--local-addr=127.0.0.1", *options
    return Command(folder, "run", *options, "job.py", WAYPOST_RECOVERY_PATH=tier, _WAYPOST_WAIT_SCALE=0.1)


HANGS = """
    import os, time
    import torch, waypost

    model = torch.nn.Linear(2, 1)
    optim = torch.optim.SGD(model.parameters(), 0.1)
    state = {"model": model, "optim": optim}

    def hang(form):
        open(form + ".hung", "w").close()
        time.sleep(600)

    def last_step_of_a_second_loop(checkpointer):
        list(checkpointer.steps(2))
        for step in checkpointer.steps(3):
            yield

    def after_a_wait_in_a_step(checkpointer):
        for step in checkpointer.steps(9):
            if step == 5:
                checkpointer.save(step).wait()
                checkpointer.wait()
                yield

    def after_another_is_closed(checkpointer):
        checkpointer.maybe_save(checkpointer.resume() + 1)
        with waypost.Checkpointer("other", {}) as other:
            list(other.steps(2))
        yield

    def between_two_saves(checkpointer):
        checkpointer.resume()
        for step in (1, 2, 3):
            optim.step()
            checkpointer.save(step)
        optim.step()
        yield

    for form in (last_step_of_a_second_loop, after_a_wait_in_a_step, after_another_is_closed, between_two_saves):
        with waypost.Checkpointer(form.__name__, state, every=None) as checkpointer:
            if os.path.exists(form.__name__ + ".hung"):
                checkpointer.resume()
            else:
                for _ in form(checkpointer):
                    hang(form.__name__)
"""


def test_a_hang_is_noticed_in_any_form_of_loop(tmp_path, ram):
    with launch(tmp_path, ram, HANGS, "--hang-timeout=1") as job:
        assert job.wait(100) == 0, job.output
    assert len(list(tmp_path.glob("*.hung"))) == 4 <= job.output.count("made no step within"), job.output


RARE_SAVES = """
    import time
    import torch, waypost

    model = torch.nn.Linear(2, 1)
    optim = torch.optim.SGD(model.parameters(), 0.1)
    with waypost.Checkpointer("run", {"model": model, "optim": optim}) as checkpointer:
        checkpointer.save(checkpointer.resume() + 1)
        for _ in range(60):  # Longer than even a first step may take.
            time.sleep(0.1)
            optim.step()
        checkpointer.save(61).wait()
"""
TWO_LOOPS = """
    import time
    import waypost

    with waypost.Checkpointer("run", {}) as checkpointer:
        list(checkpointer.steps(1))
        time.sleep(5)
        list(checkpointer.steps(61))
"""


@pytest.mark.parametrize(("script", "timeout_s"), [(RARE_SAVES, 0.5), (TWO_LOOPS, 4)], ids=["rare saves", "two loops"])
def test_a_healthy_job_is_not_taken_for_hung(tmp_path, ram, script, timeout_s):
    with launch(tmp_path, ram, script, f"--hang-timeout={timeout_s}", "--max-restarts=0") as job:
        assert job.wait() == 0, job.output
    assert steps_of(tmp_path / "run") == [1, 61] and "nothing to watch" not in job.output


POISONED = """
    import waypost
    from waypost.saving.schedule import Budget

    Budget.interval_s, state = -1e9, {"is_poisoned": False}
    with waypost.Checkpointer("run", state, every=4) as checkpointer:
        print("resumed", checkpointer.resume(), flush=True)
        for step in checkpointer.steps(9):
            checkpointer.wait()
            assert not (state["is_poisoned"] and step == 7)
            state["is_poisoned"] |= step == 5 and not waypost.recovery.context().restart_count
"""


def test_a_failure_that_a_snapshot_holds_is_left_behind(tmp_path, ram):
    with launch(tmp_path, ram, POISONED) as job:
        assert job.wait() == 0, job.output
    assert [line[8:] for line in job.output.splitlines() if line.startswith("resumed ")] == ["0", "6", "6", "4"]
    assert steps_of(tmp_path / "run") == [4, 8, 9]


@pytest.mark.parametrize(("options", "starts"), [([], 1), (["--max-restarts=1"], 2)])
def test_a_script_without_waypost_is_trained_again_only_on_request(tmp_path, ram, options, starts):
    with launch(tmp_path, ram, "print('from the start'); raise SystemExit(3)", "--hang-timeout=60", *options) as job:
        assert job.wait() == 3, job.output
    assert job.output.splitlines().count("from the start") == starts and job.output.count("nothing to watch") == 1
    assert ("does not use Waypost" in job.output) == (starts == 1)
