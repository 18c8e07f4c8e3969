"""CartPole-v1 as tensors: many carts, no branches and no host round trips."""

import math

import torch
from torch import Tensor

_GRAVITY, _CART_MASS, _POLE_MASS, _HALF_POLE, _FORCE, _TAU = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
_MASS = _CART_MASS + _POLE_MASS
_MAX_X, _MAX_ANGLE = 2.4, math.radians(12)
MAX_STEPS = 500


class CartPoles:
    """`state` has one row each for position, velocity, angle and angular velocity.

    Every update is in place, so that a CUDA graph can replay it.
    """

    def __init__(
        self, count: int, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        self.state = torch.empty(4, count, device=device, dtype=dtype)
        self.age = torch.zeros(count, device=device, dtype=dtype)

        def constant(*values: float) -> Tensor:
            return torch.tensor(values, device=device, dtype=dtype)

        # torch would make a tensor of a plain number at each use, which costs as much as the sum.
        self._push_left, self._inertia = constant(-_FORCE / _MASS), constant(_HALF_POLE * 4 / 3)
        self._one, self._last_step = constant(1), constant(MAX_STEPS)
        self._limits = constant(_MAX_X, _MAX_ANGLE)[:, None]
        self.reset()

    def reset(self) -> None:
        self.state.uniform_(-0.05, 0.05)
        self.age.zero_()

    def advance(self, push_right: Tensor) -> tuple[Tensor, Tensor]:
        """One step, with actions as 0.0 or 1.0. Returns which carts fell and which timed out."""
        x, velocity, angle, spin = self.state.unbind()
        sin, cos = angle.sin(), angle.cos()
        shove = torch.add(self._push_left, push_right, alpha=2 * _FORCE / _MASS)
        shove.addcmul_(spin * spin, sin, value=_POLE_MASS * _HALF_POLE / _MASS)
        inertia = torch.addcmul(self._inertia, cos, cos, value=-_HALF_POLE * _POLE_MASS / _MASS)
        swing_in_g = sin.addcmul_(cos, shove, value=-1 / _GRAVITY).div_(inertia)
        shove.addcmul_(swing_in_g, cos, value=-_GRAVITY * _POLE_MASS * _HALF_POLE / _MASS)
        x.add_(velocity, alpha=_TAU)
        angle.add_(spin, alpha=_TAU)
        velocity.add_(shove, alpha=_TAU)
        spin.add_(swing_in_g, alpha=_GRAVITY * _TAU)
        off_track, toppled = (self.state[::2].abs() > self._limits).unbind()
        return off_track | toppled, self.age.add_(self._one) >= self._last_step

    def restart(self, ended: Tensor, fresh: Tensor) -> None:
        """Put the carts that ended into their columns of `fresh`."""
        torch.where(ended, fresh, self.state, out=self.state)
        self.age.masked_fill_(ended, 0)
