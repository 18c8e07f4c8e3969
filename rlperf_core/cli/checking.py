"""The check command."""

from pathlib import Path
from typing import Annotated

import typer

from rlperf_core.cli import options as o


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
    from rlperf_core.analysis.wording import count, listing
    from rlperf_core.cli.output import emit
    from rlperf_core.config.loading import load_settings
    from rlperf_core.document import Block, Bullets, Paragraph
    from rlperf_core.pipeline.checking import check_table
    from rlperf_core.pipeline.plan import policy_of
    from rlperf_core.records.judgement import exit_code
    from rlperf_core.reports.tables import metric_table

    settings = load_settings(config, assignments or (), fail_on=fail_on)
    result, sheet, others = check_table(file, lower or (), higher or (), policy_of(settings))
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
    if others:
        said += f" Left out: {count(others, 'row')} of other machines."
    blocks += [
        Paragraph(" ".join([said, *result.analysis]), result.verdict.upper(), result.verdict),
        Bullets([f"{f.severity}: {f.message}" for f in result.findings]),
    ]
    emit(blocks, json, result)
    raise typer.Exit(exit_code(result.verdict, settings.fail_on))
