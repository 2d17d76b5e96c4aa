import os
import subprocess
import sys
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import waypost

EXAMPLES = Path(__file__).parents[1] / "examples"


def launch(name, folder, *arguments, ranks=None, succeeds=True):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *(torchrun if ranks else []), EXAMPLES / name, *map(str, arguments)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode == 0) == succeeds, done.stderr
    return done.stdout + done.stderr


def test_the_plain_loop_goes_on_where_it_stopped(tmp_path):
    launch("plain_loop.py", tmp_path, "run", "--steps=100")
    output = launch("plain_loop.py", tmp_path, "run", "--steps=200")
    assert "Resumed step 100" in output and "steps: 100 -> 200" in output and "step 200, epoch 1" in output


def test_the_epoch_loop_keeps_its_best(tmp_path):
    launch("ddp_epochs.py", tmp_path, "run", ranks=2)
    *best, last = waypost.checkpoints(tmp_path / "run")
    assert last.epoch == 12 and best and all(each.metrics["val_loss"] < last.metrics["val_loss"] for each in best)


def test_the_gpt_is_killed_spiked_and_resized(tmp_path):
    assert "SIGKILL" in launch("fsdp_gpt.py", tmp_path, "run", "--kill-at=29", ranks=2, succeeds=False)
    resumable = waypost.checkpoints(tmp_path / "run")[-1].step
    output = launch("fsdp_gpt.py", tmp_path, "run", "--poison=360", ranks=2)
    assert f"Resumed step {resumable}" in output
    assert "At step 46" in output and "Rolled back to step 40" in output and "488 samples" in output
    output = launch("fsdp_gpt.py", tmp_path, "run", "--steps=70", ranks=3)
    assert "from 2 ranks to 3" in output and "step 70 on 3 ranks" in output and "608 samples" in output


def test_tensorboard_shows_each_step_once_after_a_kill(tmp_path):
    launch("tensorboard_curves.py", tmp_path, "run", "--kill-at=70", succeeds=False)
    assert "Resumed step 50" in launch("tensorboard_curves.py", tmp_path, "run")

    def steps(**options):
        board = EventAccumulator(str(tmp_path / "run/tensorboard"), **options).Reload()
        assert b"19 steps redone" in board.Tensors("failures/text_summary")[0].tensor_proto.string_val[0]
        return [each.step for each in board.Scalars("loss")]

    assert steps() == list(range(1, 101)) and len(steps(purge_orphaned_data=False)) == 119
