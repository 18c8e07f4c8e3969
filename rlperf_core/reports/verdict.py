"""The first screen: is this machine healthy, what changed, why, and what to do."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rlperf_core.analysis.wording import ACCEPT, count, for_run, listing
from rlperf_core.document import Block, Bullets, Code, Paragraph
from rlperf_core.records.judgement import Judgement
from rlperf_core.records.nodes import NODES
from rlperf_core.records.run import DIP, IMPORTED, Finding, Metric, Record
from rlperf_core.reports.answers import reports_of
from rlperf_core.reports.nodes import in_a_sentence

_FINDINGS_SHOWN = 5


def _on_findings(findings: Sequence[Finding]) -> str:
    """The gravest come first, and among those a fault of the machine."""
    gravest = [finding for finding in findings if finding.severity == findings[0].severity]
    names = list(dict.fromkeys(name for finding in gravest for name in finding.metrics))
    if not names or (not gravest[0].metrics and not gravest[0].acceptable) or gravest[0].gpus:
        return gravest[0].message
    causes = (
        f"; the likeliest cause is {f.causes[0].title}" for f in gravest if f.causes and f.metrics
    )
    verb = "failed" if gravest[0].severity == "fail" else "warned"
    return f"{listing(names, 3)} {verb}{next(causes, '')}."


def _on_errors(record: Record, judgement: Judgement) -> str:
    hardware = record.hardware
    if record.profile == NODES:
        return f"The nodes could not be measured: {judgement.errors[0].reason.rstrip('.')}."
    problems = {hardware.gpu_error, *(gpu.problem for gpu in hardware.gpus)}
    failed = [error.benchmark for error in judgement.errors if not error.again]
    reasons = (
        e.reason
        for e in judgement.errors
        if e.reason in problems or not record.benchmark(e.benchmark)
    )
    if reason := next(reasons, None if failed else hardware.gpu_error):
        return reason
    return f"{listing(failed) or 'A second measurement'} could not run."


def headline(record: Record) -> str:
    judgement = Judgement.of(record)
    judged = [metric for metric in judgement.metrics.values() if metric.verdict]
    if record.outcome == IMPORTED:
        return f"{count(len(judged), 'metric')} from another tool. Imports are not judged."
    if judgement.verdict is None and record.profile == NODES:
        return "This run between nodes did not finish."
    if judgement.verdict is None:
        return (
            f"This run did not finish. It has {count(len(judged), 'metric')}, not yet judged; "
            "`rlperf run --resume` completes it."
        )
    if judgement.verdict == "error":
        return _on_errors(record, judgement)
    if judgement.findings:
        return _on_findings(judgement.findings)
    if record.group:
        return in_a_sentence(record.group)
    if not judged:
        return "Nothing was measured."
    compared = sum(metric.baseline is not None for metric in judged)
    against = f"; {compared} had a baseline to compare with."
    first = (
        "." if any(m.suspect for m in judged) else ". With no earlier run, they start the baseline."
    )
    start = against if compared else first
    on_gpu = any(result.gpus_used and result.measurements for result in record.benchmarks)
    unchecked = "" if on_gpu and record.hardware.gpus else " No GPU was checked."
    return f"No fault found in {count(len(judged), 'metric')}{start}{unchecked}"


def _subjects(finding: Finding) -> list[str]:
    return (
        finding.metrics
        or finding.ports
        or finding.nodes
        or [f"gpu{number}" for number in finding.gpus]
    )


def _findings(findings: Sequence[Finding], said: str, run_id: str) -> Iterator[Block]:
    """Findings that share their likeliest cause share one explanation."""
    groups: defaultdict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[f"{c[0].kind} {c[0].action}" if (c := finding.causes) else ""].append(finding)
    for group in groups.values():
        lines = [f"{finding.severity}: {finding.message}" for finding in group[:_FINDINGS_SHOWN]]
        if rest := group[_FINDINGS_SHOWN:]:
            subjects = [name for finding in rest for name in _subjects(finding)]
            lines.append(f"and {len(rest)} more: {listing(subjects, 6)}")
        if len(findings) > 1 or findings[0].message != said:
            yield Bullets(lines)
        for rank, cause in enumerate(group[0].causes[:3]):
            if cause.evidence not in group[0].message or group[0].metrics:
                lead = "Also possible:" if rank else "Likeliest cause:"
                yield Paragraph(f"{cause.title}: {cause.evidence}.", lead)
            if not rank:
                yield Paragraph(cause.action, "What to do:")
            elif cause.kind == "workload_change":  # A busy host does not clear an edit.
                yield Paragraph(cause.action, "If it is that:")
        if not group[0].causes and any(finding.metrics for finding in group):
            yield Paragraph("the evidence shows none.", "Cause:")
            action = f"Run again later. If this level is the new normal, {ACCEPT} takes it."
            yield Paragraph(for_run(action, run_id), "What to do:")
        elif not group[0].causes and group[0].kind == "claim":
            yield Paragraph("Send this report to the host, or rent another machine.", "What to do:")


def _starts_no_baseline(metric: Metric) -> bool:
    is_first = metric.verdict and (metric.baseline is None or metric.borrowed)
    return bool(is_first and (metric.suspect or metric.verdict == "fail"))


def verdict_blocks(record: Record) -> list[Block]:
    if record.answer:
        return list(reports_of(record.answer).verdict(record.answer))
    judgement, said = Judgement.of(record), headline(record)
    blocks: list[Block] = [Paragraph(said, record.outcome.upper(), judgement.verdict or "warn")]
    if judgement.analysis:
        blocks.append(Paragraph(" ".join(judgement.analysis)))
    blocks += _findings(judgement.findings, said, record.id)
    broken: defaultdict[str, list[str]] = defaultdict(list)
    for error in judgement.errors:
        if record.profile == NODES and judgement.verdict == "error":  # The headline has it.
            continue
        if error.reason == said and not record.benchmark(error.benchmark):
            continue
        why = "not measured" if error.reason == said else error.reason.rstrip(".")
        log = f" (see {error.log})" if error.log else ""
        broken[f"{why}{log}."].append(error.benchmark + " (again)" * error.again)
    if broken:
        blocks.append(Bullets([f"error: {listing(names)}: {why}" for why, names in broken.items()]))
    if unfit := [n for n, m in judgement.metrics.items() if _starts_no_baseline(m)]:
        why = "a result that is suspect or has failed cannot be one"
        blocks.append(Paragraph(f"No baseline starts here for {listing(unfit, 3)}: {why}."))
    blocks += [Paragraph(note, "Note:") for note in judgement.notes]
    if dips := [name for name, metric in judgement.metrics.items() if metric.note == DIP]:
        blocks.append(Paragraph(f"{listing(dips, 6)} dipped, but recovered in a fresh process."))
    if judgement.changes:
        changes = listing(list(dict.fromkeys(map(str, judgement.changes))), 12)
        blocks.append(Paragraph(f"{changes}.", f"Changed since run {judgement.last_good}:"))
    elif judgement.last_good:
        other = " other" * any(c.kind == "link" for f in judgement.findings for c in f.causes)
        said = f"No{other} hardware or software changed since run {judgement.last_good}."
        blocks.append(Paragraph(said))
    if any(metric.borrowed for metric in judgement.metrics.values()):
        how = "its GPU is compared with the same model in other machines"
        blocks.append(Paragraph(f"This machine has no history yet, so {how}."))
    if cuts := record.settings.get("budget_cuts"):
        blocks.append(Paragraph(f"To fit the budget, {cuts}."))
    return [*blocks, *_left_out(record), *skipped_blocks(record)]


def _left_out(record: Record) -> Iterator[Block]:
    said = []
    for key, words in (("only", "all but {} (--only)"), ("skip", "{} (--skip)")):
        if globs := record.settings.get(key):
            said.append(words.format(listing(list(map(str, globs)), 12)))
    if said:
        yield Paragraph(f"{'; '.join(said)}.", "Left out:")


def skipped_blocks(record: Record) -> Iterator[Block]:
    reasons: defaultdict[str, list[str]] = defaultdict(list)
    for result in record.benchmarks:
        if result.status == "skipped":
            reasons[result.reason or ""].append(result.name)
    on_gpus = {r.reason for r in record.benchmarks if r.gpus_used or r.stage == "links"}
    for reason, names in reasons.items():
        yield Paragraph(listing(names, 4 if reason in on_gpus else 12), f"Skipped ({reason}):")


def advice_blocks(record: Record) -> Iterator[Block]:
    for advice in record.advice:
        yield Paragraph(advice.answer, advice.question)
        if advice.code:
            yield Code(advice.code)
