"""What `rlperf ab` found."""

from typing import Literal

from rlperf_core.records.base import Model, Shown

AB = "ab"  # The profile of its records.
Answer = Literal["faster", "slower", "same", "inconclusive"]


class Pair(Model):
    """One figure from each command, taken one straight after the other."""

    a: float
    b: float
    first: Literal["a", "b"]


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
    contention: str | None = None
    error: str | None = None
    short_error: str | None = None  # The same without the command's last lines.
    last_lines: list[str] = []

    @property
    def unit(self) -> str:
        return "" if self.pattern else "steps/s" if self.watched_seconds else "s"

    @property
    def ratios(self) -> list[float]:
        return [p.a / p.b if self.lower_is_better else p.b / p.a for p in self.pairs]
