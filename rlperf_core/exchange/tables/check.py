"""The newest row of a table against the older ones, by the same rules as a run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from rlperf_core.analysis.diagnose import overall
from rlperf_core.analysis.judge import Policy, assessed, hidden_losses
from rlperf_core.analysis.past import PastValue, against
from rlperf_core.analysis.thresholds import Thresholds
from rlperf_core.analysis.wording import count, number
from rlperf_core.errors import UsageError
from rlperf_core.exchange.tables.reader import Hints, read_table
from rlperf_core.exchange.tables.sheet import Reading, Series
from rlperf_core.records.judgement import verdict_of
from rlperf_core.records.results import BenchmarkResult, Measurement
from rlperf_core.records.run import Finding, Metric, Record, RunVerdict

# Only a recent failure can still be lasting; older rows enter the baseline as they are.
_REPLAYED_ROWS = 60


class Check(BaseModel):
    verdict: RunVerdict
    metrics: dict[str, Metric]
    findings: list[Finding]
    analysis: list[str]
    reading: Reading | None = None

    def __str__(self) -> str:
        said = f"{self.verdict.upper()} in {count(len(self.metrics), 'metric')}"
        return "\n".join([said, *(f"{f.severity}: {f.message}" for f in self.findings[:5])])

    __repr__ = __str__


def _past(series: Series, limits: Thresholds) -> list[PastValue]:
    """As with runs, rows that would have failed stay out, so a lasting fault keeps failing."""
    above = [
        PastValue(at, value) for at, value in enumerate(series.values[:-1]) if value is not None
    ]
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


def _doubts(columns: Mapping[str, Series], metrics: Mapping[str, Metric]) -> Iterator[Finding]:
    """What the detector would pass, though no one could call it good."""
    for name, metric in metrics.items():
        series, said = columns[name], None
        if metric.verdict in ("warn", "fail"):
            continue
        if series.is_never_zero and metric.value == 0:
            said = f"{name} is 0, so nothing was measured."
        elif metric.verdict == "improved" and not series.has_direction:
            said = (
                f"{name} rose from {number(metric.baseline or 0)} to {number(metric.value)}, and "
                "nothing says whether that is good. Give --higher-is-better or --lower-is-better."
            )
        if said:
            yield Finding(kind="doubt", severity="warn", message=said, metrics=[name])
    for name in (name for name, series in columns.items() if series.has_turned_nan):
        said = f"{name} is nan for the first time. Empty the cell if it was not measured."
        yield Finding(kind="doubt", severity="warn", message=said)


def check(columns: Mapping[str, Series], policy: Policy, lines: Sequence[int] = ()) -> Check:
    """`lines` are the rows' numbers in their file, for series that do not have their own."""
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
        found = against(_past(series, limits), value, limits, series.lower_is_better)
        if found.began is not None and (rows := series.lines or lines):
            found = replace(found, began=rows[found.began] - 1)
        assessments[name] = found

    def since(place: int) -> str:
        return f"row {place + 1}. If that is the new normal, remove the rows from before it."

    metrics, findings = assessed(metrics, assessments, since)
    findings.sort(key=lambda finding: finding.severity != "fail")
    analysis = list(overall(run, metrics, {name for f in findings for name in f.metrics}))
    analysis += hidden_losses(assessments)
    for doubt in list(_doubts(columns, metrics)):
        findings.append(doubt)
        for name in doubt.metrics:
            metrics[name].verdict = "warn"
    return Check(
        verdict=verdict_of(findings), metrics=metrics, findings=findings, analysis=analysis
    )


def check_table(file: Path, hints: Hints, policy: Policy) -> Check:
    sheet = read_table(file, hints=hints, one_machine=True)
    result, reading = check(sheet.columns, policy), sheet.reading
    if not result.metrics:
        raise UsageError(
            f"{file}, row {reading.newest_row}: the last row has no numbers to judge. Fill it in, "
            "or remove it."
        )
    for name in sheet.columns.keys() - result.metrics.keys():
        del reading.directions[name]
        reading.not_judged[name] = "no number in the newest row"
    result.reading = reading
    return result
