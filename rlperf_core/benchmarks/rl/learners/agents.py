"""The usual networks of PPO: for CartPole, for a robot's joints, and for pixels."""

import math

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from rlperf_core.benchmarks.rl.learners.common import orthogonal, tanh_network
from rlperf_core.benchmarks.rl.learners.ppo import Agent


class CartPoleAgent(Agent):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = tanh_network(2, last_gain=0.01), tanh_network(1, last_gain=1.0)

    def forward(self, seen: Tensor) -> tuple[Distribution, Tensor]:
        return Categorical(logits=self.actor(seen)), self.critic(seen).flatten()


class GaussianAgent(Agent):
    """`checks` are those of torch's distributions. Each waits for the GPU."""

    def __init__(
        self, inputs: int, actions: int, deviation: float = 1, checks: bool = True
    ) -> None:
        super().__init__()
        self.action_shape, self._checks = (actions,), checks
        self.actor = tanh_network(actions, last_gain=0.01, inputs=inputs)
        self.critic = tanh_network(1, last_gain=1.0, inputs=inputs)
        self.log_deviation = nn.Parameter(torch.full((actions,), math.log(deviation)))

    def forward(self, seen: Tensor) -> tuple[Distribution, Tensor]:
        joints = Normal(self.actor(seen), self.log_deviation.exp(), self._checks)
        return Independent(joints, 1, validate_args=False), self.critic(seen).flatten()


class NatureCnn(Agent):
    """The network of DQN's paper in Nature, over four grey frames of 84 × 84."""

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.first = orthogonal(nn.Conv2d(4, 32, 8, stride=4))
        self.second = orthogonal(nn.Conv2d(32, 64, 4, stride=2))
        self.third = orthogonal(nn.Conv2d(64, 64, 3))
        self.dense = orthogonal(nn.Linear(64 * 7 * 7, 512))
        self.actor = orthogonal(nn.Linear(512, actions), gain=0.01)
        self.critic = orthogonal(nn.Linear(512, 1), gain=1.0)

    def forward(self, seen: Tensor) -> tuple[Distribution, Tensor]:
        maps = self.first(seen / 255.0).relu()
        maps = self.third(self.second(maps).relu()).relu()
        features = self.dense(maps.flatten(1)).relu()
        return Categorical(logits=self.actor(features)), self.critic(features).flatten()
