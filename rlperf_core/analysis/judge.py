"""Gives every metric and the run a verdict. It can be called again as results come in."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from rlperf_core.analysis.baseline import History
from rlperf_core.analysis.confirmation import as_measured_again, bandwidth_failures, settle
from rlperf_core.analysis.detector import Assessment, assess, within_run_noise
from rlperf_core.analysis.expectations import Expect, shortfalls
from rlperf_core.analysis.health import health_findings
from rlperf_core.analysis.limits import gpu_of
from rlperf_core.analysis.thresholds import Override, is_bandwidth, thresholds_for
from rlperf_core.analysis.wording import count, quantity
from rlperf_core.records.run import Finding, Metric, Record, RunVerdict

Overrides = Mapping[str, Override]

# Two healthy machines differ by more than two runs on one.
_BORROWED_FAIL, _BORROWED_NOISE = 0.5, 0.04
_HOW = {"step": "", "lasting": " for three runs now", "drift": ", after a slow decline"}


def judge(record: Record, history: History, overrides: Overrides, expect: Expect) -> None:
    def findings_of(view: Record) -> list[Finding]:
        assessments = dict(_assessments(view, history, overrides))
        regressions = apply_assessments(view.metrics, assessments)
        # A figure that is low for its hardware stops being news once someone has accepted it.
        accepted = {
            n
            for n, m in view.metrics.items()
            if m.verdict in ("ok", "improved") and history.is_accepted(n)
        }
        health = [
            f
            for f in health_findings(view)
            if f.kind == "contention" or not accepted.issuperset(f.metrics)
        ]
        return [*regressions, *health, *shortfalls(view, expect)]

    for metric in record.metrics.values():
        metric.suspect = metric.note = metric.recheck = None
    record.findings = [*findings_of(record), *_lost_gpus(record, history)]
    if again := as_measured_again(record):
        settle(record, findings_of(again))
    record.findings.sort(key=lambda found: found.severity != "fail")
    _mark_metrics(record)


def verdict_of(record: Record) -> RunVerdict:
    severities = {finding.severity for finding in record.findings}
    if "fail" in severities:
        return "fail"
    main = {result.name for result in record.benchmarks}
    results = [*record.benchmarks, *(again for again in record.rechecks if again.name in main)]
    # One dead GPU of several has no benchmark of its own that could fail.
    dead_gpu = record.hardware.gpu_error and any(result.gpu is not None for result in results)
    if dead_gpu or any(result.status == "failed" for result in results):
        return "error"
    return "warn" if severities else "pass"


def _assessments(
    record: Record, history: History, overrides: Overrides
) -> Iterator[tuple[str, Assessment]]:
    for result in record.benchmarks:
        for name, figure in result.measurements.items():
            if not figure.judged:
                continue
            limits = thresholds_for(name, overrides)
            if figure.low is not None and figure.high is not None:
                own_noise = (figure.high - figure.low) / 4 / figure.value
                limits = replace(limits, noise=max(limits.noise, own_noise))
            gpu = gpu_of(record, name)
            values = history.baseline(name, result.key, gpu)
            lent = [] if values or not gpu else history.borrowed(name, result.key, gpu)
            record.metrics[name].borrowed = bool(lent)
            if not lent:
                yield name, assess(values, figure.value, limits, figure.lower_is_better)
                continue
            # Their order means nothing, so they count as one run at their middle.
            limits = replace(limits, fail=max(limits.fail, _BORROWED_FAIL), noise=_BORROWED_NOISE)
            found = assess([sorted(lent)[len(lent) // 2]], figure.value, limits)
            yield name, replace(found, runs=len(lent))


def apply_assessments(
    metrics: Mapping[str, Metric], assessments: Mapping[str, Assessment]
) -> list[Finding]:
    """Write the assessments into the metrics, and return a finding for each loss."""
    findings, excused = [], within_run_noise(assessments)
    for name, found in assessments.items():
        metric = metrics[name]
        metric.verdict, metric.noise, metric.rule = found.verdict, found.noise, found.rule
        metric.baseline, metric.baseline_runs = found.baseline, found.runs
        metric.change = (metric.value - found.baseline) / found.baseline if found.baseline else None
        if name in excused:
            metric.verdict, metric.rule = "ok", None
            metric.note = f"a lone marginal loss, as noise gives among {len(assessments)} metrics"
        elif found.verdict == "warn" or found.verdict == "fail":
            where = " on other machines with this GPU" if metric.borrowed else ""
            message = (
                f"{name} lost {found.loss:.0%} of its rate{_HOW[found.rule or 'step']}: "
                f"{quantity(metric.value, metric.unit)} against "
                f"{quantity(found.baseline or 0, metric.unit)} over "
                f"{count(found.runs, 'run')}{where}."
            )
            findings.append(
                Finding(kind="regression", severity=found.verdict, message=message, metrics=[name])
            )
    return findings


def _lost_gpus(record: Record, history: History) -> Iterator[Finding]:
    good = history.last_good()
    was_reset = any(
        d.kind == "reset" and good and d.at > good.started for _, d in history.decisions
    )
    now = len(record.hardware.gpus)
    if good and not was_reset and not record.hardware.gpu_error and now < len(good.gpus):
        # Only a warning: a container or a job may simply have been given fewer.
        message = f"This machine shows {count(now, 'GPU')}, but run {good.id} had {len(good.gpus)}."
        yield Finding(kind="gpus", severity="warn", message=message)


def _mark_metrics(record: Record) -> None:
    worst: dict[str, Finding] = {}
    for finding in record.findings:
        for name in finding.metrics:
            metric = record.metrics[name]
            again = record.recheck(metric.benchmark)
            if finding.severity == "fail" and again and again.status != "ok":
                finding.severity, finding.confirmed = "warn", False
                finding.message += f" It could not be measured again: {again.reason}."
            if finding.confirmed is False:
                metric.suspect = "the loss was not confirmed"
            elif finding.kind == "contention":
                metric.suspect = "other work competed for the CPUs"
            worst.setdefault(name, finding)
    for name, finding in worst.items():
        record.metrics[name].verdict = finding.severity
    starved = {gpu.index for name in bandwidth_failures(record) if (gpu := gpu_of(record, name))}
    for result in record.benchmarks:
        if result.gpu in starved and result.stage != "lowlevel":
            for name in result.measurements:
                if not is_bandwidth(name):
                    record.metrics[name].suspect = f"the bandwidth of gpu{result.gpu} failed"
