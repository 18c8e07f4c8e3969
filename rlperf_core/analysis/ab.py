"""Is B faster than A, given pairs of figures? docs/your-training.md explains the method."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from rlperf_core.records.ab import Answer

# Every look at the pairs is a chance to be wrong. Half of the 1% is shared among these early ones,
# and the last look has all that they did not use, so their intervals hold together 99 times in 100.
LOOKS = (6, 10, 16, 24, 36, 54, 80, 128, 256, 512, 1024, 2048)
MOST_PAIRS = 4096
_ERROR = 0.01
# A host that changes speed within a pair makes an outlier. Among few pairs, trimming those would
# make the interval too narrow.
_TRIM, _TRIM_FROM = 0.2, 16
_FEWEST = 3
_SHIFTS = 201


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


def estimate(
    ratios: Sequence[float], is_last: bool, rates_of_a: Sequence[float] | None = None
) -> Estimate:
    """With A's own rates, it can tell which runs the host left alone."""
    logs, share = np.log(ratios), _ERROR / 2 / len(LOOKS)
    error = _ERROR - share * sum(look <= len(logs) for look in LOOKS) if is_last else share
    if len(logs) < _FEWEST:
        return Estimate(math.exp(logs.mean()))
    if rates_of_a is None or len(logs) < _TRIM_FROM:
        centre, low, high = _trimmed(logs, error)
    else:
        # Each method has half of the error, so it is safe to choose between them afterwards.
        centre, low, high = _trimmed(logs, error / 2)
        shifts = np.linspace(centre - (high - low), centre + (high - low), _SHIFTS)
        fast = _by_fast_runs(np.log(rates_of_a), logs, shifts, error / 2)
        if low <= fast[0] <= high and fast[2] - fast[1] < high - low:
            centre, low, high = fast
    # Both make light of slow runs, yet those may be one command's own doing.
    return Estimate(*map(math.exp, (centre, min(low, logs.mean()), max(high, logs.mean()))))


def _trimmed(logs: NDArray[np.float64], error: float) -> tuple[float, float, float]:
    """A trimmed mean, with Tukey and McLaughlin's interval.

    scipy's trimmed_mean_ci raises when there is nothing to trim.
    """
    cut = int(_TRIM * len(logs)) * (len(logs) >= _TRIM_FROM)
    kept = np.sort(logs)[cut : len(logs) - cut]
    centre, size = kept.mean(), len(kept)
    deviation = math.sqrt(logs.clip(kept[0], kept[-1]).var() * len(logs) / size / (size - 1))
    reach = min(100, deviation * stdtrit(size - 1, 1 - error / 2))
    return centre, centre - reach, centre + reach


def _by_fast_runs(
    a: NDArray[np.float64], gains: NDArray[np.float64], shifts: NDArray[np.float64], error: float
) -> tuple[float, float, float]:
    """The shift of B that leaves the two level, and the span of those that a rank test allows.

    A busy host only ever slows a run, so the fastest runs say most. Savage's scores weigh them so.
    """
    count = len(a)
    rates = np.hstack(np.broadcast_arrays(a, a + gains - shifts[:, None]))
    scores = -np.log(np.arange(2 * count, 0, -1))[rates.argsort().argsort()]
    ahead = scores[:, count:] - scores[:, :count]
    # For each shift, B's lead in score over its partners, in standard errors.
    leads = ahead.mean(axis=1) * math.sqrt(count) / ahead.std(axis=1, ddof=1)
    limit = stdtrit(count - 1, 1 - error / 2)
    too_low = np.logical_and.accumulate(leads > limit)
    too_high = np.logical_and.accumulate(leads[::-1] < -limit)
    middle = shifts[min(int((leads > 0).sum()), len(shifts) - 1)]
    return middle, shifts[max(too_low.sum() - 1, 0)], shifts[-max(too_high.sum(), 1)]


def who_goes_first(rng: random.Random) -> Iterator[Literal["a", "b"]]:
    """Each leads one of every two pairs, so neither gains from its place or from a steady drift."""
    leaders: list[Literal["a", "b"]] = ["a", "b"]
    while True:
        yield from rng.sample(leaders, 2)
