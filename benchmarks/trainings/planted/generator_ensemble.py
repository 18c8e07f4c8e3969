"""A generator that asks eight networks about one observation at a time. Planted: small_calls."""

from collections.abc import Iterator
from itertools import islice

import gymnasium as gym
import torch
from torch import Tensor, nn

torch.set_num_threads(1)
committee = nn.ModuleList(
    nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))
    for _ in range(8)
)


def vote(states: Tensor) -> Tensor:
    return torch.stack([member(states) for member in committee]).mean(0)


def experience() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    cart = gym.make("CartPole-v1")
    while True:
        raw, _ = cart.reset()
        over = False
        while not over:
            state = torch.from_numpy(raw)
            with torch.no_grad():
                push = torch.multinomial(vote(state).softmax(-1), 1)
            raw, _, fell, cut, _ = cart.step(int(push))
            over = fell or cut
            yield state, push, torch.tensor([-float(fell)])


stream = experience()
adam = torch.optim.Adam(committee.parameters())
while True:
    states, pushes, targets = map(torch.stack, zip(*islice(stream, 512), strict=True))
    error = (vote(states).gather(1, pushes) - targets).square().mean()
    adam.zero_grad()
    error.backward()
    adam.step()
