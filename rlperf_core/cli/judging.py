"""Commands about history and baselines: history, baseline and check."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from rlperf_core.cli import options as o
from rlperf_core.errors import UsageError, suggest
from rlperf_core.home import Home

if TYPE_CHECKING:
    from rlperf_core.analysis.baseline import History

baseline = typer.Typer(
    help="Show or move what this machine is compared with.", no_args_is_help=True
)
_BARS = "▁▂▃▄▅▆▇█"
_TREND_WIDTH = 60


def _history(home: Home, config: Path | None, machine: str | None) -> "tuple[str, History]":
    """The named machine's, else this machine's, else that of the only one in the home."""
    from rlperf_core.analysis.baseline import History
    from rlperf_core.config.loading import load_settings
    from rlperf_core.hardware.discovery import discover, machine_name
    from rlperf_core.store import tracking
    from rlperf_core.store.local import Records

    settings, records = load_settings(config, machine=machine), Records(home)
    runs = records.summaries()
    name = settings.machine or machine_name(discover(home.root), runs)
    if home.tracking_uri != home.local_tracking_uri and not any(r.machine == name for r in runs):
        home.prepare()
        tracking.sync(home, tracking.Request(experiment=settings.experiment, machine=name))
        runs = records.summaries()
    machines = {run.machine for run in runs if run.finished}
    if name not in machines and not settings.machine and len(machines) == 1:
        [name] = machines
    if name not in machines and (machines or settings.machine):
        raise UsageError(
            f"{home.root} has no finished run of '{name}'; pick a --machine. "
            f"{suggest(name, machines)}"
        )
    return name, History(runs, name)


def history(
    metric: Annotated[str, typer.Argument(help="Such as gpu0.h2d.pinned.")],
    machine: o.Machine = None,
    limit: Annotated[int, typer.Option(min=1, help="How many runs to print. --json has all.")] = 15,
    config: o.Config = None,
    home: o.HomeOption = None,
    json: o.Json = None,
) -> None:
    """Show a metric's trend and its change points."""
    from statistics import median

    from rlperf_core.analysis.changepoints import change_points
    from rlperf_core.analysis.changes import differences, facts_of
    from rlperf_core.analysis.wording import count, listing, number
    from rlperf_core.cli.output import emit
    from rlperf_core.reports.document import Block, Paragraph, Table
    from rlperf_core.store.local import Records

    records = Records(Home.locate(home))
    name, past = _history(records.home, config, machine)
    having = [run for run in past.runs if metric in run.entries]
    if not having:
        known = {each for run in past.runs for each in run.entries}
        raise UsageError(f"No run of {name} has the metric '{metric}'. {suggest(metric, known)}")
    latest = having[-1].entries[metric]
    runs = [run for run in having if run.entries[metric].key == latest.key]
    values = [run.entries[metric].value for run in runs]
    step, low, high = -(-len(values) // _TREND_WIDTH), min(values), max(values)
    shown = (median(values[at : at + step]) for at in range(0, len(values), step))
    trend = "".join(_BARS[round(7 * (value - low) / (high - low or 1))] for value in shown)
    rows = [
        (
            r.id,
            f"{r.started:%Y-%m-%d %H:%M}",
            number(e.value),
            e.verdict or "",
            "" if e.sound else "not in the baseline",
        )
        for r in runs[-limit:]
        for e in [r.entries[metric]]
    ]
    blocks: list[Block] = [
        Table(("Run", "Started (UTC)", latest.unit or "Value", "Verdict", ""), rows, "llr"),
        Paragraph(
            f"{trend}  {number(low)} to {number(high)} {latest.unit} over "
            f"{count(len(runs), 'run')}",
            "Trend:",
        ),
    ]
    points = []
    for point in change_points(values):
        before, after = runs[point.index - 1], runs[point.index]
        changed = list(
            map(str, differences(*(facts_of(records.load(run.id)) for run in (before, after))))
        )
        points.append({"run": after.id, **vars(point), "change": point.change, "changes": changed})
        why = (
            f"Changed then: {listing(changed)}."
            if changed
            else "No hardware or software changed then."
        )
        blocks.append(
            Paragraph(
                f"{number(point.before)} → {number(point.after)} ({point.change:+.1%}) at "
                f"run {after.id}, {after.started:%Y-%m-%d}. {why}",
                "Change point:",
            )
        )
    if not points:
        blocks.append(Paragraph("No change point."))
    if len(runs) < len(having):
        blocks.append(
            Paragraph(f"{count(len(having) - len(runs), 'run')} with other settings are left out.")
        )
    series = [
        {
            "id": r.id,
            "started": r.started,
            "value": r.entries[metric].value,
            "verdict": r.entries[metric].verdict,
        }
        for r in runs
    ]
    emit(
        blocks,
        json,
        {
            "metric": metric,
            "machine": name,
            "unit": latest.unit,
            "runs": series,
            "change_points": points,
        },
    )


@baseline.command("show")
def show_baseline(
    machine: o.Machine = None,
    config: o.Config = None,
    home: o.HomeOption = None,
    json: o.Json = None,
) -> None:
    """Show each metric's baseline, and the decisions that moved it."""
    from statistics import median

    from rlperf_core.analysis.detector import WINDOW
    from rlperf_core.analysis.wording import number
    from rlperf_core.cli.output import emit
    from rlperf_core.reports.document import Paragraph, Table

    name, past = _history(Home.locate(home), config, machine)
    latest = {metric: entry for run in past.runs for metric, entry in run.entries.items()}
    recent = {
        metric: past.baseline(metric, entry.key)[-WINDOW:] for metric, entry in latest.items()
    }
    levels = {
        metric: (median(values), latest[metric].unit, len(values))
        for metric, values in recent.items()
        if values
    }
    decisions = [(past.runs[at].id, decision) for at, decision in past.decisions]
    blocks = [
        Paragraph("" if levels else "none yet; its next run starts one.", f"Baseline of {name}:"),
        Table(
            ("Metric", "Baseline", "Unit", "Runs"),
            [(m, number(v), unit, str(n)) for m, (v, unit, n) in levels.items()],
            "lrlr",
        ),
        Table(
            ("Decision", "When (UTC)", "Run", "Reason"),
            [(d.kind, f"{d.at:%Y-%m-%d %H:%M}", run, d.reason) for run, d in decisions],
        ),
    ]
    data = {
        "machine": name,
        "metrics": {
            m: {"baseline": v, "unit": unit, "runs": n} for m, (v, unit, n) in levels.items()
        },
        "decisions": [{"run": run, **decision.model_dump()} for run, decision in decisions],
    }
    emit(blocks, json, data)  # type: ignore[arg-type, unused-ignore]


def _decide(
    home: Home,
    config: Path | None,
    run: str,
    kind: Literal["accept", "reset"],
    reason: str | None,
    json: Path | None,
) -> None:
    from rlperf_core.cli.output import emit
    from rlperf_core.config.loading import load_settings
    from rlperf_core.privacy import redact
    from rlperf_core.records.run import Decision
    from rlperf_core.reports.document import Paragraph
    from rlperf_core.store import tracking
    from rlperf_core.store.local import Records

    records, experiment = Records(home), load_settings(config).experiment
    record = records.find(run)
    if not record.finished:
        raise UsageError(f"Run {record.id} did not finish, so it cannot be a baseline.")
    record.decisions.append(
        decision := Decision(kind=kind, reason=redact(reason or "no reason given"))
    )
    records.save(record)
    start = f"run {record.id}" if kind == "accept" else "its next run"
    emit(
        [Paragraph(f"The baseline of {record.machine} now starts at {start}.")],
        json,
        {"run": record.id, **decision.model_dump()},
    )
    if record.tracking and record.tracking.uri == tracking.uri_label(home):
        tracking.sync(home, tracking.Request(experiment=experiment))


@baseline.command()
def accept(
    run: o.RunId = "latest",
    reason: o.Reason = None,
    config: o.Config = None,
    home: o.HomeOption = None,
    json: o.Json = None,
) -> None:
    """Take a run's results as the new normal, failed ones too."""
    _decide(Home.locate(home), config, run, "accept", reason, json)


@baseline.command()
def reset(
    reason: o.Reason = None,
    machine: o.Machine = None,
    config: o.Config = None,
    home: o.HomeOption = None,
    json: o.Json = None,
) -> None:
    """Start the baseline afresh at the next run. No run is deleted."""
    name, past = _history(place := Home.locate(home), config, machine)
    if not past.runs:
        raise UsageError(f"{name} has no baseline to reset.")
    _decide(place, config, past.runs[-1].id, "reset", reason, json)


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
    from rlperf_core.records.run import EXIT_CODES
    from rlperf_core.reports.document import Block, Bullets, Paragraph
    from rlperf_core.reports.tables import metric_table
    from rlperf_core.store.tables import read_table

    thresholds = load_settings(config, assignments or ()).thresholds
    whole = read_table(file, lower or (), higher or ())
    sheet = whole.of_last_machine()
    dates = list(filter(None, sheet.dates()))
    if dates and dates[0] > dates[-1] and dates == sorted(dates, reverse=True):
        raise UsageError(f"{file} has its newest row first. Sort it so that the newest is last.")
    result = table_check.check(sheet.columns, thresholds)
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
    raise typer.Exit(EXIT_CODES[result.verdict])
