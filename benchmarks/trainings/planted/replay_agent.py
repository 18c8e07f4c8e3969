"""A DQN agent class that takes eight large gradient steps per transition. Planted: learning."""

import copy
import random
from collections import deque

import gymnasium as gym
import torch
from torch import Tensor, nn


class Agent:
    def __init__(self) -> None:
        self.q = nn.Sequential(
            nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
        )
        self.frozen = copy.deepcopy(self.q)
        self.adam = torch.optim.Adam(self.q.parameters())
        self.memory: deque[tuple[Tensor, ...]] = deque(maxlen=10_000)

    def __call__(self, state: Tensor) -> int:
        with torch.no_grad():
            return random.randrange(2) if random.random() < 0.1 else int(self.q(state).argmax())

    def recall(self) -> list[Tensor]:
        return [torch.stack(c) for c in zip(*random.choices(self.memory, k=256), strict=True)]

    def observe(self, state: Tensor, push: int, after: Tensor, fell: bool) -> None:
        self.memory.append((state, torch.tensor([push]), after, torch.tensor(float(not fell))))
        for _ in range(8):
            states, pushes, afters, alive = self.recall()
            with torch.no_grad():
                target = 1 + 0.99 * alive * self.frozen(afters).amax(1)
            error = nn.functional.huber_loss(self.q(states).gather(1, pushes)[:, 0], target)
            self.adam.zero_grad()
            error.backward()
            self.adam.step()
        if fell:
            self.frozen.load_state_dict(self.q.state_dict())

    def live(self) -> None:
        cart = gym.make("CartPole-v1")
        state = torch.from_numpy(cart.reset()[0])
        while True:
            push = self(state)
            raw, _, fell, cut, _ = cart.step(push)
            after = torch.from_numpy(raw)
            self.observe(state, push, after, fell)
            state = torch.from_numpy(cart.reset()[0]) if fell or cut else after


if __name__ == "__main__":
    torch.set_num_threads(1)
    Agent().live()
