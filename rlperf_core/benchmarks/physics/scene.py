"""Five robots and three pieces of food in a walled world, and what the robots sense."""

import mujoco
import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[np.float64]

ROBOTS, FOODS = 5, 3
INPUTS, HIDDEN, OUTPUTS = 5, 3, 2
EPISODE_STEPS = 1000
HALF_WORLD = 5.0
# Where in qpos the x, and the y, of each robot and then each piece of food are.
_PLACES = np.r_[0 : 3 * ROBOTS : 3, 3 * ROBOTS : 3 * ROBOTS + 2 * FOODS : 2] + np.array([[0], [1]])
_SENSED = np.r_[_PLACES.ravel(), 2 : 3 * ROBOTS : 3]  # And then each robot's heading.
_GRID = (np.array(np.divmod(np.arange(25), 5)) - 2) * 1.8

# Bodies slide and turn in the plane. A wheel is a force at the robot's side, and the joints'
# damping stands for the ground's drag.
_ROBOT = """
<body pos="0 0 0.18">
  <joint type="slide" axis="1 0 0" damping="20"/><joint type="slide" axis="0 1 0" damping="20"/>
  <joint type="hinge" axis="0 0 1" damping="1"/>
  <geom type="sphere" size="0.175" mass="10"/>
  <site name="left{0}" pos="0 0.15 0"/><site name="right{0}" pos="0 -0.15 0"/>
</body>"""
_WHEELS = """
<motor site="left{0}" gear="15 0 0 0 0 0"/><motor site="right{0}" gear="15 0 0 0 0 0"/>"""
_FOOD = """
<body pos="0 0 0.18">
  <joint type="slide" axis="1 0 0" damping="60"/><joint type="slide" axis="0 1 0" damping="60"/>
  <geom type="cylinder" size="0.5 0.17" mass="20"/>
</body>"""
_WALLS = "".join(
    f'<geom type="plane" size="5 1 1" pos="{-HALF_WORLD * x} {-HALF_WORLD * y} 0" '
    f'zaxis="{x} {y} 0"/>'
    for x, y in ((1, 0), (-1, 0), (0, 1), (0, -1))
)


XML = f"""
<mujoco>
  <option timestep="0.01"/>
  <worldbody>
    <geom type="plane" size="5 5 1"/>{_WALLS}
    {"".join(map(_ROBOT.format, range(ROBOTS)))}{_FOOD * FOODS}
  </worldbody>
  <actuator>{"".join(map(_WHEELS.format, range(ROBOTS)))}</actuator>
</mujoco>"""


def build() -> mujoco.MjModel:
    return mujoco.MjModel.from_xml_string(XML)


def starting_positions(rng: np.random.Generator) -> Array:
    """Bodies at random places on a grid that is wide enough to keep them apart."""
    qpos = np.empty(len(_SENSED))
    qpos[_PLACES] = _GRID[:, rng.choice(25, ROBOTS + FOODS, replace=False)]
    qpos[_SENSED[-ROBOTS:]] = rng.uniform(-np.pi, np.pi, ROBOTS)
    return qpos


def sense(qpos: Array) -> Array:
    """Each robot's five inputs, from joint positions of shape (nq,) or (individuals, nq).

    They are the pull of the food and of the other robots, ahead and to the left, and how far
    outward the robot is heading.
    """
    # Individuals go last, so that NumPy's inner loops are long.
    joints = qpos.T
    places = joints[_PLACES]
    heading = joints[2 : 3 * ROBOTS : 3]
    offsets = places[:, :, None] - places[:, None, :ROBOTS]
    offsets *= 1 / (offsets[0] ** 2 + offsets[1] ** 2 + 0.25)
    food, robots = offsets[:, ROBOTS:].sum(axis=1), offsets[:, :ROBOTS].sum(axis=1)
    x, y = np.stack((food, robots, places[:, :ROBOTS] / HALF_WORLD), axis=1)
    cos, sin = np.cos(heading), np.sin(heading)
    ahead, left = x * cos + y * sin, y * cos - x * sin
    return np.stack((ahead[0], left[0], ahead[1], left[1], ahead[2])).T


class Population:
    """One 5→3→2 network for each individual; an individual's five robots share it."""

    def __init__(self, size: int, rng: np.random.Generator, dtype: DTypeLike = np.float64) -> None:
        self.first = rng.normal(size=(INPUTS, HIDDEN, size))
        self.first_bias = rng.normal(size=(HIDDEN, 1, size))
        self.second = rng.normal(size=(HIDDEN, OUTPUTS, size))
        self.second_bias = rng.normal(size=(OUTPUTS, 1, size))
        # The order in which `steer` has the inputs: all that is ahead, then all that is left.
        first = self.first[[0, 2, 4, 1, 3]] / np.reshape([1, 1, HALF_WORLD, 1, 1], (-1, 1, 1))
        layers = (first, self.first_bias, self.second, self.second_bias)
        self._layers = [each.astype(dtype) for each in layers]
        self._offsets = np.empty((2, ROBOTS + FOODS, ROBOTS, size), dtype)
        self._pull = np.empty((ROBOTS + FOODS, ROBOTS, size), dtype)
        self._towards, self._seen = np.empty((2, 2, 3, ROBOTS, size), dtype)

    def steer(self, qpos: Array, out: Array | None = None) -> Array:
        """Wheel commands of shape (individuals, robots × 2), by `sense` and each network.

        Individuals go last, so that inner loops are long. Buffers are reused, since fresh ones
        would push the physics out of the cache.
        """
        offsets, pull, towards, seen = self._offsets, self._pull, self._towards, self._seen
        joints = qpos.T.astype(pull.dtype, order="C").take(_SENSED, axis=0)
        places, heading = joints[:-ROBOTS].reshape(2, ROBOTS + FOODS, -1), joints[-ROBOTS:]
        np.subtract(places[:, :, None], places[:, None, :ROBOTS], out=offsets)
        np.einsum("cbrn,cbrn->brn", offsets, offsets, out=pull)
        pull += 0.25
        np.reciprocal(pull, out=pull)
        for at, bodies in enumerate((slice(ROBOTS, None), slice(ROBOTS))):
            np.einsum("cbrn,brn->crn", offsets[:, bodies], pull[bodies], out=towards[:, at])
        towards[:, 2] = places[:, :ROBOTS]
        np.multiply(towards, np.cos(heading), out=seen)
        towards *= np.sin(heading)
        seen[0] += towards[1]
        seen[1] -= towards[0]
        first, first_bias, second, second_bias = self._layers
        hidden = np.einsum("irn,ihn->hrn", seen.reshape(6, ROBOTS, -1)[:INPUTS], first)
        hidden += first_bias
        hidden -= np.tanh(hidden)  # Tanhshrink
        wheels: Array = np.einsum("hrn,hon->orn", hidden, second)
        wheels += second_bias
        np.tanh(wheels, out=wheels)
        out = np.empty((len(qpos), ROBOTS * OUTPUTS), pull.dtype) if out is None else out
        for wheel in range(OUTPUTS):
            out[:, wheel::OUTPUTS] = wheels[wheel].T
        return out
