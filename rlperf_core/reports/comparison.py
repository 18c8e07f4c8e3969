"""Several runs or machines, one column each."""

from collections.abc import Iterator, Sequence

from rlperf_core.analysis.compare import Column, Comparison, impact
from rlperf_core.analysis.family import Family
from rlperf_core.analysis.figures import Figures
from rlperf_core.analysis.grid import Grid
from rlperf_core.analysis.wording import listing, number
from rlperf_core.benchmarks.families import identify
from rlperf_core.document import (
    Block,
    Bullets,
    Heading,
    Paragraph,
    Table,
    section,
)
from rlperf_core.records.run import Metric, Record
from rlperf_core.reports.published import Published
from rlperf_core.reports.tables import change, specifications

_CLEAR_LEAD = 1.05


def comparison_report(
    records: Sequence[Record],
    comparison: Comparison,
    published: Sequence[Published] = (),
    full: bool = True,
) -> list[Block]:
    labels = [chr(ord("A") + at) if at < 26 else str(at + 1) for at in range(len(records))]
    published = [p.beside({name for c in comparison.runs for name in c.metrics}) for p in published]
    runs = [
        (
            label,
            r.id,
            r.machine,
            f"{r.started:%Y-%m-%d %H:%M}",
            r.profile,
            r.outcome,
            r.reason,
        )
        for label, r in zip(labels, records, strict=True)
    ]
    blocks: list[Block] = [
        Heading("rlperf: comparison", 1),
        Table(("", "Run", "Machine", "Started", "Profile", "Verdict", "Reason"), runs),
    ]
    for label, column in zip(labels, comparison.runs, strict=True):
        if column.analysis:
            blocks.append(Paragraph(" ".join(column.analysis), f"{label} against A:"))
        if moves := [f"gpu{own} as gpu{shown}" for own, shown in column.renumbered.items()]:
            blocks.append(
                Paragraph(f"Cards have their numbers in A, so {label} shows {listing(moves)}.")
            )
    for label, column in zip(labels[1:], comparison.runs[1:], strict=True):
        if column.metrics.keys().isdisjoint(comparison.runs[0].metrics):
            blocks.append(Paragraph(f"A and {label} share no metric. `rlperf runs` lists others."))
    blocks += section("Steps for the money", _value(labels, comparison.runs))
    rows = [
        (fact, *(value or "none" for value in values))
        for fact, values in comparison.differences.items()
    ]
    if len(records) > 1:
        differs: Block = (
            Table(("", *labels), rows)
            if rows
            else Paragraph("No hardware or software fact differs.")
        )
        blocks += section("What differs", [differs])
    if full:
        machines = [{row[0]: row[1] for row in specifications(r).rows} for r in records]
        parts = dict.fromkeys(part for each in machines for part in each)
        blocks += section(
            "Specifications",
            [Table(("", *labels), [(p, *(s.get(p, "–") for s in machines)) for p in parts])],
        )
    blocks += _results(records, labels, comparison, published)
    if published:
        blocks += section(
            "Published figures",
            [
                Paragraph("Others measured these with other methods, so they are not judged."),
                Bullets([f"{p.title}: {p.method}." for p in published]),
            ],
        )
    return blocks


def _value(labels: Sequence[str], runs: Sequence[Column]) -> Iterator[Block]:
    priced = {label: run for label, run in zip(labels, runs, strict=True) if run.price}
    if len(priced) < 2:
        if priced and len({run.machine for run in runs}) > 1:
            yield Paragraph("Only one of these runs has a price. Give --price once for each.")
        return
    rows, wins = [], dict[str, list[str]]()
    for name in dict.fromkeys(name for run in priced.values() for name in run.steps_for_one):
        steps = {label: run.steps_for_one.get(name, 0) for label, run in priced.items()}
        best, second, *_ = sorted(steps, key=lambda label: -steps[label])
        if steps[second]:
            lead = steps[best] / steps[second]
            winner = f"{priced[best].machine} ({best})" if lead >= _CLEAR_LEAD else ""
            wins.setdefault(winner, []).append(name)
            cells = (number(value / 1e6) if value else "–" for value in steps.values())
            rows.append((name, *cells, f"{best}, by {lead:.2f}×" if winner else "level"))
    said = (
        f"{winner} gives more steps for the money in {listing(names)}."
        if winner
        else f"They are level in {listing(names)}."
        for winner, names in wins.items()
    )
    yield Paragraph(
        " ".join(said) or "These runs share no workload with a sound figure in steps a second."
    )
    header = (f"{label}, at {run.price:g} an hour" for label, run in priced.items())
    yield Table(
        ("Million steps for one unit of money", *header, "Better value"),
        rows,
        "l" + "r" * len(priced),
    )


def _results(
    records: Sequence[Record],
    labels: Sequence[str],
    comparison: Comparison,
    published: Sequence[Published],
) -> Iterator[Block]:
    """A section for each title of a family."""
    stated = {name: (m.family, m.labels) for c in comparison.runs for name, m in c.metrics.items()}
    stages = {name: r.stage for each in records for r in each.benchmarks for name in r.measurements}
    sections: dict[str, dict[str, Family]] = {}
    for name in dict.fromkeys([*stated, *(name for p in published for name in p.figures)]):
        family, _ = identify(name, *stated.get(name, (None, {})), stages.get(name, ""))
        sections.setdefault(family.title, {})[name] = family
    runs = {label: Figures(each, identify) for label, each in zip(labels, records, strict=True)}
    for title, families in sections.items():
        more = (
            block for each in dict.fromkeys(families.values()) for block in each.comparison(runs)
        )
        grids, names = _grids(list(families), labels, comparison, published)
        yield from section(title, [*grids, _metrics(names, labels, comparison, published), *more])


def _grids(
    names: Sequence[str],
    labels: Sequence[str],
    comparison: Comparison,
    published: Sequence[Published],
) -> tuple[list[Table], list[str]]:
    """For runs with many cards. Also the metrics that still need a row of their own."""
    tables, grids = [], []
    for label, run in zip(labels, comparison.runs, strict=True):
        metrics = {name: run.metrics[name] for name in names if name in run.metrics}
        grids.append(grid := Grid(metrics))
        tables.append(grid.table(f"Each GPU in {label}"))
        if any(metric.change is not None for metric in metrics.values()):
            tables.append(grid.table(f"Change in {label}", change))
    odd = {name for run in comparison.runs for name in run.troubles}
    odd |= {name for each in published for name in each.figures}
    for run, grid in zip(comparison.runs, grids, strict=True):
        odd |= {n for n, m in run.metrics.items() if grid.needs_a_row(n) or m.verdict == "improved"}
    return tables, [name for name in names if name in odd]


def _metrics(
    names: Sequence[str],
    labels: Sequence[str],
    comparison: Comparison,
    published: Sequence[Published],
) -> Table:
    header, align = ["Metric", "Unit", "A"], "llr"
    for label in labels[1:]:
        header, align = [*header, label, "Change", "Impact"], align + "rrl"
    rows = []
    for name in names:
        found: list[Metric | None] = [column.metrics.get(name) for column in comparison.runs]
        row = [name, next((metric.unit for metric in found if metric), "")]
        for at, metric in enumerate(found):
            mark = comparison.runs[at].troubles.get(name) or (
                metric and metric.suspect and "suspect"
            )
            row.append(number(metric.value) + f" ({mark})" * bool(mark) if metric else "–")
            if at:
                row += [change(metric), impact(metric)] if metric and found[0] else ["", ""]
        rows.append(
            [*row, *(number(p.figures[name]) if name in p.figures else "" for p in published)]
        )
    return Table(
        [*header, *(f"{p.title} (published)" for p in published)],
        rows,
        align + "r" * len(published),
    )
