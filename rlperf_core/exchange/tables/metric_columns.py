"""Which columns of a table are metrics."""

import re
from collections.abc import Collection, Sequence
from itertools import filterfalse, islice, pairwise

from rlperf_core.exchange.tables import cells
from rlperf_core.exchange.tables.headings import Role, plain, role_of

LABEL = "a label"


def numbers_in(texts: Sequence[str]) -> list[cells.Cell]:
    """Of its latest cells, or none if most of those are text."""
    sample = list(islice(filterfalse(cells.is_missing, reversed(texts)), 1000))[::-1]
    numbers = [cell for cell in map(cells.split, sample) if cell]
    return numbers if 2 * len(numbers) >= len(sample) else []


def why_not_judged(name: str, numbers: list[cells.Cell], roles: Collection[Role | None]) -> str:
    """Say why a column is no metric, or return nothing. `roles` are those of all columns."""
    role = role_of(name)
    if role in ("counter", "clock", "date") and _only_counts(name, numbers, "counter" in roles):
        return "a counter"
    if role == "spread":
        return "a spread"
    return "" if role in (None, "counter", "clock") or is_a_figure(name, numbers) else LABEL


def _only_counts(name: str, numbers: list[cells.Cell], has_a_counter: bool) -> bool:
    """A time that each row took is a metric. The time since a log began is not."""
    digits = (re.sub(r"[,.](?=.*[,.])", "", cell.digits).replace(",", ".") for cell in numbers)
    values = [float(text) * cell.factor for text, cell in zip(digits, numbers, strict=True)]
    never_falls = all(a <= b for a, b in pairwise(values))
    if role_of(name) == "counter":  # "steps" may be a result, and "step" starts again on a resume.
        is_whole = all(value.is_integer() for value in values)
        return is_whole and (never_falls or not plain(name).endswith("s") or "total" in name)
    if not never_falls or len(set(values)) <= len(values) / 2:
        return False
    if name.startswith(("time/", "time_", "_")):  # As Stable-Baselines3, RLlib and wandb do.
        return True
    is_a_log = has_a_counter or "elapsed" in plain(name)
    return is_a_log and len(values) > 3 and values[-2] > values[0] * len(values) / 2


def is_a_figure(name: str, numbers: list[cells.Cell]) -> bool:
    """Despite its name: `time` may be a duration, `gpu` a load, and `precision` a score."""
    role, words = role_of(name), plain(name)
    if role == "date":
        return words.endswith("time") and not re.match(r"start|end|date|fin", words)
    if words in ("kernel", "cuda"):  # Their versions look like numbers too.
        return any(cells.is_time_unit(cell.unit) for cell in numbers)
    if words == "precision":
        return any(cell.digits not in ("8", "16", "32", "64") for cell in numbers)
    is_measured = any(cell.unit or not cell.digits.isdecimal() for cell in numbers)
    return words == "result" or (role in ("card", "variant") and is_measured)
