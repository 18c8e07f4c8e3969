"""What the PPOs share: their settings, the advantages and the loss."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

VALUE_WEIGHT, MAX_GRADIENT_NORM, ADAM_EPSILON = 0.5, 0.5, 1e-5


@dataclass(frozen=True, kw_only=True)
class Recipe:
    envs: int
    steps: int
    epochs: int
    minibatches: int
    learning_rate: float
    anneal_over: float  # The steps in which the learning rate falls to 0.
    clip: float
    entropy_weight: float
    gamma: float = 0.99
    gae_lambda: float = 0.95

    @property
    def batch(self) -> int:
        return self.envs * self.steps

    def rate_after(self, iterations: int) -> float:
        """Return the learning rate. It starts again, since a benchmark has no last step."""
        return self.learning_rate * (1 - iterations * self.batch / self.anneal_over % 1)


class Agent(nn.Module):
    """An actor and a critic."""

    action_shape: tuple[int, ...] = ()

    def forward(self, seen: Tensor) -> tuple[Distribution, Tensor]:
        """Return the policy and the value for each observation."""
        raise NotImplementedError


class Rows(NamedTuple):
    """Steps to learn from, with what the agent made of them at the time."""

    seen: Tensor
    action: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor

    def at(self, places: Tensor) -> "Rows":
        return Rows(*(column[places] for column in self))


def advantages_of(rewards: Tensor, values: Tensor, ended: Tensor, recipe: Recipe) -> Tensor:
    """Generalised advantage estimates. `values` has one more row: the state after the last step."""
    advantages, following = torch.zeros_like(rewards), torch.zeros_like(rewards[0])
    for t in reversed(range(len(rewards))):
        carry = recipe.gamma * (1.0 - ended[t])
        surprise = rewards[t] + carry * values[t + 1] - values[t]
        following = advantages[t] = surprise + carry * recipe.gae_lambda * following
    return advantages


def normalised(advantage: Tensor) -> Tensor:
    return (advantage - advantage.mean()) / (advantage.std() + 1e-8)


def loss_of(agent: Agent, rows: Rows, weight: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """Return the loss, and how much likelier each action has become.

    `weight` is the rows' advantage, normalised over their whole minibatch.
    """
    policy, value = agent(rows.seen)
    ratio = (policy.log_prob(rows.action) - rows.log_prob).exp()
    gain = torch.minimum(ratio * weight, ratio.clamp(1 - recipe.clip, 1 + recipe.clip) * weight)
    target = rows.value + rows.advantage
    cautious_value = rows.value + (value - rows.value).clamp(-recipe.clip, recipe.clip)
    miss = torch.maximum((value - target).square(), (cautious_value - target).square())
    bonus = recipe.entropy_weight * policy.entropy().mean()
    return VALUE_WEIGHT * 0.5 * miss.mean() - gain.mean() - bonus, ratio
