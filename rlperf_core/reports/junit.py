"""A run as JUnit XML: a test for each judged metric, and for whatever else went wrong."""

from collections.abc import Iterator, Sequence

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from rlperf_core.analysis.wording import quantity
from rlperf_core.document import printable
from rlperf_core.records.judgement import Judgement
from rlperf_core.records.run import Finding, Record


def _explained(finding: Finding) -> str:
    lines = (f"{finding.severity}: {finding.message}", *map(str, finding.causes))
    return "\n".join(map(printable, lines))


def _case(
    group: str, name: str, findings: Sequence[Finding] = (), value: str = "", seconds: float = 0
) -> TestCase:
    case = TestCase(printable(name), printable(f"rlperf.{group}"), round(seconds, 2))
    if failing := [finding for finding in findings if finding.severity == "fail"]:
        failure = Failure(printable(failing[0].message))
        failure.text = "\n".join(map(_explained, failing))
        case.result = [failure]
    warnings = (_explained(finding) for finding in findings if finding.severity == "warn")
    if output := "\n".join(filter(None, [printable(value), *warnings])):
        case.system_out = output
    return case


def _cases(record: Record, judgement: Judgement) -> Iterator[TestCase]:
    for result in record.benchmarks:
        judged = [name for name, figure in result.measurements.items() if figure.judged]
        for name in judged:
            metric = judgement.metrics[name]
            findings = [finding for finding in judgement.findings if name in finding.metrics]
            value = quantity(metric.value, metric.unit)
            yield _case(result.stage, name, findings, value, result.seconds / len(judged))
        if result.status == "skipped":
            case = _case(result.stage, result.name)
            case.result = [Skipped(printable(result.reason or ""))]
            yield case
    for error in judgement.errors:
        stage = found.stage if (found := record.benchmark(error.benchmark)) else "machine"
        case = _case(stage, error.benchmark + " (again)" * error.again)
        case.result = [Error(printable(error.reason))]
        yield case
    for finding in judgement.findings:
        if not finding.metrics:
            name = f"{finding.title} ({finding.benchmark})" if finding.benchmark else finding.title
            yield _case("machine", name, [finding])


def junit(record: Record) -> str:
    suite = TestSuite(printable(f"rlperf {record.machine}"))
    suite.timestamp = f"{record.started:%Y-%m-%dT%H:%M:%S}"
    suite.add_testcases(list(_cases(record, Judgement.of(record))))
    (document := JUnitXml()).add_testsuite(suite)
    return f"<?xml version='1.0' encoding='utf-8'?>\n{document.tostring().decode()}\n"
