"""Five robots and three pieces of food in a walled world, and what the robots sense."""

from collections.abc import Iterable

import mujoco
import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

ROBOTS, FOODS = 5, 3
INPUTS, HIDDEN, OUTPUTS = 5, 3, 2
EPISODE_STEPS = 1000
HALF_WORLD = 5.0
# Where in qpos the x, and the y, of each robot and then each piece of food are.
_PLACES = np.r_[0 : 3 * ROBOTS : 3, 3 * ROBOTS : 3 * ROBOTS + 2 * FOODS : 2] + np.array([[0], [1]])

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


def build() -> mujoco.MjModel:
    return mujoco.MjModel.from_xml_string(f"""
<mujoco>
  <option timestep="0.01"/>
  <worldbody>
    <geom type="plane" size="5 5 1"/>{_WALLS}
    {"".join(map(_ROBOT.format, range(ROBOTS)))}{_FOOD * FOODS}
  </worldbody>
  <actuator>{"".join(map(_WHEELS.format, range(ROBOTS)))}</actuator>
</mujoco>""")


def starting_positions(rng: np.random.Generator) -> Array:
    """Bodies at random places on a grid that is wide enough to keep them apart."""
    cells = rng.choice(25, ROBOTS + FOODS, replace=False)
    places = (np.stack(np.divmod(cells, 5), axis=1) - 2) * 1.8
    robots = np.column_stack((places[:ROBOTS], rng.uniform(-np.pi, np.pi, ROBOTS)))
    return np.concatenate((robots.ravel(), places[ROBOTS:].ravel()))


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

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self.first = rng.normal(size=(INPUTS, HIDDEN, size))
        self.first_bias = rng.normal(size=(HIDDEN, 1, size))
        self.second = rng.normal(size=(HIDDEN, OUTPUTS, size))
        self.second_bias = rng.normal(size=(OUTPUTS, 1, size))

    def steer(self, qpos: Array) -> Array:
        """Wheel commands of shape (individuals, robots × 2), by `sense` and each network."""
        joints = np.ascontiguousarray(qpos.T)  # Individuals go last, so inner loops are long.
        x, y = joints[_PLACES]
        across, up = x[:, None] - x[:ROBOTS], y[:, None] - y[:ROBOTS]
        pull = np.square(across)
        pull += np.square(up)
        pull += 0.25
        np.reciprocal(pull, out=pull)
        across *= pull
        up *= pull
        heading = joints[2 : 3 * ROBOTS : 3]
        cos, sin = np.cos(heading), np.sin(heading)
        inputs = []
        for bodies in (slice(ROBOTS, None), slice(ROBOTS)):
            to_x, to_y = across[bodies].sum(axis=0), up[bodies].sum(axis=0)
            inputs += [to_x * cos + to_y * sin, to_y * cos - to_x * sin]
        inputs.append((x[:ROBOTS] * cos + y[:ROBOTS] * sin) / HALF_WORLD)
        hidden = _layer(inputs, self.first, self.first_bias)
        hidden -= np.tanh(hidden)  # Tanhshrink
        wheels: Array = np.tanh(_layer(hidden, self.second, self.second_bias))
        return wheels.T.reshape(len(qpos), -1)


def _layer(inputs: Iterable[Array], weights: Array, bias: Array) -> Array:
    return sum((each * weight[:, None] for each, weight in zip(inputs, weights, strict=True)), bias)
