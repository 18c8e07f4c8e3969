"""SAC as people usually run it, with CleanRL's settings, and the loop that the tuned one shares.

It is deliberately not optimised, because its rate has to compare with published ones.
"""

import copy
from abc import abstractmethod
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn import functional

from rlperf_core.benchmarks.rl.learners.learner import Learner

WIDTH, BATCH, CAPACITY = 256, 256, 1_000_000
GAMMA, TAU = 0.99, 0.005
ACTOR_RATE, CRITIC_RATE = 3e-4, 1e-3  # The temperature has the critics'.
LOG_DEVIATIONS = (-5, 2)
ACTOR_DELAY = 2  # The actor learns at every second step, and then twice.
RANDOM_STEPS = 1000  # They fill the buffer before anything is timed.

Array = NDArray[Any]


class Transitions(NamedTuple):
    seen: Tensor
    action: Tensor
    following: Tensor
    reward: Tensor
    terminated: Tensor


def relu_network(inputs: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, outputs)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


def mean_and_log_deviation(output: Tensor) -> tuple[Tensor, Tensor]:
    """Split the actor's output, and keep the deviation within its bounds."""
    (mean, free), (low, high) = output.chunk(2, dim=1), LOG_DEVIATIONS
    return mean, low + 0.5 * (high - low) * (free.tanh() + 1)


class Sac(Learner):
    """The networks and the loop. The environment's actions must lie between −x and x."""

    def __init__(self, env_id: str, device: torch.device, seed: int) -> None:
        self._env = gym.vector.SyncVectorEnv(
            [lambda: gym.wrappers.RecordEpisodeStatistics(gym.make(env_id))],
            autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
        )
        space: Any = self._env.action_space
        space.seed(seed)
        self._now: Array = self._env.reset(seed=seed)[0]
        self.inputs, self.actions = self._now.shape[1], space.shape[1]
        self.reach = float(space.high.max())
        self.widths = (self.inputs, self.actions, self.inputs, 1, 1)  # Of `Transitions`.
        self.actor = relu_network(self.inputs, 2 * self.actions).to(device)
        self.critics = [relu_network(self.inputs + self.actions, 1).to(device) for _ in range(2)]
        self.log_temperature = torch.zeros(1, device=device, requires_grad=True)
        super().__init__(device, list(self.actor.parameters()), envs=1)
        self.stored, self.returns = 0, list[float]()

    def warm_up(self) -> None:
        while self.stored < RANDOM_STEPS:
            self._step(self._env.action_space.sample())
        for _ in range(4):  # A CUDA graph is captured at its fourth call.
            self.iterate()

    def iterate(self) -> None:
        for turn in range(ACTOR_DELAY):
            self._step(self.act(self._now))
            self.learn(with_actor=turn == 0)
            self.finish("learning")
        self.steps += ACTOR_DELAY
        self.updates += 3 * ACTOR_DELAY  # Of the critics, the actor and the temperature.

    def _step(self, action: Array) -> None:
        self.watch.charge("acting")
        following, reward, terminated, truncated, facts = self._env.step(action)
        self.watch.charge("environment")
        reached = following
        if terminated[0] or truncated[0]:
            reached = facts["final_obs"][0][None]
            self.returns.append(float(facts["final_info"]["episode"]["r"][0]))
        self.store((self._now[0], action[0], reached[0], reward, terminated))
        self._now, self.stored = following, self.stored + 1
        self.watch.charge("acting")

    @abstractmethod
    def act(self, seen: Array) -> Array: ...

    @abstractmethod
    def store(self, transition: tuple[Array, ...]) -> None: ...

    @abstractmethod
    def learn(self, with_actor: bool) -> None: ...

    def close(self) -> None:
        self._env.close()


class ReferenceSac(Sac):
    def __init__(self, env_id: str, device: torch.device, seed: int) -> None:
        super().__init__(env_id, device, seed)
        self._targets = copy.deepcopy(self.critics)
        of_critics = [each for critic in self.critics for each in critic.parameters()]
        self._critic_optimiser = torch.optim.Adam(of_critics, CRITIC_RATE)
        self._actor_optimiser = torch.optim.Adam(self.actor.parameters(), ACTOR_RATE)
        self._temperature_optimiser = torch.optim.Adam([self.log_temperature], CRITIC_RATE)
        self._buffer = [np.zeros((CAPACITY, width), np.float32) for width in self.widths]
        self._temperature = 1.0

    def _drawn(self, seen: Tensor) -> tuple[Tensor, Tensor]:
        """Return actions, and their log-probabilities."""
        mean, log_deviation = mean_and_log_deviation(self.actor(seen))
        normal = Normal(mean, log_deviation.exp())
        squashed = (free := normal.rsample()).tanh()
        stretch = torch.log(self.reach * (1 - squashed.pow(2)) + 1e-6)
        return squashed * self.reach, (normal.log_prob(free) - stretch).sum(1, keepdim=True)

    def act(self, seen: Array) -> Array:
        action, _ = self._drawn(torch.tensor(seen, dtype=torch.float32, device=self.device))
        return action.detach().cpu().numpy()

    def store(self, transition: tuple[Array, ...]) -> None:
        for column, value in zip(self._buffer, transition, strict=True):
            column[self.stored % CAPACITY] = value

    def learn(self, with_actor: bool) -> None:
        places = np.random.randint(min(self.stored, CAPACITY), size=BATCH)
        batch = Transitions(*(torch.tensor(x[places], device=self.device) for x in self._buffer))
        self.loss = self.update_critics(batch)
        for _ in range(ACTOR_DELAY if with_actor else 0):
            self.update_actor(batch.seen)
            self.update_temperature(batch.seen)
        self.update_targets()

    def update_critics(self, batch: Transitions) -> Tensor:
        with torch.no_grad():
            action, log_prob = self._drawn(batch.following)
            worth = _least(self._targets, batch.following, action) - self._temperature * log_prob
            target = batch.reward + (1 - batch.terminated) * GAMMA * worth
        first, second = (
            functional.mse_loss(critic(torch.cat((batch.seen, batch.action), 1)), target)
            for critic in self.critics
        )
        return descend(self._critic_optimiser, first + second)

    def update_actor(self, seen: Tensor) -> Tensor:
        action, log_prob = self._drawn(seen)
        loss = (self._temperature * log_prob - _least(self.critics, seen, action)).mean()
        return descend(self._actor_optimiser, loss)

    def update_temperature(self, seen: Tensor) -> Tensor:
        """It falls while the policy's entropy is above minus the number of actions."""
        with torch.no_grad():
            _, log_prob = self._drawn(seen)
        loss = torch.mean(-self.log_temperature.exp() * (log_prob - self.actions))
        descend(self._temperature_optimiser, loss)
        self._temperature = self.log_temperature.exp().item()
        return loss.detach()

    def update_targets(self) -> None:
        for critic, target in zip(self.critics, self._targets, strict=True):
            for new, old in zip(critic.parameters(), target.parameters(), strict=True):
                old.data.copy_(TAU * new.data + (1 - TAU) * old.data)

    def copies(self) -> list[tuple[Tensor, Tensor]]:
        up = [torch.zeros(1, self.inputs), *(torch.zeros(BATCH, width) for width in self.widths)]
        action = torch.zeros(1, self.actions)
        return [*((each, each.to(self.device)) for each in up), (action.to(self.device), action)]


def _least(critics: list[nn.Sequential], seen: Tensor, action: Tensor) -> Tensor:
    first, second = (critic(torch.cat((seen, action), 1)) for critic in critics)
    return torch.minimum(first, second)


def descend(optimiser: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    return loss.detach()
