"""Several runs or machines, one column each."""

from collections.abc import Iterator, Sequence

from rlperf_core.analysis import scaling
from rlperf_core.analysis.compare import Comparison, impact
from rlperf_core.analysis.wording import number
from rlperf_core.records.run import Metric, Record
from rlperf_core.reports.document import (
    Block,
    Bullets,
    Chart,
    Heading,
    Line,
    Paragraph,
    Table,
    section,
)
from rlperf_core.reports.published import Published
from rlperf_core.reports.tables import change, specifications

_GROUPS = {
    "Low-level results": ("gpu", "cpu.", "disk.", "network."),
    "RL throughput": ("rl.",),
    "MuJoCo scaling": ("mujoco.",),
    "Atari throughput": ("atari.",),
    "Other": ("",),
}


def comparison_report(
    records: Sequence[Record],
    comparison: Comparison,
    published: Sequence[Published] = (),
    full: bool = True,
) -> list[Block]:
    labels = [chr(ord("A") + at) if at < 26 else str(at + 1) for at in range(len(records))]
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
    left = list(
        dict.fromkeys(
            [
                *(n for c in comparison.runs for n in c.metrics),
                *(n for p in published for n in p.figures),
            ]
        )
    )
    for title, prefixes in _GROUPS.items():
        names = [name for name in left if name.startswith(prefixes)]
        left = [name for name in left if name not in names]
        charts = _scaling_charts(records, labels) if "mujoco." in prefixes else ()
        blocks += section(title, [_metrics(names, labels, comparison, published), *charts])
    if published:
        blocks += section(
            "Published figures",
            [
                Paragraph("Others measured these with other methods, so they are not judged."),
                Bullets([f"{p.title}: {p.method}." for p in published]),
            ],
        )
    return blocks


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
            row.append(
                number(metric.value) + " (suspect)" * bool(metric.suspect) if metric else "–"
            )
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


def _scaling_charts(records: Sequence[Record], labels: Sequence[str]) -> Iterator[Chart]:
    for name in ("mujoco.reference", "mujoco.batched"):
        curves = (
            (label, scaling.rates_of(record, name))
            for label, record in zip(labels, records, strict=True)
        )
        if lines := [
            Line(label, list(rates), list(rates.values()))
            for label, rates in curves
            if len(rates) > 1
        ]:
            yield Chart(name, "processes", "steps/s", lines, doubling=True)
