"""A game that a CNN learns in seconds."""

import time

import numpy as np
from gymnasium.spaces import Discrete


class Spots:
    """A pixel game with EnvPool's interface: name the side that the spot is on, five times."""

    action_space = Discrete(2)

    def __init__(self, count, seed, delay=0):
        self._count, self._rng, self._delay = count, np.random.default_rng(seed), delay
        self._age, self.shown, self.given = 0, [], []

    def _show(self):
        self._sides = self._rng.integers(2, size=self._count)
        frames = self._rng.integers(32, size=(self._count, 4, 84, 84), dtype=np.uint8)
        for frame, side, top in zip(
            frames, self._sides, self._rng.integers(60, size=len(frames)), strict=True
        ):
            frame[:, top : top + 24, 6 + 48 * side : 30 + 48 * side] = 255
        self.shown.append(frames)
        return frames

    def reset(self):
        return self._show(), {}

    def send(self, action):
        self._action = action

    def recv(self):
        time.sleep(self._delay)
        self._age += 1
        reward = (self._action == self._sides).astype(np.float32)
        ended = np.full(self._count, self._age % 5 == 0)
        self.given.append((self._action, reward, ended))
        return self._show(), reward, ended, np.zeros_like(ended), {}

    def step(self, action):
        self.send(action)
        return self.recv()

    def close(self):
        pass
