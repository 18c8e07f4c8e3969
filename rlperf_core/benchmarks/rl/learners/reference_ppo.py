"""PPO as people usually run it: CleanRL's settings, and as many small torch calls per step.

It is deliberately not optimised, because its rate has to compare with published ones.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from rlperf_core.benchmarks.rl.learners.common import real_cartpoles, tanh_network

ENVS, STEPS, EPOCHS, MINIBATCHES = 4, 128, 4, 4
BATCH = ENVS * STEPS
LEARNING_RATE, ANNEAL_OVER = 2.5e-4, 500_000 // BATCH
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2
ENTROPY_WEIGHT, VALUE_WEIGHT, MAX_GRADIENT_NORM = 0.01, 0.5, 0.5


def advantages_of(rewards: Tensor, values: Tensor, ended: Tensor) -> Tensor:
    """Generalised advantage estimates. `values` has one more row: the state after the last step."""
    advantages, following = torch.zeros_like(rewards), torch.zeros_like(rewards[0])
    for t in reversed(range(len(rewards))):
        carry = GAMMA * (1.0 - ended[t])
        surprise = rewards[t] + carry * values[t + 1] - values[t]
        following = advantages[t] = surprise + carry * LAMBDA * following
    return advantages


class ReferencePpo:
    def __init__(self, device: torch.device, seed: int) -> None:
        self.device = device
        self.actor = tanh_network(2, last_gain=0.01).to(device)
        self.critic = tanh_network(1, last_gain=1.0).to(device)
        self.parameters = [*self.actor.parameters(), *self.critic.parameters()]
        self.optimiser = torch.optim.Adam(self.parameters, lr=LEARNING_RATE, eps=1e-5)
        self.envs = real_cartpoles(ENVS)
        self.seen = self._tensor(self.envs.reset(seed=seed)[0])
        self.iterations = 0
        self.divergence = self.clipped_share = 0.0
        self.loss = torch.zeros(())

    def _tensor(self, array: object) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self.device)

    def _assess(self, seen: Tensor, action: Tensor | None = None) -> tuple[Tensor, ...]:
        policy = Categorical(logits=self.actor(seen))
        action = policy.sample() if action is None else action
        return action, policy.log_prob(action), policy.entropy(), self.critic(seen).flatten()

    def iterate(self) -> None:
        remaining = 1 - self.iterations % ANNEAL_OVER / ANNEAL_OVER
        self.optimiser.param_groups[0]["lr"] = LEARNING_RATE * remaining
        self.iterations += 1
        batch = self._collect()
        for _ in range(EPOCHS):
            for rows in np.random.permutation(BATCH).reshape(MINIBATCHES, -1):
                self._update(*(column[rows] for column in batch))

    @torch.no_grad()
    def _collect(self) -> list[Tensor]:
        seen = torch.zeros(STEPS, ENVS, 4, device=self.device)
        actions, log_probs, rewards, ended = torch.zeros(4, STEPS, ENVS, device=self.device)
        values = torch.zeros(STEPS + 1, ENVS, device=self.device)
        for t in range(STEPS):
            seen[t] = self.seen
            action, log_probs[t], _, values[t] = self._assess(self.seen)
            actions[t] = action
            following, reward, terminated, truncated, _ = self.envs.step(action.cpu().numpy())
            rewards[t], ended[t] = self._tensor(reward), self._tensor(terminated | truncated)
            self.seen = self._tensor(following)
        values[STEPS] = self.critic(self.seen).flatten()
        columns = (
            seen,
            actions.long(),
            log_probs,
            values[:-1],
            advantages_of(rewards, values, ended),
        )
        return [column.flatten(0, 1) for column in columns]

    def _update(
        self,
        seen: Tensor,
        action: Tensor,
        old_log_prob: Tensor,
        old_value: Tensor,
        advantage: Tensor,
    ) -> None:
        _, log_prob, entropy, value = self._assess(seen, action)
        target = old_value + advantage
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        ratio = (log_prob - old_log_prob).exp()
        with torch.no_grad():  # What people log, at the price of a read-back for each minibatch.
            self.divergence = float((ratio - 1 - ratio.log()).mean())
            self.clipped_share = float(((ratio - 1).abs() > CLIP).float().mean())
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        cautious_value = old_value + (value - old_value).clamp(-CLIP, CLIP)
        miss = torch.maximum((value - target).square(), (cautious_value - target).square())
        self.loss = VALUE_WEIGHT * 0.5 * miss.mean() - gain.mean() - ENTROPY_WEIGHT * entropy.mean()
        self.optimiser.zero_grad()
        self.loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM)
        self.optimiser.step()
