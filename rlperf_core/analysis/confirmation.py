"""Second measurements: which benchmarks need one, and what it means for their findings."""

from rlperf_core.analysis.thresholds import is_bandwidth
from rlperf_core.analysis.wording import quantity
from rlperf_core.records.run import Finding, Record

DIP = "a dip that did not repeat"
# Once this many benchmarks keep a finding after a second measurement, more would only cost time.
_ENOUGH_REPEATS = 3


def unconfirmed(record: Record) -> list[str]:
    """The benchmarks that would fail the run, and have not been measured a second time."""
    failing = [f for f in record.findings if f.severity == "fail"]
    return [name for name in _benchmarks(record, failing) if not record.recheck(name)]


def possible_dips(record: Record) -> list[str]:
    """The benchmarks whose warning rests on one measurement, with nothing known to explain it."""
    repeated = [name for name in _benchmarks(record, record.findings) if record.recheck(name)]
    if len(repeated) >= _ENOUGH_REPEATS:
        return []
    sudden = [f for f in record.findings if _is_sudden_warning(record, f)]
    unexplained = [f for f in sudden if not record.metrics[f.metrics[0]].suspect]
    return [name for name in _benchmarks(record, unexplained) if not record.recheck(name)]


def bandwidth_failures(record: Record) -> list[str]:
    confirmed = (f for f in record.findings if f.severity == "fail" and f.confirmed)
    return [name for finding in confirmed for name in finding.metrics if is_bandwidth(name)]


def _benchmarks(record: Record, findings: list[Finding]) -> list[str]:
    names = (record.metrics[name].benchmark for f in findings for name in f.metrics)
    return list(dict.fromkeys(filter(None, names)))


def _is_sudden_warning(record: Record, finding: Finding) -> bool:
    is_warning = (finding.kind, finding.severity) == ("regression", "warn")
    return is_warning and record.metrics[finding.metrics[0]].rule == "step"


def as_measured_again(record: Record) -> Record | None:
    """A view of the record with the second results, which are also noted on its own metrics."""
    repeats = [r for r in record.rechecks if r.status == "ok" and record.benchmark(r.name)]
    if not repeats:
        return None
    metrics = {name: metric.model_copy() for name, metric in record.metrics.items()}
    view = record.model_copy(update={"metrics": metrics})
    for result in repeats:
        view.add(result)
        for name, figure in result.measurements.items():
            if name in record.metrics:
                record.metrics[name].recheck = figure.value
    return view


def has_recovered(baseline: float, first: float, second: float) -> bool:
    """Whether a second value is back at the baseline, to within a quarter of the first one's loss.

    Asking it to warn again would miss a marginal loss twice as often. One far above the baseline
    is an outlier itself, and shows nothing.
    """
    return abs(second - baseline) < abs(first - baseline) / 4


def settle(record: Record, second: list[Finding]) -> None:
    """Confirm, soften or drop each finding, given those that the second results would raise."""
    failed = {name for f in second if f.severity == "fail" for name in f.metrics}
    lost = {name for f in second if f.kind == "regression" for name in f.metrics}
    for finding in [f for f in record.findings if f.metrics]:
        metric, is_failure = record.metrics[finding.metrics[0]], finding.severity == "fail"
        if metric.recheck is None or not (is_failure or _is_sudden_warning(record, finding)):
            continue
        again = quantity(metric.recheck, metric.unit)
        if (failed if is_failure else lost) & set(finding.metrics):
            finding.confirmed = True
            finding.message += f" A fresh process confirmed it: {again}."
        elif is_failure:
            finding.severity, finding.confirmed = "warn", False
            finding.message += f" It did not repeat in a fresh process: {again}."
        elif has_recovered(metric.baseline or 0, metric.value, metric.recheck):
            record.findings.remove(finding)
            metric.verdict, metric.rule, metric.note = "ok", None, DIP
        else:
            finding.message += f" A fresh process read {again}, which does not settle it."
