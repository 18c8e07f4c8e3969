"""What the worlds hold: the five robots with their networks, or a model of the user's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mujoco
import numpy as np
import warp as wp

from rlperf_core.benchmarks.physics import loops, scene
from rlperf_core.benchmarks.physics.scene import FOODS, HALF_WORLD, HIDDEN, INPUTS, OUTPUTS, ROBOTS
from rlperf_core.benchmarks.physics.warp.worlds import States, tiled

_DISTINCT = 64
Inputs = wp.types.vector(INPUTS, float)
Hidden = wp.types.vector(HIDDEN, float)


@wp.func
def _pull(x: float, y: float, towards: wp.vec2) -> wp.vec2:
    offset = wp.vec2(x, y) - towards
    return offset / (wp.dot(offset, offset) + 0.25)


@wp.kernel(enable_backward=False)
def _steer(qpos: wp.array2d[float], weights: wp.array2d[float], ctrl: wp.array2d[float]) -> None:
    """`scene.sense` and the network, for one robot. A neuron's bias follows its weights."""
    world, robot = wp.tid()
    place = wp.vec2(qpos[world, 3 * robot], qpos[world, 3 * robot + 1])
    ahead = wp.vec2(wp.cos(qpos[world, 3 * robot + 2]), wp.sin(qpos[world, 3 * robot + 2]))
    left, food, others = wp.vec2(-ahead[1], ahead[0]), wp.vec2(), wp.vec2()
    for n in range(FOODS):
        food += _pull(qpos[world, 3 * ROBOTS + 2 * n], qpos[world, 3 * ROBOTS + 2 * n + 1], place)
    for n in range(ROBOTS):
        others += _pull(qpos[world, 3 * n], qpos[world, 3 * n + 1], place)
    seen = Inputs(
        wp.dot(food, ahead),
        wp.dot(food, left),
        wp.dot(others, ahead),
        wp.dot(others, left),
        wp.dot(place, ahead) / HALF_WORLD,
    )
    hidden = Hidden()
    for neuron in range(HIDDEN):
        at = neuron * (INPUTS + 1)
        total = weights[world, at + INPUTS]
        for n in range(INPUTS):
            total += weights[world, at + n] * seen[n]
        hidden[neuron] = total - wp.tanh(total)
    for wheel in range(OUTPUTS):
        at = HIDDEN * (INPUTS + 1) + wheel * (HIDDEN + 1)
        total = weights[world, at + HIDDEN]
        for n in range(HIDDEN):
            total += weights[world, at + n] * hidden[n]
        ctrl[world, OUTPUTS * robot + wheel] = wp.tanh(total)


class Robots:
    """Steered, they are spread over an episode as in `mujoco.batched`."""

    def __init__(self, seed: int) -> None:
        self.model, self._rng = scene.build(), np.random.default_rng(seed)
        self._loop = loops.BatchedLoop(self.model, seed, _DISTINCT)
        self._loop.stagger()
        # However few worlds there are, they should cover the episode.
        self._order = np.argsort([int(f"{n:06b}"[::-1], 2) for n in range(_DISTINCT)])

    def states(self, steered: bool) -> States:
        ctrl = self._rng.uniform(-1, 1, (_DISTINCT, self.model.nu))
        if steered:
            return States(self._loop.qpos[self._order], self._loop.qvel[self._order], ctrl)
        qpos = np.array([scene.starting_positions(self._rng) for _ in range(_DISTINCT)])
        return States(qpos, np.zeros_like(qpos), ctrl)

    def policy(self, data: Any) -> Callable[[], object]:
        nets = self._loop.population
        layers = ((nets.first, nets.first_bias), (nets.second, nets.second_bias))
        neurons = [np.concatenate((weight.swapaxes(0, 1), bias), axis=1) for weight, bias in layers]
        rows = np.concatenate([each.reshape(-1, _DISTINCT) for each in neurons]).T
        weights = tiled(rows[self._order], data.nworld)
        return partial(wp.launch, _steer, (data.nworld, ROBOTS), [data.qpos, weights], [data.ctrl])

    def steer(self, world: int, data: mujoco.MjData) -> None:
        everyone = np.tile(data.qpos, (_DISTINCT, 1))
        data.ctrl[:] = self._loop.population.steer(everyone)[self._order[world]]


class AnyModel:
    """States from along an episode under random controls, as `kind = "mjcf"` goes through."""

    def __init__(self, model: mujoco.MjModel, seed: int) -> None:
        self.model, loop, rows = model, loops.PhysicsAlone(model, seed, is_arena=False), []
        for _ in range(scene.EPISODE_STEPS // loop.work):
            loop.step()
            rows.append([np.array(getattr(loop.data, name)) for name in States._fields])
        loop.check()
        np.random.default_rng(seed).shuffle(rows)
        self._states = States(*map(np.array, zip(*rows, strict=True)))

    def states(self, steered: bool) -> States:
        return self._states

    def policy(self, data: Any) -> Callable[[], object]:
        return lambda: None

    def steer(self, world: int, data: mujoco.MjData) -> None:
        """Its controls are held."""
