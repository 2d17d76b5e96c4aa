"""Sends a job's events to TensorBoard, with the curves rewound at each resume and rollback.

python examples/tensorboard_curves.py runs/board --kill-at 70
python examples/tensorboard_curves.py runs/board
tensorboard --logdir runs/board/tensorboard
"""

import argparse
import os
import signal

import torch
from torch.utils.tensorboard import SummaryWriter

import waypost
from waypost import events


class Board:
    def __init__(self, folder):
        self.folder, self.writer = folder, None

    def __call__(self, event):
        match event if event.rank == 0 else None:
            case events.Started(step) | events.Resumed(step) | events.RolledBack(to_step=step):
                self.close()
                # TensorBoard hides whatever earlier writers have logged from `purge_step` on.
                self.writer = SummaryWriter(self.folder, purge_step=step + 1)
            case events.Observed(step, metrics):
                for name, value in metrics.items():
                    self.writer.add_scalar(name, value, step)
            case events.SaveDone(step):
                self.writer.add_scalar("checkpoint/stall_seconds", event.stall_seconds, step)
                self.writer.flush()  # A resume from this step will not log the steps before it again.
            case events.Failed(step, failure):
                text = f"Rank {failure.rank} on {failure.host} {failure.cause}; {failure.steps_redone} steps redone."
                self.writer.add_text("failures", text, step)
            case events.StragglerFound(step) | events.ReplicasDiffer(step):
                self.writer.add_text("warnings", event.description, step)

    def close(self):
        if self.writer:
            self.writer.close()


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("run", help="a folder")
parser.add_argument("--kill-at", type=int, help="die by SIGKILL in this step")
arguments = parser.parse_args()

torch.manual_seed(0)
model = torch.nn.Linear(16, 1)
optim = torch.optim.AdamW(model.parameters(), lr=0.01)
batches = waypost.data.Batches(torch.randn(1000, 16), batch_size=32)
board = Board(os.path.join(arguments.run, "tensorboard"))

state = {"model": model, "optim": optim, "data": batches}
with waypost.Checkpointer(arguments.run, state, every=25, keep=waypost.Keep(last=2), on_event=board) as ckpt:
    for step in ckpt.steps(100):
        if step == arguments.kill_at:
            ckpt.wait()
            board.writer.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        loss = (model(next(batches)) - 1).square().mean()
        optim.zero_grad()
        loss.backward()
        optim.step()
        ckpt.observe(loss=loss)
board.close()
