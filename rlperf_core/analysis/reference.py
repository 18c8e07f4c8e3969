"""The level that a value is compared with, and the noise around it. It imports numpy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from rlperf_core.analysis.detector import ALIKE_TO, MAD_TO_SIGMA, STILL_DOWN, deviation
from rlperf_core.analysis.levels import HELD, Stretch, Values, jitter, middle, stretches

WINDOW = 30  # The runs that noise is read from.
# Chosen on every other series in name order, as benchmarks/detector.py splits them.
_QUIET_BAR, _NOISY_BAR, _QUIET, _NOISY = 2.9, 6.0, 0.025, 0.035
_TRUSTED_AFTER = 12  # Runs after which the assumed noise no longer counts.
_SLIDE = 6  # Runs that noise puts in falling order once in 720 times.
_RETURNS, _TIME_AWAY, _RETURNS_WITHIN = 2, 0.2, 100
_OUTLIER = 6.5  # Scaled median absolute deviations, beyond which a run is a spike and no noise.
_WIDENING, _WIDENING_FADES = 6, 1.7  # Spread counts 1.9 times from 3 runs, and 1.1 times from 11.
_LUCK = 2  # Standard errors that a level is marked down by when the best is chosen.


@dataclass(frozen=True)
class Reference:
    level: Stretch
    parts: list[Stretch]  # Of the whole history.
    noise: float  # A standard deviation.
    bar: float  # How many of those a loss must be.


def find_reference(history: Sequence[float], value: float, assumed: float) -> Reference:
    values, runs = np.asarray(history), len(history)
    floor = assumed * max(0.0, 1 - (runs - 1) / _TRUSTED_AFTER) * math.sqrt(1 + 1 / runs)
    parts = stretches(values, floor)
    held = [part for part in parts if part.runs >= HELD]
    level = _before_the_fall(values, _best(held, value, jitter(values))) if held else _start(values)
    so_far = [*(part for part in held if part.end <= level.start), level]
    # From within the reference and the levels before it, so that a loss cannot hide itself.
    within = np.concatenate([values[a:b] - centre for a, b, centre in so_far])[-WINDOW:]
    # Few runs can agree by luck, so their spread is widened, and the assumed noise is a floor.
    widening = 1 + _WIDENING / len(within) ** _WIDENING_FADES
    spread, typical = _spread(within), MAD_TO_SIGMA * middle(np.abs(within))
    if len(within) >= HELD and (np.diff(within) < 0).all():  # A slide, and not noise.
        spread = typical = jitter(within)
    lately = jitter(values[-WINDOW:]) if runs - level.end >= _TRUSTED_AFTER else 0
    # Noisy metrics have heavier tails, so they need more. That is read from the typical run: a
    # tail that the history shows is in the noise already, and would otherwise count twice.
    noisiness = (max(typical, floor, lately) - _QUIET) / (_NOISY - _QUIET)
    if level[:2] == (0, HELD) and runs >= _SLIDE and (np.diff(values[:_SLIDE]) < 0).all():
        level = Stretch(0, 1, float(values[0]))  # It has slid from its first run.
    return Reference(
        level,
        parts,
        noise=max(spread * widening, floor, lately, 1e-9),
        bar=_QUIET_BAR + (_NOISY_BAR - _QUIET_BAR) * min(1.0, max(0.0, noisiness)),
    )


def _before_the_fall(values: Values, level: Stretch) -> Stretch:
    """Return the level without last runs that are each a new low: they may begin a loss."""
    start, end = level.start, level.end
    while end - start > HELD and values[end - 1] < values[start : end - 1].min():
        end -= 1
    return Stretch(start, end, middle(values[start:end]))


def _start(values: Values) -> Stretch:
    """Return the first runs, which are the reference of a history that has never held still."""
    return Stretch(0, len(first := values[:HELD]), middle(first))


def _best(held: list[Stretch], value: float, noise: float) -> Stretch:
    """Return the highest level that the history does not keep leaving for about `value`."""
    ranked = sorted(held, key=lambda level: _LUCK * noise / math.sqrt(level.runs) - level.centre)
    return next((level for level in ranked if not _alternates(held, level, value)), ranked[-1])


def _alternates(held: list[Stretch], level: Stretch, value: float) -> bool:
    """Whether the history keeps leaving this level for about `value`, and coming back."""
    if (depth := level.centre - value) <= 0:
        return False
    # Levels that last for months are changes that came and went, and no habit.
    lately = [part for part in held if part.end > held[-1].end - _RETURNS_WITHIN]
    visits = [
        (is_up, sum(part.runs for part in parts))
        for is_up, parts in groupby(
            (part for part in lately if level.centre - part.centre <= ALIKE_TO * depth),
            key=lambda part: level.centre - part.centre < STILL_DOWN * depth,
        )
    ]
    ups = [at for at, (is_up, _) in enumerate(visits) if is_up]
    between = visits[ups[0] : ups[-1] + 1] if ups else []
    away = sum(runs for is_up, runs in between if not is_up)
    return len(ups) > _RETURNS and away >= _TIME_AWAY * sum(runs for _, runs in between)


def _spread(offsets: Values) -> float:
    """A standard deviation that spikes do not inflate."""
    rough = MAD_TO_SIGMA * middle(np.abs(offsets))
    kept = offsets[np.abs(offsets) <= _OUTLIER * rough]
    return deviation(kept.tolist()) if len(kept) >= HELD else rough
