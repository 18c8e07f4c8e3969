"""Pieces that the learners share."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from rlperf_core.benchmarks.rl.learners.cartpole import MAX_STEPS
from rlperf_core.harness.benchmark import require

ENV_ID, CHEETAH_ID = "CartPole-v1", "HalfCheetah-v5"

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def orthogonal(layer: Layer, gain: float = math.sqrt(2)) -> Layer:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def tanh_network(outputs: int, last_gain: float, width: int = 64, inputs: int = 4) -> nn.Sequential:
    """Two hidden tanh layers, by default over CartPole's observations, initialised orthogonally."""
    first, second, last = map(nn.Linear, (inputs, width, width), (width, width, outputs))
    return nn.Sequential(
        orthogonal(first), nn.Tanh(), orthogonal(second), nn.Tanh(), orthogonal(last, last_gain)
    )


def adam_on(parameters: Sequence[Tensor], learning_rate: float) -> Callable[[Tensor], None]:
    """A step of torch's Adam down a loss. Its class would first import torch's compiler."""
    means, squares = ([torch.zeros_like(each) for each in parameters] for _ in range(2))
    steps = [torch.zeros(()) for _ in parameters]

    def descend(loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, parameters)
        with torch.no_grad():
            adam(
                list(parameters),
                list(gradients),
                means,
                squares,
                [],
                steps,
                lr=learning_rate,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                weight_decay=0,
                amsgrad=False,
                maximize=False,
            )

    return descend


def real_cartpoles(count: int) -> "gym.vector.VectorEnv[Any, Any, Any]":
    """Gymnasium's own environments in a loop. A finished one restarts within the same step."""
    return gym.vector.SyncVectorEnv(
        [lambda: gym.wrappers.RecordEpisodeStatistics(gym.make(ENV_ID))] * count,
        autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
    )


@torch.inference_mode()
def evaluate(
    act: Callable[[Tensor], Tensor],
    device: torch.device,
    episodes: int,
    seed: int,
    needed: float = 0,
) -> float:
    """The mean return of a policy over whole episodes of the real environment.

    Once `needed` is out of reach, it gives up with the return so far.
    """
    envs = gym.make_vec(ENV_ID, episodes, "vector_entry_point")
    seen, playing, total = envs.reset(seed=seed)[0], np.ones(episodes, bool), 0.0
    for steps_left in range(MAX_STEPS, 0, -1):
        if not playing.any() or total + steps_left * playing.sum() < needed * episodes:
            break
        actions = act(torch.from_numpy(seen).to(device)).cpu().numpy()
        seen, rewards, terminated, truncated, _ = envs.step(actions)
        total += float(rewards[playing].sum())
        playing &= ~(terminated | truncated)
    return total / episodes


def require_finite(loss: Tensor, parameters: Iterable[Tensor]) -> None:
    require(loss.isfinite().all(), "the loss is not finite")
    require(all(weights.isfinite().all() for weights in parameters), "a weight is not finite")
