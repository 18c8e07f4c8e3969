"""A CSV table: a run for each row."""

import re
from contextlib import suppress

from rlperf_core.analysis.table_check import Series
from rlperf_core.benchmarks import names
from rlperf_core.store import cells
from rlperf_core.store.importers.found import Found, slug
from rlperf_core.store.tables import LOWER_IS_BETTER, Sheet


def _ours(header: str, series: Series) -> tuple[str, str, float]:
    """Our name, unit and factor, if the header names a metric of ours in a unit that converts."""
    name = re.sub(r"\s*[(\[].*[)\]]", "", header).strip()
    name = names.for_heading(slug(name)) or name
    if unit := names.unit_of(name):
        with suppress(cells.CellError):
            return name, unit, cells.conversion(series.unit or unit, unit)
    return f"imported.{slug(header.removesuffix(LOWER_IS_BETTER))}", series.unit, 1.0


def parse(sheet: Sheet) -> list[Found]:
    targets = {header: _ours(header, series) for header, series in sheet.columns.items()}
    if len({name for name, _, _ in targets.values()}) < len(targets):
        raise ValueError("two columns stand for the same metric; rename one")
    runs = []
    labels = zip(
        sheet.label("machine", "host"), sheet.dates(), sheet.label("reason", "run"), strict=True
    )
    for row, (machine, started, label) in enumerate(labels):
        found = Found("table", machine or None, started, label)
        if re.fullmatch(r"[0-9a-f]{12}", run := sheet.label("run")[row]) and started and machine:
            found.id = run  # A row of our own export.
        for header, (name, unit, factor) in targets.items():
            if (value := sheet.columns[header].values[row]) is not None:
                found.add(name, value * factor, unit, sheet.columns[header].lower_is_better)
        runs.append(found)
    return runs
