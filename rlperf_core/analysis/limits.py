"""Findings on figures that need no history. Each family says what its figures are held to."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from statistics import median

from rlperf_core.analysis.causes import is_contended
from rlperf_core.analysis.family import Limit
from rlperf_core.analysis.figures import Figure, Figures
from rlperf_core.analysis.wording import listing, quantity
from rlperf_core.records.run import Finding

_SIBLING_WARNS, _SIBLING_FAILS = 0.8, 0.5


def short_of(figure: Figure, kind: str, limit: Limit) -> Iterator[Finding]:
    lower, unit = figure.measurement.lower_is_better, figure.measurement.unit
    if severity := limit.severity(figure.value, lower):
        message = (
            f"{figure.name} is {quantity(figure.value, unit)}, only "
            f"{limit.share(figure.value, lower):.0%} of {limit.what} "
            f"({quantity(limit.value, unit)})."
        )
        message += f" {limit.doubt}" if limit.doubt and severity == "warn" else ""
        yield Finding(kind=kind, severity=severity, metrics=[figure.name], message=message)


def health_findings(run: Figures) -> Iterator[Finding]:
    for figure in run.judged:
        if limit := figure.family.limit(figure):
            yield from short_of(figure, "limit", limit)
    for family, figures in run.by_family():
        yield from family.findings(figures)
    yield from _siblings(run)
    yield from _contention(run)


def _siblings(run: Figures) -> Iterator[Finding]:
    groups: defaultdict[Hashable, list[Figure]] = defaultdict(list)
    for figure in run.judged:
        if (group := figure.family.siblings(figure)) is not None:
            groups[figure.family.name, group].append(figure)
    for figures in groups.values():
        for figure in figures:
            if others := [other.value for other in figures if other is not figure]:
                usual = Limit(median(others), "its siblings", _SIBLING_WARNS, _SIBLING_FAILS)
                yield from short_of(figure, "sibling", usual)


def _contention(run: Figures) -> Iterator[Finding]:
    cpu = run.record.hardware.cpu
    cpus = len(cpu.allowed) or cpu.usable
    if disturbed := [f.name for f in run.judged if is_contended(f.conditions, cpus)]:
        yield Finding(
            kind="contention",
            severity="warn",
            message=f"Other work competed for the CPUs during {listing(disturbed, 3)}.",
            metrics=disturbed,
            spoils=dict.fromkeys(disturbed, "other work competed for the CPUs"),
            acceptable=False,
        )
