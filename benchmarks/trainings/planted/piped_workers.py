"""Hand-written workers on pipes, each repeating an action 100 times. Planted: environment."""

import multiprocessing
from multiprocessing.connection import Connection

import gymnasium as gym
import numpy as np
import torch


def serve(pipe: Connection) -> None:
    arm = gym.make("Acrobot-v1")
    pipe.send((arm.reset()[0], 0.0))
    while True:
        torque, total = pipe.recv(), 0.0
        for _ in range(100):
            state, reward, ended, cut, _ = arm.step(torque)
            total += float(reward)
            if ended or cut:
                state, _ = arm.reset()
        pipe.send((state, total))


def main() -> None:
    torch.set_num_threads(1)
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe() for _ in range(2)]
    for _, theirs in pipes:
        context.Process(target=serve, args=(theirs,), daemon=True).start()
    net = torch.nn.Linear(6, 3)
    sgd = torch.optim.SGD(net.parameters(), lr=1e-5)
    replies = [ours.recv() for ours, _ in pipes]
    while True:
        terms = []
        for _ in range(16):
            states = torch.from_numpy(np.stack([state for state, _ in replies]))
            choice = torch.distributions.Categorical(logits=net(states))
            torques = choice.sample()
            for (ours, _), torque in zip(pipes, torques.tolist(), strict=True):
                ours.send(torque)
            replies = [ours.recv() for ours, _ in pipes]
            terms.append(choice.log_prob(torques) * torch.tensor([r for _, r in replies]))
        sgd.zero_grad()
        (-torch.stack(terms).mean()).backward()
        sgd.step()


if __name__ == "__main__":
    main()
