"""The last row of a table against the rows above it, by the same rules as a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from rlperf_core.analysis.detector import assess
from rlperf_core.analysis.diagnose import overall
from rlperf_core.analysis.judge import apply_assessments
from rlperf_core.analysis.thresholds import Override, thresholds_for
from rlperf_core.records.run import Finding, Metric, RunVerdict

# Only a recent failure can still be lasting; older rows enter the baseline as they are.
_REPLAYED_ROWS = 60


@dataclass(frozen=True)
class Series:
    unit: str
    lower_is_better: bool
    values: Sequence[float | None]


class Check(BaseModel):
    verdict: RunVerdict
    metrics: dict[str, Metric]
    findings: list[Finding]
    analysis: list[str]


def check(columns: Mapping[str, Series], overrides: Mapping[str, Override]) -> Check:
    metrics, assessments = {}, {}
    for name, series in columns.items():
        if (value := series.values[-1]) is None:
            continue
        limits = thresholds_for(name, overrides)
        above = [earlier for earlier in series.values[:-1] if earlier is not None]
        # As with runs, rows that would have failed stay out, so a lasting fault keeps failing.
        # The first rows are taken on trust: one of them may be the outlier.
        trusted = max(5, len(above) - _REPLAYED_ROWS)
        history = above[:trusted]
        # Where all values lie closer together than a failure, there is nothing to replay.
        narrow = min(above, default=1) > (1 - limits.fail) * max(above, default=1) > 0
        for earlier in above[trusted:]:
            if narrow or assess(history, earlier, limits, series.lower_is_better).verdict != "fail":
                history.append(earlier)
        metrics[name] = Metric(
            value=value, unit=series.unit, lower_is_better=series.lower_is_better
        )
        assessments[name] = assess(history, value, limits, series.lower_is_better)
    findings = apply_assessments(metrics, assessments)
    findings.sort(key=lambda finding: finding.severity != "fail")
    verdict: RunVerdict = findings[0].severity if findings else "pass"
    return Check(
        verdict=verdict, metrics=metrics, findings=findings, analysis=list(overall(metrics))
    )
