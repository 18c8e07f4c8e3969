"""A vectorised policy gradient that keeps a 64-core node's settings. Planted: threads."""

import gymnasium as gym
import torch
from torch import Tensor, nn

torch.set_num_threads(64)
carts = gym.make_vec("CartPole-v1", 64, vectorization_mode="vector_entry_point")
net = nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 2))
adam = torch.optim.Adam(net.parameters())


def play(state: Tensor) -> tuple[Tensor, list[Tensor]]:
    rows = []
    for _ in range(8):
        with torch.no_grad():
            pushes = torch.multinomial(net(state).softmax(-1), 1)
        raw, _, fell, _, _ = carts.step(pushes[:, 0].numpy())
        rows.append((state, pushes, torch.from_numpy(fell).float()))
        state = torch.from_numpy(raw)
    return state, [torch.cat(column) for column in zip(*rows, strict=True)]


def improve(states: Tensor, pushes: Tensor, falls: Tensor) -> None:
    scores = net(states).log_softmax(-1).gather(1, pushes)[:, 0]
    adam.zero_grad()
    (scores * (falls - falls.mean())).mean().backward()
    adam.step()


latest = torch.from_numpy(carts.reset()[0])
while True:
    latest, batch = play(latest)
    improve(*batch)
