"""A script that never names Waypost: FOLDER STEPS [SIGNAL STEP, for a signal that it sends itself once].

It resumes from its newest folder, as the examples of Transformers do.
"""

import os
import sys
from pathlib import Path

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

folder = Path(sys.argv[1])


class Watch(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        with (folder / "steps").open("a") as file:
            print(state.global_step + 1, file=file)
        if sys.argv[4:] == [str(state.global_step + 1)] and not (folder / "signalled").exists():
            (folder / "signalled").touch()
            os.kill(os.getpid(), int(sys.argv[3]))


class Own(transformers.Trainer):
    pass


transformers.set_seed(0)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (20, 8))]
sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
settings = {"max_steps": int(sys.argv[2]), "save_steps": 4, "save_total_limit": 2, "lr_scheduler_type": "constant"}
trainer = Own(
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)),
    transformers.TrainingArguments(str(folder), **settings, use_cpu=True, report_to=[], per_device_train_batch_size=4),
    train_dataset=rows,
    callbacks=[Watch()],
)
trainer.train(resume_from_checkpoint=None if os.environ.get("NO_RESUME") else get_last_checkpoint(folder))
trainer.save_model(folder / "final")
