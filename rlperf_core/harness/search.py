"""Finding good settings with few probes."""

import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

from rlperf_core.harness.sampling import Clock

S = TypeVar("S", bound=Hashable)

# A probe is short, so a smaller gain than this is as likely to be luck.
_WORTHWHILE = 1.01


class Search(Generic[S]):
    """Remembers the rate of every setting that it has tried."""

    def __init__(self, probe: Callable[[S], float], clock: Clock = time.monotonic) -> None:
        self.rates: dict[S, float] = {}
        self._probe, self._clock = probe, clock

    def rate(self, setting: S) -> float:
        if setting not in self.rates:
            self.rates[setting] = self._probe(setting)
        return self.rates[setting]

    def climb(self, start: S, moves: Sequence[Callable[[S], S | None]], seconds: float) -> S:
        """Repeat each move while it pays, until none does or the time is spent."""
        deadline, best, moved = self._clock() + seconds, start, True
        while moved:
            moved = False
            for move in moves:
                while (candidate := move(best)) is not None:
                    if self._clock() >= deadline:
                        return best
                    if self.rate(candidate) < self.rate(best) * _WORTHWHILE:
                        break
                    best, moved = candidate, True
        return best

    def best_of(self, settings: Iterable[S]) -> S:
        return max(settings, key=self.rate)
