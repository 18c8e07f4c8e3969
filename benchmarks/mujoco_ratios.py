"""The batched MuJoCo population beside the reference loop and physics alone, in one process.

    python benchmarks/mujoco_ratios.py

They take short turns, over several whole episodes, so that a change in the machine's own speed hits
them alike. "Replayed" physics has the population's own controls, and so its contacts.
"""

import time
from statistics import median

import torch

from rlperf_core.benchmarks.physics import scene
from rlperf_core.benchmarks.physics.loops import BatchedLoop, Loop, Replay
from rlperf_core.benchmarks.physics.simulations import Physics, Reference

ROUNDS, TURN_SECONDS = 200, 0.05


def turn(loop: Loop | Replay) -> float:
    start, steps = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < TURN_SECONDS:
        loop.step()
        steps += loop.work
    return steps / seconds


def main() -> None:
    torch.set_num_threads(1)
    batched = BatchedLoop(scene.build(), seed=0, size=256, dtype="float32")
    batched.stagger()
    others: dict[str, Loop | Replay] = {
        "the reference loop": Reference(name="loop").loop(seed=0),
        "physics under random controls": Physics(name="loop").loop(seed=0),
        "replayed physics": Replay(batched),
    }
    ratios: dict[str, list[float]] = {name: [] for name in others}
    for _ in range(ROUNDS):
        ours = turn(batched)
        for name, other in reversed(others.items()):
            ratios[name].append(ours / turn(other))
    for loop in (batched, *others.values()):
        loop.check()
    for name, found in ratios.items():
        print(f"Batched is {median(found):.3g}× {name}.")


if __name__ == "__main__":
    main()
