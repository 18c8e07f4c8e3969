"""The report's sections on what was measured."""

import re
from collections.abc import Iterator

from rlperf_core.analysis import scaling
from rlperf_core.analysis.advice import ENGINES, highest
from rlperf_core.analysis.limits import limit_of
from rlperf_core.analysis.wording import number, quantity
from rlperf_core.records.results import BenchmarkResult, Stage
from rlperf_core.records.run import Record
from rlperf_core.reports.document import Block, Chart, Line, Paragraph, Table
from rlperf_core.reports.tables import interval

_CURVES = {
    "mujoco.reference": "Reference loop",
    "mujoco.physics": "Physics alone",
    "mujoco.batched": "Batched population",
}


def _of_stage(record: Record, stage: Stage) -> list[BenchmarkResult]:
    return [result for result in record.benchmarks if result.stage == stage]


def _cell(record: Record, name: str | None) -> str:
    metric = record.metrics.get(name or "")
    return quantity(metric.value, metric.unit) if metric else ""


def low_level(record: Record) -> Iterator[Block]:
    rows = []
    for name, metric in record.metrics.items():
        result = record.result_of(name)
        if metric.verdict and result and (result.stage == "lowlevel" or name.startswith("gpu")):
            limit = limit_of(record, name)
            share = (
                f"{metric.value / limit[0]:.0%} of {limit[1]} ({number(limit[0])})" if limit else ""
            )
            rows.append(
                (
                    name,
                    metric.verdict,
                    _cell(record, name),
                    interval(metric),
                    _cell(record, f"{name}.seconds"),
                    share,
                )
            )
    yield Table(
        ("Metric", "Verdict", "Median", "Interval", "Per product", "Against its limit"),
        rows,
        "llrrr",
    )


def _learning_details(record: Record, name: str) -> str:
    def get(suffix: str) -> str:
        return number(record.value(f"{name}.{suffix}") or 0)

    if f"{name}.iteration_seconds" in record.metrics:
        frames = result.parameters.get("frames", 0) if (result := record.benchmark(name)) else 0
        return (
            f"{get('iteration_seconds')} s for {frames:,} frames: {get('collection_seconds')} "
            f"collecting, {get('training_seconds')} training"
        )
    if f"{name}.solve_seconds" in record.metrics:
        return (
            f"solves in {get('solve_seconds')} s; all {get('solved_seeds')} seeds reach a "
            f"return of {get('eval_return')} or more"
        )
    if f"{name}.eval_return" in record.metrics:
        return f"evaluation return {get('eval_return')} after {get('trained_steps')} steps"
    return ""


def rl(record: Record) -> Iterator[Block]:
    results = [r for r in _of_stage(record, "rl") if r.name in record.metrics]
    rows = []
    for result in results:
        metric = record.metrics[result.name]
        details = [
            _learning_details(record, result.name),
            metric.suspect and f"suspect: {metric.suspect}",
        ]
        rows.append(
            (result.name, number(metric.value), interval(metric), "; ".join(filter(None, details)))
        )
    yield Table(("Workload", "Steps/s", "Interval", "Details"), rows, "lrr")
    for result in results:
        curve = result.curves.get(f"{result.name}.learning")
        if curve and len(curve.points) > 2:
            line = Line("return", [p.x for p in curve.points], [p.y for p in curve.points])
            yield Chart(f"{result.name}: learning", curve.x, "return", [line])


def _scaling_table(record: Record, name: str) -> Table:
    rates = scaling.rates_of(record, name)
    rows = [
        (
            str(n),
            number(rate),
            _cell(record, f"{name}.p{n}.total_seconds"),
            f"{n}×",
            f"{rate / rates[1]:.2f}×",
            f"{rate / rates[1] / n:.0%}",
            _cell(record, f"{name}.p{n}.cpu_percent"),
            _cell(record, f"{name}.p{n}.memory_mb"),
        )
        for n, rate in rates.items()
    ]
    header = (
        "Processes",
        "Steps/s",
        "Total time",
        "Ideal speed-up",
        "Actual",
        "Efficiency",
        "CPU",
        "Memory",
    )
    return Table(header, rows, "r" * len(header))


def mujoco(record: Record) -> Iterator[Block]:
    curves = {name: rates for name in _CURVES if (rates := scaling.rates_of(record, name))}
    speedups = []
    for name, rates in curves.items():
        yield Paragraph(" ".join(scaling.describe(record, name)), f"{_CURVES[name]}.")
        yield _scaling_table(record, name)
        metrics = [record.metrics[f"{name}.p{n}"] for n in rates]
        spans = [((m.low or m.value) / rates[1], (m.high or m.value) / rates[1]) for m in metrics]
        speedups.append(
            Line(_CURVES[name], list(rates), [r / rates[1] for r in rates.values()], spans)
        )
    if len(curves) == len(_CURVES):
        plain, physics, batched = (rates[1] for rates in curves.values())
        yield Paragraph(
            f"In one process, the batched population is {batched / plain:.1f}× the "
            f"reference loop, and {batched / physics:.0%} of physics alone."
        )
    if speedups and len(counts := speedups[0].x) > 1:
        guides = [Line("ideal", counts, counts, is_guide=True)]
        name, rates = list(curves.items())[-1]
        if law := scaling.fit(rates):
            guides.append(
                Line(f"{_CURVES[name]}, fitted", list(rates), [law.speedup(n) for n in rates])
            )
        yield Chart(
            "Speed-up, ideal and actual",
            "processes",
            "speed-up",
            [*guides, *speedups],
            doubling=True,
        )
    yield _engine_table(
        record,
        {r.name: r.name for r in _of_stage(record, "mujoco") if r.name in record.metrics},
        "steps/s",
    )


def _engine_table(record: Record, labels: dict[str, str], unit: str) -> Table:
    rows = []
    for name, label in labels.items():
        best, result = highest(record, name), record.benchmark(name)
        if best and (figure := record.measurement(best)):
            how = (
                "workers {workers}, envs {envs}, batch {batch}".format_map(figure.settings)
                if "batch" in figure.settings
                else ""
            )
            rows.append(
                (
                    label,
                    number(figure.value),
                    interval(record.metrics[best]),
                    how,
                    number(record.metrics[name].value),
                    _cell(record, f"{best}.gain"),
                )
            )
        elif result:
            rows.append((label, "–", "", f"{result.status}: {result.reason}", "", ""))
    return Table(
        (
            "Engine",
            f"Highest {unit}",
            "Interval",
            "Settings",
            "By rule of thumb",
            "Gain, taking turns",
        ),
        rows,
        "lrrlrr",
    )


def atari(record: Record) -> Iterator[Block]:
    labels = {f"atari.{engine}": label for engine, (label, _) in ENGINES.items()}
    yield _engine_table(record, labels, "frames/s")
    lines = [
        Line(
            labels.get(result.name, result.name),
            [p.x for p in curve.points],
            [p.y for p in curve.points],
        )
        for result in _of_stage(record, "atari")
        if (curve := result.curves.get(f"{result.name}.sweep")) and len(curve.points) > 1
    ]
    if lines:
        yield Chart(
            "Throughput over workers, by rule of thumb", "workers", "frames/s", lines, doubling=True
        )
    if "atari.sample_factory" in record.metrics:
        yield Paragraph(
            "Sample Factory's rate includes a minimal policy and its trajectory buffers; "
            "the other rows take random actions."
        )


def custom(record: Record) -> Iterator[Block]:
    results = _of_stage(record, "custom")
    rows = [
        (
            name,
            _cell(record, name),
            interval(record.metrics[name]),
            ", ".join(f"{v} {k}" for k, v in figure.settings.items())
            or _learning_details(record, name),
        )
        for result in results
        for name, figure in result.measurements.items()
        if figure.stopped
        and not (result.curves.get(f"{result.name}.scaling") and re.search(r"\.p\d+$", name))
    ]
    yield Table(("Metric", "Median", "Interval", "Details"), rows, "lrr")
    for result in results:
        if scaling.rates_of(record, result.name):
            yield Paragraph(" ".join(scaling.describe(record, result.name)), f"{result.name}.")
            yield _scaling_table(record, result.name)
