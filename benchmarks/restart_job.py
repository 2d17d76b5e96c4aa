"""A small Llama from Transformers under DDP: `restart_job.py waypost|dcp eager|compiled FOLDER`.

It trains without end. Rank 1 notes in FOLDER/marks when it reaches each phase and each step, and meets a fault of its
hardware if FOLDER/fault appears.
"""

import os
import sys
import time

SAVER, MODE, FOLDER = sys.argv[1:]
EVERY = 10


def mark(what):
    if os.environ["RANK"] == "1":
        with open(f"{FOLDER}/marks", "a") as file:
            file.write(f"{time.time()} {os.getpid()} {what}\n")


def build():
    import torch
    import torch.distributed as dist
    from transformers import LlamaConfig, LlamaForCausalLM

    mark("imported")
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=6, use_cache=False))
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    forward, optimizer = (
        torch.compile(wrapped) if MODE == "compiled" else wrapped,
        torch.optim.AdamW(model.parameters()),
    )

    def train(step):
        tokens = torch.randint(512, (2, 32), generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
        forward(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        mark(step)

    return wrapped, optimizer, train


def with_waypost(model, optimizer):
    import waypost

    state = {"model": model, "optim": optimizer}
    with waypost.Checkpointer(f"{FOLDER}/run", state, every=EVERY, keep=waypost.Keep(last=2)) as checkpointer:
        mark("built")
        checkpointer.resume()
        mark("loaded")
        yield from checkpointer.steps(None)


def with_dcp(model, optimizer):
    import glob
    import itertools

    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state_dict():
        return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))

    mark("built")
    if done := max((int(path.split("/")[-2]) for path in glob.glob(f"{FOLDER}/run/*/.metadata")), default=0):
        dcp.load(loaded := state_dict(), checkpoint_id=f"{FOLDER}/run/{done}")
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optim"])
    mark("loaded")
    for step in itertools.count(done + 1):
        yield step
        if step % EVERY == 0:
            dcp.save(state_dict(), checkpoint_id=f"{FOLDER}/run/{step}")


def main():
    import hashlib

    mark("began")
    model, optimizer, train = build()
    steps = {"waypost": with_waypost, "dcp": with_dcp}[SAVER](model, optimizer)
    for step in steps:
        train(step)
        weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
        mark(f"weights:{step}:{hashlib.sha256(weights).hexdigest()[:16]}")
        if os.environ["RANK"] == "1" and os.path.exists(f"{FOLDER}/fault"):
            os.remove(f"{FOLDER}/fault")
            mark("fault")
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        time.sleep(0.25)  # As for a GPU, so that the processors are not the job's alone.


if __name__ == "__main__":
    main()
