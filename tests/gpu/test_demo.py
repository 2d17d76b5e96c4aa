"""`waypost demo` on this machine's GPUs."""

import pytest
import torch
from jobs import Command, needs_proc

pytestmark = [pytest.mark.cuda, needs_proc]
RANKS_BY_GPUS = {
    1: "1 GPU over NCCL, and the last on 2 CPU ranks over gloo",
    2: "2 GPUs over NCCL, and the last on 1 GPU over NCCL",
    3: "2 GPUs over NCCL, and the last on 3 GPUs over NCCL",
}


@pytest.mark.timeout(600)
def test_the_demo_uses_the_gpus_and_loses_nothing(tmp_path):
    with Command(tmp_path, "demo") as command:
        assert command.wait(580) == 0, command.output
        assert command.pids() == list(command.temporary.iterdir()) == []
    assert f"Four run on {RANKS_BY_GPUS[min(3, torch.cuda.device_count())]}." in command.output
    for seen in ("shards but no record", "equal to the bit", "fell back to step 50", "data position as saved"):
        assert seen in command.output
