"""Flat REINFORCE on a rope that is integrated in many substeps. Planted: environment."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[np.float64]


class Rope(gym.Env[Array, Any]):
    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (32,), np.float64)
        self.action_space = gym.spaces.Discrete(2)
        self.height, self.speed = np.zeros(32), np.zeros(32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self.height, self.speed = self.np_random.normal(0, 0.1, 32), np.zeros(32)
        return self.height.copy(), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        for _ in range(200):
            tension = np.roll(self.height, 1) + np.roll(self.height, -1) - 2 * self.height
            tension[0] += action - 0.5
            self.speed += 0.001 * (tension - self.speed)
            self.height += 0.001 * self.speed
        return self.height.copy(), -float(np.abs(self.height).mean()), False, False, {}


torch.set_num_threads(1)
rope = Rope()
net = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
adam = torch.optim.Adam(net.parameters())
while True:
    shape = rope.reset()[0]
    scores, rewards = [], []
    for _ in range(50):
        choice = torch.distributions.Categorical(logits=net(torch.tensor(shape).float()))
        pull = choice.sample()
        shape, reward = rope.step(int(pull))[:2]
        scores.append(choice.log_prob(pull))
        rewards.append(reward)
    returns = torch.tensor(rewards).flip(0).cumsum(0).flip(0)
    adam.zero_grad()
    (-(torch.stack(scores) * returns).mean()).backward()
    adam.step()
