"""REINFORCE that runs a full garbage collection after every episode. Planted: other."""

import gc
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn


def episode(cart: gym.Env[Any, int], net: nn.Module) -> Tensor:
    state, _ = cart.reset()
    scores, over = [], False
    while not over:
        choice = torch.distributions.Categorical(logits=net(torch.from_numpy(state)))
        push = choice.sample()
        state, _, fell, cut, _ = cart.step(int(push))
        scores.append(choice.log_prob(push))
        over = fell or cut
    return torch.stack(scores)


def main() -> None:
    torch.set_num_threads(1)
    cart = gym.make("CartPole-v1")
    net = nn.Linear(4, 2)
    sgd = torch.optim.SGD(net.parameters(), lr=1e-5)
    while True:
        scores = episode(cart, net)
        sgd.zero_grad()
        (-(scores * torch.arange(len(scores), 0, -1)).mean()).backward()
        sgd.step()
        del scores
        gc.collect()


if __name__ == "__main__":
    main()
