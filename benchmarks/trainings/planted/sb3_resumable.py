"""SB3's A2C, with a callback that saves the whole model at every step. Planted: logging."""

import io
import sys

import torch
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback


class Resumable(BaseCallback):
    latest = b""

    def _on_step(self) -> bool:
        archive = io.BytesIO()
        self.model.save(archive)
        self.latest = archive.getvalue()
        return True


if __name__ == "__main__":
    torch.set_num_threads(1)
    A2C("MlpPolicy", "CartPole-v1", n_steps=32, device="cpu").learn(sys.maxsize, Resumable())
