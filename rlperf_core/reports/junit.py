"""A run as JUnit XML: a test for each judged metric, and for each benchmark that gave none."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from rlperf_core.analysis.wording import quantity
from rlperf_core.records.run import Finding, Record
from rlperf_core.reports.document import printable


def _explained(finding: Finding) -> str:
    causes = (f"Cause: {c.title}: {c.evidence}. {c.action}" for c in finding.causes)
    return "\n".join(map(printable, (f"{finding.severity}: {finding.message}", *causes)))


def junit(record: Record) -> str:
    suite = Element(
        "testsuite",
        name=printable(f"rlperf {record.machine}"),
        timestamp=f"{record.started:%Y-%m-%dT%H:%M:%S}",
    )

    def case(
        group: str, name: str, seconds: float, findings: list[Finding], output: str = ""
    ) -> Element:
        element = SubElement(
            suite,
            "testcase",
            classname=f"rlperf.{group}",
            name=printable(name),
            time=f"{seconds:.2f}",
        )
        if failing := [finding for finding in findings if finding.severity == "fail"]:
            SubElement(element, "failure", message=printable(failing[0].message)).text = "\n".join(
                map(_explained, failing)
            )
        if text := "\n".join(
            filter(None, [output, *(_explained(f) for f in findings if f.severity == "warn")])
        ):
            SubElement(element, "system-out").text = text
        return element

    for result in record.benchmarks:
        judged = [name for name, figure in result.measurements.items() if figure.judged]
        for name in judged:
            metric = record.metrics[name]
            findings = [f for f in record.findings if name in f.metrics]
            case(
                result.stage,
                name,
                result.seconds / len(judged),
                findings,
                printable(quantity(metric.value, metric.unit)),
            )
        if result.status != "ok":
            tag = "error" if result.status == "failed" else "skipped"
            SubElement(
                case(result.stage, result.name, 0, []), tag, message=printable(result.reason or "")
            )
    for finding in record.findings:
        if not finding.metrics:
            case("machine", finding.message.partition(":")[0], 0, [finding])
    for attribute, tag in (
        ("tests", "testcase"),
        ("failures", "*/failure"),
        ("errors", "*/error"),
        ("skipped", "*/skipped"),
    ):
        suite.set(attribute, str(len(suite.findall(tag))))
    root = Element("testsuites")
    root.append(suite)
    indent(root)
    return tostring(root, encoding="unicode", xml_declaration=True) + "\n"
