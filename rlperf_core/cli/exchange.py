"""Commands that move results in and out: import and export."""

from pathlib import Path
from typing import Annotated

import typer

from rlperf_core.cli import options as o
from rlperf_core.cli.upkeep import say
from rlperf_core.errors import RlperfError, UsageError, suggest
from rlperf_core.home import Home

_FORMATS = {"csv": "csv", "parquet": "parquet", "zip": "bundle", "bundle": "bundle"}


def import_files(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help=(
                "A record or bundle; nvbandwidth, bandwidthTest or SuperBench output; a CSV table."
            ),
        ),
    ],
    machine: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Whose results they are. Default: what the file says."),
    ] = None,
    config: o.Config = None,
    home: o.HomeOption = None,
    json: o.Json = None,
) -> None:
    """Bring results into the home and MLflow. Importing twice changes nothing."""
    from rlperf_core.cli.output import check_writable, emit
    from rlperf_core.config.loading import load_settings
    from rlperf_core.document import Paragraph, Table
    from rlperf_core.reports.files import write_reports
    from rlperf_core.store import importing, tracking
    from rlperf_core.store.local import HTML_REPORT, Records

    experiment = load_settings(config, machine=machine).experiment
    records = Records(Home.locate(home))
    check_writable(json)
    arrivals = [arrival for file in files for arrival in importing.read(file, machine)]
    records.home.prepare()
    data = []
    for arrival in arrivals:
        new = importing.keep(records, arrival)
        record = arrival.record
        has_reports = (records.folder(record.id) / HTML_REPORT).exists()
        is_replaced = new and HTML_REPORT not in arrival.files
        if record.finished and not record.pruned and (is_replaced or not has_reports):
            write_reports(records, record, ())
        data.append(
            {"id": record.id, "machine": record.machine, "metrics": len(record.metrics), "new": new}
        )
    rows = [
        (
            str(d["id"]),
            str(d["machine"]),
            str(d["metrics"]),
            "imported" if d["new"] else "already here",
        )
        for d in data
    ]
    added = sum(bool(d["new"]) for d in data)
    emit(
        [
            Table(("Run", "Machine", "Metrics", ""), rows[-20:], "llr"),
            Paragraph(f"{added:,} of {len(data):,} were new."),
        ],
        json,
        data,
    )
    ids = [arrival.record.id for arrival in arrivals]
    # An earlier import of the same file may have been killed before it had published.
    if added or any(
        row.counts and (row.behind or not row.run_id) for row in records.rows(None, True)
    ):
        reply = tracking.sync_all(records.home, tracking.Request(experiment=experiment), say)
        reply.require(*ids)
        for remark in reply.remarks():
            say(remark)


def export(
    file: Annotated[
        Path, typer.Argument(help="Ends in .csv, .parquet or .zip; - is CSV on standard output.")
    ],
    kind: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="NAME",
            help="csv, parquet or bundle. Default: by the file's ending.",
        ),
    ] = None,
    references: Annotated[
        list[str] | None, typer.Option("--run", metavar="RUN", help="Only these runs. Repeats.")
    ] = None,
    machine: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this machine's.")
    ] = None,
    all_metrics: Annotated[
        bool, typer.Option("--all-metrics", help="Also the figures that are not judged.")
    ] = False,
    home: o.HomeOption = None,
    json: o.Json = None,
) -> None:
    """Write runs as a table, or whole as a bundle to import elsewhere."""
    from rlperf_core.analysis.wording import count
    from rlperf_core.cli import output
    from rlperf_core.document import Paragraph
    from rlperf_core.store import exporting
    from rlperf_core.store.local import Records

    asked = kind or ("csv" if file == output.STDOUT else file.suffix.lower().removeprefix("."))
    if asked not in _FORMATS or (file == output.STDOUT and asked != "csv"):
        raise UsageError(f"Cannot export {file} as '{asked}'. {suggest(asked, _FORMATS)}")
    output.check_writable(file, json)
    records = Records(Home.locate(home))
    wanted = {records.find(reference).id for reference in references or ()}
    rows = records.rows(machine, with_ab=_FORMATS[asked] == "bundle")
    runs = list(records.summaries_of(row for row in rows if not wanted or row.id in wanted))
    if not runs:
        raise UsageError(f"{records.home.root} has no such runs to export.")
    try:
        if _FORMATS[asked] == "bundle":
            exporting.write_bundle(records, runs, file)
        elif asked == "parquet":
            exporting.frame(records, runs, all_metrics).to_parquet(file)
        else:
            output.write(file, exporting.as_csv(exporting.frame(records, runs, all_metrics), runs))
    except OSError as error:
        raise RlperfError(f"Cannot write {file}: {error.strerror}.") from error
    if file != output.STDOUT:
        output.emit(
            [Paragraph(f"Wrote {count(len(runs), 'run')} to {file}.")],
            json,
            {"file": file, "runs": [run.id for run in runs]},
        )
