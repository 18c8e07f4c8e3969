"""Where a machine stands: what is wrong, since when, and whether it is silent."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from itertools import pairwise, takewhile
from statistics import median

from pydantic import BaseModel

from rlperf_core.analysis.fleet import Member
from rlperf_core.analysis.wording import count
from rlperf_core.records.judgement import HEALTH, WHOLE_RUN
from rlperf_core.records.listing import Row
from rlperf_core.records.run import IMPORTED, RunVerdict
from rlperf_core.records.summary import GPU_IN_NAME, Summary
from rlperf_core.records.troubles import FEWER_GPUS, ON_CARD

_SILENT_AFTER, _FEWEST_RUNS, _RUNS_FOR_GAP = 3, 3, 20
# A weekly run's trouble outlasts the hourly passes, and that of a retired benchmark does not.
_STANDS_SECONDS = 15 * 86_400
_BURST, _LONGEST_RUN = 600, 3 * 3600
_GRAVEST_FIRST = ("fail", "error", "warn")


class Wrong(BaseModel):
    subject: str
    verdict: RunVerdict
    message: str
    run: str  # The latest that found it.
    since: datetime
    since_run: str


class Standing(Member):
    started: datetime  # Its latest run.
    age_seconds: float
    usual_gap_seconds: float | None = None
    silent: bool = False
    wrong: list[Wrong] = []
    notes: list[str] = []


def _looked_at(run: Summary, subject: str, finder: Summary) -> bool:
    """Whether it would have shown the trouble that `finder` has."""
    if subject in finder.measured:
        return subject in run.measured
    if ON_CARD in subject and (card := GPU_IN_NAME.search(subject.partition(ON_CARD)[2])):
        is_gone = bool(run.used_gpus) and int(card[1]) not in run.gpus
        return int(card[1]) in run.used_gpus or is_gone
    return bool(run.used_gpus) if subject in (FEWER_GPUS, HEALTH) else True


def _usual_gap(rows: Sequence[Row]) -> float | None:
    """A few runs by hand, minutes apart, do not count against a schedule of hours."""
    starts = [row.started for row in rows[-_RUNS_FOR_GAP:] if row.profile != IMPORTED]
    gaps = [b - a for a, b in pairwise(starts)]
    scheduled = [gap for gap in gaps if gap > _BURST]
    gaps = scheduled if len(scheduled) >= _FEWEST_RUNS else gaps
    return median(gaps) if len(starts) >= _FEWEST_RUNS else None


def standing(
    rows: Sequence[Row], read: Callable[[str], Summary | None], now: float
) -> Standing | None:
    """`rows` are one machine's, oldest first. Only a few of their summaries are read."""
    if not (rows := [row for row in rows if not row.deleted]):
        return None
    rows = [row for row in rows if row.profile != IMPORTED] or rows
    last_start, unfinished = (
        rows[-1].started,
        list(takewhile(lambda r: not r.finished, reversed(rows))),
    )
    gap, rows = _usual_gap(rows), [row for row in rows if row.finished] or rows
    newest = {row.shape: row for row in rows}
    # Of the runs that tried the same benchmarks, the newest speaks for all.
    places = {row.id: at for at, row in enumerate(rows)}
    ordered = sorted(newest.values(), key=lambda row: -places[row.id])
    shapes = {row.shape: run for row in ordered if (run := read(row.id))}
    if not (runs := list(shapes.values())):
        return None
    wrong, notes = [], []
    # The latest may still be running.
    if len(unfinished) > 1 or (unfinished and now - last_start > _LONGEST_RUN):
        first = unfinished[-1]
        said = f"Its last {count(len(unfinished), 'run')} did not finish.".replace(
            "last 1 ", "last "
        )
        began = datetime.fromtimestamp(first.started, UTC)
        wrong.append(
            Wrong(
                subject=WHOLE_RUN,
                verdict="error",
                message=said,
                run=unfinished[0].id,
                since=began,
                since_run=first.id,
            )
        )
    for at, run in enumerate(runs):
        decided = [read(row.id) for row in rows[places[run.id] :] if row.decisions and run.troubles]
        for subject, trouble in run.troubles.items():
            later = [*runs[:at], *filter(None, decided if trouble.acceptable else ())]
            if any(_looked_at(each, subject, run) for each in later):
                continue
            if run.started.timestamp() < rows[-1].started - _STANDS_SECONDS:
                notes.append(
                    f"{subject or 'The listing'} had trouble on {run.started:%Y-%m-%d}, and was "
                    "not measured since."
                )
            else:
                first = _first_with(subject, run, rows[: places[run.id] + 1], shapes, read)
                since = {"since": datetime.fromtimestamp(first.started, UTC), "since_run": first.id}
                what = {"subject": subject, "verdict": trouble.verdict, "message": trouble.message}
                wrong.append(Wrong.model_validate(what | since | {"run": run.id}))
    wrong.sort(key=lambda each: _GRAVEST_FIRST.index(each.verdict))
    latest, age = runs[0], max(0.0, now - last_start)
    is_cleared = bool(latest.troubles) and not wrong
    return Standing(
        machine=latest.machine,
        verdict=wrong[0].verdict if wrong else "pass" if is_cleared else latest.outcome,
        summary=wrong[0].message if wrong else f"Run {latest.id} was accepted." * is_cleared,
        run=latest.id,
        hardware=latest.made_of,
        metrics={name: e for run in reversed(runs) for name, e in run.entries.items()},
        started=latest.started,
        age_seconds=age,
        usual_gap_seconds=gap,
        silent=bool(gap and age > _SILENT_AFTER * gap),
        wrong=wrong,
        notes=notes,
    )


def _first_with(
    subject: str,
    finder: Summary,
    rows: Sequence[Row],
    shapes: dict[str, Summary],
    read: Callable[[str], Summary | None],
) -> Row:
    """The start of the unbroken line of runs that found it, which ends with the last row."""
    first, seen = rows[-1], dict[str, Summary | None](shapes)
    for row in reversed(rows):
        if subject in row.troubles:
            first = row
            continue
        if row.shape not in seen:
            seen[row.shape] = read(row.id)
        if (run := seen[row.shape]) and _looked_at(run, subject, finder):
            break
    return first
