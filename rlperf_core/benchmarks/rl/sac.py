"""SAC on HalfCheetah, with one update for each step."""

from typing import TYPE_CHECKING

from pydantic import Field

from rlperf_core.benchmarks.rl.phased import Phased
from rlperf_core.records.stages import Priority

if TYPE_CHECKING:
    import torch

    from rlperf_core.benchmarks.rl.learners.learner import Learner


class _OnCheetah(Phased):
    algorithm, task = "sac", "HalfCheetah"
    requires = ("torch", "gymnasium", "mujoco")
    threads: int = Field(0, ge=0)


class Sac(_OnCheetah):
    """SAC on Gymnasium's HalfCheetah-v5, with CleanRL's settings."""

    budget_priority = Priority.HEADLINE

    def learner(self, device: "torch.device", cpus: int, seed: int) -> "Learner":
        from rlperf_core.benchmarks.rl.learners import common, sac

        return sac.ReferenceSac(common.CHEETAH_ID, device, seed)


class TunedSac(_OnCheetah):
    """The same SAC, with the critics as one batch, the buffer on the device and CUDA graphs."""

    variant = "tuned"

    def learner(self, device: "torch.device", cpus: int, seed: int) -> "Learner":
        from rlperf_core.benchmarks.rl.learners import common, tuned_sac

        return tuned_sac.BatchedSac(common.CHEETAH_ID, device, seed)
