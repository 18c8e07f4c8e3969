"""Why a run has its findings, and what they add up to."""

from collections.abc import Iterator, Mapping

from rlperf_core.analysis.causes import RULES, Case
from rlperf_core.analysis.changes import differences, facts_of
from rlperf_core.analysis.limits import gpu_of
from rlperf_core.analysis.thresholds import is_bandwidth, is_compute
from rlperf_core.analysis.wording import listing
from rlperf_core.records.run import Cause, Metric, Record


def diagnose(record: Record, good: Record | None) -> None:
    """Rank the causes of every finding. `good` is the last run without these troubles."""
    record.last_good = good.id if good else None
    record.changes = differences(facts_of(good), facts_of(record)) if good else []
    for finding in record.findings:
        strongest: dict[str, tuple[float, Cause]] = {}
        for name in finding.metrics:
            if figure := record.measurement(name):
                case = Case(name, record, figure, gpu_of(record, name), good)
                for strength, cause in filter(None, (rule(case) for rule in RULES)):
                    if strength > strongest.get(cause.kind, (0, cause))[0]:
                        strongest[cause.kind] = strength, cause
        finding.causes = [cause for _, cause in sorted(strongest.values(), key=lambda x: -x[0])]
    record.analysis = list(overall(record.metrics))


def rate_loss(metric: Metric) -> float | None:
    """The share of the baseline's rate that was lost, whichever way the metric points."""
    if metric.change is None or metric.baseline is None:
        return None
    if metric.lower_is_better and metric.value > 0 and metric.baseline > 0:
        return 1 - metric.baseline / metric.value
    change = (metric.value - metric.baseline) / abs(metric.baseline)
    return change if metric.lower_is_better else -change


def overall(metrics: Mapping[str, Metric]) -> Iterator[str]:
    """What kind of problem it is, and whether RL felt it."""
    judged = {name: metric for name, metric in metrics.items() if metric.verdict}
    troubled = {name for name, metric in judged.items() if metric.verdict in ("warn", "fail")}
    losses = {name: loss for name, m in judged.items() if (loss := rate_loss(m)) is not None}
    on_gpu = {name for name in judged if not name.startswith("cpu.")}
    transfer = {name for name in on_gpu if is_bandwidth(name)}
    compute = {name for name in on_gpu if is_compute(name)}
    moved = max((losses.get(name, 0) for name in transfer & troubled), default=0)
    slowed = max((losses.get(name, 0) for name in compute & troubled), default=0)
    compute_failed = any(judged[name].verdict == "fail" for name in compute)
    if transfer & troubled and compute and not compute_failed and moved >= 2 * slowed:
        fell = f"fell by {moved:.0%}" if moved > 0 else "is low"
        held = f"lost at most {slowed:.0%}" if slowed > 0 else "shows no loss"
        yield (
            f"This is a transfer problem, not a compute problem: bandwidth {fell}, while "
            f"compute {held}."
        )
    elif transfer & troubled and compute & troubled:
        yield (
            "Both transfer and compute are down, which points at the card or its load, not "
            "the link."
        )
    elif compute & troubled and transfer:
        yield "This is a compute problem, not a transfer problem: bandwidth shows no loss."

    rl = [name for name in judged if name.startswith("rl.")]
    if not rl or not troubled - set(rl):
        return
    if troubled <= transfer | compute:
        rl = [name for name in rl if name.endswith(".cuda")] or rl
    if fell_too := [
        f"{name} by {losses[name]:.0%}"
        for name in rl
        if name in troubled and losses.get(name, 0) >= 0.03
    ]:
        yield f"RL throughput fell with it: {listing(fell_too, 3)}."
    elif changes := [-losses[name] for name in rl if name in losses]:
        span = " to ".join(dict.fromkeys(f"{pick(changes):+.0%}" for pick in (min, max)))
        yield f"RL throughput shows no clear loss: it moved by {span}, which is within its noise."
    else:
        yield "RL throughput has no baseline yet, so whether it moved is unknown."
