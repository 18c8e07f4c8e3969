"""Where a history moved to a new level."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import median

from rlperf_core.analysis.detector import spread, to_levels

_SHORTEST, _SMALLEST, _SIGMAS = 3, 0.03, 6.0


@dataclass(frozen=True)
class ChangePoint:
    index: int  # Of the first value at the new level.
    before: float
    after: float

    @property
    def change(self) -> float:
        return self.after / self.before - 1 if self.before else 0.0


def change_points(values: Sequence[float]) -> list[ChangePoint]:
    """Binary segmentation. A level must last three runs and differ by 3% to count."""
    if len(values) < 2 * _SHORTEST:
        return []
    levels = to_levels(values)
    # Differences between neighbours see the noise but hardly the steps.
    noise = max(spread([b - a for a, b in pairwise(levels)]) / math.sqrt(2), 1e-4)
    smooth = [median(levels[max(0, i - 2) : i + 3]) for i in range(len(levels))]
    # Outliers are pulled in, and the rest keep their own noise.
    tamed = [min(max(x, s - 2 * noise), s + 2 * noise) for x, s in zip(levels, smooth, strict=True)]
    sums = [0.0, *accumulate(tamed)]

    def strength(start: int, cut: int, end: int) -> float:
        left, right = cut - start, end - cut
        gap = (sums[cut] - sums[start]) / left - (sums[end] - sums[cut]) / right
        return abs(gap) / noise / math.sqrt(1 / left + 1 / right)

    cuts, spans = [0, len(values)], [(0, len(values))]
    while spans:
        start, end = spans.pop()
        candidates = range(start + _SHORTEST, end - _SHORTEST + 1)
        score, cut = max(((strength(start, at, end), at) for at in candidates), default=(0, 0))
        if score >= _SIGMAS:
            cuts.append(cut)
            spans += [(start, cut), (cut, end)]
    cuts.sort()
    points = (
        ChangePoint(cut, median(values[start:cut]), median(values[cut:end]))
        for start, cut, end in zip(cuts, cuts[1:], cuts[2:], strict=False)
    )
    return [point for point in points if abs(point.change) >= _SMALLEST]
