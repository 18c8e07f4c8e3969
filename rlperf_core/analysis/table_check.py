"""The last row of a table against the rows above it, by the same rules as a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from rlperf_core.analysis.detector import assess
from rlperf_core.analysis.diagnose import overall
from rlperf_core.analysis.judge import Policy, assessed
from rlperf_core.records.judgement import verdict_of
from rlperf_core.records.results import BenchmarkResult, Measurement
from rlperf_core.records.run import Finding, Metric, Record, RunVerdict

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


def check(columns: Mapping[str, Series], policy: Policy) -> Check:
    last = {
        name: Measurement(
            value=value, unit=series.unit, judged=True, lower_is_better=series.lower_is_better
        )
        for name, series in columns.items()
        if (value := series.values[-1]) is not None
    }
    row = Record(benchmarks=[BenchmarkResult(name="", status="ok", measurements=last)])
    run, metrics, assessments = policy.figures(row), {}, {}
    for figure in run:
        name, value, series = figure.name, figure.value, columns[figure.name]
        limits = policy.thresholds(figure)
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
    metrics, findings = assessed(metrics, assessments)
    findings.sort(key=lambda finding: finding.severity != "fail")
    analysis = list(overall(run, metrics, {name for f in findings for name in f.metrics}))
    return Check(
        verdict=verdict_of(findings), metrics=metrics, findings=findings, analysis=analysis
    )
