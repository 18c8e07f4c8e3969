"""Findings that need no history. The margins leave room for every healthy machine we know of."""

import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from rlperf_core.analysis import limits
from rlperf_core.analysis.wording import listing, quantity
from rlperf_core.records.results import Conditions
from rlperf_core.records.run import Finding, Record, Severity

# Shares of the reference below which a figure warns, and fails. Healthy pinned copies reach 65 to
# 90% of their link, and healthy products 50 to 80% of the peak.
_LINK, _PEAK, _SIBLING, _AFTER_RL = (0.55, 0.35), (0.4, 0.25), (0.8, 0.5), (0.85, 0.8)


def _severity(share: float, bounds: tuple[float, float]) -> Severity | None:
    return "fail" if share < bounds[1] else "warn" if share < bounds[0] else None


def health_findings(record: Record) -> Iterator[Finding]:
    yield from _against_limits(record)
    yield from _links(record)
    yield from _siblings(record)
    yield from _after_rl(record)
    yield from _contention(record)


def _short_of(
    record: Record, name: str, kind: str, reference: float, what: str, bounds: tuple[float, float]
) -> Iterator[Finding]:
    metric = record.metrics[name]
    if severity := _severity(share := metric.value / reference, bounds):
        yield Finding(
            kind=kind,
            severity=severity,
            metrics=[name],
            message=f"{name} is {quantity(metric.value, metric.unit)}, only {share:.0%} of {what} "
            f"({quantity(reference, metric.unit)}).",
        )


def _against_limits(record: Record) -> Iterator[Finding]:
    for name, metric in record.metrics.items():
        # Beside training, a copy is expected to have only a share of the link.
        if metric.verdict and "during_rl" not in name and (limit := limits.limit_of(record, name)):
            if name.endswith(".pinned"):
                yield from _short_of(
                    record, name, "limit", limit[0], f"the limit of {limit[1]}", _LINK
                )
            else:
                yield from _short_of(record, name, "limit", *limit, _PEAK)


def _links(record: Record) -> Iterator[Finding]:
    for gpu in record.hardware.gpus:
        name, best, slot = f"gpu{gpu.index}.h2d.pinned", gpu.pcie.max, gpu.pcie.slot
        figure = record.measurement(name)
        link = limits.link_under_load(gpu, figure) if figure else None
        if not figure or not link or not best:
            continue
        gen = min(best.gen, slot.gen) if slot else best.gen
        bridge = limits.narrow_bridge(gpu, figure)
        # Half the lanes is how many healthy boards are wired; a quarter is worth knowing about.
        if link.gen < gen or link.width * 4 <= best.width:
            problem = f"runs at {link} under load, but the card can do {best}"
            problem += f" and the slot {slot}" if slot else ""
        elif bridge and bridge.limit * 3 < link.limit:
            problem = f"is {link}, but a bridge above it is only {bridge}"
        else:
            continue
        message = f"The PCIe link of gpu{gpu.index} {problem}."
        yield Finding(kind="link", severity="warn", message=message, metrics=[name])


def _siblings(record: Record) -> Iterator[Finding]:
    groups: defaultdict[tuple[object, ...], list[str]] = defaultdict(list)
    for name, metric in record.metrics.items():
        match = re.fullmatch(r"gpu\d+\.(matmul\.\w+|memory|(?:h2d|d2h)\.pinned)", name)
        if match and metric.verdict and (gpu := limits.gpu_of(record, name)):
            # Boards often give some slots fewer lanes, so copies compare only over equal paths.
            path = limits.limit_of(record, name) if name.endswith("pinned") else None
            groups[match[1], gpu.model, path].append(name)
    for names in groups.values():
        for name in names:
            if others := [record.metrics[other].value for other in names if other != name]:
                yield from _short_of(
                    record, name, "sibling", median(others), "its siblings", _SIBLING
                )


def _after_rl(record: Record) -> Iterator[Finding]:
    for name in record.metrics:
        if ".after_rl." in name and (before := record.value(name.replace(".after_rl", ""))):
            yield from _short_of(record, name, "after_rl", before, "the rate before RL", _AFTER_RL)


def is_contended(conditions: Conditions, cpus: int) -> bool:
    """Whether others took CPU time that the benchmark wanted, rather than just using idle CPUs."""
    others, own = conditions.other_cpus or 0, conditions.own_cpus or 0
    waited = conditions.waiting is None or conditions.waiting >= 0.1
    return (others >= 0.4 and waited and own + others >= 0.8 * cpus) or (
        conditions.steal or 0
    ) >= 0.15


def _contention(record: Record) -> Iterator[Finding]:
    cpus = len(record.hardware.cpu.allowed) or record.hardware.cpu.usable
    disturbed = [
        name
        for result in record.benchmarks
        for name, figure in result.measurements.items()
        if figure.judged and figure.conditions and is_contended(figure.conditions, cpus)
    ]
    if disturbed:
        message = f"Other work competed for the CPUs during {listing(disturbed, 3)}."
        yield Finding(kind="contention", severity="warn", message=message, metrics=disturbed)
