"""Is this value a loss, given the ones before it? docs/verdicts.md explains the rules.

Values become levels, in which a difference is a share of the rate and higher is better.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

from rlperf_core.analysis.thresholds import Thresholds
from rlperf_core.records.run import MetricVerdict, Rule

WINDOW = 30
# Chosen for about 0.2% false alarms on seed 1 of benchmarks/detector.py, which reports on seed 3.
_QUIET_BAR, _NOISY_BAR, _QUIET, _NOISY = 2.9, 6.0, 0.025, 0.035
_OUTLIER = 6.5
# The chance allowed for noise to raise any warning in a run, however many metrics it has.
_FALSE_ALARMS_PER_RUN = 0.04
_FALSE_ALARMS_PER_METRIC = 0.002
_TRUSTED_AFTER = 12  # Runs after which the assumed noise no longer counts.
_LASTING_RUNS, _DRIFT_RUNS, _DRIFT_GAP, _ANCHOR_RUNS = 3, 5, 9, 20
_MAD_TO_SIGMA = 1.4826


@dataclass(frozen=True)
class Assessment:
    verdict: MetricVerdict
    baseline: float | None = None
    loss: float = 0.0  # A share of the baseline's rate; negative for a gain.
    noise: float | None = None
    runs: int = 0
    rule: Rule | None = None
    margin: float = 0.0  # Sigmas beyond the bar; the change is outside the noise from 0.


def to_levels(values: Sequence[float], lower_is_better: bool = False) -> list[float]:
    sign = -1 if lower_is_better else 1
    centre = median(values[:-1] or values)
    if centre > 0 and min(values) >= 0:
        return [sign * math.log(max(value, centre * 1e-9)) for value in values]
    # Scores that reach below zero have no ratios; differences count against their usual size.
    size = abs(centre) or max(map(abs, values)) or 1.0
    return [sign * value / size for value in values]


def spread(levels: Sequence[float]) -> float:
    """Noise as a standard deviation that a few outliers do not inflate."""
    centre = median(levels)
    offsets = sorted((level - centre for level in levels), key=abs)
    rough = _MAD_TO_SIGMA * median(map(abs, offsets))
    # A far value is an outlier only while it is rare. More of them are a second level, which the
    # MAD alone would not see.
    rare = max(1, len(levels) // 8)
    kept = offsets[:-rare] + [x for x in offsets[-rare:] if abs(x) <= _OUTLIER * rough]
    if len(kept) < 3:
        return rough
    # Benchmark noise is lopsided, and it is the slow side that raises alarms.
    slow_side = 2 * sum(x * x for x in kept if x < 0)
    both_sides = sum(x * x for x in kept)
    return math.sqrt(max(both_sides, (slow_side + both_sides) / 2) / (len(kept) - 1))


def _noise_and_bar(levels: Sequence[float], assumed: float) -> tuple[float, float]:
    """The noise as a standard deviation, and how many of those a loss must be."""
    runs, centre = len(levels), median(levels)
    # Few runs can agree by luck, so their spread is widened, and the assumed noise is a floor.
    widening = 1 + 6 / runs**1.7
    floor = assumed * max(0.0, 1 - (runs - 1) / _TRUSTED_AFTER) * math.sqrt(1 + 1 / runs)
    noise = max(spread(levels) * widening, floor, 1e-9)
    # Noisy metrics have heavier tails, so they need more. That is read from the typical run: a
    # tail that the history shows is in `noise` already, and would otherwise count twice.
    typical = max(_MAD_TO_SIGMA * median(abs(x - centre) for x in levels) * widening, floor)
    noisiness = min(1.0, max(0.0, (typical - _QUIET) / (_NOISY - _QUIET)))
    return noise, _QUIET_BAR + (_NOISY_BAR - _QUIET_BAR) * noisiness


def loss_of(drop: float) -> float:
    return -math.expm1(min(-drop, 700)) + 1e-12  # So that a loss of exactly 5% reaches 5%.


def _is_known_dip(levels: Sequence[float], level: float) -> bool:
    """Whether the metric has fallen about this far before, and come back."""
    centre = median(levels)
    depth = centre - level
    last_normal = max(i for i, other in enumerate(levels) if centre - other <= depth / 3)
    return sum(0.7 * depth <= centre - other <= 1.5 * depth for other in levels[:last_normal]) >= 2


def assess(
    history: Sequence[float], value: float, limits: Thresholds, lower_is_better: bool = False
) -> Assessment:
    """`history` is oldest first, and holds only results that belong in a baseline."""
    if not history:
        return Assessment("new")
    # Only the two ends of a long history are ever consulted.
    if len(history) > _ANCHOR_RUNS + WINDOW + _DRIFT_GAP:
        history = [*history[:_ANCHOR_RUNS], *history[-WINDOW - _DRIFT_GAP :]]
    values = [*history, value]
    levels = to_levels(values, lower_is_better)

    def against(span: slice, level: float, rule: Rule, shrink: float = 1.0) -> Assessment:
        reference = levels[span]
        (noise, bar), centre = _noise_and_bar(reference, limits.noise), median(reference)
        return Assessment(
            "warn",
            baseline=median(values[span]),
            loss=loss_of(centre - levels[-1]),
            noise=noise,
            runs=len(reference),
            rule=rule,
            margin=abs(centre - level) / (noise * shrink) - bar,
        )

    def before(recent: int) -> slice:
        return slice(-WINDOW - recent, -recent)

    def slower_losses() -> Iterator[Assessment]:
        last = levels[-_LASTING_RUNS:]
        if len(history) >= _LASTING_RUNS + 2:
            drops = [median(levels[before(_LASTING_RUNS)]) - level for level in last]
            # Every run must be down: one outlier can carry a mean. Runs in a row share their
            # weather, so three of them are worth fewer than three independent ones.
            if loss_of(fmean(drops)) >= limits.lasting and min(drops) >= max(drops) / 8:
                yield against(before(_LASTING_RUNS), fmean(last), "lasting", shrink=0.7)
        if len(history) >= _DRIFT_GAP + 5:
            anchor = slice(min(_ANCHOR_RUNS, len(history) - _DRIFT_GAP))
            for span in (before(_DRIFT_GAP + 1), anchor):
                level = median(levels[-_DRIFT_RUNS:])
                found = against(span, level, "drift", shrink=0.85)
                if min(found.loss, loss_of(median(levels[span]) - level)) >= limits.warn:
                    yield found

    step = against(before(1), levels[-1], "step")
    if step.margin >= 0 and step.loss >= limits.fail:
        return replace(step, verdict="fail")
    losses = [found for found in slower_losses() if found.margin >= 0 and found.loss > 0]
    sudden = step.margin >= 0 and step.loss >= limits.warn
    if sudden and not _is_known_dip(levels[before(1)], levels[-1]):
        losses.insert(0, step)
    if losses:
        # A slide of many small steps fails too, once it is as deep as a sudden loss would be.
        deepest = max(losses, key=lambda found: found.loss)
        if deepest.loss >= limits.fail:
            return replace(deepest, verdict="fail")
        return replace(losses[0], margin=max(found.margin for found in losses))
    improved = step.margin >= 0 and step.loss <= -limits.warn
    return replace(step, verdict="improved" if improved else "ok", rule=None)


def within_run_noise(assessments: Mapping[str, Assessment]) -> set[str]:
    """The warnings that a run with this many metrics would raise by chance.

    Benjamini-Hochberg: a lone marginal loss among a hundred metrics is expected, several are not.
    Failures are exempt, since they are measured again instead.
    """
    tested = sum(found.verdict != "new" for found in assessments.values())
    ranked = sorted(
        (name for name, found in assessments.items() if found.verdict in ("warn", "fail")),
        key=lambda name: -assessments[name].margin,
    )
    kept = 0
    for rank, name in enumerate(ranked, 1):
        # Tails of real noise fall off exponentially, not as a bell curve's do.
        chance = _FALSE_ALARMS_PER_METRIC * math.exp(-assessments[name].margin)
        if chance <= _FALSE_ALARMS_PER_RUN * rank / tested:
            kept = rank
    return {name for name in ranked[kept:] if assessments[name].verdict == "warn"}
