"""Numbers and lists as people read them."""

import math
import re
from collections.abc import Sequence

from rlperf_core.analysis.times import seconds_in

ACCEPT = "`rlperf baseline accept`"


def for_run(advice: str, run_id: str) -> str:
    """So that the command still means this run when it is pasted after later ones."""
    return advice.replace(ACCEPT, f"{ACCEPT[:-1]} {run_id}`")


def number(value: float) -> str:
    """At least three significant digits, and never an exponent in the usual range."""
    if value == round(value) or abs(value) >= 100:
        return f"{value:,.0f}" if abs(value) < 1e15 else f"{value:.3g}"
    if abs(value) < 1e-6:
        return f"{value:.3g}"
    return f"{value:.{2 - math.floor(math.log10(abs(value)))}f}"


def quantity(value: float, unit: str) -> str:
    return f"{number(value)}{'' if unit in ('%', '×', '') else ' '}{unit}"


def interval(low: float | None, high: float | None) -> str:
    return "" if low is None or high is None else f"{number(low)} – {number(high)}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def span(seconds: float) -> str:
    """An age, to its largest unit."""
    for unit, size, least in (("day", 86_400, 2), ("hour", 3600, 2), ("minute", 60, 1)):
        if seconds >= least * size:
            return count(round(seconds / size), unit)
    return count(round(seconds), "second")


def listing(items: Sequence[str], most: int = 4) -> str:
    if len(items) > most:
        return f"{', '.join(items[: most - 1])} and {len(items) - most + 1} more"
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def count(amount: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{amount:,} {noun}{'' if amount == 1 else plural}"


def is_a_speed(unit: str) -> bool:
    """A rate or a time, of which one can say "slower"."""
    return bool(seconds_in(unit.lower()) or re.search(r"(?i)/|^[fs]ps$", unit))
