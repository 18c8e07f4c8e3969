"""Judging the last row of a table, for `rlperf check` and the Python API."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rlperf_core.analysis import table_check
from rlperf_core.analysis.judge import Policy
from rlperf_core.errors import UsageError
from rlperf_core.store.tables import Sheet, read_table


class Checked(NamedTuple):
    result: table_check.Check
    sheet: Sheet  # The rows that were used.
    left_out: int  # Rows of other machines.


def check_table(file: Path, lower: Sequence[str], higher: Sequence[str], policy: Policy) -> Checked:
    whole = read_table(file, lower, higher)
    sheet = whole.of_last_machine()
    dates = list(filter(None, sheet.dates()))
    if dates and dates[0] > dates[-1] and dates == sorted(dates, reverse=True):
        raise UsageError(f"{file} has its newest row first. Sort it so that the newest is last.")
    result = table_check.check(sheet.columns, policy, sheet.lines)
    if not result.metrics:
        raise UsageError(f"The last row of {file} has no numbers to judge.")
    return Checked(result, sheet, len(whole.lines) - len(sheet.lines))
