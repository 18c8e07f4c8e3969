"""The check command."""

from pathlib import Path
from typing import Annotated

import typer

from rlperf_core.cli import options as o
from rlperf_core.errors import UsageError


def check(
    file: Annotated[Path, typer.Argument(help="A CSV table: a row for each run, oldest first.")],
    lower: Annotated[
        list[str] | None,
        typer.Option(
            "--lower-is-better", metavar="GLOB", help="Columns in which a rise is a loss. Repeats."
        ),
    ] = None,
    higher: Annotated[
        list[str] | None,
        typer.Option(
            "--higher-is-better", metavar="GLOB", help="Columns that only look like times. Repeats."
        ),
    ] = None,
    fail_on: o.FailOn = None,
    config: o.Config = None,
    assignments: o.Set = None,
    home: Annotated[Path | None, typer.Option(hidden=True)] = None,
    json: o.Json = None,
) -> None:
    """Judge the last row of a table against the rows above it."""
    from rlperf_core.analysis import table_check
    from rlperf_core.analysis.wording import count, listing
    from rlperf_core.cli.output import emit
    from rlperf_core.config.loading import load_settings
    from rlperf_core.document import Block, Bullets, Paragraph
    from rlperf_core.pipeline.plan import policy_of
    from rlperf_core.records.judgement import exit_code
    from rlperf_core.reports.tables import metric_table
    from rlperf_core.store.tables import read_table

    settings = load_settings(config, assignments or (), fail_on=fail_on)
    whole = read_table(file, lower or (), higher or ())
    sheet = whole.of_last_machine()
    dates = list(filter(None, sheet.dates()))
    if dates and dates[0] > dates[-1] and dates == sorted(dates, reverse=True):
        raise UsageError(f"{file} has its newest row first. Sort it so that the newest is last.")
    result = table_check.check(sheet.columns, policy_of(settings), sheet.lines)
    if not result.metrics:
        raise UsageError(f"The last row of {file} has no numbers to judge.")
    blocks: list[Block] = [metric_table(result.metrics)]
    notes = {
        "Lower is better in": [
            name for name, series in sheet.columns.items() if series.lower_is_better
        ],
        "Empty in the last row:": [name for name in sheet.columns if name not in result.metrics],
        "Read as labels:": [name for name in sheet.labels if name],
    }
    blocks += [Paragraph(f"{lead} {listing(names, 8)}.") for lead, names in notes.items() if names]
    said = (
        f"In row {sheet.lines[-1]}, {len(result.findings)} of "
        f"{count(len(result.metrics), 'metric')} lost ground."
    )
    if others := len(whole.lines) - len(sheet.lines):
        said += f" Left out: {count(others, 'row')} of other machines."
    blocks += [
        Paragraph(" ".join([said, *result.analysis]), result.verdict.upper(), result.verdict),
        Bullets([f"{f.severity}: {f.message}" for f in result.findings]),
    ]
    emit(blocks, json, result)
    raise typer.Exit(exit_code(result.verdict, settings.fail_on))
