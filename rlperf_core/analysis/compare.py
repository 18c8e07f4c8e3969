"""Several runs side by side, each against the first."""

from collections.abc import Sequence

from pydantic import BaseModel

from rlperf_core.analysis.cards import numbering_for
from rlperf_core.analysis.changes import differences, facts_of
from rlperf_core.analysis.detector import assess
from rlperf_core.analysis.diagnose import overall, rate_loss
from rlperf_core.analysis.figures import Figures
from rlperf_core.analysis.judge import Policy, assessed
from rlperf_core.errors import UsageError
from rlperf_core.records.run import Metric, Record


class Column(BaseModel):
    id: str
    machine: str
    metrics: dict[str, Metric]
    analysis: list[str]
    renumbered: dict[int, int] = {}  # Cards that are shown under their numbers in the first run.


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


def compare(records: Sequence[Record], policy: Policy) -> Comparison:
    for record in (record for record in records if record.ab):
        raise UsageError(
            f"Run {record.id} compared two commands. `rlperf show {record.id}` has it."
        )
    first, columns, facts = policy.figures(records[0]), [], []
    for record in records:
        numbering = numbering_for(record, records[0])
        uuids = [{gpu.uuid for gpu in each.hardware.gpus} for each in (record, records[0])]
        shares_a_card = uuids[0] & uuids[1] - {None}
        shown = numbering.record(record) if shares_a_card else record
        facts.append(facts_of(shown))
        columns.append(_column(policy.figures(shown), first, policy))
        if shares_a_card:
            columns[-1].renumbered = {a: b for a, b in numbering.numbers.items() if a != b}
    changed = dict.fromkeys(
        change.fact for other in facts[1:] for change in differences(facts[0], other)
    )
    return Comparison(
        runs=columns, differences={fact: [each.get(fact) for each in facts] for fact in changed}
    )


def _column(run: Figures, first: Figures, policy: Policy) -> Column:
    metrics: dict[str, Metric] = {}
    for figure in run:
        if not figure.family.is_compared(figure):
            continue
        name, stored = figure.name, run.record.metrics[figure.name]
        kept = {"value", "unit", "family", "labels", "low", "high", "lower_is_better", "suspect"}
        metrics[name] = Metric(**stored.model_dump(include=kept))
        if run.record is first.record or not (theirs := first.get(name)):
            continue
        if not figure.entry.has_method_of(theirs.entry):
            metrics[name].note = "not comparable: other method or settings"
            continue
        limits = policy.thresholds(figure)
        found = assess([theirs.value], figure.value, limits, stored.lower_is_better)
        # One at a time: whoever compares two runs wants to see every difference beyond the noise.
        metrics = assessed(metrics, {name: found})[0]
    low = {name for name, metric in metrics.items() if metric.verdict in ("warn", "fail")}
    analysis = list(overall(run, metrics, low))
    return Column(id=run.record.id, machine=run.record.machine, metrics=metrics, analysis=analysis)
