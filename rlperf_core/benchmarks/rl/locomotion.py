"""PPO on HalfCheetah."""

from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import Field, ValidationInfo, field_validator

from rlperf_core.benchmarks.physics.warp import NeedsWarp
from rlperf_core.benchmarks.rl.phased import Phased, Solving
from rlperf_core.harness.benchmark import Context
from rlperf_core.records.stages import Priority

if TYPE_CHECKING:
    import torch

    from rlperf_core.benchmarks.rl.learners.cheetahs import Cheetahs
    from rlperf_core.benchmarks.rl.learners.learner import Learner


class Locomotion(Phased):
    """PPO on one of Gymnasium's HalfCheetah-v5, with CleanRL's settings."""

    task = "HalfCheetah"
    requires = ("torch", "gymnasium", "mujoco")
    budget_priority = Priority.HEADLINE
    iteration_seconds = 3
    steps: int = Field(2048, ge=64, multiple_of=32)

    def learner(self, device: "torch.device", cpus: int, seed: int) -> "Learner":
        from rlperf_core.benchmarks.rl.learners.usual import LOCOMOTION, on_cheetah

        return on_cheetah(replace(LOCOMOTION, steps=self.steps), device, seed)


class TunedLocomotion(Solving):
    """PPO on many HalfCheetahs at once, with their physics on all CPUs."""

    task = "HalfCheetah"
    requires = ("torch", "gymnasium", "mujoco")
    envs: int = Field(128, ge=2)
    steps: int = Field(16, ge=1)
    epochs: int = Field(4, ge=1)
    minibatches: int = Field(4, ge=1, validate_default=True)
    learning_rate: float = Field(3e-3, gt=0)
    score: float = 1000
    most_steps: int = Field(2_000_000, ge=1)

    @field_validator("minibatches")
    @classmethod
    def _divides_the_rollout(cls, minibatches: int, given: ValidationInfo) -> int:
        if given.data.get("envs", 0) * given.data.get("steps", 0) % (2 * minibatches):
            raise ValueError("envs × steps must be a multiple of twice the minibatches")
        return minibatches

    def cheetahs(self, device: "torch.device", cpus: int) -> "Cheetahs":
        from rlperf_core.benchmarks.rl.learners.cheetahs import CpuCheetahs

        return CpuCheetahs(self.envs, cpus)

    def learner(self, device: "torch.device", cpus: int, seed: int) -> "Learner":
        from rlperf_core.benchmarks.rl.learners.tuned_locomotion import ManyCheetahs
        from rlperf_core.benchmarks.rl.learners.usual import LOCOMOTION

        own = self.model_dump(include={"envs", "steps", "epochs", "minibatches", "learning_rate"})
        # A stride pays off within a second, so a short horizon learns sooner.
        recipe = replace(LOCOMOTION, **own, anneal_over=float("inf"), gamma=0.98, gae_lambda=0.92)
        return ManyCheetahs(self.cheetahs(device, cpus), recipe, device)

    def expected_seconds(self, context: Context) -> float:
        return super().expected_seconds(context) + 15 * self.seeds


class WarpLocomotion(NeedsWarp, TunedLocomotion):
    """PPO on many HalfCheetahs in MuJoCo Warp, on the same device as the policy."""

    variant = "warp"
    setup_seconds = 40.0  # The first run also compiles for a minute or two.

    def open(self, context: Context) -> "torch.device":
        self.make_importable(context)
        return super().open(context)

    def cheetahs(self, device: "torch.device", cpus: int) -> "Cheetahs":
        from rlperf_core.benchmarks.rl.learners.warp_cheetahs import WarpCheetahs

        return WarpCheetahs(self.envs, device)
