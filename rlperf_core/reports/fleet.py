"""A fleet as one table, with the machines that need attention first."""

from collections import Counter
from collections.abc import Sequence

from rlperf_core.analysis.fleet import Member
from rlperf_core.analysis.standing import Standing
from rlperf_core.analysis.wording import count, listing, span
from rlperf_core.document import Block, Paragraph, Table

_ORDER = ("fail", "error", "no answer", "skipped", "unfinished", "warn", "pass", "imported")


def _outliers(member: Member) -> str:
    worst = sorted(member.outliers.items(), key=lambda pair: -pair[1])
    return listing([f"{name} −{loss:.0%}" for name, loss in worst], 3)


def _tally(ordered: Sequence[Member], *more: str) -> Paragraph:
    verdicts = Counter(member.verdict for member in ordered)
    slower = count(sum(bool(member.outliers) for member in ordered), "outlier")
    parts = [", ".join(f"{n} {verdict}" for verdict, n in verdicts.items()), *more, slower]
    return Paragraph(f"{'; '.join(parts)}.", f"{count(len(ordered), 'machine')}:")


def fleet_report(members: Sequence[Member]) -> list[Block]:
    ordered = sorted(members, key=lambda m: (_ORDER.index(m.verdict), not m.outliers, m.machine))
    rows = [
        (m.machine, m.verdict, m.hardware, _outliers(m), "" if m.verdict == "pass" else m.summary)
        for m in ordered
    ]
    header = ("Machine", "Verdict", "Hardware", "Slower than its peers in", "Details")
    return [Table(header, rows), _tally(ordered)]


def _wrong(machine: Standing) -> str:
    """What is wrong with it: the gravest trouble in short, and the rest by name."""
    said = []
    if machine.silent:
        said.append(f"It usually runs every {span(machine.usual_gap_seconds or 0)}.")
    if machine.summary:
        gravest = machine.wrong[0].short if machine.wrong else machine.summary
        said.append(gravest.rstrip(".") + ".")
    if others := [
        w.subject or "the listing" for w in machine.wrong if w.message != machine.summary
    ]:
        said.append(f"There is also trouble with {listing(others, 3)}.")
    return " ".join([*said, *machine.notes[:2]])


def machines_report(machines: Sequence[Standing]) -> list[Block]:
    def urgency(m: Standing) -> tuple[object, ...]:
        rank = _ORDER.index(m.verdict)
        rank = min(rank, _ORDER.index("no answer")) if m.silent else rank
        return rank, not m.outliers, bool(m.usual_gap_seconds), m.machine

    ordered = sorted(machines, key=urgency)
    rows = []
    for m in ordered:
        age = f"{span(m.age_seconds)} ago" + (" (silent)" if m.silent else "")
        since = f"{m.wrong[0].since:%Y-%m-%d %H:%M}" if m.wrong else ""
        rows.append((m.machine, m.verdict, age, _wrong(m), since, _outliers(m)))
    header = ("Machine", "Verdict", "Last run", "What is wrong", "Since (UTC)")
    silent = f"{sum(m.silent for m in machines)} silent"
    return [_tally(ordered, silent), Table((*header, "Slower than its peers in"), rows)]
