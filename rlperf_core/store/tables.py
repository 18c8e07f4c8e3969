"""CSV tables as people save them: one row for each run, one column for each metric."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path

from rlperf_core.analysis.table_check import Series
from rlperf_core.errors import UsageError, suggest
from rlperf_core.files import read_user_text
from rlperf_core.store import cells

MAX_MB = 20
LOWER_IS_BETTER = " (lower is better)"  # Ends such a header in our exports.
_TITLE_ROWS = 30
_ROWS_FOR_STYLE = 200  # Enough to show which decimal mark a file uses.
_LABEL = re.compile(
    r"|#|n[or]\.?|unnamed.*|(run|build|job|row|commit|test)([ _-]?(id|n[or]\.?|number|name"
    r"|#|index|date))?"
    r"|id|idx|index|label|(start[ _]?|end[ _]?)?(date|datetime|timestamp)|date[ /_]time"
    r"|started|day|week"
    r"|seed|sha|machine|host|profile|reason|verdict|notes?|comments?|driver|cuda|kernel"
    r"|(.*[ _])?version",
    re.IGNORECASE,
)
_CLOCK_COLUMN = re.compile(r"(start|end|date)?[ _/]?time( ?\(?utc\)?)?", re.IGNORECASE)
_SUMMARY_ROW = re.compile(
    r"(grand )?totals?:?|sum|average|avg|mean|median|min|max|std ?(dev)?|stdev|count", re.IGNORECASE
)

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Sheet:
    labels: dict[str, list[str]]
    columns: dict[str, Series]
    lines: list[int]  # Where each row is in the file.

    def label(self, *names: str) -> list[str]:
        """The first label column with one of these names, or empty cells."""
        found = {name.lower(): values for name, values in self.labels.items()}
        return next((found[name] for name in names if name in found), [""] * len(self.lines))

    def dates(self) -> list[datetime | None]:
        """Only ISO dates: 01/02 could be either of two days."""

        def parse(text: str) -> datetime | None:
            try:
                when = datetime.fromisoformat(text)
            except ValueError:
                return None
            return when.astimezone(UTC) if when.tzinfo else when.replace(tzinfo=UTC)

        return list(map(parse, self.label("started", "date", "timestamp")))

    def of_last_machine(self) -> "Sheet":
        machines = self.label("machine", "host")
        rows = [at for at, name in enumerate(machines) if name == machines[-1]]
        return Sheet(
            {name: [values[at] for at in rows] for name, values in self.labels.items()},
            {n: replace(s, values=[s.values[at] for at in rows]) for n, s in self.columns.items()},
            [self.lines[at] for at in rows],
        )


def read_table(
    path: Path, lower_is_better: Sequence[str] = (), higher_is_better: Sequence[str] = ()
) -> Sheet:
    text = read_user_text(path, MAX_MB)
    try:
        delimiter, header, body = _layout(text, path)
    except csv.Error as error:
        raise UsageError(f"{path} is not a CSV table: {error}.") from error
    texts = [[row[at] if at < len(row) else "" for _, row in body] for at in range(len(header))]
    for at, name in enumerate(header):
        if cells.names_a_time(name) and not _CLOCK_COLUMN.fullmatch(name):
            texts[at] = list(map(cells.as_seconds, texts[at]))
    parsed = [[cells.split(text) for text in column] for column in texts]
    numeric = [at for at, name in enumerate(header) if _is_metric(name, texts[at], parsed[at])]
    marks = cells.proven_marks([cell for at in numeric for cell in parsed[at][:_ROWS_FOR_STYLE]])
    usual = (
        next(iter(marks)) if len(marks) == 1 else "." if delimiter == "," and not marks else None
    )
    columns = {}
    for at in numeric:
        name = header[at]
        if name in columns:
            raise UsageError(f"{path}: two columns are named '{name}'. Rename one.")
        try:
            for row, (text, cell) in enumerate(zip(texts[at], parsed[at], strict=True)):
                if cell is None and not cells.is_missing(text):
                    raise cells.CellError(
                        row, f"'{text}' is not a number. Mend it, or empty the cell"
                    )
            values, unit = cells.numbers(parsed[at], usual, _unit_in(name))
        except cells.CellError as error:
            raise UsageError(
                f"{path}, row {body[error.row][0]}, column '{name}': {error}."
            ) from error
        timed = cells.time_unit_in(unit) or ("/" not in unit and cells.names_a_time(name))
        lower = _fits(name, lower_is_better) or (bool(timed) and not _fits(name, higher_is_better))
        columns[name] = Series(unit, lower, values)
    if not columns:
        raise UsageError(
            f"{path} has no column of numbers, apart from labels such as run and date."
        )
    for glob in (*lower_is_better, *higher_is_better):
        if not any(_fits(name, [glob]) for name in columns):
            raise UsageError(f"No column of {path} matches '{glob}'. {suggest(glob, columns)}")
    return Sheet(
        {name: texts[at] for at, name in enumerate(header) if at not in numeric},
        columns,
        [line for line, _ in body],
    )


def _fits(name: str, globs: Sequence[str]) -> bool:
    return any(name == glob or fnmatchcase(name.lower(), glob.lower()) for glob in globs)


def _unit_in(header: str) -> str:
    header = header.removesuffix(LOWER_IS_BETTER)
    bracketed = re.findall(r"[(\[]([^()\[\]]+)[)\]]", header)
    rate = re.search(r"[^\s(\[_]+/s\b", header)
    return rate[0] if rate else cells.time_unit_in(header) or (bracketed[-1] if bracketed else "")


def _is_metric(name: str, texts: list[str], parsed: list[cells.Cell | None]) -> bool:
    numbers = [cell for cell in parsed if cell]
    if _LABEL.fullmatch(name) or not numbers:
        return False
    if name.lower() == "time" and all(
        re.fullmatch(r"\d{10}(\d{3}|\.\d+)?", cell.digits) for cell in numbers
    ):
        return False  # Unix timestamps.
    return 2 * len(numbers) >= sum(not cells.is_missing(text) for text in texts)


def _rows(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    rows = ((reader.line_num, [cells.clean(cell) for cell in row]) for row in reader)
    return [(line, row) for line, row in rows if any(row)]


def _has_number(row: list[str]) -> bool:
    return any(cells.split(cells.as_seconds(cell)) for cell in row)


def _is_bare_number(text: str) -> bool:
    cell = cells.split(text)
    return cell is not None and not cell.unit


def _delimiter(text: str) -> str:
    """The one that cuts the most rows alike. A comma wins last, since numbers hold commas too."""

    def agreement(delimiter: str) -> int:
        widths = Counter(len(row) for _, row in _rows(text[:50_000], delimiter) if len(row) > 1)
        return max(widths.values(), default=0)

    best = max("\t;|,", key=agreement)
    return best if agreement(best) else ","


def _layout(text: str, path: Path) -> tuple[str, list[str], list[Row]]:
    declared = re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE)
    text = "\n" + text[declared.end() :] if declared else text
    delimiter = declared[1] if declared else _delimiter(text)
    rows = _rows(text, delimiter)
    filled = [sum(map(bool, row)) for _, row in rows]
    usual = Counter(n for n, (_, row) in zip(filled, rows, strict=True) if _has_number(row))
    width = max(usual, key=lambda n: (usual[n], n), default=0)
    # The header is the first full row that has no bare number; what is above it is a title.
    # A table saved with its index has no name over the first column.
    headers = (
        at
        for at, (_, row) in enumerate(rows[:-1][:_TITLE_ROWS])
        if not any(map(_is_bare_number, row))
        and filled[at] + (not row[0]) >= width
        and (width > 1 or _has_number(rows[at + 1][1]))
    )
    if (top := next(headers, None)) is None or not width:
        raise UsageError(f"{path} needs a row of column names, and rows of numbers under it.")
    header = rows[top][1]
    body = [
        (line, row)
        for line, row in rows[top + 1 :]
        if row != header
        and not row[0].startswith("# ")
        and not _SUMMARY_ROW.fullmatch(next(filter(None, row)))
        and (
            len(header) == 1 or any(row[1:]) or (len(row) > 1 and " " not in row[0])
        )  # No footnote.
    ]
    for line, row in body:
        if any(row[len(header) :]):
            raise UsageError(
                f"{path}, row {line}: it has {len(row)} cells under {len(header)} column "
                f"names. Put quotes around cells that hold '{delimiter}'."
            )
    return delimiter, header, body
