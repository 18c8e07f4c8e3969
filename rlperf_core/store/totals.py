"""The rows that sum a table up, and are no runs."""

import math
import re
from collections.abc import Callable

from rlperf_core.store import cells
from rlperf_core.store.grids import Grid

_TOTAL = re.compile(
    r"((grand |sub-?)?totals?|sum(me)?|gesamt|overall|average|avg|mean|median|std ?(dev)?|stdev"
    r"|count)[:.]?( \(.*\))?",
    re.IGNORECASE,
)
_EXTREME = re.compile(r"(min|max)(imum)?[:.]?", re.IGNORECASE)


def without_totals(grid: Grid) -> Grid:
    """A row named "max", or one with no name, is a total only if its numbers are that."""

    def value(text: str) -> float | None:
        cell = cells.split(text)
        try:
            return cells.numbers([cell], grid.decimal_mark or ",", "")[0][0]
        except cells.CellError:
            return None

    rows = [each for each in grid.rows if not _TOTAL.fullmatch(next(filter(None, each[1]), ""))]
    claims: dict[int, Callable[[list[float]], float]] = {
        number: {"min": min, "max": max}[found[1].lower()]
        for number, row in rows
        if (found := _EXTREME.fullmatch(next(filter(None, row), "")))
    }
    if len(rows) > 2 and not rows[-1][1][0] and all(row[0] for _, row in rows[:-1]):
        claims.setdefault(rows[-1][0], sum)
    if not claims or len(claims) > 10:
        return grid._replace(rows=rows)
    others = [row for number, row in rows if number not in claims]

    def is_true(number: int, row: list[str]) -> bool:
        stated = {at: x for at, text in enumerate(row) if (x := value(text)) is not None}
        columns = {at: [x for r in others if (x := value(r[at])) is not None] for at in stated}
        return bool(stated) and all(
            len(columns[at]) > 1 and math.isclose(claims[number](columns[at]), x, rel_tol=1e-3)
            for at, x in stated.items()
        )

    return grid._replace(
        rows=[(n, row) for n, row in rows if n not in claims or not is_true(n, row)]
    )
