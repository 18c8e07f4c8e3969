"""What a run found wrong, by the benchmark or card that a later run would clear it for."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from rlperf_core.records.judgement import Judgement
from rlperf_core.records.run import Finding, Metric, Record, RunVerdict

LISTING, FEWER_GPUS, ON_CARD = "", "the number of GPUs", " on "


class Trouble(NamedTuple):
    verdict: RunVerdict
    message: str
    acceptable: bool


def subjects_of(finding: Finding, metrics: Mapping[str, Metric]) -> Iterator[str]:
    if finding.metrics:
        for name in finding.metrics:
            yield (name in metrics and metrics[name].benchmark) or name
    elif finding.benchmark:
        yield finding.benchmark
    elif finding.gpus:
        yield from (f"{finding.kind}{ON_CARD}gpu{number}" for number in finding.gpus)
    else:
        yield FEWER_GPUS if finding.kind == "gpus" else LISTING


def troubles_of(record: Record) -> dict[str, Trouble]:
    found: dict[str, Trouble] = {}
    for finding in record.findings:  # The gravest come first.
        trouble = Trouble(finding.severity, finding.message, finding.acceptable)
        for subject in subjects_of(finding, record.metrics):
            found.setdefault(subject, trouble)
    for error in Judgement.of(record).errors if record.verdict else ():
        if error.benchmark not in found or found[error.benchmark].verdict != "fail":
            found[error.benchmark] = Trouble("error", f"{error.benchmark}: {error.reason}", False)
    return found
