import signal

import pytest
from jobs import Command, needs_proc, until

from waypost.drill import demo
from waypost.drill.demo_ranks import choose_ranks
from waypost.drill.jobs import Outcome
from waypost.drill.messages import Fingerprint, Finished, RankResumed, RankStepped

pytestmark = needs_proc


@pytest.mark.timeout(600)
def test_the_demo_shows_all_five_jobs_and_leaves_nothing(tmp_path):
    with Command(tmp_path, "demo", CUDA_VISIBLE_DEVICES="") as command:
        assert command.wait(580) == 0, command.output
        assert command.pids() == list(command.temporary.iterdir()) == []
    assert "Four run on 2 CPU ranks over gloo, and the last on 3 CPU ranks over gloo." in command.output
    for seen in ("shards but no record", "equal to the bit", "fell back to step 50", "data position as saved"):
        assert seen in command.output


def test_ctrl_c_ends_the_demo_and_leaves_nothing(tmp_path):
    with Command(tmp_path, "demo", "--cpu") as command:
        until(lambda: len(command.pids()) >= 4, "torchrun and its two workers")
        command.process.send_signal(signal.SIGINT)
        assert command.wait() == 130
        assert command.pids() == list(command.temporary.iterdir()) == []


def test_the_demo_fails_if_its_fault_does_not_fire(tmp_path, monkeypatch):
    state = Fingerprint("weights", "moments", 1)
    unharmed = Outcome(0, [RankResumed(0, state), RankStepped(1, 5.0), RankStepped(2, 4.0), Finished(state)], "")
    monkeypatch.setattr(demo, "run_job", lambda *_, **__: unharmed)
    ranks, resized = choose_ranks(0)
    with pytest.raises(demo.DemoFailed, match="no rank was killed"):
        list(demo.Demo(tmp_path, lambda *_: print, ranks=ranks, resized=resized).play())


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [(1, ["1 GPU", "2 CPU ranks"]), (2, ["2 GPUs", "1 GPU"]), (3, ["2 GPUs", "3 GPUs"]), (8, ["2 GPUs", "3 GPUs"])],
)
def test_the_demo_resizes_within_the_gpus_that_there_are(gpus, expected):
    assert list(map(str, choose_ranks(gpus))) == expected
