"""The figures of many cards as one table, with a column for each card and the odd ones marked."""

from collections.abc import Callable, Mapping
from statistics import median

from rlperf_core.analysis.wording import number
from rlperf_core.document import Table
from rlperf_core.records.run import Metric
from rlperf_core.records.summary import GPU_IN_NAME

FEWEST_CARDS = 3  # With fewer, none is the odd one.
_LOW = 0.8  # Of the median card's rate.


class Grid:
    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        self._metrics = metrics
        rows: dict[str, dict[int, str]] = {}
        for name in metrics:
            if len(cards := GPU_IN_NAME.findall(name)) == 1:
                label = GPU_IN_NAME.sub("gpuN", name).removeprefix("gpuN.")
                rows.setdefault(label, {})[int(cards[0])] = name
        self._rows = {label: row for label, row in rows.items() if len(row) >= FEWEST_CARDS}
        self.marks = {
            name: self._mark(name, row) for row in self._rows.values() for name in row.values()
        }

    def _mark(self, name: str, row: Mapping[int, str]) -> str:
        metric, usual = self._metrics[name], median(self._metrics[n].value for n in row.values())
        if metric.verdict in ("warn", "fail"):
            return metric.verdict
        ours, theirs = (usual, metric.value) if metric.lower_is_better else (metric.value, usual)
        return "suspect" if metric.suspect else "low" if 0 <= ours < _LOW * theirs else ""

    def needs_a_row(self, name: str) -> bool:
        """Of its own, with its details: it is not in the grid, or stands out there."""
        return self.marks.get(name) != ""

    def table(self, title: str = "", shown: Callable[[Metric], str] | None = None) -> Table:
        """Of the values, unless `shown` says otherwise. It has no rows without enough cards."""

        def cell(name: str | None) -> str:
            if name is None:
                return "–"
            metric, mark = self._metrics[name], self.marks[name]
            return (shown(metric) if shown else number(metric.value)) + f" ({mark})" * bool(mark)

        cards = sorted({card for row in self._rows.values() for card in row})
        rows = [
            (
                label,
                "" if shown else self._metrics[row[min(row)]].unit,
                *(cell(row.get(c)) for c in cards),
            )
            for label, row in self._rows.items()
        ]
        header = (title or "Each GPU", "Unit", *(f"gpu{card}" for card in cards))
        return Table(header, rows, "ll" + "r" * len(cards))
