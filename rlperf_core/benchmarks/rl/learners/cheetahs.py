"""Many of Gymnasium's HalfCheetah-v5 at once, with its model, observations and rewards."""

from abc import ABC, abstractmethod
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
import torch
from mujoco.batch import Batch
from torch import Tensor

from rlperf_core.benchmarks.physics.loops import DIVERGENCE
from rlperf_core.benchmarks.rl.learners.common import CHEETAH_ID
from rlperf_core.harness.benchmark import require

OBSERVATIONS, JOINTS = 17, 6
FRAME_SKIP, EPISODE_STEPS = 5, 1000
_RESET_NOISE, _CONTROL_COST = 0.1, 0.1


def cheetah_model() -> mujoco.MjModel:
    env: Any = gym.make(CHEETAH_ID).unwrapped
    return env.model


class Cheetahs(ABC):
    """`qpos`, `qvel` and `ctrl` are the simulator's own memory, with a row for each cheetah."""

    workers: int | None = None

    def __init__(self, model: mujoco.MjModel, qpos: Tensor, qvel: Tensor, ctrl: Tensor) -> None:
        self.qpos, self.qvel, self._ctrl, self.device = qpos, qvel, ctrl, qpos.device
        self._rest = torch.tensor(model.qpos0).to(qpos)
        self._seconds, self._steps = FRAME_SKIP * model.opt.timestep, 0
        self._restart(slice(None))

    @abstractmethod
    def _simulate(self) -> None:
        """Advance all by FRAME_SKIP steps of the physics."""

    @abstractmethod
    def require_sound(self) -> None:
        """Raise Incorrect if the simulator dropped contacts or diverged."""

    def _restart(self, who: slice) -> None:
        qpos, qvel = self.qpos[who], self.qvel[who]
        qpos.uniform_(-_RESET_NOISE, _RESET_NOISE).add_(self._rest)
        qvel.normal_(0, _RESET_NOISE)

    def observe(self) -> Tensor:
        return torch.cat((self.qpos[:, 1:], self.qvel), dim=1).float()

    def step(self, action: Tensor) -> tuple[Tensor, slice]:
        """Return the rewards, and whose episodes ran out of time. Those have started again.

        The first episodes are cut short in turn, so that the ends are spread evenly from then on.
        """
        action, before = action.clamp(-1, 1), self.qpos[:, 0].clone()
        self._ctrl.copy_(action)
        self._simulate()
        speed = (self.qpos[:, 0] - before) / self._seconds
        reward = speed.float() - _CONTROL_COST * action.square().sum(1)
        turn, self._steps = self._steps % EPISODE_STEPS, self._steps + 1
        ended = slice(*(at * len(action) // EPISODE_STEPS for at in (turn, turn + 1)))
        if ended.stop > ended.start:
            self._restart(ended)
        return reward, ended


class CpuCheetahs(Cheetahs):
    def __init__(self, count: int, cpus: int) -> None:
        model, self.workers = cheetah_model(), min(count, cpus)
        self._batch = Batch(model, nsim=count, nthread=self.workers)
        views = (torch.from_numpy(self._batch.bind(name)) for name in ("qpos", "qvel", "ctrl"))
        super().__init__(model, *views)

    def _simulate(self) -> None:
        self._batch.step(nstep=FRAME_SKIP)

    def require_sound(self) -> None:
        require(not np.any(self._batch.warning[..., 1]), DIVERGENCE)
