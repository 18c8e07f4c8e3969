"""What `rlperf ab` found."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from pydantic import Field

from rlperf_core.records.base import Model, Shown

AB = "ab"  # The profile of its records.
Answer = Literal["faster", "slower", "same", "inconclusive"]


class Pair(Model):
    """One figure from each command, taken one straight after the other."""

    a: float
    b: float
    first: Literal["a", "b"]


def ratios_of(pairs: Sequence[Pair], lower_is_better: bool) -> list[float]:
    """B's rate over A's. For a score that reaches 0, a difference counts against its usual size."""
    if all(p.a > 0 and p.b > 0 for p in pairs):
        return [p.a / p.b if lower_is_better else p.b / p.a for p in pairs]
    size = fmean(max(abs(p.a), abs(p.b)) for p in pairs) or 1.0
    gains = ((p.a - p.b if lower_is_better else p.b - p.a) / size for p in pairs)
    return [math.exp(max(-50, min(gain, 50))) for gain in gains]


class Figure(Model):
    """One of several figures that the commands print."""

    pattern: str
    lower_is_better: bool = False
    verdict: Answer = "inconclusive"
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    pairs: list[Pair] = []


class AbResult(Shown):
    id: str  # Of its record.
    a: str
    b: str
    pattern: str | None = None
    watched_seconds: float | None = None  # With neither, the figures are seconds of wall time.
    lower_is_better: bool = True
    margin: float = 0.03
    verdict: Answer = "inconclusive"
    ratio: float | None = None  # B's rate over A's.
    low: float | None = None
    high: float | None = None
    stopped: Literal["clear", "budget", "interrupted", "error"] = "budget"
    seconds: float = 0.0
    pairs: list[Pair] = []
    # With several patterns. The fields above are then those of the one that decides the verdict.
    figures: list[Figure] = Field([], exclude_if=lambda figures: not figures)
    contention: str | None = None
    error: str | None = None
    short_error: str | None = None  # The same without the command's last lines.
    last_lines: list[str] = []

    @property
    def unit(self) -> str:
        return "" if self.pattern else "steps/s" if self.watched_seconds else "s"

    @property
    def ratios(self) -> list[float]:
        return ratios_of(self.pairs, self.lower_is_better)
