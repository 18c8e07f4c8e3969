"""Evolution strategies in NumPy, with a deep policy run once a step. Planted: small_calls."""

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
WIDTH, DEPTH = 16, 24


def respond(genome: Array, state: Array) -> int:
    hidden = np.resize(state, WIDTH)
    for layer in genome:
        hidden = np.tanh(layer @ hidden)
        hidden = (hidden - hidden.mean()) / (hidden.std() + 1e-6)
    return int(hidden[0] > 0)


def fitness(cart: gym.Env[Array, int], genome: Array) -> float:
    state, _ = cart.reset()
    total = 0.0
    while True:
        state, reward, fell, cut, _ = cart.step(respond(genome, state))
        total += float(reward)
        if fell or cut:
            return total


def main() -> None:
    rng = np.random.default_rng(0)
    cart = gym.make("CartPole-v1")
    parent = rng.normal(0, 0.25, (DEPTH, WIDTH, WIDTH))
    while True:
        noise = rng.normal(size=(16, *parent.shape))
        scores = np.array([fitness(cart, parent + 0.02 * change) for change in noise])
        ranks = scores.argsort().argsort() / 15 - 0.5
        parent += 0.002 * np.tensordot(ranks, noise, 1)


if __name__ == "__main__":
    main()
