"""SB3's PPO, with a ray-marched lidar in each subprocess worker. Planted: environment."""

import math
import sys
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import SubprocVecEnv


class Lidar(gym.ObservationWrapper[Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(0, 10, (64,), np.float32)

    def observation(self, observation: Any) -> Any:
        x, tilt = float(observation[0]), float(observation[2])
        ranges = np.zeros(64, np.float32)
        for ray in range(64):
            angle, reach = tilt + ray * math.tau / 64, 0.0
            while math.hypot(x + reach * math.cos(angle), reach * math.sin(angle)) < 4:
                reach += 0.005
            ranges[ray] = reach
        return ranges


def build() -> gym.Env[Any, Any]:
    return Lidar(gym.make("CartPole-v1"))


if __name__ == "__main__":
    torch.set_num_threads(1)
    carts = SubprocVecEnv([build, build], start_method="fork")
    PPO("MlpPolicy", carts, n_steps=64, n_epochs=2, device="cpu").learn(sys.maxsize)
