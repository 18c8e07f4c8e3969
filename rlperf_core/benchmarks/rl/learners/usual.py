"""The three reference PPOs: CleanRL's settings and environments for each."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rlperf_core.benchmarks.rl.learners.agents import CartPoleAgent, GaussianAgent, NatureCnn
from rlperf_core.benchmarks.rl.learners.common import CHEETAH_ID, real_cartpoles
from rlperf_core.benchmarks.rl.learners.ppo import Recipe
from rlperf_core.benchmarks.rl.learners.reference_ppo import ReferencePpo

CARTPOLE = Recipe(
    envs=4,
    steps=128,
    epochs=4,
    minibatches=4,
    learning_rate=2.5e-4,
    anneal_over=500_000,
    clip=0.2,
    entropy_weight=0.01,
)
ATARI = Recipe(
    envs=8,
    steps=128,
    epochs=4,
    minibatches=4,
    learning_rate=2.5e-4,
    anneal_over=10_000_000,
    clip=0.1,
    entropy_weight=0.01,
)
LOCOMOTION = Recipe(
    envs=1,
    steps=2048,
    epochs=10,
    minibatches=32,
    learning_rate=3e-4,
    anneal_over=1_000_000,
    clip=0.2,
    entropy_weight=0,
)


def on_cartpole(device: torch.device, seed: int) -> ReferencePpo:
    agent, carts = CartPoleAgent(), real_cartpoles(CARTPOLE.envs)
    return ReferencePpo(agent, carts, carts.reset(seed=seed)[0], CARTPOLE, device)


def pong(count: int, threads: int, seed: int) -> Any:
    import envpool

    return envpool.make_gymnasium(
        "Pong-v5",
        num_envs=count,
        num_threads=threads,
        episodic_life=True,
        reward_clip=True,
        seed=seed,
    )


def on_pong(recipe: Recipe, device: torch.device, cpus: int, seed: int) -> ReferencePpo:
    games = pong(recipe.envs, workers := min(cpus, recipe.envs), seed)
    agent = NatureCnn(games.action_space.n)
    learner = ReferencePpo(agent, games, games.reset()[0], recipe, device)
    learner.workers = workers
    return learner


def _normalised_cheetah() -> "gym.Env[Any, Any]":
    wrappers = gym.wrappers
    env: gym.Env[Any, Any] = wrappers.FlattenObservation(gym.make(CHEETAH_ID))
    env = wrappers.NormalizeObservation(wrappers.ClipAction(wrappers.RecordEpisodeStatistics(env)))
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), env.observation_space)
    env = wrappers.NormalizeReward(env, gamma=LOCOMOTION.gamma)
    return wrappers.TransformReward(env, lambda reward: np.clip(float(reward), -10, 10))


def on_cheetah(recipe: Recipe, device: torch.device, seed: int) -> ReferencePpo:
    mode = gym.vector.AutoresetMode.SAME_STEP
    cheetahs = gym.vector.SyncVectorEnv([_normalised_cheetah] * recipe.envs, autoreset_mode=mode)
    first = cheetahs.reset(seed=seed)[0]
    agent = GaussianAgent(first.shape[1], cheetahs.action_space.sample().shape[1])
    return ReferencePpo(agent, cheetahs, first, recipe, device)
