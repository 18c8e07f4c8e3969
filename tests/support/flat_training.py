"""A flat training script. `flat_training.py PHASE` makes that phase slow; it never ends."""

import sys
import time

import gymnasium as gym
import torch

SLOW = sys.argv[1]


def spend(phase):
    time.sleep(0.004 if phase == SLOW else 0)


class Delayed(gym.Wrapper):
    def step(self, action):
        spend("environment")
        return super().step(action)


class Network(torch.nn.Linear):
    def forward(self, seen):
        spend("acting" if seen.dim() == 1 else "learning")
        return super().forward(seen)


def report(*figures):
    spend("logging")
    print(*figures)


torch.set_num_threads(1)
env, q = Delayed(gym.make("CartPole-v1")), Network(4, 2)
optimiser, kept = torch.optim.SGD(q.parameters(), 1e-3), []
s, _ = env.reset(seed=1)
while True:
    a = int(q(torch.tensor(s)).argmax())
    s, r, ended, cut, _ = env.step(a)
    kept.append(torch.tensor(s))
    if ended or cut:
        s, _ = env.reset()
    spend("other")
    if len(kept) >= (1 if SLOW == "learning" else 8):
        error = (q(torch.stack(kept)) - r).square().mean()
        optimiser.zero_grad()
        error.backward()
        optimiser.step()
        kept.clear()
    report(r)
