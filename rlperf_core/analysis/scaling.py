"""The arithmetic of a curve over process counts."""

from collections.abc import Mapping
from dataclasses import dataclass

Rates = Mapping[int, float]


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
    from scipy.optimize import nnls

    terms = [(n - 1, n * (n - 1)) for n in rates]
    coefficients, _ = nnls(terms, [n * rates[1] / rate - 1 for n, rate in rates.items()])
    return Fit(*map(float, coefficients))
