"""The first screen: is this machine healthy, what changed, why, and what to do."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rlperf_core.analysis.confirmation import DIP
from rlperf_core.analysis.wording import count, listing
from rlperf_core.records.run import IMPORTED, Finding, Record
from rlperf_core.reports.document import Block, Bullets, Code, Paragraph

_FINDINGS_SHOWN = 5


def headline(record: Record) -> str:
    judged = [metric for metric in record.metrics.values() if metric.verdict]
    failed = [result.name for result in record.benchmarks if result.status == "failed"]
    if record.outcome == IMPORTED:
        return f"{count(len(judged), 'metric')} from another tool. Imports are not judged."
    if record.verdict is None:
        return (
            f"This run did not finish. It has {count(len(judged), 'metric')}, not yet judged; "
            "`rlperf run --resume` completes it."
        )
    if record.verdict == "error" and record.hardware.gpu_error and not failed:
        return record.hardware.gpu_error
    if record.verdict == "error":
        return f"{listing(failed) or 'A second measurement'} could not run."
    if record.findings:
        worst = record.findings[0].severity
        names = list(
            dict.fromkeys(n for f in record.findings if f.severity == worst for n in f.metrics)
        )
        if not names:
            return record.findings[0].message
        cause = next(
            (
                f"; the likeliest cause is {f.causes[0].title}"
                for f in record.findings
                if f.causes and f.severity == worst
            ),
            "",
        )
        return f"{listing(names, 3)} {'failed' if worst == 'fail' else 'warned'}{cause}."
    if not judged:
        return "Nothing was measured."
    compared = sum(metric.baseline is not None for metric in judged)
    if not compared:
        return (
            f"No fault found in {count(len(judged), 'metric')}. With no earlier run, they start "
            "the baseline."
        )
    return (
        f"No fault found in {count(len(judged), 'metric')}; {compared} had a baseline to "
        "compare with."
    )


def _findings(findings: Sequence[Finding]) -> Iterator[Block]:
    """Findings that share their likeliest cause share one explanation."""
    groups: defaultdict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[finding.causes[0].kind if finding.causes else ""].append(finding)
    for group in groups.values():
        lines = [f"{finding.severity}: {finding.message}" for finding in group[:_FINDINGS_SHOWN]]
        if rest := group[_FINDINGS_SHOWN:]:
            lines.append(
                f"and {len(rest)} more: {listing([n for f in rest for n in f.metrics], 6)}"
            )
        yield Bullets(lines)
        for rank, cause in enumerate(group[0].causes[:3]):
            yield Paragraph(
                f"{cause.title}: {cause.evidence}.",
                "Also possible:" if rank else "Likeliest cause:",
            )
            if not rank:
                yield Paragraph(cause.action, "What to do:")
        if not group[0].causes and any(finding.metrics for finding in group):
            yield Paragraph("the evidence shows none.", "Cause:")
            yield Paragraph(
                "Run again later. If this level is the new normal, `rlperf baseline "
                "accept` takes it.",
                "What to do:",
            )
        elif not group[0].causes and group[0].kind == "claim":
            yield Paragraph("Send this report to the host, or rent another machine.", "What to do:")


def verdict_blocks(record: Record) -> list[Block]:
    lead = record.outcome.upper()
    blocks: list[Block] = [Paragraph(headline(record), lead, record.verdict or "warn")]
    if record.analysis:
        blocks.append(Paragraph(" ".join(record.analysis)))
    blocks += _findings(record.findings)
    broken: defaultdict[str, list[str]] = defaultdict(list)
    for result in record.benchmarks:
        if result.status == "failed":
            log = f" (see {result.log})" if result.log else ""
            broken[f"{(result.reason or '').rstrip('.')}{log}."].append(result.name)
    if broken:
        blocks.append(Bullets([f"error: {listing(names)}: {why}" for why, names in broken.items()]))
    if dips := [name for name, metric in record.metrics.items() if metric.note == DIP]:
        blocks.append(Paragraph(f"{listing(dips, 6)} dipped, but recovered in a fresh process."))
    if record.changes:
        blocks.append(
            Paragraph(
                f"{listing(list(map(str, record.changes)), 12)}.",
                f"Changed since run {record.last_good}:",
            )
        )
    elif record.last_good:
        blocks.append(Paragraph(f"No hardware or software changed since run {record.last_good}."))
    if any(metric.borrowed for metric in record.metrics.values()):
        blocks.append(
            Paragraph(
                "This machine has no history yet, so its GPU is compared with the same "
                "model in other machines."
            )
        )
    if cuts := record.settings.get("budget_cuts"):
        blocks.append(Paragraph(f"To fit the budget, {cuts}."))
    return blocks


def skipped_blocks(record: Record) -> Iterator[Block]:
    reasons: defaultdict[str, list[str]] = defaultdict(list)
    for result in record.benchmarks:
        if result.status == "skipped":
            reasons[result.reason or ""].append(result.name)
    for reason, names in reasons.items():
        yield Paragraph(listing(names, 4 if "GPU" in reason else 40), f"Skipped ({reason}):")


def advice_blocks(record: Record, with_code: bool = True) -> Iterator[Block]:
    for advice in record.advice:
        yield Paragraph(advice.answer, advice.question)
        if advice.code and with_code:
            yield Code(advice.code)
