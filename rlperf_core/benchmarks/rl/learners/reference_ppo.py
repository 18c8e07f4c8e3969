"""PPO as people usually run it: CleanRL's settings, and as many small torch calls per step.

It is deliberately not optimised, because its rate has to compare with published ones.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlperf_core.benchmarks.rl.learners import ppo
from rlperf_core.benchmarks.rl.learners.learner import Learner
from rlperf_core.benchmarks.rl.learners.ppo import Agent, Recipe, Rows


class ReferencePpo(Learner):
    """`environments` are a vector of Gymnasium's or EnvPool's, and `first` is what they show."""

    def __init__(
        self, agent: Agent, environments: Any, first: object, recipe: Recipe, device: torch.device
    ) -> None:
        self.agent, self._environments, self._recipe = agent.to(device), environments, recipe
        super().__init__(device, list(agent.parameters()), recipe.envs)
        self._optimiser = torch.optim.Adam(
            self.parameters, recipe.learning_rate, eps=ppo.ADAM_EPSILON
        )
        self._now = self._tensor(first)
        self._seen = torch.zeros(recipe.steps, *self._now.shape, device=device)
        self._iterations = 0
        self.divergence = self.clipped_share = 0.0

    def _tensor(self, array: object) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self.device)

    def iterate(self) -> None:
        self._iterate(self._recipe)

    def warm_up(self) -> None:
        """Collect one minibatch and learn from it."""
        steps = self._recipe.steps // self._recipe.minibatches
        self._iterate(replace(self._recipe, steps=steps, epochs=1, minibatches=1))

    def _iterate(self, recipe: Recipe) -> None:
        self._optimiser.param_groups[0]["lr"] = recipe.rate_after(self._iterations)
        self._iterations += 1
        rows = self.collect(recipe)
        for _ in range(recipe.epochs):
            for places in np.random.permutation(recipe.batch).reshape(recipe.minibatches, -1):
                self.update(rows.at(torch.from_numpy(places)))
        self.finish("learning")

    @torch.no_grad()
    def collect(self, recipe: Recipe) -> Rows:
        shape = (recipe.steps, recipe.envs)
        actions = torch.zeros(*shape, *self.agent.action_shape, device=self.device)
        log_probs, rewards, ended = torch.zeros(3, *shape, device=self.device)
        values = torch.zeros(recipe.steps + 1, recipe.envs, device=self.device)
        for t in range(recipe.steps):
            self._seen[t] = self._now
            policy, values[t] = self.agent(self._now)
            actions[t] = action = policy.sample()
            log_probs[t], _ = policy.log_prob(action), policy.entropy()
            chosen = action.cpu().numpy()
            self.watch.charge("acting")
            following, reward, terminated, truncated, facts = self._environments.step(chosen)
            self.watch.charge("environment")
            rewards[t], ended[t] = self._tensor(reward), self._tensor(terminated | truncated)
            self._now = self._tensor(following)
            self.steps += experience_in(facts, recipe.envs)
        self.watch.charge("acting")
        values[-1] = self.agent(self._now)[1]
        advantages = ppo.advantages_of(rewards, values, ended, recipe)
        columns = (self._seen[: recipe.steps], actions, log_probs, values[:-1], advantages)
        return Rows(*(column.flatten(0, 1) for column in columns))

    def update(self, rows: Rows) -> None:
        self.loss, ratio = ppo.loss_of(
            self.agent, rows, ppo.normalised(rows.advantage), self._recipe
        )
        with torch.no_grad():  # What people log, at the price of a read-back for each minibatch.
            self.divergence = float((ratio - 1 - ratio.log()).mean())
            self.clipped_share = float(((ratio - 1).abs() > self._recipe.clip).float().mean())
        self._optimiser.zero_grad()
        self.loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, ppo.MAX_GRADIENT_NORM)
        self._optimiser.step()
        self.updates += 1

    def copies(self) -> list[tuple[Tensor, Tensor]]:
        reward = torch.zeros(self.envs, device=self.device)
        action = torch.zeros(self.envs, *self.agent.action_shape, device=self.device)
        arriving = [(each.cpu(), each.clone()) for each in (self._now, reward, reward)]
        return [*arriving, (action, action.cpu())]

    def close(self) -> None:
        self._environments.close()


def experience_in(facts: dict[str, Any], envs: int) -> int:
    """EnvPool spends a step on each reset, and that step is no experience."""
    return int(np.count_nonzero(facts["elapsed_step"])) if "elapsed_step" in facts else envs
