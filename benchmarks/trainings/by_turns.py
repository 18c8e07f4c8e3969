"""Lets a training take turns: it reports each stretch of work, and waits for a line on stdin.

As a script, it trains one of rlperf's workloads, given by its name, or "sb3" for SB3's SAC.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym

_last = (0, 0.0)


def turn(steps: int, best_return: float = 0) -> None:
    global _last
    print("turn", steps - _last[0], time.perf_counter() - _last[1], best_return, flush=True)
    if not sys.stdin.readline():
        sys.exit()
    _last = steps, time.perf_counter()


class OldPool(gym.Env[Any, Any]):
    """EnvPool with the interface that CleanRL's script was written for."""

    def __init__(self, task: str, env_type: str, **options: Any) -> None:
        import envpool

        self._pool = pool = envpool.make_gymnasium(task, **options)
        self.action_space, self.observation_space = pool.action_space, pool.observation_space

    def reset(self, **_options: Any) -> Any:
        return self._pool.reset()[0]

    def step(self, action: Any) -> Any:
        seen, reward, terminated, truncated, facts = self._pool.step(action)
        return seen, reward, terminated | truncated, facts


def _with_sb3() -> None:
    from stable_baselines3 import SAC

    def each_step(*_scopes: object) -> bool:
        if model.num_timesteps > 1000 and not model.num_timesteps % 100:
            turn(model.num_timesteps)
        return True

    model = SAC("MlpPolicy", "HalfCheetah-v5", learning_starts=1000)
    model.learn(10**9, callback=each_step)


def ours(name: str) -> tuple[Any, Any, int]:
    """Return the benchmark of that name, its device and the usable CPUs."""
    from rlperf_core.benchmarks.catalogue import catalogue
    from rlperf_core.hardware.discovery import discover
    from rlperf_core.harness.benchmark import Context

    hardware, nowhere = discover(Path()), Path(tempfile.gettempdir())
    name += ".cuda" if hardware.visible_gpus else ".cpu"
    benchmark: Any = next(each for each in catalogue(hardware, "full") if each.name == name)
    context = Context(hardware=hardware, scratch=nowhere, environments=nowhere)
    return benchmark, benchmark.open(context), hardware.cpu.usable


def _with_rlperf(name: str) -> None:
    from rlperf_core.benchmarks.rl.phased import train

    benchmark, device, cpus = ours(name)
    learner = benchmark.learner(device, cpus, 0)
    learner.warm_up()
    while True:
        turn(learner.steps)
        train(learner, 0.7)


if __name__ == "__main__":
    if sys.argv[1] == "sb3":
        _with_sb3()
    else:
        _with_rlperf(sys.argv[1])
