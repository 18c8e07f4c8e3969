"""Is B faster than A, given pairs of figures? docs/your-training.md explains the method."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit

from rlperf_core.records.ab import Answer

# Every look at the pairs is a chance to be wrong. Half of the 1% is shared among these early ones
# and the last look has the rest, so all their intervals hold together 99 times in 100.
LOOKS = (6, 10, 16, 24, 36, 54, 80, 128, 256, 512, 1024, 2048)
MOST_PAIRS = 4096
_ERROR = 0.01
# A host that changes speed within a pair makes an outlier. Among few pairs, trimming those would
# make the interval too narrow.
_TRIM, _TRIM_FROM = 0.2, 16
_FEWEST = 3


class Estimate(NamedTuple):
    ratio: float
    low: float | None = None
    high: float | None = None

    def answer(self, margin: float) -> Answer:
        if self.low is None or self.high is None:
            return "inconclusive"
        if 1 - margin <= self.low and self.high <= 1 + margin:
            return "same"
        return "faster" if self.low > 1 else "slower" if self.high < 1 else "inconclusive"

    def is_clear(self, margin: float) -> bool:
        """A difference that looks smaller than the margin may yet turn out to be `same`."""
        answer = self.answer(margin)
        return answer == "same" or (answer != "inconclusive" and abs(self.ratio - 1) > margin)


def estimate(ratios: Sequence[float], is_last: bool) -> Estimate:
    """A trimmed mean of the logs, with Tukey and McLaughlin's interval.

    scipy's trimmed_mean_ci raises when there is nothing to trim.
    """
    logs = np.sort(np.log(ratios))
    cut = int(_TRIM * len(logs)) * (len(logs) >= _TRIM_FROM)
    kept = logs[cut : len(logs) - cut]
    centre, size = kept.mean(), len(kept)
    if size < _FEWEST:
        return Estimate(math.exp(centre))
    deviation = math.sqrt(logs.clip(kept[0], kept[-1]).var() * len(logs) / size / (size - 1))
    error = _ERROR / 2 / (1 if is_last else len(LOOKS))
    reach = min(100, deviation * stdtrit(size - 1, 1 - error / 2))
    return Estimate(*(math.exp(centre + side * reach) for side in (0, -1, 1)))


def who_goes_first(rng: random.Random) -> Iterator[Literal["a", "b"]]:
    """Each leads one of every two pairs, so neither gains from its place or from a steady drift."""
    leaders: list[Literal["a", "b"]] = ["a", "b"]
    while True:
        yield from rng.sample(leaders, 2)
