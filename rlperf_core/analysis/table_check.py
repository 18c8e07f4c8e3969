"""The last row of a table against the rows above it, by the same rules as a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from rlperf_core.analysis.diagnose import overall
from rlperf_core.analysis.judge import Policy, assessed, hidden_losses
from rlperf_core.analysis.past import Point, against
from rlperf_core.analysis.thresholds import Thresholds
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


def _past(series: Series, limits: Thresholds) -> list[Point]:
    """As with runs, rows that would have failed stay out, so a lasting fault keeps failing."""
    above = [Point(at, value) for at, value in enumerate(series.values[:-1]) if value is not None]
    values = [point.value for point in above]
    # Where all values lie closer together than a failure, there is nothing to replay.
    if min(values, default=1) > (1 - limits.fail) * max(values, default=1) > 0:
        return above
    # The first rows are taken on trust: one of them may be the outlier.
    past = above[: max(5, len(above) - _REPLAYED_ROWS)]
    for point in above[len(past) :]:
        verdict = against(past, point.value, limits, series.lower_is_better).verdict
        past.append(point._replace(failed=verdict == "fail"))
    return past


def check(columns: Mapping[str, Series], policy: Policy, lines: Sequence[int] = ()) -> Check:
    """`lines` are the rows' numbers in their file."""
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
        metrics[name] = Metric(
            value=value, unit=series.unit, lower_is_better=series.lower_is_better
        )
        assessments[name] = against(_past(series, limits), value, limits, series.lower_is_better)

    def since(place: int) -> str:
        row = lines[place] if lines else place + 1
        return f"row {row}. If that is the new normal, remove the rows from before it."

    metrics, findings = assessed(metrics, assessments, since)
    findings.sort(key=lambda finding: finding.severity != "fail")
    analysis = list(overall(run, metrics, {name for f in findings for name in f.metrics}))
    analysis += hidden_losses(assessments)
    return Check(
        verdict=verdict_of(findings), metrics=metrics, findings=findings, analysis=analysis
    )
