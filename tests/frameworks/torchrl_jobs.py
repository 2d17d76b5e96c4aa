"""A job with torchrl's loss, target network and replay buffer."""

import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, OneHot, TensorDictReplayBuffer
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

import waypost


def transitions():
    after = {"observation": torch.randn(4, 6), "reward": torch.randn(4, 1), "done": torch.zeros(4, 1, dtype=torch.bool)}
    return TensorDict({"observation": torch.randn(4, 6), "action": OneHot(3).rand([4]), "next": after}, [4])


def train(run, total):
    torch.manual_seed(0)
    loss = DQNLoss(QValueActor(torch.nn.Linear(6, 3), spec=OneHot(3)), action_space="one_hot", delay_value=True)
    loss.make_value_estimator(gamma=0.9)
    updater, optimizer = SoftUpdate(loss, tau=0.1), torch.optim.Adam(loss.parameters(), 0.01)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(20), batch_size=4)
    with waypost.Checkpointer(run, {"loss": loss, "optim": optimizer, "buffer": buffer}) as checkpointer:
        for _ in checkpointer.steps(total):
            buffer.extend(transitions())
            optimizer.zero_grad()
            loss(buffer.sample())["loss"].backward()
            optimizer.step()
            updater.step()
    return {name: each.clone() for name, each in loss.state_dict().items() if torch.is_tensor(each)}
