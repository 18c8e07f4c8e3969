"""Several runs side by side, each against the first."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from rlperf_core.analysis.changes import differences, facts_of
from rlperf_core.analysis.detector import assess
from rlperf_core.analysis.diagnose import overall, rate_loss
from rlperf_core.analysis.judge import apply_assessments
from rlperf_core.analysis.thresholds import Override, thresholds_for
from rlperf_core.records.run import Metric, Record


class Column(BaseModel):
    id: str
    machine: str
    metrics: dict[str, Metric]
    analysis: list[str]


class Comparison(BaseModel):
    runs: list[Column]
    differences: dict[str, list[str | None]]


def impact(metric: Metric) -> str:
    """A change in the words of a report."""
    loss = rate_loss(metric)
    if loss is None:
        return metric.note or "no baseline"
    if metric.verdict == "fail":
        return f"critical: {loss:.0%} slower"
    if metric.verdict == "warn" and loss >= 0.01:
        return f"{loss:.0%} slower"
    return f"{-loss:.0%} faster" if metric.verdict == "improved" else "within noise"


def compare(records: Sequence[Record], overrides: Mapping[str, Override]) -> Comparison:
    facts = [facts_of(record) for record in records]
    changed = dict.fromkeys(
        change.fact for other in facts[1:] for change in differences(facts[0], other)
    )
    return Comparison(
        runs=[_column(record, records[0], overrides) for record in records],
        differences={fact: [each.get(fact) for each in facts] for fact in changed},
    )


def _column(record: Record, first: Record, overrides: Mapping[str, Override]) -> Column:
    metrics, assessments = {}, {}
    for name, metric in record.metrics.items():
        if not metric.verdict and not name.endswith(".best"):
            continue
        kept = metric.model_dump(
            include={"value", "unit", "low", "high", "lower_is_better", "suspect"}
        )
        metrics[name] = Metric(**kept)
        ours, theirs = record.result_of(name), first.result_of(name)
        if record is first or not ours or not theirs:
            continue
        if ours.key != theirs.key:
            metrics[name].note = "not comparable: other method or settings"
        else:
            limits = thresholds_for(name, overrides)
            assessments[name] = assess(
                [first.metrics[name].value], metric.value, limits, metric.lower_is_better
            )
    # One at a time: whoever compares two runs wants to see every difference beyond the noise.
    for name, found in assessments.items():
        apply_assessments(metrics, {name: found})
    return Column(
        id=record.id, machine=record.machine, metrics=metrics, analysis=list(overall(metrics))
    )
