"""A Ray Train job that loses a worker during a save, and resumes through a Checkpointer.

python examples/frameworks/ray_train.py runs/ray --kill-at 30
"""

import argparse
import os
import signal
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import waypost


def train(config):
    """Runs on each worker, at the first start and after every failure."""
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    batches = waypost.data.Batches(torch.randn(1024, 16), batch_size=32)

    state = {"model": model, "optim": optimizer, "data": batches}
    with waypost.Checkpointer(config["location"], state, every=10) as ckpt:
        done = ckpt.resume()
        if dist.get_rank() == 0:
            print(f"Starting after step {done}.", flush=True)
        for step in ckpt.steps(config["steps"]):
            if step - 1 == config["kill_at"] and dist.get_rank() == 1:
                die_once(Path(config["marker"]))  # The save of the step before has only just started.
            batch = next(batches)
            nn.functional.mse_loss(model(batch)[:, 0], batch.sum(1).sin()).backward()
            optimizer.step()
            optimizer.zero_grad()


def die_once(marker):
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def start_private_ray(scratch):
    """A cluster of this machine alone, which talks to nothing outside it. For a real one, call ray.init()."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this keeps Ray on loopback.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    import ray

    # Even with usage statistics off, Ray asks the clouds' metadata addresses unless its home has this file.
    Path(scratch, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with mock.patch.dict(os.environ, HOME=scratch):
        return ray.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},
            include_dashboard=False,
            object_store_memory=100 << 20,
            _temp_dir=scratch,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("location", help="a folder that all workers share, or a URL such as s3://bucket/run")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--kill-at", type=int, help="kill a worker while this step is being saved")
    args = parser.parse_args()
    # Ray's workers have a working directory of their own.
    location = args.location if "://" in args.location else os.path.abspath(args.location)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, start_private_ray(scratch):
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        TorchTrainer(
            train,
            train_loop_config={**vars(args), "location": location, "marker": f"{scratch}/killed"},
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(storage_path=scratch, failure_config=FailureConfig(max_failures=3)),
        ).fit()
