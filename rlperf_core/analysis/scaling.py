"""What a curve over process counts says: where efficiency goes, and why."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rlperf_core.analysis.wording import count, listing, quantity
from rlperf_core.records.results import Conditions
from rlperf_core.records.run import Record

Rates = Mapping[int, float]

_HEALTHY = 0.9
# Two efficiencies closer than this are the same within the noise of short windows.
_SAME = 0.07


def rates_of(record: Record, benchmark: str) -> dict[int, float]:
    result = record.benchmark(benchmark)
    curve = result.curves.get(f"{benchmark}.scaling") if result else None
    return {int(point.x): point.y for point in curve.points} if curve else {}


def efficiency(rates: Rates, processes: int) -> float | None:
    return rates[processes] / (processes * rates[1]) if processes in rates else None


def first_below(rates: Rates, level: float) -> int | None:
    return next((n for n in sorted(rates) if rates[n] < level * n * rates[1]), None)


@dataclass(frozen=True)
class Fit:
    """Gunther's universal scalability law: n / (1 + contention·(n−1) + coherency·n·(n−1))."""

    contention: float
    coherency: float

    def speedup(self, n: float) -> float:
        return n / (1 + self.contention * (n - 1) + self.coherency * n * (n - 1))


def fit(rates: Rates) -> Fit | None:
    """Least squares on the law's linear form. Two coefficients need four points to mean much."""
    if len(rates) < 4:
        return None
    rows = [(n - 1, n * (n - 1), n * rates[1] / rate - 1) for n, rate in rates.items()]
    aa, ab, bb, ay, by = (
        sum(row[i] * row[j] for row in rows) for i, j in ((0, 0), (0, 1), (1, 1), (0, 2), (1, 2))
    )
    det = aa * bb - ab * ab
    # Neither coefficient may be negative, so the best fit may lie on an edge.
    options = [
        ((ay * bb - by * ab) / det, (by * aa - ay * ab) / det),
        (ay / aa, 0),
        (0, by / bb),
        (0, 0),
    ]
    return Fit(
        *min(
            (pair for pair in options if min(pair) >= 0),
            key=lambda pair: sum((pair[0] * a + pair[1] * b - y) ** 2 for a, b, y in rows),
        )
    )


def describe(record: Record, benchmark: str) -> Iterator[str]:
    rates = rates_of(record, benchmark)
    if len(rates) < 2:
        return
    drops = [
        f"below {level:.0%} at {n} processes"
        for level in (0.9, 0.75)
        if (n := first_below(rates, level))
    ]
    if drops:
        yield f"Efficiency first falls {listing(drops)}."
        yield limit(record, benchmark)[1]
    else:
        yield f"Efficiency stays at 90% or more up to {max(rates)} processes."
    if law := fit(rates):
        yield (
            f"The universal scalability law fits with contention {law.contention:.3f} and "
            f"coherency {law.coherency:.5f}."
        )


def limit(record: Record, benchmark: str) -> tuple[str, str]:
    """What costs the efficiency at the most processes, by comparison with the controls."""
    rates = rates_of(record, benchmark)
    n = max(rates)
    own = efficiency(rates, n) or 0
    if own >= _HEALTHY:
        return "none", f"Little is lost at {n} processes."
    compute, memory, physics = (
        efficiency(rates_of(record, f"mujoco.{name}"), n)
        for name in ("control.compute", "control.memory", "physics")
    )
    if compute is None or memory is None:
        return "unknown", "The controls (mujoco.control) did not run, so the limit is unknown."
    seen = (
        f"at {n} processes it keeps {own:.0%}, pure arithmetic {compute:.0%} and memory copies "
        f"{memory:.0%}"
    )
    one, many = (record.measurement(f"{benchmark}.p{k}") for k in (1, n))
    overlap = one and many and one.low and many.high and many.high >= _HEALTHY * n * one.low
    if overlap or max(compute, memory) > 1.15:
        return "noise", f"The machine's speed varied too much to name a limit: {seen}."
    if compute < _HEALTHY and compute <= own + _SAME:
        return "machine", f"The limit is the machine: {seen}. {_machine(record, benchmark, n)}"
    if benchmark.startswith("mujoco.") and physics is not None and physics > own + _SAME:
        return "policy", f"The limit is the policy: {seen}, and physics alone {physics:.0%}."
    if memory < _HEALTHY and memory <= own + _SAME:
        return "memory", f"The limit is most likely memory: {seen}."
    return "mujoco", f"The limit is MuJoCo itself: {seen}."


def _machine(record: Record, benchmark: str, n: int) -> str:
    figures = (record.measurement(f"{benchmark}.p{k}") for k in (1, n))
    one, many = ((figure.conditions if figure else None) or Conditions() for figure in figures)
    cpu, signs = record.hardware.cpu, []
    if (many.throttled or 0) >= 0.1:
        signs.append(f"the CPU quota stopped it in {many.throttled:.0%} of periods")
    if (many.other_cpus or 0) >= max(0.3, 0.05 * n):
        signs.append(f"other processes used {many.other_cpus:.1f} CPUs")
    if (many.steal or 0) >= 0.03:
        signs.append(f"the hypervisor took {many.steal:.0%} of the time")
    if (
        cpu.cores
        and cpu.threads
        and cpu.threads > cpu.cores
        and n > cpu.cores * len(cpu.allowed) / cpu.threads
    ):
        signs.append(f"{cpu.threads} threads share {count(cpu.cores, 'core')} (SMT)")
    if one.cpu_mhz and many.cpu_mhz and many.cpu_mhz < 0.95 * one.cpu_mhz:
        signs.append(f"the clock fell from {one.cpu_mhz:.0f} to {many.cpu_mhz:.0f} MHz")
    if (many.switches_per_s or 0) / n >= 200:
        signs.append(f"it was preempted {quantity(many.switches_per_s or 0, 'times a second')}")
    if signs:
        return f"Measured: {listing(signs, 6)}."
    hidden = " A virtual machine can hide that its CPUs share cores." if cpu.virtual else ""
    return f"Quota, other processes, clocks and context switches show no reason.{hidden}"
