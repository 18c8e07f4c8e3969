"""What a run comes to. Whatever tells of a run reads this, so no two accounts can disagree."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from rlperf_core.records.run import EXIT_CODES, Change, Finding, Metric, Record, RunVerdict

HEALTH, WHOLE_RUN = "health", "run"  # In place of a benchmark's name.
_LISTS = ("findings", "notes", "analysis", "changes", "references")


class Error(NamedTuple):
    """A benchmark that could not do its work."""

    benchmark: str
    reason: str
    log: str | None
    again: bool  # It was the second measurement.


@dataclass(frozen=True)
class Judgement:
    verdict: RunVerdict | None  # None for a stored run that was never judged.
    metrics: Mapping[str, Metric]
    findings: Sequence[Finding] = ()  # The gravest first.
    errors: Sequence[Error] = ()
    notes: Sequence[str] = ()  # What is no fault, but worth knowing.
    analysis: Sequence[str] = ()
    last_good: str | None = None
    changes: Sequence[Change] = ()
    references: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "metrics", MappingProxyType(dict(self.metrics)))
        for name in (*_LISTS, "errors"):
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @classmethod
    def of(cls, record: Record) -> "Judgement":
        """A copy of the one that the record stores, so that no reader can change the record."""
        errors = () if record.verdict in ("pass", "warn") else errors_of(record)
        lists = {name: deepcopy(getattr(record, name)) for name in _LISTS}
        metrics = deepcopy(record.metrics)
        return cls(record.verdict, metrics, errors=errors, last_good=record.last_good, **lists)

    def store_in(self, record: Record) -> None:
        record.verdict, record.last_good = self.verdict, self.last_good
        record.metrics = deepcopy(dict(self.metrics))
        for name in _LISTS:
            setattr(record, name, deepcopy(list(getattr(self, name))))

    def exit_code(self, fail_on: str = "fail") -> int:
        return exit_code(self.verdict, fail_on)

    @property
    def troubled(self) -> list[str]:
        """The metrics that have a finding."""
        return list(dict.fromkeys(name for finding in self.findings for name in finding.metrics))


def exit_code(verdict: RunVerdict | None, fail_on: str = "fail") -> int:
    return EXIT_CODES["fail" if verdict == fail_on else verdict or "error"]


def verdict_of(findings: Sequence[Finding], has_errors: bool = False) -> RunVerdict:
    if any(finding.severity == "fail" for finding in findings):
        return "fail"
    return "error" if has_errors else "warn" if findings else "pass"


def errors_of(record: Record) -> list[Error]:
    """A probe for a diagnosis may fail freely, and a fault in the hardware is a finding."""
    repeats = [again for again in record.rechecks if record.benchmark(again.name)]
    if record.benchmarks and all(result.status == "skipped" for result in record.benchmarks):
        reasons = dict.fromkeys(result.reason or "" for result in record.benchmarks)
        return [Error(WHOLE_RUN, f"Nothing was measured: {'; '.join(reasons)}.", None, False)]
    unread = record.health and record.health.problem
    return ([Error(HEALTH, unread, None, False)] if unread else []) + [
        Error(result.name, result.reason or "", result.log, again)
        for again, results in ((False, record.benchmarks), (True, repeats))
        for result in results
        if result.status == "failed" and not result.fault
    ]
