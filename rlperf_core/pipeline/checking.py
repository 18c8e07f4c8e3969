"""Judging the newest row of a table, for `rlperf check` and the Python API."""

from pathlib import Path

from rlperf_core.analysis import table_check
from rlperf_core.analysis.judge import Policy
from rlperf_core.errors import UsageError
from rlperf_core.store.tables import Hints, read_table


def check_table(file: Path, hints: Hints, policy: Policy) -> table_check.Check:
    sheet = read_table(file, hints=hints, one_machine=True)
    result, reading = table_check.check(sheet.columns, policy), sheet.reading
    if not result.metrics:
        raise UsageError(
            f"{file}, row {reading.newest_row}: the last row has no numbers to judge. Fill it in, "
            "or remove it."
        )
    for name in sheet.columns.keys() - result.metrics.keys():
        del reading.directions[name]
        reading.not_judged[name] = "no number in the newest row"
    result.reading = reading
    return result
