"""Tabular Q-learning that rewrites its history as JSON after each episode. Planted: logging."""

import json
import tempfile
from collections import deque
from typing import IO

import gymnasium as gym
import numpy as np

history: deque[dict[str, float]] = deque(maxlen=2000)


def keep(file: IO[str]) -> None:
    file.seek(0)
    json.dump(list(history), file, indent=2)
    file.truncate()
    file.flush()


def main() -> None:
    lake = gym.make("FrozenLake-v1")
    rng = np.random.default_rng(0)
    table = np.zeros((16, 4))
    with tempfile.TemporaryFile("w") as file:
        while True:
            cell, _ = lake.reset()
            over = False
            while not over:
                move = int((table[cell] + rng.normal(0, 0.1, 4)).argmax())
                after, reward, ended, cut, _ = lake.step(move)
                surprise = float(reward) + 0.99 * table[after].max() - table[cell, move]
                table[cell, move] += 0.1 * surprise
                history.append({"cell": int(cell), "move": move, "surprise": float(surprise)})
                cell, over = after, ended or cut
            keep(file)


if __name__ == "__main__":
    main()
