"""The batched MuJoCo population beside the reference loop and physics alone, in one process.

    python benchmarks/mujoco_ratios.py

A run measures these seconds apart. Here they take short turns, over several whole episodes, so that
a change in the machine's own speed hits them alike.
"""

import time
from statistics import median

import torch

from rlperf_core.benchmarks.physics.loops import Loop
from rlperf_core.benchmarks.physics.simulations import Batched, Physics, Reference

ROUNDS, TURN_SECONDS = 200, 0.05


def turn(loop: Loop) -> float:
    start, steps = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < TURN_SECONDS:
        loop.step()
        steps += loop.work
    return steps / seconds


def main() -> None:
    torch.set_num_threads(1)
    loops = [kind(name="loop").loop(seed=0) for kind in (Reference, Physics, Batched)]
    rounds = [[turn(loop) for loop in loops] for _ in range(ROUNDS)]
    for loop in loops:
        loop.check()
    over_reference = median(batched / reference for reference, _, batched in rounds)
    of_physics = median(batched / physics for _, physics, batched in rounds)
    print(f"Batched is {over_reference:.1f}× the reference, and {of_physics:.0%} of physics alone.")


if __name__ == "__main__":
    main()
