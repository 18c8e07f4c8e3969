"""The options that say how to read a table, for check and import."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from rlperf_core.errors import UsageError

if TYPE_CHECKING:
    from rlperf_core.exchange.tables.reader import Hints

Globs = list[str] | None
Lower = Annotated[
    Globs,
    Option("--lower-is-better", metavar="GLOB", help="Columns in which a rise is a loss. Repeats."),
]
Higher = Annotated[
    Globs,
    Option(
        "--higher-is-better", metavar="GLOB", help="Columns in which a rise is a gain. Repeats."
    ),
]
Ignore = Annotated[
    Globs, Option("--ignore", metavar="GLOB", help="Columns that are no metrics. Repeats.")
]
By = Annotated[
    Globs,
    Option("--by", metavar="COLUMN", help="It splits the rows into series; or none. Repeats."),
]
Newest = Annotated[
    str | None,
    Option("--newest", metavar="WHICH", help="first, last, or the column that orders the rows."),
]
Dates = Annotated[
    str | None, Option("--dates", metavar="WAY", help="day-first or month-first, for 01/02/2026.")
]
Transposed = Annotated[
    bool, Option("--transposed", help="It has a row for each metric, and a column for each run.")
]


def hints(
    lower: Globs,
    higher: Globs,
    ignore: Globs,
    by: Globs,
    newest: str | None,
    dates: str | None,
    transposed: bool,
) -> "Hints":
    from rlperf_core.exchange.tables.reader import Hints

    ways = {None: None, "day-first": True, "month-first": False}
    if dates not in ways:
        raise UsageError(f"--dates takes day-first or month-first, not '{dates}'.")
    return Hints(lower or (), higher or (), ignore or (), by or (), newest, ways[dates], transposed)
