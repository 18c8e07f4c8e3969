"""Figures that others have published, to stand beside measured ones. They are never judged."""

from collections.abc import Collection
from dataclasses import dataclass, replace

Rates = dict[str, float]
_HAND_REPORT = (
    "a user's report: time per 8192² product; its bandwidth appears to be one cold pageable copy"
)
_ENVPOOL = (
    "EnvPool's benchmark page (envpool 0.4.0): the highest Pong frames/s of a sweep, with "
    "linear resizing"
)
_SEARCHED = ("atari.envpool_sync", "atari.envpool_async", "atari.envpool_numa")
_ENGINES = "forloop subprocess sample_factory envpool_sync envpool_async envpool_numa"


@dataclass(frozen=True)
class Published:
    title: str
    method: str
    figures: Rates
    are_highest: bool = False  # Of a sweep over settings.

    def beside(self, ours: Collection[str]) -> "Published":
        """A highest rate belongs beside our best setting, wherever we looked for one."""
        best = {name: f"{name}.best" for name in self.figures if self.are_highest}
        moved = {best[n] if best.get(n) in ours else n: value for n, value in self.figures.items()}
        method = self.method
        if any(name in best and name in ours and name in _SEARCHED for name in moved):
            method += ". These runs did not search for their best setting, as `standard` does"
        return replace(self, figures=moved, method=method)


def _card(title: str, fp32_seconds: float, bf16_seconds: float, rest: Rates) -> Published:
    matmul: dict[str, float] = {}
    for name, seconds in (("gpu0.matmul.fp32", fp32_seconds), ("gpu0.matmul.bf16", bf16_seconds)):
        matmul |= {name: 2 * 8192**3 / 1e12 / seconds, f"{name}.seconds": seconds}
    return Published(title, _HAND_REPORT, matmul | rest)


def _atari(title: str, *rates: float) -> Published:
    figures = dict(zip((f"atari.{engine}" for engine in _ENGINES.split()), rates, strict=False))
    return Published(title, _ENVPOOL, figures, are_highest=True)


PUBLISHED = {
    "rtx-5090": _card(
        "RTX 5090",
        0.0175,
        0.0053,
        {"gpu0.h2d.pageable": 14.59, "rl.ppo.reference.cuda": 813, "rl.mappo.reference.cuda": 1012},
    ),
    "rtx-5060-ti": _card(
        "RTX 5060 Ti", 0.0665, 0.0228, {"gpu0.h2d.pageable": 12.8, "rl.actor_critic.cuda": 251}
    ),
    "i7-8750h": _atari("i7-8750H, 12 threads", 4876, 18249, 27035, 40791, 50513),
    "tpu-vm": _atari("TPU-VM, 96 threads", 3817, 42885, 192074, 175938, 352243, 367799),
    "apollo": _atari("EPYC 7352, 96 threads", 4053, 19560, 262963, 159191, 410941, 458414),
    "dgx-a100": _atari("DGX A100, 256 threads", 4336, 79509, 639389, 470170, 845537, 1060371),
}
