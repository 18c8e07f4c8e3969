"""A record as MLflow's flat tags, parameters and metrics."""

import hashlib
import json
import re
from collections.abc import Iterator
from textwrap import shorten
from typing import Any

from mlflow.entities import Metric, Param, RunTag

from rlperf_core.records.run import Record

NOTE, OUR_NOTE = "mlflow.note.content", "rlperf.note"
MAX_TAG = 8000
_MAX_VALUE = 6000
# Of each series. MLflow cannot delete a metric, so a run with nothing to explain gets an outline.
_TELEMETRY_POINTS, _TELEMETRY_OUTLINE = 200, 6


def _name(text: str) -> str:
    """One name that MLflow dislikes would reject its whole batch."""
    return re.sub(r"[^\w\-. ]", "_", text).replace("..", "._").strip(". ")[:250] or "_"


def _flat(prefix: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flat(f"{prefix}.{key}", inner)
    elif value is not None and value != []:
        yield prefix, value if isinstance(value, str) else json.dumps(value)


def run_name(record: Record) -> str:
    """The runs table shows only a name's start, and has a column for the date."""
    reason = (
        "" if record.reason == "manual" else f" {shorten(record.reason, 60, placeholder='…')} ·"
    )
    return f"{record.outcome.upper()}{reason} {record.machine} {record.profile}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def note(text: str) -> list[RunTag]:
    """A description, and the hash by which rlperf later knows that no one has edited it."""
    return [RunTag(NOTE, text[:_MAX_VALUE]), RunTag(OUR_NOTE, digest(text[:_MAX_VALUE]))]


def tags(record: Record) -> list[RunTag]:
    gpu = record.hardware.gpus[0] if record.hardware.gpus else None
    failed = [name for f in record.findings if f.severity == "fail" for name in f.metrics]
    values = {
        "rlperf.id": record.id,
        "rlperf.decisions": str(len(record.decisions)),
        "machine": record.machine,
        "profile": record.profile,
        "reason": record.reason,
        "verdict": record.outcome,
        "gpu": gpu.name if gpu else "none",
        "driver": gpu.driver if gpu else None,
        "regression": "true" if record.outcome == "fail" else "false",
        "failed_metrics": ", ".join(dict.fromkeys(failed)),
        "baseline": "; ".join(
            f"{d.kind} {d.at:%Y-%m-%d %H:%M}: {d.reason}" for d in record.decisions
        ),
        "prefect.flow_run_id": record.flow_run_id,
    }
    return [RunTag(key, value[:_MAX_VALUE]) for key, value in values.items() if value]


def params(record: Record) -> list[Param]:
    pairs = [
        *_flat("hardware", record.hardware.model_dump(mode="json")),
        *_flat("software", record.software),
        *_flat("settings", record.settings),
    ]
    for result in record.benchmarks:
        pairs.append((f"{result.name}.status", result.status))
        if result.status != "skipped":
            used = {**result.parameters, "threads": result.threads, "version": result.version}
            pairs += _flat(result.name, used)
        for name, figure in result.measurements.items():
            pairs += _flat(f"{name}.setting", figure.settings)
    unique = {_name(key): value[:_MAX_VALUE] for key, value in pairs}
    return [Param(key, value) for key, value in unique.items()]


def metrics(record: Record) -> list[Metric]:
    """Timestamps come from the record, so that logging a run twice adds nothing."""
    at = int(record.started.timestamp() * 1000)
    points: list[tuple[str, float, int]] = []
    for name, metric in record.metrics.items():
        points.append((name, metric.value, 0))
        if metric.recheck is not None and metric.verdict:
            points.append((f"{name}.recheck", metric.recheck, 0))
    series: dict[str, list[tuple[int, float]]] = {}
    elapsed = 0.0
    for result in record.benchmarks:
        for name, curve in result.curves.items():
            points += [(name, point.y, int(point.x)) for point in curve.points]
        for name in result.telemetry.series:
            timed = [(int((elapsed + t) * 1000), x) for t, x in result.telemetry.readings(name)]
            series.setdefault(name, []).extend(timed)
        elapsed += result.seconds
    is_plain = record.verdict == "pass" and record.profile != "burn"
    most = _TELEMETRY_OUTLINE if is_plain else _TELEMETRY_POINTS
    for name, timed in series.items():  # Steps are milliseconds; the record has every sample.
        stride = len(timed) // most + 1
        points += [(f"telemetry.{name}", value, step) for step, value in timed[::stride]]
    return [Metric(_name(name), value, at, step) for name, value, step in points]
