"""`epoch_script.py RUN [QUIRK...]` trains for three epochs of four batches, and prints its weights."""

import os
import sys
import time

from epoch_jobs import EPOCHS, LOADERS, build, loop, weights

import waypost

run, *quirks = sys.argv[1:]
done, state, restarts = [], build(), waypost.recovery.context().restart_count
with waypost.Checkpointer(f"{run}-{time.time()}" if "dated" in quirks else run, state, every=3) as ckpt:

    def at_batch(epoch, index, loss):
        done.append(index)
        if "counts-outside" in quirks and len(done) == 4:
            ckpt.stop()
        if "dies" in quirks and (epoch, index) == [(1, 0), (2, 3), None][min(restarts, 2)]:
            ckpt.wait(), os.kill(os.getpid(), 9)

    loop(state, LOADERS["persistent"](), ckpt.epochs(EPOCHS), ckpt.batches, at_batch=at_batch)
print("weights", weights(state).tolist())
