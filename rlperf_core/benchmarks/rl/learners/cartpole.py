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
        self.reset()

    def reset(self) -> None:
        self.state.uniform_(-0.05, 0.05)
        self.age.zero_()

    def advance(self, push_right: Tensor) -> tuple[Tensor, Tensor]:
        """One step, with actions as 0.0 or 1.0. Returns which carts fell and which timed out."""
        x, velocity, angle, spin = self.state
        sin, cos = angle.sin(), angle.cos()
        shove = push_right * (2 * _FORCE / _MASS) - _FORCE / _MASS
        shove.addcmul_(spin.square(), sin, value=_POLE_MASS * _HALF_POLE / _MASS)
        inertia = cos.square().mul_(-_HALF_POLE * _POLE_MASS / _MASS).add_(_HALF_POLE * 4 / 3)
        swing = (sin * _GRAVITY).addcmul_(cos, shove, value=-1).div_(inertia)
        shove.addcmul_(swing, cos, value=-_POLE_MASS * _HALF_POLE / _MASS)
        self.state.add_(torch.stack((velocity, shove, spin, swing)), alpha=_TAU)
        self.age.add_(1)
        return (x.abs() > _MAX_X) | (angle.abs() > _MAX_ANGLE), self.age >= MAX_STEPS

    def restart(self, ended: Tensor, fresh: Tensor) -> None:
        """Put the carts that ended into their columns of `fresh`."""
        torch.where(ended, fresh, self.state, out=self.state)
        self.age.masked_fill_(ended, 0)
