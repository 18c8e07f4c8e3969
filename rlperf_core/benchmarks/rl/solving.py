"""The time that a training takes to reach a score."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from rlperf_core.records.results import Curve, Measurement, Point


class Solution(NamedTuple):
    seconds: float
    steps: int
    real_return: float
    curve: list[Point]


def solving_figures(solved: Sequence[Solution]) -> dict[str, Measurement | Curve]:
    """Return the figures of one solution for each seed, by the suffixes of their names."""
    seconds = sorted(solution.seconds for solution in solved)
    return {
        "solve_seconds": Measurement(
            value=median(seconds), unit="s", low=seconds[0], high=seconds[-1]
        ),
        "solve_steps": Measurement(value=median(s.steps for s in solved), unit="steps"),
        "solved_seeds": Measurement(value=len(solved), unit="seeds"),
        "eval_return": Measurement(value=min(s.real_return for s in solved), unit="return"),
        "learning": Curve(x="steps", unit="return", points=solved[0].curve),
    }
